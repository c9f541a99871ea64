"""Synthetic data and assertions that several test modules share."""

import gzip
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import chex
import jax
import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[1]
STORED_DIRECTORY = ROOT / "tests" / "stored"
# Tests that use the same sizes share compiled programs.
FAST_SETTINGS = {"hidden": 8, "batch_size": 20, "epochs": 2}
FAST_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in FAST_SETTINGS.items()]


def make_bar_images(count=120, seed=0, side=16):
    """Return uint8 images [count, side, side] and labels [count]: a top, left or bottom bar."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    images = rng.integers(0, 80, (count, side, side)).astype(np.uint8)
    images[labels == 0, 2:5] += 170
    images[labels == 1, :, 2:5] += 170
    images[labels == 2, -5:-2] += 170
    return images, labels


def save_bar_dataset(path, **extra_arrays):
    """Write 120 training and 30 test bar images to the .npz file `path`, and return it as str."""
    images, labels = make_bar_images()
    test_images, test_labels = make_bar_images(30, seed=1)
    test_arrays = {"test_images": test_images, "test_labels": test_labels}
    np.savez(path, images=images, labels=labels, **test_arrays, **extra_arrays)
    return str(path)


def save_image_directory(directory, images, labels):
    """Write each image to `directory`/LABEL/INDEX.png, and return the paths."""
    paths = [Path(directory, str(label), f"{index}.png") for index, label in enumerate(labels)]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return paths


def encode_idx(array, zipped=False):
    """Return `array` as the bytes of a uint8 IDX file, gzip-compressed if `zipped`."""
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    content = header + array.astype(np.uint8).tobytes()
    return gzip.compress(content) if zipped else content


def _compare_leaves(assert_leaf, actual, expected):
    """Call `assert_leaf` on each pair of leaves, after checking shapes to rule out broadcasting."""

    def check_leaf(path, actual_leaf, expected_leaf):
        arrays = [np.asarray(actual_leaf), np.asarray(expected_leaf)]
        chex.assert_equal_shape(arrays, custom_message=str(path))
        assert_leaf(*arrays, str(path))

    assert jax.tree.leaves(expected), "expected has no leaves"
    jax.tree.map_with_path(check_leaf, actual, expected)


def assert_close(actual, expected, tolerance=1e-5):
    """Assert that two pytrees differ by at most `tolerance` times each leaf's largest magnitude.

    The shapes must be equal, and NaN never matches.
    """

    def assert_leaf(actual_leaf, expected_leaf, path):
        magnitudes = np.abs(expected_leaf, dtype=float)
        atol = tolerance * magnitudes.max(where=np.isfinite(expected_leaf), initial=1e-6)
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, rtol=0, atol=atol, equal_nan=False, err_msg=path
        )

    _compare_leaves(assert_leaf, actual, expected)


def assert_identical(actual, expected):
    """Assert that two pytrees have the same shapes and values, none of which is NaN."""

    def assert_leaf(actual_leaf, expected_leaf, path):
        np.testing.assert_array_equal(actual_leaf, expected_leaf, err_msg=path)
        assert np.all(actual_leaf == actual_leaf), f"{path} contains NaN"

    _compare_leaves(assert_leaf, actual, expected)


@contextmanager
def capture_figures():
    """Yield the list of figures that the block saves, and then assert that each shows data.

    The pixels of a saved file cannot show this, since empty axes have ticks too.
    """
    from matplotlib.figure import Figure

    figures, original_savefig = [], Figure.savefig

    def record_and_save(figure, *args, **kwargs):
        figures.append(figure)
        original_savefig(figure, *args, **kwargs)

    with mock.patch.object(Figure, "savefig", record_and_save):
        yield figures
    assert figures, "no figure was saved"
    for figure in figures:
        assert_panels_have_data(figure)


def assert_panels_have_data(figure):
    """Assert that each visible panel plots finite data. Reference lines do not count."""

    def has_finite_point(points):
        return np.isfinite(np.ma.filled(points.astype(float), np.nan)).all(-1).any()

    def has_area(path):
        return len(path.vertices) and (np.ptp(path.vertices, axis=0) > 0).all()

    def has_data(panel):
        points = [image.get_array()[..., None] for image in panel.images]
        points += [x.get_xydata() for x in panel.lines if x.get_transform() is panel.transData]
        points += [x.get_offsets() for x in panel.collections if x.get_paths()]
        outlines = [x.get_patch_transform().transform_path(x.get_path()) for x in panel.patches]
        return any(map(has_finite_point, points)) or any(map(has_area, outlines))

    panels = [x for x in figure.axes if x.axison or x.get_title() or x.has_data()]
    assert panels, "the figure has no panel"
    for panel in panels:
        assert has_data(panel), f"panel {figure.axes.index(panel)} {panel.get_title()!r} is empty"
