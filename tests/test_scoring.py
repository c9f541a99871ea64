"""OOD metrics, baseline detectors and threshold calibration."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import covariance, neighbors
from sklearn import metrics as reference

from nbrf_jax.evaluation import baselines, metrics
from nbrf_jax.heads import calibrate
from nbrf_jax.model import thresholds

# Few values, so that ties are common.
score_arrays = st.lists(st.integers(-6, 6), min_size=1, max_size=60).map(
    lambda x: np.array(x, float)
)


@given(score_arrays, score_arrays)
def test_ood_metrics_match_scikit_learn(known, ood):
    all_scores, is_known = np.r_[known, ood], np.r_[np.ones(len(known)), np.zeros(len(ood))]
    assert metrics.compute_auroc(known, ood) == pytest.approx(
        reference.roc_auc_score(is_known, all_scores)
    )
    assert metrics.compute_aupr(known, ood) == pytest.approx(
        reference.average_precision_score(1 - is_known, -all_scores)
    )
    results = metrics.compute_ood_metrics(known, np.ones(len(known), bool), ood)
    for key, targets, sign in [
        ("foreign_accepted_at_95", is_known, 1),
        ("known_rejected_at_95", 1 - is_known, -1),
    ]:
        fpr, tpr, _ = reference.roc_curve(targets, sign * all_scores, drop_intermediate=False)
        assert results[key] == pytest.approx(fpr[np.argmax(tpr >= 0.95)])


@given(score_arrays, score_arrays, st.integers(0, 1000))
def test_oscr_equals_area_under_its_curve(known, ood, seed):
    correct = np.random.default_rng(seed).random(len(known)) < 0.7
    cutoffs = np.arange(7, -8, -1)
    true_positive_rate = [((known >= cutoff) & correct).mean() for cutoff in cutoffs]
    false_positive_rate = [(ood >= cutoff).mean() for cutoff in cutoffs]
    assert metrics.compute_oscr(known, correct, ood) == pytest.approx(
        reference.auc(false_positive_rate, true_positive_rate)
    )


def test_confusion_matrix_has_rejection_column():
    labels, best, draw = np.random.default_rng(0).integers(0, 4, (3, 200))
    expected = reference.confusion_matrix(labels, np.where(draw == 0, 4, best))[:4]
    np.testing.assert_array_equal(
        metrics.compute_confusion_matrix(labels, best, draw == 0, 4), expected
    )


def test_search_threshold_minimizes_errors():
    memberships = [0.65, 0.68, 0.75, 0.85, 0.99]
    threshold = thresholds.search_threshold(
        np.array(list(map(thresholds.to_logit, memberships))),
        np.zeros(5),
        np.array([-1, -1, 0, 0, 0]),
    )
    assert threshold == 0.7


@given(st.integers(2, 80), st.sampled_from([0.5, 0.8, 0.9, 0.95, 0.99]))
def test_calibration_meets_guaranteed_acceptance_rate(count, keep):
    # Leaving each of count + 1 exchangeable scores out in turn gives the exact probability.
    values = np.random.default_rng(count).normal(size=count + 1).astype(np.float32)
    cutoffs = [calibrate(np.delete(values, i), keep) for i in range(count + 1)]
    true_positive_rate = np.mean(
        [value > x.value for value, x in zip(values, cutoffs, strict=True)]
    )
    if (1 - keep) * (count + 1) >= 2:
        assert true_positive_rate == pytest.approx(cutoffs[0].guaranteed_keep)
        assert keep - 1e-9 <= true_positive_rate <= 1 - 0.75 * (1 - keep - 1 / (count + 1))
    else:
        assert (
            true_positive_rate + 1e-9
            >= cutoffs[0].guaranteed_keep
            == pytest.approx(1 - 2 / (count + 1))
        )


@pytest.mark.parametrize("count", [12, 20, 48, 200, 5000])
def test_calibration_ignores_lowest_score(count):
    values = np.sort(np.random.default_rng(0).normal(size=count))
    assert calibrate(np.r_[-1000, values[1:]], 0.95) == calibrate(values, 0.95)


@pytest.mark.parametrize("count", [20, 200, 100_000])
def test_keep_interval_matches_beta_order_statistic(count):
    cutoff = calibrate(np.arange(count), 0.95)
    expected = stats.beta(count + 1 - cutoff.rank, cutoff.rank).interval(0.95)
    assert cutoff.keep_interval() == pytest.approx(expected, abs=5e-4)


def test_calibration_acceptance_rate_concentrates_with_sample_size():
    def sample_acceptance_rates(count):
        draws = np.random.default_rng(0).normal(size=(400, count))
        return stats.norm.sf([calibrate(row, 0.95).value for row in draws])

    assert sample_acceptance_rates(20).mean() == pytest.approx(0.95, abs=0.015)
    assert (
        sample_acceptance_rates(200).mean() < 0.965
        and (sample_acceptance_rates(200) < 0.91).mean() < 0.01
    )


def test_calibration_accepts_tied_scores():
    assert calibrate(np.full(100, 3.0), 0.9).value < 3


@given(st.floats(0, 1), st.floats(0, 1), st.booleans())
def test_format_score_preserves_side_of_threshold(score, threshold, is_near):
    threshold = score * (1 - 1e-9) if is_near else threshold
    assert (float(thresholds.format_score(score, threshold)) > threshold) == (score > threshold)


def test_logit_detectors_match_scipy():
    logits = np.random.default_rng(0).normal(0, 3, (40, 5))
    np.testing.assert_allclose(
        special.expit(baselines.compute_max_softmax_score(logits)),
        special.softmax(logits, 1).max(1),
    )
    np.testing.assert_allclose(baselines.compute_energy_score(logits), special.logsumexp(logits, 1))
    assert baselines.compute_max_softmax_score(np.float32([[200, 0], [100, 0]])).tolist() == [
        200,
        100,
    ]


def test_distance_detectors_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels, queries = np.arange(300) % 3, rng.normal(size=(20, 6))
    features = rng.normal(size=(300, 6)) * [1, 2, 1, 3, 1, 2] + np.eye(3, 6)[labels]
    means = np.array([features[labels == label].mean(0) for label in range(3)])
    shared = covariance.EmpiricalCovariance(assume_centered=True).fit(features - means[labels])
    nearest = np.min([shared.mahalanobis(queries - mean) for mean in means], 0)
    np.testing.assert_allclose(
        -baselines.fit_mahalanobis_detector(features, labels)(queries), nearest, rtol=0.01
    )
    distances, _ = (
        neighbors.NearestNeighbors(n_neighbors=5, metric="cosine").fit(features).kneighbors(queries)
    )
    np.testing.assert_allclose(1 - baselines.fit_knn_detector(features)(queries), distances[:, -1])
