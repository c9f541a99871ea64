"""Recall and precision of duplicate detection, for images and rows of features."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import datasets

import nbrf_jax
from nbrf_jax.data.duplicates import compute_signatures, find_groups, find_pairs
from nbrf_jax.data.duplicates.grouping import (
    MAX_GROUP_SIZE,
    DuplicateGroups,
    find_nearest_neighbors,
)
from nbrf_jax.data.duplicates.signatures import Signatures
from scripts import measure_audit


def make_scenes(count, side=64):
    """Return smooth, tinted random images with detail at two scales."""
    rng = np.random.default_rng(0)

    def make_noise(resolution):
        return np.asarray(
            Image.fromarray(rng.random((resolution, resolution), "f4")).resize((side, side))
        )

    gray = np.array([110 * make_noise(5) + 70 * make_noise(12) for _ in range(count)])
    return (gray[..., None] + [50, 30, 10]).clip(0, 255).astype(np.uint8)


def find_image_groups(images, features=None):
    return find_groups(compute_signatures(np.asarray(images)), features)


@pytest.mark.parametrize("shape", [(224, 224), (48, 64), (32, 32), (20, 50)])
def test_thumbnail_matches_pillow_and_is_batch_invariant(shape):
    images = np.random.default_rng(0).integers(0, 256, (3, *shape, 3), np.uint8)
    signatures = compute_signatures(images)
    expected = Image.fromarray(images[1].mean(2, "f4")).resize((32, 32), Image.Resampling.BILINEAR)
    assert abs(Signatures.unpack(signatures).thumbnails[1] - np.asarray(expected)).max() <= 0.51
    assert np.array_equal(signatures[1:2], compute_signatures(images[1:2]))
    assert find_groups(np.vstack([signatures, compute_signatures(images[1:2] / 255)]), None)[3] == 1


@pytest.mark.parametrize("copy_count", [3, 10])
@pytest.mark.parametrize(
    "transform", measure_audit.TRANSFORMS, ids=lambda transform: transform.__name__
)
def test_transformed_images_are_grouped_with_their_source(transform, copy_count):
    rng, originals = np.random.default_rng(0), make_scenes(15)
    sources = np.arange(15).repeat(copy_count)
    copies = [
        measure_audit.make_duplicate(Image.fromarray(originals[index]), transform, rng)
        for index in sources
    ]
    groups = find_image_groups([copy.resize((64, 64)) for copy in copies])
    assert np.array_equal(sources[groups], sources)
    assert len(set(groups)) <= 15 + (
        0.1 * len(sources) if transform is measure_audit.augment_image else 0
    )


def test_embedding_improves_recall_of_shifted_duplicates():
    images = make_scenes(300, 80)
    shifted = np.concatenate([images[:, 8:72, 8:72], images[:20, 3:67, 2:66]])
    embedding = np.random.default_rng(0).normal(size=(300, 16))[np.r_[:300, :20]]
    with_embedding, without_embedding = (
        find_image_groups(shifted, features)[300:] == np.arange(20)
        for features in (embedding, None)
    )
    assert with_embedding.sum() > max(without_embedding.sum(), 10)


def test_similar_distinct_images_are_not_grouped():
    rng, images = np.random.default_rng(0), make_scenes(40)
    fixed_camera = (images[np.arange(120) % 3] + rng.normal(0, 3, (120, 64, 64, 3))).clip(0, 255)
    blanks = np.ones((9, 8, 8, 1), np.uint8) * np.arange(9, dtype=np.uint8)[:, None, None, None]
    digits = np.load(Path(nbrf_jax.__file__).parent / "data/sample/sample.npz")["train_images"]
    for distinct in (
        fixed_camera.astype(np.uint8),
        np.concatenate([images, 255 - images[:5], images[:5, ..., ::-1]]),
        blanks,
        images / 1e6 * rng.random(images.shape),
        digits.reshape(-1, 28, 28, 1),
    ):
        assert np.array_equal(find_image_groups(distinct), np.arange(len(distinct)))


@given(
    st.integers(0, 99),
    st.sampled_from([8, 30, 200]),
    st.sampled_from([2, 3, 10]),
    st.sampled_from([0, 1e-6, 0.01]),
)
def test_duplicate_rows_are_grouped_in_any_units(seed, feature_count, copy_count, jitter):
    rng = np.random.default_rng(seed)
    sources = rng.permutation(np.arange(60).repeat(copy_count))
    rows = rng.normal(size=(60, feature_count))[sources] + jitter * rng.normal(
        size=(len(sources), feature_count)
    )
    rows = (rows + rng.normal(0, 100, feature_count)) * 10 ** rng.uniform(-4, 4, feature_count)
    groups, pairs = find_groups(None, rows), find_pairs(None, rows)
    assert np.array_equal(groups, np.unique(sources, return_index=True)[1][sources])
    assert len(pairs.indices) == len(rows) - 60 and (pairs.indices > pairs.partner_indices).all()
    assert np.array_equal(sources[pairs.indices], sources[pairs.partner_indices])
    assert (np.diff(pairs.similarities) <= 0).all() and (
        (pairs.similarities == 1) == (not jitter)
    ).all()


def test_approximate_search_groups_rows_with_sparse_columns():
    rows = datasets.load_digits().data
    sources = np.arange(len(rows)).repeat(5)
    jitter = np.random.default_rng(0).normal(size=(len(sources), 64)) * 0.01 * rows.std(0)
    assert (find_groups(None, rows[sources] + jitter) == 5 * sources).mean() > 0.99


def test_chance_collisions_in_small_tables_are_not_grouped():
    rng = np.random.default_rng(0)
    iris = find_pairs(None, datasets.load_iris().data)
    assert (iris.indices.tolist(), iris.partner_indices.tolist()) == (
        [142],
        [101],
    )  # its known duplicate
    for rows in (
        rng.normal(size=(500, 2)),
        rng.integers(0, 2, (500, 4)),
        rng.integers(1, 6, (1000, 5)),
        np.column_stack([rng.random((900, 6)) < 0.15, rng.normal(size=900)]),
        np.eye(3)[np.arange(60) % 3].repeat(9, 1) + rng.normal(0, 0.001, (60, 27)),
        np.vstack([rng.normal(size=(200, 16)), np.full(16, 9999), np.full(16, np.nan)]),
    ):
        assert np.array_equal(find_groups(None, rows), np.arange(len(rows)))


@given(st.integers(0, 9), st.sampled_from([1, 2, 40]), st.sampled_from([1, 30]), st.integers(1, 4))
def test_find_groups_handles_tiny_inputs(count, height, width, channels):
    images = np.random.default_rng(0).integers(0, 256, (count, height, width, channels), np.uint8)
    images[-1:] = images[:1]  # an exact duplicate, if there are at least 2 images
    rows = images.reshape(count, height * width * channels)
    signatures = compute_signatures(images)
    for arguments in ((signatures, None), (signatures, rows), (None, rows)):
        groups = find_groups(*arguments)
        assert groups.shape == (count,)
        assert (groups <= np.arange(count)).all() and np.array_equal(groups[groups], groups)
        # With very few features, equal rows may be attributed to chance.
        if count > 1 and (arguments[0] is not None or rows.shape[1] >= 30):
            assert groups[-1] == 0


def test_chained_pairs_respect_max_group_size():
    groups = DuplicateGroups(np.arange(1000))
    groups.merge_pairs(np.arange(1, 1000), np.arange(999), np.linspace(0.99, 0.9, 999))
    assert np.array_equal(groups.group_ids, np.arange(1000) // MAX_GROUP_SIZE * MAX_GROUP_SIZE)


@pytest.mark.parametrize(("count", "min_recall"), [(300, 1), (3000, 0.9)])
def test_nearest_neighbors_match_brute_force_search(count, min_recall):
    vectors = np.random.default_rng(0).normal(size=(count, 4)).astype(np.float32)
    neighbors, distances = find_nearest_neighbors(vectors, 5)
    all_distances = np.linalg.norm(vectors[:200, None] - vectors, axis=2)
    neighbor_distances = np.take_along_axis(all_distances, neighbors[:200], 1)
    assert np.allclose(distances[:200], neighbor_distances, atol=5e-3)
    assert (
        np.isclose(neighbor_distances, np.sort(all_distances)[:, 1:6], atol=1e-3).mean()
        >= min_recall
    )
