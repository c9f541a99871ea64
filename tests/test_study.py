"""`sweep`, `report` and `tune`."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from support import FAST_FLAGS, assert_close, capture_figures, make_bar_images, save_bar_dataset

from nbrf_jax import InputError
from nbrf_jax.cli.main import main
from nbrf_jax.config.registry import PAPER_VARIANTS
from nbrf_jax.config.run_config import read_settings
from nbrf_jax.evaluation import results
from nbrf_jax.evaluation.results import estimate_mean
from nbrf_jax.evaluation.study import Study, build_seconds_estimator
from nbrf_jax.reporting import tables
from nbrf_jax.training.loop import Trainer
from nbrf_jax.workflows.grid import format_run_name, read_grid, take_shard
from nbrf_jax.workflows.run_directory import reserve_unique_path
from nbrf_jax.workflows.sweep import Sweep

GRID = """
hidden = 8
batch_size = 20
epochs = 2
seeds = 2
variant = "NBRF2-SF"
dataset = ["bars.npz", "dark.npz"]
foreign = ["bars.npz", "dark.npz"]
"""
TUNE = ["tune", "--variant=NBRF2-SF", "--dataset=bars.npz", *FAST_FLAGS]


@pytest.fixture(autouse=True)
def input_files(isolated_environment):
    save_bar_dataset("bars.npz")
    with np.load("bars.npz") as arrays:
        np.savez("dark.npz", **{k: 255 - x if x.ndim > 1 else x for k, x in arrays.items()})
    Path("grid.toml").write_text(GRID)


def read_metrics(directory):
    """Each row's metrics, without the times."""
    return {
        name: {key: x for key, x in row["metrics"].items() if not key.endswith("seconds")}
        for name, row in results.read_results(Path(directory)).items()
    }


def test_paper_grid_has_expected_run_counts():
    configs = read_grid("paper")
    paper_configs = [
        x
        for x in configs
        if x.variant in PAPER_VARIANTS and not (x.double_softmax or x.noise_gradient)
    ]
    assert (len(paper_configs), len(configs)) == (420, 650)
    assert all(len({x.dataset, *x.foreign}) == 3 == 1 + len(x.foreign) for x in configs)
    assert len(read_grid("paper", seeds=1)) == 65 and len(read_grid("dcnn-parts")) == 18


@given(st.integers(0, 500), st.integers(1, 600))
def test_take_shard_partitions_runs_evenly(runs, count):
    shards = [take_shard(list(range(runs)), index, count) for index in range(count)]
    assert [x for shard in shards for x in shard] == list(range(runs))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("varient = ['RF']", "did you mean variant"),
        ("variant = []", "at least 1 value"),
        ("hidden = [8, -1]", "`hidden` must be"),
        ("seed = 1\nseeds = 2", "only one"),
        ("seeds = 0", "seeds must be"),
        ("grid = 3", r"\[\[grid\]\]"),
        ("seeds = 20000\nhidden = [1, 2]", "got 40,000"),
    ],
)
def test_read_grid_rejects_invalid_files(text, message):
    Path("grid.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_grid("grid.toml")


def test_read_grid_expands_nested_lists_over_base_config():
    Path("base.toml").write_text("hidden = 5\nepochs = 7")
    Path("grid.toml").write_text("config = 'base.toml'\nepochs = 1\nKnown = [[1, 2], [3, 4]]")
    actual = [(x.hidden, x.epochs, x.known) for x in read_grid("grid.toml")]
    assert actual == [(5, 1, ("1", "2")), (5, 1, ("3", "4"))]


def test_sweep_matches_train_and_resumes_after_interrupt(monkeypatch, capsys):
    assert main(["sweep", "grid.toml", "--out=whole"]) == 0
    assert main(["train", *TUNE[1:], "--seed=1", "--foreign=dark.npz", "--out=single"]) == 0
    single, uninterrupted = (
        json.loads(Path("single/metrics.json").read_text()),
        read_metrics("whole"),
    )
    assert (
        len(uninterrupted) == 4
        and sum(x.items() <= single.items() for x in uninterrupted.values()) == 1
    )

    Path("grid.toml").write_text(GRID + "checkpoint_seconds = 0")
    epochs, finish_epoch = [], Trainer.finish_epoch

    def interrupt_second_run(self, progress, step):
        epochs.append(step)
        if len(epochs) == 4:
            raise KeyboardInterrupt
        finish_epoch(self, progress, step)

    monkeypatch.setattr(Trainer, "finish_epoch", interrupt_second_run)
    assert main(["sweep", "grid.toml"]) == 130 and len(read_metrics("runs/grid")) == 1
    assert main(["sweep", "grid.toml"]) == 0 and len(epochs) == 8 + 1
    assert read_metrics("runs/grid") == uninterrupted and not list(
        Path("runs/grid").glob("*.safetensors*")
    )
    row = next(iter(results.read_results(Path("runs/grid")).values()))
    assert row["config"]["patience"] == 3 and row["machine"]["jax"] == jax.__version__

    capsys.readouterr()
    Path("grid.toml").write_text(GRID + "patience = [3, 4]")
    assert main(["sweep", "grid.toml", "--list"]) == 0
    assert capsys.readouterr().out.count("\n") == 4


def test_sweep_reuses_compiled_programs_across_seeds_and_datasets(caplog):
    run_results = Sweep(Path("rows.jsonl")).run(read_grid("grid.toml"))
    next(run_results)
    with jax.log_compiles():
        assert len(list(run_results)) == 3 and "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
    assert "Compiling" in caplog.text


def test_sweep_shards_and_seed_batches_give_same_rows():
    for index in (1, 2, 3):
        assert main(["sweep", "grid.toml", f"--shard={index}/3", "--out=parts"]) == 0
    assert main(["sweep", "grid.toml", "--together=2", "--out=together"]) == 0
    sharded, batched = (results.read_results(Path(x)) for x in ("parts", "together"))
    assert sharded.keys() == batched.keys() == set(map(format_run_name, read_grid("grid.toml")))
    assert len(list(Path("parts").glob("*.jsonl"))) == 3
    for name, row in batched.items():
        assert row["seeds_together"] == 2
        assert_close(row["metrics"]["foreign"], sharded[name]["metrics"]["foreign"], 0.04)


def test_sweep_continues_after_failed_runs(capsys):
    Path("grid.toml").write_text(GRID.replace('dataset = ["bars.npz"', 'dataset = ["absent.npz"'))
    assert main(["sweep", "grid.toml", "--together=2"]) == 2
    assert len(read_metrics("runs/grid")) == 2
    assert capsys.readouterr().err.count("there is no dataset 'absent.npz'") == 2


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=12, unique=True))
def test_estimate_mean_matches_student_t_interval(values):
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert estimate_mean(values) == pytest.approx(((low + high) / 2, (high - low) / 2))


def make_result_row(variant, dataset, seed, accuracy, ood_set="kmnist", **cell):
    metrics = {"accuracy": accuracy, "accuracy_with_rejection": 0.5, "known_rejected": 0.01}
    metrics |= {"parameters": 9, "steps": 1000 * (1 + seed), "train_seconds": 8.0}
    metrics["foreign"] = {ood_set: {"rejected": 0.25, "auroc": 0.75}}
    config = {"variant": variant, "backbone": "lenet", "batch_size": 100, "hidden": 500}
    return {
        **{"variant": variant, "dataset": dataset, "seed": seed, "seeds_together": 1},
        "cell": {"variant": variant, "dataset": dataset, "epochs": 5, **cell},
        "config": config | {"precision": "default", "threshold": 0.9},
        "metrics": metrics,
        "machine": {"device": "cpu", "cpu": "a CPU", "cores": 2, "jax": "1"},
    }


SYNTHETIC_ROWS = [
    make_result_row("RF", "mnist", 0, 0.90),
    make_result_row("RF", "mnist", 1, 0.92),
    make_result_row("CNN-FF", "mnist", 0, 0.80),
    make_result_row("CNN-FF", "mnist", 0, 0.70, "<script>$x^$", double_softmax=True),
]


def test_accuracy_table_reports_seed_counts_and_intervals():
    study = Study(SYNTHETIC_ROWS)
    assert tables.build_accuracy_table(study).rows == [
        ("CNN-FF", "80.00", "50.00", "1"),
        ("RF", "91.00 ± 12.71", "50.00 ± 0.00", "2"),
        ("CNN-FF double_softmax=True", "70.00", "50.00", "1"),
    ]
    matrix = [
        study.estimate_ood_percentage("CNN-FF", "mnist", x, "rejected")
        for x in ("mnist", "kmnist", "no")
    ]
    assert matrix == [(1, None), (25, None), None]
    step = {"variant": "RF", "batch": 100, "hidden": 500, "precision": "default", "classes": 10}
    bench = {"rows": [step | {"shape": [28, 28, 1], "timings": {"nbrf_jax": {"ms": 20}}}]}
    assert list(map(build_seconds_estimator(bench), SYNTHETIC_ROWS)) == [20, 40, None, None]


def test_ood_table_mean_uses_only_complete_seeds():
    aurocs = {("mnist", 0): 0.6, ("mnist", 1): 0.7, ("mnist", 2): 0.1}
    aurocs |= {("fashion_mnist", 0): 0.8, ("fashion_mnist", 1): 0.9}
    runs = [make_result_row("RF", dataset, seed, 0.9) for dataset, seed in aurocs]
    for row, auroc in zip(runs, aurocs.values(), strict=True):
        row["metrics"]["foreign"]["kmnist"]["auroc"] = auroc
    table = tables.build_ood_table(
        Study([*runs, make_result_row("CNN-FF", "mnist", 0, 0.9)]), "auroc", 1
    )
    assert table.header[1:4] == ("mnist → kmnist", "fashion_mnist → kmnist", "mean")
    # The seeds' means are 70 and 80, and Student's t for two values is 12.71.
    assert [(row[0], row[3]) for row in table.rows] == [("CNN-FF", ""), ("RF", "75.0 ± 63.5")]


def test_study_report_embeds_figures_and_escapes_text(capsys):
    for number, row in enumerate(SYNTHETIC_ROWS):
        results.record_result(Path("study/rows.jsonl"), str(number), row)
    with capture_figures() as figures:
        assert main(["report", "study"]) == 0
    page = Path("study/report/index.html").read_text(encoding="utf-8")
    png_paths = list(Path("study/report").glob("*.png"))
    assert len(png_paths) == len(figures) == 6
    assert re.findall(r'(?:src|href)="(\w+):?', page) == ["data"] * 7
    assert "<script" not in page and "&lt;script&gt;" in page and "91.00 ± 12.71" in page

    Path("index.html").write_text("mine")
    Path("broken.jsonl").write_text("{")
    for arguments, message in (
        (["study", "--out=."], "is not a sweep report"),
        (["absent"], "absent not found"),
        (["broken.jsonl"], "line 1"),
        (["study", "--step-times=grid.toml"], "no step times"),
    ):
        assert main(["report", *arguments]) == 2 and message in capsys.readouterr().err
    assert Path("index.html").read_text() == "mine"


def read_trials(directory):
    actual = results.read_results(Path(directory, "trials.jsonl")).values()
    return [(trial["settings"], trial["objective"]) for trial in actual]


def test_tune_resumes_deterministically_and_ignores_test_split(capsys):
    search = [*TUNE, "--search", "patience=1:9", "learning-rate=1e-3,1e6", "double_softmax=false"]
    with capture_figures():
        assert main([*search, "--trials=8", "--out=whole"]) == 0
    with np.load("bars.npz") as arrays:
        np.savez("bars.npz", **{**arrays, "test_labels": make_bar_images(30)[1][::-1]})
    for count in (3, 7, 8):
        assert main([*search, f"--trials={count}", "--out=broken"]) == 0
    actual = read_trials("whole")
    assert read_trials("broken") == actual and len(actual) == 8
    assert actual[0][0] == {"patience": 3, "learning_rate": 1e-3, "double_softmax": False}
    assert {(x["learning_rate"], objective) for x, objective in actual} == {(1e-3, 0), (1e6, 1)}
    assert read_settings("whole/best.toml").items() >= actual[0][0].items()
    assert Path("whole/search.png").exists()
    assert main([*search, "--seed=1", "--out=whole"]) == 2
    assert "other settings" in capsys.readouterr().err


def test_tune_optimizes_oscr_when_classes_are_held_out():
    assert main([*TUNE, "--known", "0", "1", "--trials=1", "--out=search"]) == 0
    (trial,) = results.read_results(Path("search/trials.jsonl")).values()
    unseen = trial["metrics"]["foreign"]["unseen"]
    assert unseen["images"] == 40 and trial["objective"] == 1 - unseen["oscr"]
    assert trial["settings"] == {
        "learning_rate": 1e-3,
        "weight_decay": 0,
        "dropout": 0,
        "augment": 0,
    }


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("dataset=a,b", "cannot search"),
        ("epochs", "no default range"),
        ("dropout=0:2", "dropout must be"),
        ("schedule=cycle:constant", "must be numeric"),
    ],
)
def test_tune_rejects_invalid_search_specs(spec, message, capsys):
    assert main([*TUNE, "--search", spec]) == 2 and message in capsys.readouterr().err


def test_reserve_unique_path_numbers_directories_and_files():
    directories = [reserve_unique_path(Path("run.v1")) for _ in range(3)]
    assert [path.name for path in directories] == ["run.v1", "run.v1-2", "run.v1-3"]
    assert all(path.is_dir() for path in directories)
    Path("plot.png").write_text("existing")
    assert reserve_unique_path(Path("plot.png"), is_directory=False) == Path("plot-2.png")
    assert Path("plot.png").read_text() == "existing" and Path("plot-2.png").is_file()
