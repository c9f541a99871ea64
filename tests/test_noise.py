"""The noise generators, the procedural patterns and the geometric transforms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats
from support import STORED_DIRECTORY, assert_close, assert_identical, make_bar_images

from nbrf_jax import noise
from nbrf_jax.noise.patterns import Pattern, render_patterns
from nbrf_jax.noise.transforms import CORNERS, Distortion, sample_distortion, warp_image

KEY = jax.random.key(0)
INITIAL_MOMENTS = noise.Moments(*np.float32([0, 1, 0]))


def test_statistical_noise_is_normal_with_given_moments():
    source = noise.Source(jnp.zeros((4, 10, 10, 1)), 4)
    samples, _ = noise.statistical(KEY, noise.Moments(*np.float32([3, 4, 0])), source, 200)
    assert samples.shape == (200, 10, 10, 1)
    assert stats.kstest(np.ravel(samples), stats.norm(3, 2).cdf).pvalue > 0.01


def test_running_moments_ignore_padding():
    first, second = np.random.default_rng(0).normal([[[5]], [[9]]], 2, (2, 50, 40)).astype("f")
    first[30:] = second[30:] = 1000
    _, state = noise.running_statistical(KEY, INITIAL_MOMENTS, noise.Source(first, 30), 1)
    assert state[:2] == pytest.approx((first[:30].mean(), first[:30].var()), rel=1e-4)
    samples, state = noise.running_statistical(KEY, state, noise.Source(second, 30), 500)
    mean = (0.9 * first[:30].mean() + second[:30].mean()) / 1.9
    assert state.mean == pytest.approx(mean, rel=1e-4)
    assert (samples.mean(), samples.var()) == pytest.approx((mean, state.variance), rel=0.03)


@given(st.integers(3, 8), st.integers(0, 1000))
def test_batch_mean_averages_three_distinct_valid_rows(valid_row_count, seed):
    samples, _ = noise.batch_mean(
        jax.random.key(seed), INITIAL_MOMENTS, noise.Source(jnp.eye(8), valid_row_count), 40
    )
    np.testing.assert_allclose(np.sort(samples), [[0] * 5 + [1 / 3] * 3] * 40, atol=1e-6)
    assert not samples[:, valid_row_count:].any()


def test_batch_mean_samples_triples_uniformly():
    samples, _ = noise.batch_mean(KEY, INITIAL_MOMENTS, noise.Source(jnp.eye(5), 5), 5000)
    _, counts = np.unique(np.asarray(samples) > 0, axis=0, return_counts=True)
    assert len(counts) == 10 and stats.chisquare(counts).pvalue > 0.01


def test_training_mean_averages_distorted_pool_after_embedding():
    pool, embeddings = jax.random.uniform(KEY, (5, 12, 12, 1)), []

    def embed(images):
        embeddings.append(np.square(images).reshape(5, -1))
        return jnp.asarray(embeddings[0])

    samples, _ = noise.training_mean(
        KEY, INITIAL_MOMENTS, noise.Source(jnp.zeros((2, 144)), 2, pool, embed), 20
    )
    means = np.array([np.mean(triple, 0) for triple in itertools.combinations(embeddings[0], 3)])
    assert np.abs(np.asarray(samples)[:, None] - means).max(-1).min(-1).max() < 1e-6
    assert (np.abs(embeddings[0] - np.square(pool).reshape(5, -1)).max(1) > 0.1).all()


def test_sample_distortion_has_documented_probabilities_and_ranges():
    distortions = jax.device_get(jax.vmap(sample_distortion)(jax.random.split(KEY, 4000)))
    events = np.array(
        [
            distortions.crop_size < 1,
            distortions.flip < 0,
            (abs(distortions.corners) < 1).any((1, 2)),
        ]
    )
    np.testing.assert_allclose(events.mean(1), 0.5, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(events), np.eye(3), atol=0.06)
    assert distortions.crop_size.min() == pytest.approx(5 / 7)
    assert abs(distortions.crop_center).max() == pytest.approx(2 / 7, abs=0.01)
    assert abs(distortions.corners).min() == pytest.approx(0.5, abs=0.01)
    assert stats.kstest(distortions.angle, stats.uniform(0, 2 * np.pi).cdf).pvalue > 0.01


def make_distortion(**changes):
    identity = {"crop_size": 1, "crop_center": [0, 0], "flip": 1, "corners": CORNERS, "angle": 0}
    return Distortion(**{name: jnp.array(x, "float32") for name, x in (identity | changes).items()})


def test_warp_image_matches_numpy_for_single_transforms():
    image = np.random.default_rng(0).random((14, 14, 3), np.float32)
    cropped = np.pad(image[4:, :10], ((2, 2), (2, 2), (0, 0)))
    for distortion, expected in [
        (make_distortion(), image),
        (make_distortion(flip=-1), image[:, ::-1]),
        (make_distortion(angle=np.pi / 2), np.rot90(image, -1)),
        (make_distortion(crop_size=5 / 7, crop_center=[-2 / 7, 2 / 7]), cropped),
    ]:
        np.testing.assert_allclose(warp_image(distortion, image), expected, atol=1e-5)


@settings(max_examples=10)
@given(st.integers(0, 2**32 - 1))
def test_warp_image_matches_solved_homography(seed):
    rng = np.random.default_rng(seed)
    image, corners = rng.random((12, 17), np.float32), CORNERS * (1 - 0.5 * rng.random((4, 2)))
    equations = [
        row
        for (x, y), (u, v) in zip(corners, CORNERS, strict=True)
        for row in ([x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y])
    ]
    homography = np.append(np.linalg.solve(equations, np.ravel(CORNERS)), 1).reshape(3, 3)
    y, x = np.meshgrid((np.arange(12) - 5.5) / 6, (np.arange(17) - 8) / 8.5, indexing="ij")
    u, v, depth = np.tensordot(homography, [x, y, np.ones_like(x)], 1)
    u, v = u / depth, v / depth
    expected = ndimage.map_coordinates(image, [6 * v + 5.5, 8.5 * u + 8], order=1, mode="nearest")
    expected *= np.maximum(abs(u), abs(v)) <= 1
    np.testing.assert_allclose(
        warp_image(make_distortion(corners=corners), image[..., None])[..., 0], expected, atol=1e-3
    )


@pytest.mark.parametrize("name", noise.NOISES)
def test_generator_is_deterministic_given_key(name):
    images = jax.random.uniform(KEY, (9, 11, 14, 3))
    source = noise.Source(images, 9, images)
    generate = jax.jit(lambda key: noise.NOISES[name].generate(key, INITIAL_MOMENTS, source, 7)[0])
    first, repeated, other = (generate(jax.random.key(seed)) for seed in (1, 1, 2))
    assert first.shape == (7, 11, 14, 3) and np.isfinite(first).all()
    assert np.array_equal(first, repeated) and not np.allclose(first, other)


@pytest.mark.parametrize("name", noise.PATTERNS)
def test_pattern_is_varied_novel_and_within_input_range(name):
    images = np.float32(make_bar_images(30)[0][:, :, :13, None] / 255 * [1, 0.5, 0.2])
    generate = jax.jit(noise.PATTERNS[name][0])
    samples = np.asarray(generate(KEY, images))
    assert (
        samples.shape == images.shape
        and images.min() - 1e-6 <= samples.min() < samples.max() <= images.max() + 1e-6
    )
    assert np.median(samples.std((1, 2))[:, 0]) > 0.05
    assert np.abs(samples[:, None] - images).mean((2, 3, 4)).min() > 0.01
    np.testing.assert_allclose(generate(KEY, 3 * images - 7), 3 * samples - 7, atol=1e-4)


def test_strokes_follow_image_polarity():
    images = np.ones((20, 16, 16, 1), np.float32)
    images[:, 8, 8] = 0
    render_strokes = jax.jit(noise.PATTERNS["strokes"][0])
    assert np.median(render_strokes(KEY, images)) == 1
    np.testing.assert_allclose(
        render_strokes(KEY, images), 1 - render_strokes(KEY, 1 - images), atol=1e-6
    )


@pytest.mark.parametrize("count", [1, 24])
def test_procedural_noise_follows_mixture_weights(monkeypatch, count):
    for index, (name, (_, weight)) in enumerate(noise.PATTERNS.items()):
        constant_pattern = Pattern(lambda x, _, index=index: x + index, lambda *_: [(1,)])
        monkeypatch.setitem(noise.PATTERNS, name, (constant_pattern, weight))
    source = noise.Source(jnp.zeros((5, 1, 1, 1)).at[3:].set(100), 3)
    samples = jax.vmap(lambda key: noise.Procedural()(key, INITIAL_MOMENTS, source, count)[0])(
        jax.random.split(KEY, 600)
    )
    expected = np.array([4, 4, 2, 6, 3, 5]) / 24 if count == 24 else np.full(6, 1 / 6)
    np.testing.assert_allclose(
        np.bincount(np.ravel(samples).astype(int)) / samples.size, expected, atol=0.05
    )


def test_render_patterns_uses_each_patterns_key():
    shapes = [[(3, 2)], [(5,), (2, 40), (1,)], [(7,), (2,)]]
    patterns = [
        Pattern(
            lambda _, *uniforms: uniforms, lambda *_, pattern_shapes=pattern_shapes: pattern_shapes
        )
        for pattern_shapes in shapes
    ]
    keys = jax.random.split(KEY, 3)
    pattern_keys = [keys[:1], jax.random.split(keys[1], 3), jax.random.split(keys[2], 2)]
    expected = [
        tuple(map(jax.random.uniform, *pair)) for pair in zip(pattern_keys, shapes, strict=True)
    ]
    assert_identical(render_patterns(patterns, keys, [jnp.zeros((1, 1, 1, 1))] * 3), expected)


def test_procedural_noise_matches_stored_samples():
    source = noise.Source(np.float32(make_bar_images(9)[0][:, 2:, 5:, None] / 255 * [1, 0.5]), 7)
    samples = jax.jit(lambda key: noise.Procedural()(key, INITIAL_MOMENTS, source, 13)[0])(KEY)
    assert_close(samples, np.load(STORED_DIRECTORY / "procedural-noise-2.npy"), 1e-3)


@pytest.mark.parametrize("shape", [(1, 9, 3), (9, 1, 1), (1, 1, 1)])
def test_procedural_noise_accepts_single_pixel_axes(shape):
    source = noise.Source(np.random.default_rng(0).random((6, *shape), "f"), 6)
    samples = jax.jit(lambda key: noise.Procedural()(key, INITIAL_MOMENTS, source, 12)[0])(KEY)
    assert samples.shape == (12, *shape) and 0 <= samples.min() < samples.max() <= 1


def test_augment_applies_small_transforms_with_given_probability():
    coordinates = np.tile(np.moveaxis(np.indices((28, 20), np.uint8), 0, -1), (1000, 1, 1, 1))
    displacements = (
        np.asarray(jax.jit(noise.augment, static_argnums=2)(KEY, coordinates, 0.3)).astype(int)
        - coordinates
    )
    assert displacements.any((1, 2, 3)).mean() == pytest.approx(0.3, abs=0.04)
    assert abs(displacements[:, 14, 10, 0]).max() == 2 and abs(displacements).max() <= 6
    # A pure translation would displace every pixel equally.
    assert abs(displacements[:, 4, 10, 0] - displacements[:, 23, 10, 0]).max() == 3
    shifts = np.asarray(noise.augment(KEY, coordinates, 0.3, stretch=0)).astype(int) - coordinates
    assert shifts.any() and (shifts[:, 4, 10] == shifts[:, 23, 10]).all()


def test_mixed_features_resample_each_column_from_valid_rows():
    batch = np.arange(60, dtype="f").reshape(6, 10)
    samples, _ = noise.mixed_features(KEY, INITIAL_MOMENTS, noise.Source(batch, 4), 401)
    rows, columns = np.divmod(np.asarray(samples[:201]), 10)
    assert (columns == np.arange(10)).all() and set(rows.ravel()) == {0, 1, 2, 3}
    assert (rows.std(1) > 0).all()
    assert samples[201:].mean() == pytest.approx(batch[:4].mean(), abs=1)
