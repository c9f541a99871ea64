"""The HTML report and CSV files of `train` and `evaluate`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from page_support import ParsedPage, parse_csv
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support
from support import FAST_FLAGS, assert_panels_have_data, make_bar_images, save_image_directory

import nbrf_jax
from nbrf_jax.cli.main import main
from nbrf_jax.evaluation import metrics
from nbrf_jax.heads import kernel
from nbrf_jax.model.thresholds import to_membership
from nbrf_jax.reporting import figures, manifest, neighbors, tables

NAMES = ['<img src=x onerror="alert(1)">', "=1+1", "unknown"]
ERRORS_HEADING, REJECTED_HEADING = "Misclassified images", "Rejected known images"
PIXEL_FLAGS = ["--variant=NBRF-K", "--backbone=none"]


def make_splits():
    """Training and test images. Test image 0 has a wrong label, and 1 is uniform noise."""
    train, (images, labels) = make_bar_images(), make_bar_images(30, seed=1)
    labels[0], images[1] = 1, np.random.default_rng(0).integers(0, 256, (16, 16))
    return train, (images, labels)


def save_arrays(shape=(16, 16)):
    (images, labels), (test_images, test_labels) = make_splits()
    arrays = {"images": images.reshape(-1, *shape), "test_images": test_images.reshape(-1, *shape)}
    np.savez("data.npz", labels=labels, test_labels=test_labels, class_names=NAMES, **arrays)
    return str(Path("data.npz").resolve()), np.concatenate([images, test_images])


def read_csv(path):
    return parse_csv(Path(path).read_text(encoding="utf-8"))


@pytest.mark.parametrize("flags", [PIXEL_FLAGS, ["--variant=NBRF2-SF", "--epochs=8", "--keep=0.9"]])
def test_train_on_files_reports_errors_and_lists_every_prediction(flags, capsys):
    train, test = make_splits()
    train_paths = [str(x.resolve()) for x in save_image_directory("data/train", *train)]
    test_paths = [str(x.resolve()) for x in save_image_directory("data/test", *test)]
    save_image_directory("other", train[0][:6, :, ::-1], [0] * 6)
    flags = flags if flags is PIXEL_FLAGS else [*FAST_FLAGS, *flags]
    assert main(["train", "--dataset=data", "--foreign=other", "--out=run", *flags]) == 0
    assert sorted(x["path"] for x in read_csv("run/training.csv")) == sorted(train_paths)

    rows = read_csv("run/predictions.csv")
    known = [x for x in rows if not x["foreign_set"]]
    assert sorted(x["path"] for x in known) == sorted(test_paths) and len(rows) == 36
    assert all(x["true_class"] == Path(x["path"]).parent.name for x in known)
    run_metrics = json.loads(Path("run/metrics.json").read_text())
    assert np.mean([x["best_class"] == x["true_class"] for x in known]) == run_metrics["accuracy"]
    capsys.readouterr()
    assert main(["predict", "run", *(x["path"] for x in rows)]) == 0
    for row, predicted in zip(rows, parse_csv(capsys.readouterr().out), strict=True):
        assert row["label"] == predicted["label"]
        assert float(row["score"]) == pytest.approx(float(predicted["score"]), abs=2e-4)

    page = ParsedPage("run/report.html")
    assert len(page.charts) == 3
    assert "Split: 120 training and 30 test examples (predefined split)" in page.texts
    rejected = {x["path"] for x in known if x["label"] == "unknown"}
    assert {card[0][0] for card in page.cards[REJECTED_HEADING]} == rejected and test_paths[
        1
    ] in rejected
    (((name, thumbnail), *nearest),) = page.cards[ERRORS_HEADING]
    assert name == test_paths[0] and np.abs(thumbnail - test[0][0].astype(int)).mean() < 10
    assert [train[1][train_paths.index(x)] for x, _ in nearest] == [0, 0, 0]

    def get_reported_neighbors(model, data):
        assert main(["evaluate", model, f"--dataset={data}", "--report=again.html"]) == 0
        return [name for name, _ in ParsedPage("again.html").cards[ERRORS_HEADING][0][1:]]

    shutil.copy("run/model.safetensors", "alone.safetensors")
    assert get_reported_neighbors("run", "data/test") == [name for name, _ in nearest]
    assert get_reported_neighbors("alone.safetensors", "data") == [name for name, _ in nearest]
    assert get_reported_neighbors("alone.safetensors", "data/test") == []
    assert [x["label"] for x in read_csv("again-predictions.csv")] == [x["label"] for x in known]


@pytest.mark.parametrize("shape", [(16, 16), (256,)])
def test_report_names_array_rows_by_source_and_escapes_class_names(shape):
    source, images = save_arrays(shape)
    assert main(["train", "--dataset=data.npz", "--out=run", *PIXEL_FLAGS]) == 0
    assert main(["evaluate", "run", "--dataset=data.npz", "--report=out/report.html"]) == 0
    for directory in ("run", "out"):
        rows, page = (
            read_csv(f"{directory}/predictions.csv"),
            ParsedPage(f"{directory}/report.html"),
        )
        assert [x["path"] for x in rows] == [f"{source}[{row}]" for row in range(120, 150)]
        assert {x["label"] for x in rows} == {NAMES[0], "'=1+1", "class:unknown", "unknown"}
        assert set(NAMES) <= set(page.texts)
        (card,) = page.cards[ERRORS_HEADING]
        assert card[0][0] == f"{source}[120]" and len(card) == 4
        for name, thumbnail in card:
            image = images[manifest.parse_row_index(source, name)].astype(int)
            assert thumbnail is None if len(shape) == 1 else np.abs(thumbnail - image).mean() < 10


@pytest.mark.parametrize("file_name", ["notes.html", "notes-predictions.csv"])
def test_evaluate_does_not_overwrite_unrelated_files(file_name, capsys):
    Path(file_name).write_text("mine")
    assert main(["evaluate", "run", "--dataset=data.npz", "--report=notes.html"]) == 2
    assert (
        f"{file_name} exists" in capsys.readouterr().err and Path(file_name).read_text() == "mine"
    )


def test_manifest_round_trips_and_must_match_model():
    features = np.random.default_rng(0).normal(size=(120, 256)).astype(np.float32)
    labels = NAMES * 40
    model = nbrf_jax.fit(features, labels)
    paths = ["=a.png", "'b.png", 'c,"\r\n.png', "\udce9.png", *map(str, range(116))]
    training_manifest = manifest.TrainingManifest(paths, labels)
    manifest.write_manifest(Path(), training_manifest)
    assert manifest.read_manifest(Path(), model) == training_manifest
    assert b"0,'=a.png," in Path("training.csv").read_bytes()
    manifest.write_manifest(Path(), manifest.TrainingManifest(paths[1:], labels[1:]))
    assert manifest.read_manifest(Path(), model) is None
    Path("training.csv").write_text("file,class\na.png,cat\n")
    assert manifest.read_manifest(Path(), model) is None

    examples, queries = model.stage.read(features), model.stage(features[:5] + features[5:10])
    nearest_rows = neighbors.build_neighbor_index(model, examples, training_manifest).find_nearest(
        model, queries, 3
    )
    np.testing.assert_array_equal(nearest_rows, kernel.nearest(model.weights, queries, 3))


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=30))
def test_risk_coverage_has_one_point_per_distinct_margin(predictions):
    margin, is_correct = (np.array(x) for x in zip(*predictions, strict=True))
    accepted_masks = [margin >= min_margin for min_margin in sorted(set(margin), reverse=True)]
    coverage, risk = metrics.compute_risk_coverage(margin.astype(np.float32), is_correct)
    np.testing.assert_allclose(coverage, [x.mean() for x in accepted_masks])
    np.testing.assert_allclose(risk, [(~is_correct[x]).mean() for x in accepted_masks])
    assert_panels_have_data(figures.plot_risk_coverage(coverage, risk, None))


def test_class_table_matches_scikit_learn():
    labels, best, rejected = np.random.default_rng(0).integers(4, size=(3, 200))
    counts = metrics.compute_confusion_matrix(labels, best, rejected == 0, 4)
    rows = tables.build_class_table(counts, "abcd").rows
    predictions = np.where(rejected == 0, -1, best)
    precision, recall, *_ = precision_recall_fscore_support(
        labels, predictions, labels=range(4), average=None
    )
    expected = [("abcd"[x], f"{precision[x]:.1%}", f"{recall[x]:.1%}") for x in recall.argsort()]
    assert [(row[0], *row[2:4]) for row in rows] == expected


def test_confusion_outputs_are_bounded_and_include_errors():
    counts = 5 * np.eye(1500, 1501, dtype=int)
    counts[1400, 1401] = 3
    names = [f"class {x}" for x in range(1500)]
    figure = figures.plot_confusion_matrix(counts, names)
    tick_labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert len(tick_labels) == figures.MAX_MATRIX_CLASSES and "class 1400" in tick_labels
    assert tables.build_confusion_table(counts, names).rows == [("class 1400", "class 1401", "3")]
    assert len(tables.build_class_table(counts, names).rows) == tables.MAX_TABLE_ROWS
    assert len(figures.save_figure(figure, Path("matrix.png"))) < 500_000
    pixels = np.asarray(Image.open("matrix.png"), int)
    assert (pixels[..., 0] - pixels[..., 2] > 50).any() and max(pixels.shape) < 2000


@given(st.floats(-60, 30), st.floats(0.01, 80))
def test_score_ticks_are_labelled_with_their_scores(low, width):
    ticks = figures.compute_score_ticks(low, low + width)
    assert 2 <= len(ticks) <= 8
    for logit, name in ticks.items():
        assert low - 0.11 <= logit <= low + width + 0.11
        if name.startswith("1 - "):
            logit, name = -logit, name[4:]
        assert float(name) == pytest.approx(to_membership(logit), rel=1e-3, abs=1e-13)


@pytest.mark.parametrize(
    ("known", "cutoff"), [([1.0], 1.0), ([-np.inf], -np.inf), ([0, 9], np.inf)]
)
def test_score_histograms_handle_degenerate_ranges(known, cutoff):
    figure = figures.plot_score_histograms(np.array(known), {}, cutoff)
    assert_panels_have_data(figure)
    assert figures.render_png(figure) and figure.legends[0].get_texts()[0].get_text() == "known"
