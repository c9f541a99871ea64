"""The feature extractor, from files to pretrained features, and its cache."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import PIL
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import STORED_DIRECTORY, assert_identical

from nbrf_jax import InputError
from nbrf_jax.data import batches as batches_module
from nbrf_jax.data import duplicates
from nbrf_jax.data import images as images_module
from nbrf_jax.data.batches import iterate_batches
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.encoders import cache as feature_cache
from nbrf_jax.encoders import runtime
from nbrf_jax.encoders.cache import FeatureCache
from nbrf_jax.encoders.pretrained import PretrainedEncoder, load_encoder
from nbrf_jax.files import get_cache_directory
from nbrf_jax.model.feature_extractor import FeatureExtractor

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the cache location follows XDG_CACHE_HOME"
)
IMAGES = np.random.default_rng(0).integers(0, 256, (12, 40, 50, 3), np.uint8)


@cache
def create_extractor(image_size=70, **options):
    encoder = load_encoder(
        source=str(STORED_DIRECTORY / "tiny-dinov2"), image_size=image_size, **options
    )
    return FeatureExtractor(Preprocessing((image_size, image_size, 3), allow_resize=True), encoder)


def get_database_path():
    return get_cache_directory() / "features" / feature_cache.DATABASE_FILENAME


@pytest.fixture
def files():
    paths = np.array([f"{index:02}.bmp" for index in range(len(IMAGES))], object)
    for path, image in zip(paths, IMAGES, strict=True):
        Image.fromarray(image).save(path)
    return paths


@pytest.fixture
def pop_work_counts(monkeypatch):
    """A function that returns the decode and encode counts since its previous call."""
    decoded, encoded, load, views = (
        [],
        [],
        images_module.load_image,
        PretrainedEncoder.compute_views,
    )
    monkeypatch.setattr(images_module, "load_image", lambda *x: decoded.append(1) or load(*x))
    monkeypatch.setattr(
        PretrainedEncoder, "compute_views", lambda e, x: encoded.append(len(x)) or views(e, x)
    )

    def pop_counts():
        sums = sum(decoded), sum(encoded)
        decoded[:], encoded[:] = [], []
        return sums

    return pop_counts


@pytest.mark.parametrize("size", [1, 5])
def test_all_read_paths_match_direct_encoding(files, monkeypatch, size):
    monkeypatch.setattr(runtime, "choose_batch_size", lambda _: size)
    stage = create_extractor()
    images = stage.preprocessing(files)
    inputs = stage.encoder.encode(images)
    expected = (
        inputs,
        stage.preprocessing.compute_fingerprints(images),
        duplicates.compute_signatures(images),
    )
    stage.read(files[3:5])
    for values in (files, files, IMAGES, IMAGES / 255):
        assert_identical(tuple(stage.read(values)[2:]), expected)
        assert_identical(stage(values), inputs)
    assert_identical(stage(IMAGES[0], invert=True), stage.encoder.encode(255 - images[:1]))
    assert stage([]).shape == stage.read(files[:0]).inputs.shape == (0, *stage.input_shape)


def test_stream_preserves_order_and_reports_unreadable_files(files, monkeypatch):
    monkeypatch.setattr(batches_module, "MAX_BATCH_SIZE", 5)
    stage, expected = create_extractor(), create_extractor()(np.delete(files, 6), invert=True)
    Path(files[6]).write_text("not an image")
    batches = list(stage.stream(iterate_batches([*files, "no.npy"], stage.preprocessing), True))
    assert [(len(x.names), len(x.errors)) for x in batches] == [(5, 0), (4, 1), (2, 0), (0, 1)]
    assert [name for batch in batches for name in batch.names] == list(np.delete(files, 6))
    assert_identical(np.concatenate([batch.inputs for batch in batches]), expected)
    assert not get_database_path().exists()


def test_input_batches_are_multiples_of_batch_size(files, monkeypatch):
    monkeypatch.setattr(batches_module, "MAX_BATCH_SIZE", 5)
    portions = iterate_batches(files, create_extractor().preprocessing, batch_size=4)
    assert [len(portion.names) for portion in portions] == [8, 4]


def test_one_error_lists_every_unreadable_file(files):
    Path(files[1]).write_text("not an image")
    Path(files[-1]).unlink()
    for stage in (create_extractor(), FeatureExtractor(create_extractor().preprocessing)):
        for read in (stage, stage.read):
            with pytest.raises(InputError, match=r"01\.bmp.*11\.bmp"):
                read(files)


def test_cache_hits_renamed_file_and_misses_modified_file(files, pop_work_counts):
    stage = create_extractor()
    first = stage.read(files).inputs
    assert pop_work_counts() == (12, 12)
    files[0] = shutil.move(files[0], "renamed.bmp")
    assert_identical(stage.read(files).inputs, first)
    assert pop_work_counts() == (0, 0)
    before = os.stat(files[1])  # noqa: PTH116
    Image.fromarray(255 - IMAGES[1]).save(files[1])
    os.utime(files[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Path(files[1]).stat().st_size == before.st_size
    changed = stage.read(files).inputs
    assert pop_work_counts() == (1, 1)
    assert_identical(changed[1:2], stage(255 - IMAGES[1]))


def test_file_modified_during_read_is_not_cached(files, monkeypatch):
    stage, content, load = create_extractor(), Path(files[0]).read_bytes(), images_module.load_image
    with monkeypatch.context() as patch:
        patch.setattr(
            images_module, "load_image", lambda *x: shutil.copy(files[1], files[0]) and load(*x)
        )
        stage.read(files[:1])
    Path(files[0]).write_bytes(content)
    assert_identical(stage.read(files[:1]).inputs, stage(IMAGES[0]))


def test_cache_key_covers_every_feature_setting(files, pop_work_counts, monkeypatch):
    stage, files = create_extractor(), files[:1]
    stage.read(files)
    others = [
        create_extractor(56),
        create_extractor(precision="bfloat16"),
        create_extractor(views=("class1",)),
    ]
    others += [
        replace(stage, encoder=replace(stage.encoder, **x))
        for x in ({"fingerprint": ""}, {"head_count": 1})
    ]
    others += [replace(stage, preprocessing=replace(stage.preprocessing, use_draft_decoding=True))]
    for other in others:
        pop_work_counts()
        inputs = other.read(files).inputs
        assert pop_work_counts()[0] == 1
        assert_identical(inputs, other(files))
    pop_work_counts()
    replace(stage, encoder=replace(stage.encoder, fingerprint="new")).read(files)
    assert pop_work_counts() == (1, 1)
    replace(stage, encoder=replace(stage.encoder, class_token_only=True)).read(files)
    assert pop_work_counts() == (0, 0)
    monkeypatch.setattr(PIL, "__version__", "another")
    stage.read(files)
    assert pop_work_counts() == (1, 0)


def test_read_reports_progress_and_caches_before_interrupt(files, pop_work_counts, monkeypatch):
    monkeypatch.setattr(runtime, "choose_batch_size", lambda _: 1)
    monkeypatch.setattr(runtime, "choose_thread_count", lambda _: 1)
    reports = []

    class InjectedInterrupt(KeyboardInterrupt):
        """A subclass, so that a real SIGINT stops the test run and does not fail this test."""

    def raise_interrupt(completed_count, _):
        if completed_count == 4:
            raise InjectedInterrupt

    with pytest.raises(InjectedInterrupt):
        create_extractor().read(files, raise_interrupt)
    assert 4 <= (cached_count := pop_work_counts()[1]) < 12
    create_extractor().read(files, lambda *x: reports.append(x))
    assert pop_work_counts() == (12 - cached_count, 12 - cached_count)
    assert reports == [(completed_count, 12) for completed_count in range(13)]


@pytest.mark.parametrize(
    "corruption",
    [
        "UPDATE entries SET value = zeroblob(length(value))",
        "UPDATE entries SET value = substr(value, 1, 40)",
        "UPDATE entries SET value = (SELECT value FROM entries ORDER BY length(value) DESC)",
        "UPDATE entries SET value = NULL",
        "UPDATE entries SET value = 7",
        "ALTER TABLE entries RENAME value TO other",
        lambda content: b"damaged" * 100,
        lambda content: content[:5000],
        lambda content: content[:4096] + b"\xff" * (len(content) - 4096),
    ],
)
def test_corrupt_cache_is_recomputed_once(files, pop_work_counts, corruption):
    expected = create_extractor().read(files)
    if callable(corruption):
        get_database_path().write_bytes(corruption(get_database_path().read_bytes()))
    else:
        with closing(sqlite3.connect(get_database_path(), isolation_level=None)) as connection:
            connection.execute(corruption)
    for count in (12, 0):
        pop_work_counts()
        assert_identical(create_extractor().read(files)[2:], expected[2:])
        assert pop_work_counts()[1] == count


def test_locked_or_world_writable_cache_is_bypassed(files, pop_work_counts, monkeypatch):
    monkeypatch.setattr(feature_cache, "LOCK_TIMEOUT_SECONDS", 0)
    expected = create_extractor().read(files).inputs
    with closing(sqlite3.connect(get_database_path(), isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert_identical(create_extractor().read(files).inputs, expected)
    create_extractor().read(files)
    assert pop_work_counts() == (24, 24)
    get_database_path().parent.chmod(0o777)
    create_extractor().read(files)
    assert pop_work_counts() == (12, 12)


@settings(max_examples=4)
@given(st.lists(st.integers(1000, 3000), min_size=1, max_size=4))
def test_cache_respects_size_limit_and_keeps_newest(sizes):
    values = {bytes([x]): bytes([x]) * sizes[x % len(sizes)] for x in range(250)}
    with pytest.MonkeyPatch.context() as patch, closing(FeatureCache()) as store:
        patch.setattr(feature_cache, "MAX_CACHE_BYTES", 200_000)
        for key, value in values.items():
            store.put(key, value)
        assert store.get(key) == value and store.get(bytes(1)) is None
    assert get_database_path().stat().st_size < 220_000
