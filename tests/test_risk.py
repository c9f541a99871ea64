"""Risk control: the selective error rate, the OOD acceptance rate and calibrated probabilities."""

import csv
import json

import numpy as np
import pytest
from scipy import optimize, special, stats
from support import STORED_DIRECTORY, assert_close, assert_identical

import nbrf_jax
from nbrf_jax import InputError
from nbrf_jax.cli.main import main
from nbrf_jax.model import risk
from nbrf_jax.model.export import export_stablehlo


def make_overlapping_classes(count, seed):
    labels = np.arange(count) % 3
    return np.random.default_rng(seed).normal(2.2 * np.eye(3, 4)[labels]).astype("f"), labels


TEST_INPUTS, TEST_LABELS = make_overlapping_classes(6000, 99)
OOD_INPUTS = np.random.default_rng(1).normal([0, 0, 0, 3], size=(2400, 4))


@pytest.fixture(scope="module")
def model():
    return nbrf_jax.fit(*make_overlapping_classes(900, 0))


def compute_selective_risk(predictions):
    return np.mean((predictions.best_class != TEST_LABELS)[~predictions.unknown])


@pytest.mark.parametrize(
    ("count", "base_error"), [(150, 0.0), (600, 0.0), (3000, 0.01), (600, 0.051)]
)
def test_margin_search_violates_error_bound_within_confidence(count, base_error):
    # A margin m from 0 to 1 is an error with probability base_error + 0.5 (1 - m)^4.
    violations, coverages = [], []
    for rng in map(np.random.default_rng, range(200)):
        margins = rng.random(count)
        is_correct = rng.random(count) > base_error + 0.5 * (1 - margins) ** 4
        if (min_margin := risk._search_margin(margins, is_correct, 0.05, 0.9)) is not None:
            coverages.append(coverage := 1 - max(min_margin, 0))
            violations.append(base_error + 0.1 * coverage**4 > 0.05)
    assert sum(violations) <= 20
    assert base_error > 0.05 or sum(coverages) / 200 > 0.4


@pytest.mark.parametrize(("error_count", "count"), [(0, 113), (0, 114), (2, 260), (2, 280)])
def test_margin_search_matches_exact_binomial_test(error_count, count):
    # The errors have the lowest margins, so only the test of accepting everything includes them.
    margins = np.arange(float(count))
    is_correct = margins >= error_count
    is_certified = risk._search_margin(margins, is_correct, 0.02, 0.9) == -np.inf
    assert is_certified == (stats.binom.cdf(error_count, count, 0.02) <= 0.1)


def test_infeasible_max_error_reports_supported_bound():
    margins, is_correct = np.arange(60.0), np.ones(60, bool)
    with pytest.raises(InputError, match=r"support max_error 0.038, .* at least 114 correct"):
        risk.calibrate_min_margin(margins, is_correct, 0.02, 0.9)
    assert risk.calibrate_min_margin(margins, is_correct, 0.038, 0.9) == -np.inf
    with pytest.raises(InputError, match="train it with `max_error`"):
        nbrf_jax.load(STORED_DIRECTORY / "model-1-NBRF-PI.safetensors").with_max_error(0.1)


def test_max_error_holds_and_scores_agree_with_rejections(model):
    bounded_model = model.with_max_error(0.04)
    bounded_model.save("model")
    predictions = nbrf_jax.load("model").predict(TEST_INPUTS)
    assert (
        compute_selective_risk(predictions)
        < 0.04
        < compute_selective_risk(model.predict(TEST_INPUTS))
        and predictions.unknown.mean() < 0.55
    )
    assert_identical(predictions.unknown, predictions.score <= bounded_model.threshold)
    assert_close(bounded_model.scores(TEST_INPUTS).max(1), predictions.score)
    assert (predictions.unknown >= model.predict(TEST_INPUTS).unknown).all()
    assert (
        np.mean(export_stablehlo(bounded_model).call(TEST_INPUTS)["unknown"] == predictions.unknown)
        > 0.999
    )
    assert compute_selective_risk(bounded_model.with_threshold(0).predict(TEST_INPUTS)) < 0.04
    assert (
        nbrf_jax.fit(*make_overlapping_classes(900, 0), max_error=0.04).rejection_rule
        == bounded_model.rejection_rule
    )


def test_max_foreign_sets_ood_acceptance_rate(model):
    strict_model = model.with_max_foreign(0.1, OOD_INPUTS[:400])
    assert 1 - strict_model.predict(OOD_INPUTS[400:]).unknown.mean() == pytest.approx(0.1, abs=0.03)
    with pytest.raises(InputError, match=r"at least 0\.0952 for 20 OOD examples"):
        model.with_max_foreign(0.01, OOD_INPUTS[:20])


def test_temperature_minimizes_log_loss():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (2000, 4))
    labels = (logits / 2.5 + rng.gumbel(size=logits.shape)).argmax(1)
    best = optimize.minimize_scalar(
        lambda t: -special.log_softmax(logits / t, 1)[range(2000), labels].mean(), bounds=(0.1, 9)
    )
    assert risk.fit_temperature(logits, labels) == pytest.approx(best.x, rel=0.03)
    assert risk.fit_temperature(logits[:20], logits[:20].argmax(1)) > 0.05


def test_probabilities_are_calibrated(model):
    probabilities = model.probabilities(TEST_INPUTS)
    is_correct, confidences = probabilities.argmax(1) == TEST_LABELS, probabilities.max(1)
    for rows in np.array_split(np.argsort(confidences), 4):
        assert is_correct[rows].mean() == pytest.approx(confidences[rows].mean(), abs=0.05)


def test_cli_risk_flags_match_python_api(model, capsys):
    model.save("model")
    np.savez("new.npz", features=TEST_INPUTS, labels=TEST_LABELS)
    np.save("foreign.npy", OOD_INPUTS)
    evaluate = ["evaluate", "model", "--dataset=new.npz", "--json"]
    assert main([*evaluate, "--keep=0.99", "--max-error=0.04", "--save=careful"]) == 0
    expected = model.with_keep(0.99).with_max_error(0.04).predict(TEST_INPUTS)
    assert json.loads(capsys.readouterr().out)["error_among_accepted"] == compute_selective_risk(
        expected
    )
    assert_identical(nbrf_jax.load("careful").predict(TEST_INPUTS), expected)

    assert main(["predict", "model", "new.npz", "--keep=0.99", "--max-error=0.04", "--top=2"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [row["label"] == "unknown" for row in rows] == expected.unknown.tolist()
    assert all(row["class_1"] == row["best_class"] != row["class_2"] for row in rows)
    second = np.sort(model.probabilities(TEST_INPUTS))[:, -2]
    assert_close(np.array([float(row["probability_2"]) for row in rows]), second, 1e-3)

    assert main([*evaluate, "--foreign", "foreign.npy", "--max-foreign=0.2"]) == 0
    rejected = json.loads(capsys.readouterr().out)["foreign"]["foreign"]["rejected"]
    assert rejected == pytest.approx(0.8, abs=0.002)
