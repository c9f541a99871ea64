"""NBRF-K against a NumPy reference, and on realistic and degenerate data."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets
from sklearn.metrics import roc_auc_score

from nbrf_jax.errors import InputError
from nbrf_jax.heads import kernel
from nbrf_jax.heads.kernel.examples import NOISE_LABEL

KEY = jax.random.key(0)
_predict_jit = jax.jit(kernel.outputs_and_scores)


def predict(fields, features):
    return [np.asarray(x) for x in _predict_jit(fields, features.astype(np.float32))]


def predict_top_scores(fields, features):
    return predict(fields, features)[1].max(1)


def make_blobs(count, class_count=4, row_shape=(8,), seed=0, separation=1.5):
    """Sample Gaussian classes whose means do not depend on `seed`."""
    means = separation * np.random.default_rng(99).normal(size=(class_count, *row_shape))
    labels = np.arange(count) % class_count
    rows = means[labels] + np.random.default_rng(seed).normal(size=(count, *row_shape))
    return rows.astype(np.float32), labels


def compute_acceptance_rate(fields, leave_one_out, features):
    """Return the fraction of rows above the conformal threshold for 95% acceptance."""
    scores = np.sort(leave_one_out.scores.max(1))
    return np.mean(
        predict_top_scores(fields, features) >= scores[int(0.05 * (len(scores) + 1)) - 1]
    )


class Oracle:
    """A float64 reference that refits from the stored rows for every prediction."""

    def __init__(self, fields):
        self.fields = fields = jax.tree.map(lambda x: np.asarray(x, np.float64), fields)
        self.targets = fields.labels[:, None] == np.arange(fields.coefficients.shape[1])
        self.gram, self.is_labelled = self.compute_kernel(fields.rows), fields.labels >= 0
        self.target_outputs = np.zeros(len(fields.rows))
        for index in np.flatnonzero(self.is_labelled):
            mask = self.is_labelled & (fields.groups != fields.groups[index])
            outputs = self.solve(self.gram[:, [index]], mask).T @ self.targets[mask]
            self.target_outputs[index] = outputs[0, self.targets[index]].item()

    def compute_kernel(self, features):
        distances = np.square((self.fields.rows[:, None] - features) / self.fields.scale).sum(-1)
        return np.exp(-distances.reshape(*distances.shape[:2], -1) @ self.fields.view_weights)

    def solve(self, kernel_values, mask, has_noisy_label=False):
        weights = self.fields.sample_weights
        is_noisy = has_noisy_label | (self.fields.labels == NOISE_LABEL)
        ridges = np.where(is_noisy, 1, 0.05) / weights.clip(0, 1)
        ridges *= (weights[self.is_labelled].mean() / weights.clip(1)).clip(1, 5)
        return np.linalg.solve((self.gram + np.diag(ridges))[mask][:, mask], kernel_values[mask])

    def __call__(self, features, excluded=()):
        """Return outputs and scores. Noisy labels get a larger ridge only in the full fit."""
        fields, kernel_values = self.fields, self.compute_kernel(features)
        mask = ~np.isin(np.arange(len(kernel_values)), excluded)
        has_noisy_label = (fields.has_noisy_label == 1) & mask.all()
        outputs = self.solve(kernel_values, mask, has_noisy_label).T @ self.targets[mask]
        is_unmerged = fields.sampling_priorities < 1
        mean_output = np.average(self.target_outputs, weights=fields.sample_weights * is_unmerged)
        weights = self.targets * (fields.sample_weights * is_unmerged * mask)[:, None]
        prior_count = 3 if is_unmerged[self.is_labelled].all() else 30
        relative_sums = self.target_outputs @ weights / mean_output
        outputs *= (weights.sum(0) + prior_count) / (relative_sums + prior_count)
        mask &= self.is_labelled
        variance = 1 - (kernel_values[mask] * self.solve(kernel_values, mask)).sum(0)
        offset, slope = fields.score_weights[:2]
        return outputs, offset + slope * (outputs - 2 * np.sqrt(variance)[:, None])


def assert_predictions_close(predictions, expected):
    np.testing.assert_allclose(predictions[0], expected[0], atol=3e-4)
    np.testing.assert_allclose(predictions[1], expected[1], atol=5e-3)


def fit_noisy_data(row_shape, has_negatives, **options):
    """Fit with groups of one and two rows, a label error, and optionally outliers and noise."""
    features, labels = make_blobs(60, row_shape=row_shape)
    labels[24] = 3
    if has_negatives:
        options |= {
            "outliers": 2 * make_blobs(5, row_shape=row_shape, seed=2)[0],
            "noise_ratio": 0.5,
        }
    return kernel.fit(KEY, features, labels, 4, np.arange(60) % 40, **options)


parametrize_row_shape = pytest.mark.parametrize("row_shape", [(8,), (3, 8)])
parametrize_negatives = pytest.mark.parametrize("has_negatives", [False, True])


@parametrize_row_shape
@parametrize_negatives
def test_outputs_and_scores_match_oracle(row_shape, has_negatives):
    fields, _ = fit_noisy_data(row_shape, has_negatives)
    assert len(fields.rows) == (95 if has_negatives else 60)
    assert fields.has_noisy_label[24]
    test_features = 1.3 * make_blobs(20, row_shape=row_shape, seed=1)[0]
    assert_predictions_close(predict(fields, test_features), Oracle(fields)(test_features))


@parametrize_row_shape
@parametrize_negatives
def test_leave_one_out_matches_refit_without_group_and_its_noise(row_shape, has_negatives):
    fields, leave_one_out = fit_noisy_data(row_shape, has_negatives)
    rows = np.asarray(fields.rows)
    assert leave_one_out.source_indices.tolist() == list(range(60))
    oracle, excluded_noise_count = Oracle(fields), 0
    for group in range(40):
        members = np.arange(group, 60, 40)
        midpoints = ((rows[members, None] + rows[:60]) / 2).reshape(-1, rows[0].size)
        derived_noise = [
            i for i in range(65, len(rows)) if (midpoints == rows[i].ravel()).all(1).any()
        ]
        excluded_noise_count += len(derived_noise)
        expected = oracle(rows[members], excluded=[*members, *derived_noise])
        assert_predictions_close(
            (leave_one_out.outputs[members], leave_one_out.scores[members]), expected
        )
    assert excluded_noise_count == (60 if has_negatives else 0)


def test_leave_one_out_matches_refit_after_compression():
    features, labels = make_blobs(400)
    fields, leave_one_out = kernel.fit(KEY, features, labels, 4, max_rows=100)
    assert len(leave_one_out.source_indices) == 25 and 90 <= len(fields.rows) <= 100
    # Each remaining row is in exactly one centroid, and the unmerged rows are in none.
    np.testing.assert_allclose(
        np.asarray(fields.sample_weights) @ np.asarray(fields.rows), features.sum(0), atol=0.01
    )
    np.testing.assert_array_equal(labels[np.asarray(fields.source_indices)], fields.labels)
    oracle = Oracle(fields)
    for index, row_index in enumerate(leave_one_out.source_indices):
        expected = oracle(features[row_index, None], excluded=[index])
        assert_predictions_close(
            (leave_one_out.outputs[index, None], leave_one_out.scores[index, None]), expected
        )


@pytest.mark.parametrize(("duplicate_count", "noise_ratio"), [(1, 0.0), (3, 0.0), (1, 1.0)])
def test_calibrated_acceptance_rate_is_95_percent_on_200_rows(duplicate_count, noise_ratio):
    test_features, _ = make_blobs(2000, row_shape=(32,), seed=100, separation=0.6)
    acceptance_rates = []
    for seed in range(8):
        features, labels = (
            x.repeat(duplicate_count, 0)
            for x in make_blobs(200, row_shape=(32,), seed=seed, separation=0.6)
        )
        groups = np.arange(200).repeat(duplicate_count)
        fitted = kernel.fit(KEY, features, labels, 4, groups, noise_ratio=noise_ratio)
        acceptance_rates.append(compute_acceptance_rate(*fitted, test_features))
    assert min(acceptance_rates) > 0.91 and 0.935 < np.mean(acceptance_rates) < 0.965


def test_leave_one_out_accuracy_is_unbiased_for_overlapping_classes():
    test_features, true_labels = make_blobs(2000, seed=100, separation=0.6)
    biases = []
    for seed in range(20):
        fields, leave_one_out = kernel.fit(KEY, *make_blobs(200, seed=seed, separation=0.6), 4)
        estimated_accuracy = np.mean(leave_one_out.outputs.argmax(1) == leave_one_out.labels)
        biases.append(
            estimated_accuracy - np.mean(predict(fields, test_features)[0].argmax(1) == true_labels)
        )
    assert np.mean(biases) < 0.015


def test_compression_preserves_acceptance_rate_and_accuracy():
    features, labels = make_blobs(5000, row_shape=(32,), separation=0.6)
    test_features, true_labels = make_blobs(2000, row_shape=(32,), seed=100, separation=0.6)
    fits = [
        kernel.fit(jax.random.key(seed), features, labels, 4, max_rows=512) for seed in range(6)
    ]
    assert (
        0.93 < np.mean([compute_acceptance_rate(*fitted, test_features) for fitted in fits]) < 0.97
    )
    means = np.stack([features[labels == label].mean(0) for label in range(4)])
    nearest_mean_accuracy = np.mean(
        np.square(test_features[:, None] - means).sum(2).argmin(1) == true_labels
    )
    accuracy = np.mean(
        [predict(fields, test_features)[0].argmax(1) == true_labels for fields, _ in fits]
    )
    assert accuracy > nearest_mean_accuracy - 0.02


def test_duplicates_count_as_one_row():
    features, labels = make_blobs(40)
    index = np.tile(np.arange(40), 3)
    once, thrice = (
        kernel.fit(KEY, features, labels, 4),
        kernel.fit(KEY, features[index], labels[index], 4, index),
    )
    np.testing.assert_allclose(thrice[1].outputs, once[1].outputs[index], atol=0.03)


@parametrize_row_shape
def test_membership_is_high_in_distribution_and_low_for_ood(row_shape):
    fields, _ = kernel.fit(KEY, *make_blobs(120, row_shape=row_shape), 4)
    in_distribution = make_blobs(200, row_shape=row_shape, seed=1)[0]
    quartiles = np.quantile(
        1 / (1 + np.exp(-predict_top_scores(fields, in_distribution))), [0.25, 0.75]
    )
    assert 0.7 < quartiles[0] < quartiles[1] < 0.99
    assert predict_top_scores(fields, 20 * in_distribution).max() < -3.9


def test_informative_view_gets_largest_weight():
    features, labels = make_blobs(100, row_shape=(3, 8))
    features[:, 1:] = np.random.default_rng(1).normal(size=(100, 2, 8))
    weights = np.asarray(kernel.fit(KEY, features, labels, 4)[0].view_weights)
    assert weights[0] > 0.95 * weights.sum()


@given(st.lists(st.integers(-20, 20), min_size=8, max_size=8))
def test_fit_is_invariant_to_column_units(log_scales):
    features, labels = make_blobs(60)
    features[:, 0] = np.arange(60) < 2
    units = np.exp(log_scales).astype(np.float32)
    unscaled, scaled = (
        kernel.fit(KEY, x, labels, 4)[1] for x in (features, (features + 3) * units)
    )
    assert_predictions_close(scaled[2:], unscaled[2:])


@pytest.mark.parametrize(
    ("name", "column_count", "min_accuracy"),
    [("wine", 13, 0.94), ("iris", 2, 0.65), ("digits", 64, 0.9)],
)
def test_fit_rejects_ood_rows_despite_degenerate_columns_and_outlier(
    name, column_count, min_accuracy
):
    table, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(table))[:180]
    table, labels = table[order, :column_count], labels[order]
    table = np.column_stack([table, np.full(len(table), 7), np.arange(len(table)) % 50 == 1])
    table[0] *= -500
    fields, leave_one_out = kernel.fit(KEY, table[:110], labels[:110], labels.max() + 1)
    test_features = table[110:]
    assert np.mean(predict(fields, test_features)[0].argmax(1) == labels[110:]) > min_accuracy
    assert compute_acceptance_rate(fields, leave_one_out, test_features) > 0.85
    corrupted = [np.where(mask, 9999, test_features) for mask in np.eye(table.shape[1], dtype=bool)]
    for ood_features in (1000 * test_features, 1e30 * test_features, *corrupted):
        assert compute_acceptance_rate(fields, leave_one_out, ood_features) == 0


def test_score_is_low_between_small_classes_in_two_dimensions():
    table, labels = datasets.make_blobs(400, centers=15, cluster_std=0.4, random_state=0)
    is_training = (labels < 10) & (np.arange(400) < 180)
    fields, _ = kernel.fit(KEY, table[is_training], labels[is_training], 10)
    assert roc_auc_score(labels[180:] < 10, predict_top_scores(fields, table[180:])) > 0.95


@parametrize_row_shape
@pytest.mark.parametrize(
    "case",
    ["one row", "singleton class", "absent class", "identical", "zeros", "one group", "sentinels"],
)
@pytest.mark.parametrize("max_rows", [8, 128])
def test_fit_is_finite_on_degenerate_data(row_shape, case, max_rows):
    features, labels = make_blobs(
        1 if case == "one row" else 120, class_count=2, row_shape=row_shape
    )
    labels[0] = 2 * (case != "absent class")
    if case in ("identical", "zeros"):
        features[:] = features[0] * (case == "identical")
    if case == "sentinels":
        features[:10, ..., 0] = -1e15
    groups = 0 * labels if case == "one group" else None
    fields, leave_one_out = kernel.fit(
        KEY, features, labels, 3, groups, noise_ratio=0.05, max_rows=max_rows
    )
    predictions = predict(fields, make_blobs(20, row_shape=row_shape)[0])
    assert all(np.isfinite(x).all() for x in (*fields, *leave_one_out, *predictions))


def test_minority_class_keeps_recall():
    features, labels = make_blobs(220, class_count=2, row_shape=(32,), separation=0.6)
    is_selected = (labels == 0) | (np.arange(220) < 16)
    fields, _ = kernel.fit(KEY, features[is_selected], labels[is_selected], 2)
    test_features, true_labels = make_blobs(
        2000, class_count=2, row_shape=(32,), seed=100, separation=0.6
    )
    is_correct = predict(fields, test_features)[0].argmax(1) == true_labels
    assert is_correct[true_labels == 1].mean() > 0.5 and is_correct[true_labels == 0].mean() > 0.95


def test_fit_flags_and_tolerates_label_noise():
    features, true_labels = make_blobs(120, row_shape=(16,))
    is_mislabelled = np.arange(120) < 6
    fields, _ = kernel.fit(
        KEY, features, np.where(is_mislabelled, (true_labels + 1) % 4, true_labels), 4
    )
    is_flagged = np.asarray(fields.has_noisy_label)
    assert is_flagged[is_mislabelled].sum() >= 5 and not is_flagged[~is_mislabelled].any()
    assert np.mean(predict(fields, features)[0].argmax(1) == true_labels) > 0.98


def test_fit_learns_single_example_class():
    features, labels = make_blobs(101, class_count=2, row_shape=(32,))
    features[100], labels[100] = features[0] + np.random.default_rng(3).normal(size=32), 2
    fields, _ = kernel.fit(KEY, features, labels, 3)
    assert predict(fields, features[100:])[0].argmax() == 2


def test_compression_keeps_one_centroid_per_class():
    features, labels = make_blobs(500, class_count=100, row_shape=(32,))
    fields, _ = kernel.fit(KEY, features, labels, 100, max_rows=64)
    test_features, true_labels = make_blobs(100, 100, (32,), seed=1)
    assert np.mean(predict(fields, test_features)[0].argmax(1) == true_labels) > 0.97


@parametrize_row_shape
def test_add_class_matches_fit_from_scratch(row_shape):
    features, labels = make_blobs(100, row_shape=row_shape, separation=2)
    order = np.argsort(labels == 1, kind="stable")
    features, labels, class_map = features[order], labels[order], np.array([0, 2, 3])
    outliers = 2 * make_blobs(5, row_shape=row_shape, seed=2)[0]
    old, _ = kernel.fit(
        KEY, features[:70], np.searchsorted(class_map, labels[:70]), 3, outliers=outliers
    )
    fields, leave_one_out = kernel.add(KEY, old, features[70:], labels[70:], 4, class_map)
    from_scratch, expected = kernel.fit(KEY, features, labels, 4, outliers=outliers)
    assert leave_one_out.source_indices.tolist() == list(range(100))
    assert leave_one_out.labels.tolist() == labels.tolist()
    assert_predictions_close(leave_one_out[2:], expected[2:])
    assert_predictions_close(predict(fields, features[:20]), predict(from_scratch, features[:20]))


def test_add_groups_duplicates_with_their_originals():
    features, labels = make_blobs(40, row_shape=(32,))
    old, before = kernel.fit(KEY, features, labels, 4)
    duplicates = np.concatenate([features[:20], features[20:] + 1e-3])
    copy_of = np.where(np.arange(40) < 20, -1, np.arange(40))
    _, after = kernel.add(KEY, old, duplicates, labels, 4, np.arange(4), copy_of=copy_of)
    np.testing.assert_allclose(after.outputs, np.tile(before.outputs, (2, 1)), atol=0.03)


def test_add_after_compression_keeps_uniform_sample():
    features, labels = make_blobs(4000, row_shape=(32,), separation=0.6)
    is_initial = labels < 3
    old, _ = kernel.fit(KEY, features[is_initial], labels[is_initial], 3, max_rows=512)
    fields, leave_one_out = kernel.add(
        KEY, old, features[~is_initial], labels[~is_initial], 4, np.arange(3), max_rows=512
    )
    assert len(fields.rows) <= 512 and np.isclose(np.sum(fields.sample_weights), 4000)
    assert 0.15 < np.mean(leave_one_out.labels == 3) < 0.35
    test_features, true_labels = make_blobs(2000, row_shape=(32,), seed=100, separation=0.6)
    assert 0.9 < compute_acceptance_rate(fields, leave_one_out, test_features) < 0.99
    from_scratch, _ = kernel.fit(KEY, features, labels, 4, max_rows=512)
    incremental_accuracy, from_scratch_accuracy = (
        np.mean(predict(x, test_features)[0].argmax(1) == true_labels)
        for x in (fields, from_scratch)
    )
    assert incremental_accuracy > from_scratch_accuracy - 0.01


@pytest.mark.parametrize("max_rows", [128, 256])
def test_audit_ranks_label_errors_and_outliers_first(max_rows):
    features, true_labels = make_blobs(200, row_shape=(32,))
    labels = np.where(np.arange(200) < 10, (true_labels + 1) % 4, true_labels)
    features[-3:] = np.random.default_rng(5).normal(0, 2, (3, 32))
    audit_scores = kernel.audit(KEY, features, labels, 4, max_rows=max_rows)
    assert np.sum(np.argsort(-audit_scores.label_error_score)[:10] < 10) >= 9
    assert audit_scores.suggested[:10].tolist() == true_labels[:10].tolist()
    assert sorted(np.argsort(-audit_scores.predictive_std)[:3]) == [197, 198, 199]


def test_nearest_returns_only_labelled_examples():
    fields, _ = fit_noisy_data((8,), has_negatives=True)
    rows = np.asarray(fields.rows)
    distances = np.square((rows[:, None] - rows[:60]) / np.asarray(fields.scale)).sum(2)
    indices = np.asarray(jax.jit(kernel.nearest, static_argnums=2)(fields, rows, 3))
    np.testing.assert_allclose(
        np.take_along_axis(distances, indices, 1), np.sort(distances)[:, :3], atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("features", np.zeros(6)),
        ("features", np.zeros((0, 8))),
        ("features", np.full((6, 8), np.nan)),
        ("labels", np.zeros(6)),
        ("labels", np.zeros(5, int)),
        ("labels", np.full(6, 4)),
        ("labels", np.full(6, -1)),
        ("groups", np.zeros(5, int)),
        ("outliers", np.zeros((2, 7))),
        ("noise_ratio", -1.0),
        ("max_rows", 3),
    ],
)
def test_fit_names_invalid_argument(name, value):
    arguments = dict(zip(("features", "labels"), make_blobs(6), strict=True)) | {name: value}
    with pytest.raises(InputError, match=name):
        kernel.fit(KEY, num_classes=4, **arguments)


def test_score_and_add_reject_wrong_feature_width():
    fields, _ = kernel.fit(KEY, *make_blobs(8), 4)
    with pytest.raises(InputError, match="features"):
        kernel.score(fields, np.zeros((2, 7)))
    with pytest.raises(InputError, match="features"):
        kernel.add(KEY, fields, np.zeros((2, 7)), [0, 1], 4, np.arange(4))
