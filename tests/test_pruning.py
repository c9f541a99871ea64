"""Pruning a model, through the command and the library."""

import contextlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import STORED_DIRECTORY, assert_identical, make_bar_images, save_bar_dataset

import nbrf_jax
from nbrf_jax import InputError
from nbrf_jax.cli.main import main
from nbrf_jax.cli.progress import ProgressReporter
from nbrf_jax.config.run_config import PruningConfig
from nbrf_jax.model.pruning import prune_weights
from nbrf_jax.training import gradient
from nbrf_jax.training.fit import create_task
from nbrf_jax.training.pruning import create_pruned_plan, create_pruning_task
from nbrf_jax.workflows.job import PruningJob

(IMAGES, LABELS), (TEST_IMAGES, TEST_LABELS) = make_bar_images(), make_bar_images(30, seed=1)
SETTINGS = {"variant": "RF", "backbone": "separable", "scorer": "gaussians", "keep": 0.9}
SETTINGS |= {"hidden": 8, "batch_size": 20, "epochs": 4, "schedule": "cycle", "learning_rate": 0.01}
SETTINGS |= {"validation_share": 0.0, "dropout": 0.0}
PRUNE = ["prune", "wide.safetensors", "--dataset=bars.npz"]


@pytest.fixture(scope="module")
def original_model():
    names = dict(enumerate(["top", "left", "bottom"]))
    return nbrf_jax.fit(IMAGES, LABELS, class_names=names, **SETTINGS).with_keep(0.8)


@pytest.fixture(scope="module")
def run_directory(original_model, tmp_path_factory):
    """Contains the original model, its data, and the interrupted and resumed run `narrow`."""
    directory = tmp_path_factory.mktemp("pruning")
    with contextlib.chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", "")
        save_bar_dataset("bars.npz")
        original_model.save(file := Path("wide.safetensors"))
        before = file.read_bytes()
        with pytest.MonkeyPatch.context() as interrupt_patch:
            interrupt_patch.setattr(ProgressReporter, "should_stop", lambda _: True)
            assert main([*PRUNE, "--out=narrow", "--epochs=6"]) == 130
        assert main([*PRUNE, "--out=narrow", "--resume"]) == 0
        assert file.read_bytes() == before
    return directory


@pytest.fixture
def pruned_model(run_directory, monkeypatch):
    monkeypatch.chdir(run_directory)
    return nbrf_jax.load("narrow")


def create_test_task(model, rows=slice(None), **settings):
    plan = create_pruned_plan(model, 0.5, settings)
    return create_pruning_task(model, plan, model.stage.read(IMAGES[rows]), LABELS[rows])


def get_split_fingerprints(task):
    """Return the fingerprints of the training split and of the calibration split."""
    rows = gradient.get_split(task)
    return [set(task.examples.fingerprints[x].tolist()) for x in (rows.train, rows.calibration)]


def test_prune_command_writes_smaller_model_and_both_metrics(original_model, pruned_model):
    metrics = json.loads(Path("narrow/metrics.json").read_text())
    original, count = (
        metrics["original"],
        pruned_model.network.count_parameters(pruned_model.weights),
    )
    assert original["parameters"] == original_model.network.count_parameters(original_model.weights)
    assert 0.45 < count / original["parameters"] <= 0.5 and metrics["parameters"] == count
    assert metrics["images"] == original["images"] == len(TEST_IMAGES)
    assert (
        metrics["accuracy"]
        == (pruned_model.predict(TEST_IMAGES).best_class == TEST_LABELS).mean()
        > 0.9
    )
    assert (
        original["accuracy"]
        == (original_model.predict(TEST_IMAGES).best_class == TEST_LABELS).mean()
    )
    assert pruned_model.scorer_arrays["centre"].shape == (3, pruned_model.plan.widths[-1])
    assert pruned_model.class_names == original_model.class_names
    assert all(Path("narrow", x).exists() for x in ("report.html", "feature_maps.png"))


def test_prune_recalibrates_to_same_acceptance_rate(original_model, pruned_model):
    is_held_out = np.isin(
        original_model.stage.read(IMAGES).fingerprints, original_model.held_out_fingerprints
    )
    scores = np.sort(pruned_model.predict_raw(pruned_model.stage(IMAGES[is_held_out])).logit)
    assert pruned_model.keep == 0.8 and pruned_model.cutoff != original_model.cutoff
    assert_identical(np.sort(pruned_model.calibration.logit), scores)


def test_resumed_command_matches_library_and_extra_images_are_ignored(original_model, pruned_model):
    images, labels = np.concatenate([IMAGES, TEST_IMAGES]), np.concatenate([LABELS, TEST_LABELS])
    library_model = nbrf_jax.prune(original_model, images, labels, epochs=6)
    assert_identical(
        (library_model.weights, library_model.cutoff), (pruned_model.weights, pruned_model.cutoff)
    )
    assert_identical(library_model.training_fingerprints, original_model.training_fingerprints)


def test_fine_tuning_starts_from_most_important_filters(original_model):
    task = create_test_task(original_model, epochs=6)
    start = gradient.prepare_run(task).progress.state.weights
    assert_identical(start, prune_weights(original_model.weights, task.plan.widths))


def test_calibration_images_stay_held_out_in_any_order(original_model, pruned_model):
    train_set, calibration_set = get_split_fingerprints(create_task(IMAGES, LABELS, **SETTINGS))
    assert calibration_set and not train_set & calibration_set
    for model in (original_model, pruned_model):
        assert get_split_fingerprints(create_test_task(model, slice(None, None, -1))) == [
            train_set,
            calibration_set,
        ]
        subset = get_split_fingerprints(create_test_task(model, slice(5, None)))
        assert subset[0] <= train_set and subset[1] <= calibration_set


def test_old_format_calibration_split_is_reconstructed_and_verified(original_model):
    margin_rule = replace(
        original_model.rejection_rule, max_error=0.5, confidence=0.5, min_margin=1000.0
    )
    old = replace(
        original_model, held_out_fingerprints=np.zeros(0, "<u8"), rejection_rule=margin_rule
    )
    assert get_split_fingerprints(create_test_task(old)) == get_split_fingerprints(
        create_test_task(original_model)
    )
    with pytest.raises(InputError, match="in their original order"):
        create_test_task(old, slice(None, None, -1))


def test_format_2_fingerprints_may_include_omitted_classes(original_model):
    examples = original_model.stage.read(np.concatenate([IMAGES, TEST_IMAGES]))
    old = replace(original_model, training_fingerprints=np.unique(examples.fingerprints))
    classes = np.append(LABELS, [-1] * len(TEST_IMAGES))
    task = create_pruning_task(old, create_pruned_plan(old, 0.5, {}), examples, classes)
    assert get_split_fingerprints(task) == get_split_fingerprints(create_test_task(original_model))


def test_sampled_test_split_is_preserved(original_model, tmp_path):
    replace(original_model, pooled=True).save("pooled")
    order = np.random.default_rng(0).permutation(150)
    images, labels = (
        np.concatenate([IMAGES, TEST_IMAGES])[order],
        np.append(LABELS, TEST_LABELS)[order],
    )
    np.savez("all.npz", images=images, labels=labels)
    task, test = PruningJob(PruningConfig(dataset="all.npz", pruned_from="pooled")).load_data()
    assert_identical(np.sort(order[task.examples.rows]), np.arange(120))
    assert_identical(np.sort(order[test.known.rows]), np.arange(120, 150))


def test_pruned_model_works_with_other_commands(pruned_model, tmp_path, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["info", "narrow"]) == 0
    assert f"pruning: {' '.join(map(str, pruned_model.plan.widths))}" in capsys.readouterr().out
    assert main(["evaluate", "narrow", "--dataset=bars.npz", "--json"]) == 0
    accuracy = json.loads(Path("narrow/metrics.json").read_text())["accuracy"]
    assert json.loads(capsys.readouterr().out)["accuracy"] == accuracy
    assert main(["export", "narrow", f"--out={tmp_path}/model.onnx"]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    scores = session.run(None, {"input": TEST_IMAGES[..., None]})[1]
    np.testing.assert_allclose(scores, pruned_model.predict(TEST_IMAGES).score, atol=1e-3)
    added = create_task(255 - IMAGES, LABELS, shares=pruned_model, **SETTINGS)
    assert added.create_network().widths == pruned_model.plan.widths


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*PRUNE, "--share=1"], "between 0 and 1"),
        ([*PRUNE, "--share=0.999"], "must be at most"),
        ([*PRUNE, "--dataset=sample"], "shape"),
        ([*PRUNE, "--dataset=other.npz"], "only 0 of the model's 120"),
        ([*PRUNE, "--dataset=untested.npz"], "none can test the result"),
        ([*PRUNE, "--out=."], "not empty"),
        ([*PRUNE, "--out=narrow", "--resume"], "does not prune this model"),
        (["prune", "narrow", PRUNE[2], "--out=narrow", "--resume"], "does not prune this model"),
        (
            ["prune", f"{STORED_DIRECTORY}/model-2-domains.safetensors", PRUNE[2]],
            "share their filters",
        ),
        (
            ["prune", f"{STORED_DIRECTORY}/model-1-NBRF-PI.safetensors", PRUNE[2]],
            "cannot be pruned",
        ),
        (["prune", f"{STORED_DIRECTORY}/model-3-NBRF-K.safetensors", PRUNE[2]], "cannot be pruned"),
        (["train", "--out=narrow", "--resume"], "belongs to a pruning run"),
    ],
)
def test_invalid_prune_command_fails_without_writing_files(
    run_directory, arguments, message, capsys
):
    shutil.copytree(run_directory, ".", dirs_exist_ok=True)
    np.savez("other.npz", images=255 - IMAGES, labels=LABELS)
    np.savez("untested.npz", images=IMAGES, labels=LABELS)
    before = {x: x.read_bytes() for x in Path().rglob("*") if x.is_file()}
    assert main([arguments[0], "--out=new", *arguments[1:]]) == 2
    assert message in capsys.readouterr().err
    assert {x: x.read_bytes() for x in Path().rglob("*") if x.is_file()} == before


def test_prune_rejects_unknown_settings_and_missing_outliers(original_model):
    with pytest.raises(InputError, match="no setting 'seed'"):
        nbrf_jax.prune(original_model, IMAGES, LABELS, seed=1)
    replace(original_model, training=original_model.training | {"own_noise": True}).save(
        "with-outliers"
    )
    with pytest.raises(InputError, match="pass them again"):
        nbrf_jax.prune(nbrf_jax.load("with-outliers"), IMAGES, LABELS)
