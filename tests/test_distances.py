"""The Gaussian and nearest-neighbor distances, against scikit-learn."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from support import assert_close

import nbrf_jax
from nbrf_jax import InputError, heads
from nbrf_jax.heads.distances import l2_normalize


@pytest.mark.parametrize("convert", [np.asarray, jax.numpy.asarray])
def test_l2_normalize_matches_sklearn_and_preserves_array_type(convert):
    vectors = np.float32([[3, 4], [0, 0], [1e-6, -1e-6]])
    actual = l2_normalize(convert(vectors))
    assert type(actual) is type(convert(vectors)) and actual.dtype == np.float32
    assert_close(actual, normalize(np.float64(vectors)))


def test_gaussians_match_probabilistic_pca():
    rng = np.random.default_rng(0)
    features_by_class = (
        rng.normal(size=(3, 400, 80)) * np.geomspace(1, 0.1, 80) + rng.normal(size=(3, 1, 80))
    ).astype("f")
    normalized = features_by_class / np.linalg.norm(features_by_class, axis=2, keepdims=True)
    fitted = heads.fit_gaussians(features_by_class[:2])
    for label in range(2):
        pca = PCA(32, svd_solver="full").fit(normalized[label].astype(float))
        offsets = normalized[2] - pca.mean_
        squared_distances = np.einsum("ni,ij,nj->n", offsets, pca.get_precision(), offsets)
        assert_close(
            heads.log_distance(fitted, features_by_class[2], np.full(400, label)),
            np.log(squared_distances / 80 / (1 + 1 / 400)),
            1e-4,
        )


def test_gaussian_distance_is_finite_for_single_example_class():
    features = np.random.default_rng(0).normal(size=(40, 8)).astype("f")
    distances = heads.log_distance(
        heads.fit_gaussians([features[:1], features]), features, np.zeros(40, int)
    )
    assert np.isfinite(distances).all() and abs(np.median(distances)) < 2


def test_neighbor_distance_matches_sklearn_at_full_rank():
    rng = np.random.default_rng(0)
    hidden_by_class = [rng.normal(1, size=(count, 12)).astype("f") for count in (40, 7, 25)]
    queries, fitted = rng.normal(size=(30, 12)).astype("f"), heads.fit_neighbours(hidden_by_class)
    mean = np.mean([x.mean(0) for x in hidden_by_class], 0)
    indexes = [NearestNeighbors(n_neighbors=1).fit(normalize(x - mean)) for x in hidden_by_class]
    usual = np.log(np.concatenate([x.kneighbors()[0] for x in indexes]) ** 2 + 1e-4).mean()
    for label, index in enumerate(indexes):
        expected = np.log(index.kneighbors(normalize(queries - mean))[0][:, 0] ** 2 + 1e-4) - usual
        assert_close(
            heads.log_neighbour_distance(fitted, queries, np.full(30, label)), expected, 1e-4
        )


def test_neighbor_distance_uses_rank_64_examples():
    rng = np.random.default_rng(0)
    hidden_by_class = (rng.normal(size=(3, 90, 100)) * np.geomspace(1, 0.05, 100)).astype("f")
    normalized = [normalize(x) for x in hidden_by_class - hidden_by_class[:2].mean((0, 1))]
    svd = TruncatedSVD(64, algorithm="arpack").fit(np.concatenate(normalized[:2]))
    reconstructed = svd.inverse_transform(svd.transform(normalized[1]))
    fitted = heads.fit_neighbours(hidden_by_class[:2])
    actual = jax.jit(heads.log_neighbour_distance)(fitted, hidden_by_class[2], np.ones(90, "i4"))
    squared_distances = cdist(normalized[2], reconstructed, "sqeuclidean").min(1)
    assert_close(actual + fitted["usual"], np.log(squared_distances + 1e-4), 1e-4)


@given(st.lists(st.sampled_from([1, 2, 9]), min_size=2, max_size=3), st.sampled_from([0, 1, 1e6]))
def test_neighbor_distance_is_finite_on_degenerate_data(counts, scale):
    row = scale * np.linspace(-1, 2, 6, dtype="f")[None]
    fitted = heads.fit_neighbours([np.repeat(row, count, 0) for count in counts])
    actual = heads.log_neighbour_distance(fitted, np.r_[row, -row], np.int32([0, 1]))
    assert np.isfinite(actual).all() and actual[0] <= actual[1]


def test_fit_neighbours_stores_fewer_examples_for_wide_layer():
    hidden_by_class = np.random.default_rng(0).normal(size=(2, 20, 2**15)).astype("f")
    assert heads.fit_neighbours(hidden_by_class)["example_classes"].tolist() == [0] * 8 + [1] * 8


def test_neighbor_scorer_requires_hidden_units():
    with pytest.raises(InputError, match="NBRF-K has none"):
        nbrf_jax.fit(np.eye(20), np.arange(20) % 2, scorer="neighbours")
