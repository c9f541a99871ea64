"""Incremental updates, through `Model.add` and the `add` command."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    STORED_DIRECTORY,
    assert_close,
    assert_identical,
    capture_figures,
    make_bar_images,
    save_image_directory,
)

import nbrf_jax
from nbrf_jax import InputError
from nbrf_jax.cli.main import main
from nbrf_jax.heads import kernel
from nbrf_jax.reporting.neighbors import index_stored_examples
from nbrf_jax.workflows.sort import sanitize_class_name


def sample_features(classes, seed=0, count=20):
    indices = np.repeat(classes, count)
    return np.random.default_rng([seed, *classes]).normal(np.eye(8)[indices], 0.1), indices


OLD, NEW, QUERIES = (
    sample_features([0, 1])[0],
    sample_features([1, 2], 1)[0],
    sample_features([0, 1, 2], 2, 1)[0],
)
BINARY_LABELS = np.repeat([0, 1], 20)


def expand_labels(pair):
    return np.array(pair)[BINARY_LABELS]


@pytest.fixture(scope="module")
def model():
    return nbrf_jax.fit(OLD, expand_labels(["cat", "dog"]))


@pytest.mark.parametrize("scorer", ["fields", "gaussians"])
def test_add_matches_training_from_scratch(scorer):
    old_labels, new_labels = expand_labels(["cat", "dog"]), expand_labels(["dog", "ant"])
    nbrf_jax.fit(OLD, old_labels, scorer=scorer).save("old")
    old = nbrf_jax.load("old")
    before = old.scores(QUERIES)
    old.add(NEW, new_labels).save("new")
    added = nbrf_jax.load("new")
    from_scratch = nbrf_jax.fit(np.r_[OLD, NEW], np.r_[old_labels, new_labels], scorer=scorer)
    assert added.predict(QUERIES).best_class.tolist() == ["cat", "dog", "ant"]
    assert_close(added.scores(QUERIES), from_scratch.scores(QUERIES), 1e-3)
    assert_close(added.calibration.logit, from_scratch.calibration.logit, 1e-3)
    assert added.threshold == pytest.approx(from_scratch.threshold, abs=1e-3)
    assert added.training["class_counts"] == [20, 20, 40]
    assert_identical(
        added.training_fingerprints,
        np.unique(old.preprocessing.compute_fingerprints(np.r_[OLD, NEW])),
    )
    assert_identical(old.scores(QUERIES), before)


@pytest.mark.parametrize(
    ("old", "old_names", "new", "new_names", "expected_labels", "names"),
    [
        ([3, 7], None, [7, 5], None, [3, 7, 5], "3 5 7"),
        ([3, 7], None, ["7", "10"], None, [3, 7, 10], "3 7 10"),
        ([3, 7], None, ["07", "ant"], None, [3, 7, 8], "3 7 ant"),
        ([0, 1], {0: "cat", 1: "dog"}, ["dog ", "ant"], None, [0, 1, 2], "cat dog ant"),
        ([0, 1], {0: "cat", 1: "dog"}, [1, 4], None, [0, 1, 4], "cat dog 4"),
        ([0, 1], {0: "cat", 1: "dog"}, [0, 1], {0: "dog", 1: "ant"}, [0, 1, 2], "cat dog ant"),
        (["cat", "dog"], None, [0, 1], {0: "dog", 1: "ant"}, ["cat", "dog", "ant"], "ant cat dog"),
        (["3", "7"], None, [7, 5], None, ["3", "7", "5"], "3 5 7"),
        ([False, True], None, [1, 2], None, [0, 1, 2], "False True 2"),
    ],
)
def test_add_matches_classes_by_name_and_keeps_label_values(
    old, old_names, new, new_names, expected_labels, names
):
    model = nbrf_jax.fit(OLD, expand_labels(old), class_names=old_names)
    added = model.add(NEW, expand_labels(new), class_names=new_names)
    assert added.predict(QUERIES).best_class.tolist() == expected_labels
    assert added.class_names == tuple(names.split())


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (NEW, BINARY_LABELS, "label the examples by name"),
        (NEW, expand_labels(["Dog", "ant"]), "differ only in case"),
        (NEW[:, :5], expand_labels(["dog", "ant"]), "rows of 8 features"),
        (NEW, ["ant"], "40 examples need 40 labels"),
        ([], [], "at least 1 example"),
        (OLD[:3], ["cat", "ant", "cat"], "example 1 is labelled 'ant', but .* stores it as 'cat'"),
    ],
)
def test_add_rejects_ambiguous_input(model, images, labels, message):
    with pytest.raises(InputError, match=message):
        model.add(images, labels)


def test_add_skips_known_examples_and_groups_duplicates(model):
    labels = expand_labels(["dog", "ant"])
    once = model.add(NEW, labels)
    assert once.add(NEW, labels) is once
    both = model.add(np.r_[OLD, NEW], np.r_[expand_labels(["cat", "dog"]), labels])
    assert_identical(both.scores(QUERIES), once.scores(QUERIES))
    for with_duplicates in (
        model.add(np.r_[NEW, NEW[:9]], np.r_[labels, labels[:9]]),
        once.add(NEW[:9] + 1e-4, labels[:9]),
    ):
        assert len(with_duplicates.calibration.logit) == 80
        assert_close(
            *(x.compute_activations(x.stage(QUERIES)).outputs for x in (with_duplicates, once)),
            0.02,
        )


def test_add_splits_weight_between_near_duplicate_images():
    images = np.random.default_rng(0).integers(0, 240, (36, 4, 4, 3), np.uint8)
    images, labels = images.repeat(7, 1).repeat(7, 2), np.arange(36) % 2
    tiny = {"backbone": "dinov2-small", "weights": str(STORED_DIRECTORY / "tiny-dinov2")}
    model = nbrf_jax.fit(images[:24], labels[:24], **tiny)
    added = model.add(np.r_[images[:4] + 1, images[24:]], np.r_[labels[:4], labels[24:]])
    assert (
        np.asarray(added.weights.sample_weights).tolist()
        == [0.5] * 4 + [1] * 20 + [0.5] * 4 + [1] * 12
    )


def test_add_reapplies_rejection_rule(model):
    def add(model):
        return model.add(NEW, expand_labels(["dog", "ant"]))

    assert add(model.with_threshold(0.3)).threshold == pytest.approx(0.3)
    kept = add(model.with_keep(0.8))
    assert kept.keep == 0.8 and kept.cutoff == add(model).with_keep(0.8).cutoff
    bounded = model.with_max_error(0.2, 0.9)
    assert add(bounded).rejection_rule == add(model).with_max_error(0.2, 0.9).rejection_rule
    with pytest.raises(InputError, match="cannot be met with these examples"):
        bounded.add(sample_features([0, 1], 4)[0], expand_labels(["dog", "cat"]))


def test_add_updates_model_with_merged_rows(monkeypatch):
    for function, index in ((kernel.fit, 3), (kernel.add, 1)):
        defaults = function.__defaults__
        assert defaults[index] == kernel.MAX_ROWS
        monkeypatch.setattr(
            function, "__defaults__", (*defaults[:index], 80, *defaults[index + 1 :])
        )
    added = nbrf_jax.fit(*sample_features([0, 1], count=100)).add(*sample_features([2], count=100))
    assert len(added.weights.rows) <= 80 and added.training["class_counts"] == [100] * 3
    assert added.predict(QUERIES).best_class.tolist() == [0, 1, 2]
    assert added.calibration.is_correct.all() and len(added.calibration.logit) == 20


IMAGES, LABELS = make_bar_images(90)
NAMES = np.array(["top", "left", "bottom"])[LABELS]


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("loop")
    save_image_directory(root / "data", IMAGES[LABELS < 2], NAMES[LABELS < 2])
    flags = ["--variant=NBRF-K", "--backbone=none", f"--out={root / 'run'}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(root / "cache"))
        assert main(["train", f"--dataset={root / 'data'}", *flags]) == 0
    return root


@pytest.fixture
def run(trained_directory):
    shutil.copytree(trained_directory / "run", "run")
    save_image_directory("new", IMAGES[LABELS == 2], NAMES[LABELS == 2])
    return Path("run")


def get_class_counts(path):
    model = nbrf_jax.load(path)
    return dict(zip(model.class_names, model.training["class_counts"], strict=True))


def test_sort_rename_add_and_explain_workflow(run, trained_directory, capsys):
    old = {path: path.read_bytes() for path in run.iterdir()}
    shutil.copy(next((trained_directory / "data/top").iterdir()), "new/known.png")
    for _ in range(2):
        assert main(["predict", "run", "new", "--sort", "new/sorted"]) == 0
        assert capsys.readouterr().out.count("\n") == 1 + 31
    assert Path("new/sorted/top/known.png").is_file()
    assert main(["add", "run", "new/sorted/unknown/group-01"]) == 2
    assert "rename the directory" in capsys.readouterr().err
    Path("new/sorted/unknown/group-01").rename("new/sorted/unknown/bottom")
    assert main(["add", "run", "new/sorted/unknown/bottom"]) == 0
    assert "New classes: bottom (30)" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in run.iterdir()} == old
    assert get_class_counts("run-added") == {"bottom": 30, "left": 24, "top": 24}
    training_rows = list(csv.DictReader(Path("run-added/training.csv").read_text().splitlines()))
    assert len(training_rows) == 78 and all(
        Path(x["path"]).parent.name == x["label"] for x in training_rows
    )

    def explain(directory):
        with capture_figures() as figures:
            assert main(["predict", "run-added", "new/bottom/3.png", "--explain", directory]) == 0
        return figures[0]

    first_panel, *others = explain("first").axes[3:]
    assert first_panel.get_title() == "nearest 1: bottom\n3.png" and len(others) == 4
    assert_close(
        np.asarray(first_panel.images[0].get_array())[..., 0], IMAGES[LABELS == 2][3] / 255
    )
    Image.fromarray(255 - IMAGES[0]).save("new/sorted/unknown/bottom/3.png")
    assert not explain("replaced").axes[3].images
    Path("run-added/training.csv").unlink()
    assert explain("unlisted").get_suptitle().count("bottom (training row") == 3


def test_add_command_chooses_unused_output_path(run, capsys):
    assert main(["add", "run", "new", "--out", "one.safetensors"]) == 0
    assert Path("one.safetensors").is_file()
    for out in ("one.safetensors", "run", "run/model.safetensors"):
        assert main(["add", "run", "new", "--out", out]) == 2
    assert main(["add", "one.safetensors", "new"]) == 2
    assert "already contains all" in capsys.readouterr().err
    assert main(["add", "run", "new"]) == main(["add", "run/model.safetensors", "new"]) == 0
    assert [x.name for x in sorted(Path().glob("*-added*"))] == ["run-added", "run-added-2"]
    capsys.readouterr()
    assert main(["info", "run-added", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"] is None


def test_add_command_excludes_test_split(run, capsys):
    images = IMAGES[LABELS == 2]
    save_image_directory("set/train", images[:20], ["bottom"] * 20)
    save_image_directory("set/test", images[20:], ["bottom"] * 10)
    assert main(["add", "run", "set"]) == 0 and get_class_counts("run-added")["bottom"] == 20
    capsys.readouterr()
    assert main(["evaluate", "run-added", "--dataset=set", "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["images"], metrics["accuracy"]) == (10, 1)


@pytest.mark.parametrize("name", ["images", "New folder (2)", "unsorted", "batch_3", "2024-05-01"])
def test_add_command_rejects_generic_directory_name(run, capsys, name):
    Path("new/bottom").rename(name)
    assert main(["add", "run", name]) == 2 and "rename the directory" in capsys.readouterr().err


def test_add_command_matches_sanitized_class_name(run):
    nbrf_jax.load(run).add(IMAGES[2:30:3], ["a/b"] * 10).save("model.safetensors")
    Path("new/bottom").rename(Path("new", sanitize_class_name("a/b")))
    assert main(["add", "model.safetensors", "new"]) == 0
    assert get_class_counts("model-added") == {"a/b": 30, "left": 24, "top": 24}


def test_add_command_rejects_model_without_stored_features(capsys):
    assert main(["add", str(STORED_DIRECTORY / "model-1-NBRF-PI.safetensors"), "sample"]) == 2
    assert "with variant NBRF-K" in capsys.readouterr().err


def test_neighbor_index_matches_kernel_distance(model):
    inputs = model.stage(QUERIES)
    nearest = index_stored_examples(model, None).find_nearest(model, inputs, 3)
    assert_identical(nearest, kernel.nearest(model.weights, inputs, 3))
    assert_identical(
        model.stored_examples.labels, BINARY_LABELS[model.stored_examples.training_indices]
    )
    assert model.compute_activations(inputs).hidden is None
    assert nbrf_jax.load(STORED_DIRECTORY / "model-1-NBRF-PI.safetensors").stored_examples is None
