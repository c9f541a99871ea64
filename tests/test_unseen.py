"""The standard open-set protocol: the unseen classes' test split, and means over class splits."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import STORED_DIRECTORY, save_bar_dataset

import nbrf_jax
from nbrf_jax.cli.main import main
from nbrf_jax.encoders.pretrained import PretrainedEncoder
from nbrf_jax.evaluation import results
from nbrf_jax.evaluation.study import Study
from nbrf_jax.reporting.tables import build_class_split_table
from nbrf_jax.workflows.grid import read_grid

TRAIN = ["train", "--dataset=blobs.npz", "--known", "0", "1", "--out=run"]


@pytest.fixture
def blobs(isolated_environment):
    """Three classes of feature rows. The last one's test rows lie nearer to the others."""
    rng = np.random.default_rng(0)
    labels, test_labels = np.arange(120) % 3, np.arange(45) % 3
    arrays = {
        "images": 4 * np.eye(3, 8)[labels] + rng.normal(size=(120, 8)),
        "labels": labels,
        "test_images": np.diag([4, 4, 1])[test_labels] @ np.eye(3, 8) + rng.normal(size=(45, 8)),
        "test_labels": test_labels,
    }
    np.savez("blobs.npz", **arrays)
    return arrays


def test_unseen_test_split_has_separate_metrics(blobs, capsys):
    assert main(TRAIN) == 0
    assert "| unseen, test only |     15 |" in capsys.readouterr().out
    ood_metrics = json.loads(Path("run/metrics.json").read_text())["foreign"]
    unseen, is_known = ood_metrics["unseen"], blobs["test_labels"] < 2
    assert list(ood_metrics) == ["unseen"] and (
        unseen["images"],
        unseen["test_only"]["images"],
    ) == (
        55,
        15,
    )
    predictions = nbrf_jax.load("run").predict(blobs["test_images"])
    assert unseen["test_only"]["auroc"] == pytest.approx(roc_auc_score(is_known, predictions.score))
    assert unseen["test_only"]["rejected"] == predictions.unknown[~is_known].mean()
    assert unseen["test_only"]["auroc"] < unseen["auroc"] - 0.05
    assert len(Path("run/predictions.csv").read_text().splitlines()) == 1 + 30 + 55

    def evaluate_with_baselines(dataset):
        assert main(["evaluate", "run", f"--dataset={dataset}", "--compare", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    full_metrics = evaluate_with_baselines("blobs.npz")
    assert full_metrics["foreign"] == ood_metrics
    is_known_row = blobs["labels"] < 2
    np.savez("less.npz", **blobs | {x: blobs[x][is_known_row] for x in ("images", "labels")})
    for name, sets in evaluate_with_baselines("less.npz")["comparison"]["detectors"].items():
        test_only_metrics = sets["unseen"].pop("test_only")
        assert full_metrics["comparison"]["detectors"][name]["unseen"][
            "test_only"
        ] == pytest.approx(test_only_metrics)
        assert sets["unseen"] == test_only_metrics
    assert main(["evaluate", "run", "--dataset=blobs.npz", "--compare"]) == 0
    assert "| AUROC unseen | AUROC unseen, test only |" in capsys.readouterr().out
    assert main(["evaluate", "run", "--dataset=less.npz", "--compare"]) == 0
    assert "test only" not in capsys.readouterr().out


def test_pooled_split_has_no_test_only_metrics(blobs, capsys):
    assert main([*TRAIN, "--test-share=0.3"]) == 0
    assert "test_only" not in Path("run/metrics.json").read_text()
    assert main(["evaluate", "run", "--dataset=blobs.npz", "--json"]) == 0
    assert "test_only" not in capsys.readouterr().out


def test_packaged_class_splits_accept_dataset_override(capsys):
    unseen, cifar = read_grid("unseen", seeds=1), read_grid("cifar10", dataset="mine.npz")
    for configs, varied_setting in ((unseen, "dataset"), (cifar, "backbone")):
        assert len({(x.known, getattr(x, varied_setting)) for x in configs}) == len(configs) == 10
        assert {len(set(x.known)) for x in configs} == {6}
    assert {x.dataset for x in cifar} == {str(Path("mine.npz").resolve())}
    assert main(["sweep", "unseen", "--dataset=KMNIST", "--seeds=1", "--list"]) == 0
    assert [x.split()[0] for x in capsys.readouterr().out.splitlines()] == ["dataset=kmnist"] * 5


def test_class_split_sweep_encodes_images_once_and_reports_mean(monkeypatch, capsys):
    computed, compute = [], PretrainedEncoder.compute_views
    monkeypatch.setattr(
        PretrainedEncoder, "compute_views", lambda e, x: computed.append(len(x)) or compute(e, x)
    )
    Path("grid.toml").write_text(
        f"backbone = 'dinov2-small'\n"
        f"weights = '{STORED_DIRECTORY / 'tiny-dinov2'}'\nimage_size = 70\n"
        "group_copies = false\nknown = [[0, 1], [1, 2]]"
    )
    assert main(["sweep", "grid.toml", f"--dataset={save_bar_dataset('bars.npz')}"]) == 0
    assert sum(computed) == 120 + 30
    assert main(["report", "runs/grid"]) == 0
    metrics = [x["metrics"] for x in results.read_results(Path("runs/grid")).values()]
    auroc = np.mean([x["foreign"]["unseen"]["test_only"]["auroc"] for x in metrics])
    (mean,) = (x for x in capsys.readouterr().out.splitlines() if "mean of 2 splits" in x)
    assert mean.split("|")[5].strip() == f"{100 * auroc:.2f}"
    assert "mean of 2 splits" in Path("runs/grid/report/index.html").read_text("utf-8")


def test_class_split_table_averages_complete_seeds_per_method():
    def make_result_row(known, seed, auroc, has_split=True, **cell):
        unseen = {"auroc": auroc / 2} | ({"test_only": {"auroc": auroc}} if has_split else {})
        run = {"variant": "NBRF-K", "dataset": "mnist", "seed": seed}
        metrics = {"accuracy": 1, "foreign": {"unseen": unseen}}
        return run | {"cell": {"known": list(known), **cell}, "metrics": metrics}

    runs = [
        make_result_row("01", 0, 0.7),
        make_result_row("01", 1, 0.8),
        make_result_row("01", 2, 0.9),
    ]
    runs += [
        make_result_row("12", 0, 0.9),
        make_result_row("12", 1, 0.84),
        make_result_row("01", 0, 0.6, False, hidden=3),
    ]
    # Student's t is 4.303 for three values, and 12.706 for two. The seeds' means are 80 and 82.
    assert [(x[0], x[2], *x[4:]) for x in build_class_split_table(Study(runs)).rows] == [
        ("NBRF-K hidden=3", "0 1", "", "30.00", "1"),
        ("NBRF-K", "0 1", "80.00 ± 24.84", "40.00 ± 12.42", "3"),
        ("NBRF-K", "1 2", "87.00 ± 38.12", "43.50 ± 19.06", "2"),
        ("NBRF-K", "mean of 2 splits", "81.00 ± 12.71", "40.50 ± 6.35", "2"),
    ]
