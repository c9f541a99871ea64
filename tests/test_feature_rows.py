"""End-to-end tests on precomputed features: NBRF-K, calibration, duplicates and tables."""

import csv
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_identical

import nbrf_jax
from nbrf_jax import heads
from nbrf_jax.cli.main import main
from nbrf_jax.data.splits import split_stratified
from nbrf_jax.model.export import export_stablehlo

GRADIENT_SETTINGS = {"hidden": 8, "batch_size": 20, "epochs": 15, "learning_rate": 0.02}


def make_blobs(count, seed, class_count=4):
    labels = np.arange(count) % class_count
    return np.random.default_rng(seed).normal(6 * np.eye(class_count, 8)[labels]), labels


FEATURES, LABELS = make_blobs(200, 0)
TEST_FEATURES, TEST_LABELS = make_blobs(2000, 99)
OOD_FEATURES = np.random.default_rng(1).normal(6 * np.eye(8)[7], size=(200, 8))


def compute_acceptance_rate(model, rows=TEST_FEATURES):
    return 1 - model.predict(rows).unknown.mean()


def test_public_heads_reproduce_default_model():
    model = nbrf_jax.fit(FEATURES, LABELS)
    predictions, inputs = model.predict(TEST_FEATURES), model.stage(TEST_FEATURES)
    fields, leave_one_out = heads.kernel.fit(jax.random.key(0), model.stage(FEATURES), LABELS, 4)
    logits = np.max(heads.kernel.score(fields, inputs), 1)
    assert model.plan.variant.name == "NBRF-K" and len(model.calibration.logit) == 200
    assert_close(predictions.score, np.asarray(jax.nn.sigmoid(logits)), 1e-4)
    assert model.cutoff == heads.calibrate(np.max(leave_one_out.scores, 1), 0.95).value
    assert_close(
        export_stablehlo(model).call(TEST_FEATURES.astype("f"))["score"], predictions.score, 1e-3
    )
    model.save("model")
    assert_identical(nbrf_jax.load("model").predict(TEST_FEATURES), predictions)


def test_acceptance_rate_is_invariant_to_duplicates():
    datasets = [make_blobs(200, seed) for seed in range(8)]
    baseline = [compute_acceptance_rate(nbrf_jax.fit(*x)) for x in datasets]
    tripled = [
        compute_acceptance_rate(nbrf_jax.fit(x.repeat(3, 0), y.repeat(3))) for x, y in datasets
    ]
    assert min(baseline) >= 0.91 and 0.94 <= np.mean(baseline) <= 0.97
    assert np.mean(tripled) == pytest.approx(np.mean(baseline), abs=0.01)


def test_calibration_split_excludes_duplicates_of_training_examples():
    model = nbrf_jax.fit(
        FEATURES.repeat(3, 0), LABELS.repeat(3), calibration_share=0.3, **GRADIENT_SETTINGS
    )
    assert len(model.calibration.logit) == 60 and compute_acceptance_rate(model) > 0.88


@pytest.mark.parametrize("settings", [{}, GRADIENT_SETTINGS], ids=["NBRF-K", "NBRF-PF"])
def test_model_rejects_distant_inputs_and_is_scale_invariant(settings):
    model, units = nbrf_jax.fit(FEATURES, LABELS, **settings), np.geomspace(1e-3, 1e5, 8)
    assert (
        compute_acceptance_rate(model, 1000 * TEST_FEATURES)
        == compute_acceptance_rate(model, np.where(np.arange(8) == 5, 9999, TEST_FEATURES))
        == 0
    )
    scaled = nbrf_jax.fit(FEATURES * units, LABELS, **settings).predict(TEST_FEATURES * units)
    assert np.mean(scaled.best_class == TEST_LABELS) > 0.99
    assert_close(scaled.score, model.predict(TEST_FEATURES).score, 0.02)


@pytest.mark.parametrize("settings", [{}, GRADIENT_SETTINGS], ids=["NBRF-K", "NBRF-PF"])
def test_tiny_class_is_reported_and_excluded_from_calibration(settings):
    rare_features = np.random.default_rng(2).normal(0, 4, (2, 8))
    model = nbrf_jax.fit(np.r_[FEATURES, rare_features], np.r_[LABELS, 9, 9], **settings)
    assert (
        model.training["uncalibrated"] == [4] and compute_acceptance_rate(model, OOD_FEATURES) < 0.1
    )


def test_training_outliers_lower_their_acceptance_rate():
    near_ood = TEST_FEATURES[::4] + 3 * np.eye(8)[6]
    baseline, with_outliers = (
        nbrf_jax.fit(FEATURES, LABELS, noise=x) for x in (None, near_ood[:100])
    )
    assert (
        compute_acceptance_rate(with_outliers, near_ood[100:])
        < compute_acceptance_rate(baseline, near_ood[100:]) - 0.05
    )


@given(st.integers(0, 10**6))
def test_split_stratified_keeps_groups_intact_and_retains_every_class(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 30, 60)
    labels = np.where(rng.random(60) < 0.1, rng.integers(0, 5, 60), groups % 4)
    retained, held_out = split_stratified(labels, 0.3, rng, groups)
    assert sorted([*retained, *held_out]) == list(range(60)) and len(held_out)
    assert not set(groups[retained]) & set(groups[held_out]) and set(labels[retained]) == set(
        labels
    )


@pytest.fixture
def table(isolated_environment):
    frame = pd.DataFrame(FEATURES, columns=list("abcdefgh"))
    frame = frame.assign(species=np.array(["ant", "bee", "cow", "doe"])[LABELS], site=LABELS % 2)
    frame.assign(site=frame.site.map({0: "north", 1: "south"})).to_csv("set.csv", index=False)
    return frame


def test_dry_run_describes_table_and_writes_nothing(table, capsys):
    flags = ["--dataset=set.csv", "--label-column=site", "--drop-columns", "species", "h"]
    assert main(["train", *flags, "--dry-run", "--variant=NBRF-K", "--max-steps=3"]) == 0
    output = capsys.readouterr().out
    for line in (
        "Label column: site\nFeatures: a, b, c, d, e, f, g\nClasses: north (80), south (80)",
        "Split: 160 training and 40 test examples",
        "Plan: NBRF-K on 7 features",
        "closed form: max_steps",
    ):
        assert line in output
    assert not Path("runs").exists()


def test_commands_match_table_columns_by_name(table, capsys):
    data = ["--dataset=set.csv", "--label-column=species"]
    assert main(["train", *data, "--known", "ant", "bee", "cow", "--out=run"]) == 0
    assert "Counted as unseen: doe (50)" in capsys.readouterr().out
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["images"], metrics["foreign"]["unseen"]["images"]) == (30, 50)
    assert main(["evaluate", "run", *data, "--json", "--compare"]) == 0
    evaluation = json.loads(capsys.readouterr().out)
    assert (
        evaluation["foreign"] == metrics["foreign"]
        and len(evaluation["comparison"]["detectors"]) == 4
    )
    assert main(["train", "--config=run/config.toml", "--out=again"]) == 0
    assert_identical(nbrf_jax.load("again").weights, nbrf_jax.load("run").weights)

    table[table.columns[::-1]].to_csv("reversed.csv", index=False)
    capsys.readouterr()
    assert main(["predict", "run", "reversed.csv"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    scores = np.array([float(row["score"]) for row in rows])
    assert_close(scores, nbrf_jax.load("run").predict(FEATURES).score, 1e-3)
    assert [row["label"] == "unknown" for row in rows] == list(scores <= metrics["threshold"])


def test_duplicates_of_training_examples_are_reported_and_excluded(capsys):
    test, test_labels = (
        np.r_[TEST_FEATURES[:40], FEATURES[:7] + 1e-4],
        np.r_[TEST_LABELS[:40], LABELS[:7]],
    )
    np.savez("set.npz", x_train=FEATURES, y_train=LABELS, x_test=test, y_test=test_labels)
    for command in (["train", "--out=run"], ["evaluate", "run"]):
        assert main([*command, "--dataset=set.npz"]) == 0
        output = capsys.readouterr().out
        assert "on 40 test images" in output and "Excluded: 7 more test images" in output


def test_evaluate_rejects_classes_that_differ_only_in_case(capsys):
    nbrf_jax.fit(FEATURES, np.array(["Cat", "dog", "A", "a"])[LABELS]).save("model")
    np.savez(
        "new.npz", features=TEST_FEATURES, labels=np.array(["cat", "dog", "A", "a"])[TEST_LABELS]
    )
    assert main(["evaluate", "model", "--dataset=new.npz"]) == 2
    assert "'Cat'" in capsys.readouterr().err
