"""Prediction and the model file."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import FAST_SETTINGS, assert_close, assert_identical, make_bar_images

import nbrf_jax
from nbrf_jax import InputError, device
from nbrf_jax.model import serialization
from nbrf_jax.model.serialization import MODEL_FORMAT

IMAGES = make_bar_images(30, seed=1)[0]


@pytest.fixture(scope="module")
def model():
    names = {0: "top", 1: "left", 2: "bottom"}
    return nbrf_jax.fit(
        *make_bar_images(), variant="NBRF2-SF", class_names=names, **FAST_SETTINGS | {"epochs": 8}
    )


def test_save_and_load_round_trip(model):
    model.with_threshold(0.7).save("model.safetensors")
    for path in ("model.safetensors", "."):
        loaded = nbrf_jax.load(path)
        assert (loaded.class_names, loaded.threshold) == (("top", "left", "bottom"), 0.7)
        assert_identical(loaded.predict(IMAGES), model.with_threshold(0.7).predict(IMAGES))


def test_predict_is_batch_invariant(model):
    batched = model.predict(IMAGES).score
    chunked = replace(
        model.network, device_config=replace(device.CPU, values_per_prediction=7 * 256)
    )
    assert_close(replace(model, network=chunked).predict(IMAGES).score, batched)
    assert_close(model.predict(IMAGES[4] / 255).score, batched[4:5])
    assert model.predict(IMAGES[:0]).score.shape == (0,)


def test_predict_rejects_scores_at_or_below_threshold(model):
    mean_score = float(np.mean(model.predict(IMAGES).score))
    prediction = model.with_threshold(mean_score).predict(IMAGES)
    assert 0 < prediction.unknown.sum() < 30
    np.testing.assert_array_equal(prediction.unknown, prediction.score <= mean_score)


def flip_last_byte(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "truncated"),
        (lambda content: content[:100], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (flip_last_byte, "checksum mismatch"),
        (lambda content: content.replace(b"bottom", b"bottum"), "checksum mismatch"),
        (lambda content: content.replace(b'version\\": 4', b'version\\": 9'), "upgrade"),
        (lambda content: safetensors.numpy.save({"x": np.zeros(3)}), "not an nbrf_jax model"),
        (lambda content: json.dumps({"a": 1}).encode(), "not an nbrf_jax model"),
    ],
)
def test_load_reports_corrupt_file(model, corrupt, message):
    model.save(path := Path("model.safetensors"))
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        nbrf_jax.load(path)


def test_failed_save_preserves_existing_file(model, monkeypatch, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    before = path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        model.with_threshold(0.1).save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_write_file_stores_transposed_arrays():
    view = np.arange(6.0).reshape(2, 3).T
    serialization.write_file(Path("file"), MODEL_FORMAT, {}, {"view": view})
    with serialization.open_file(Path("file"), MODEL_FORMAT) as (_, arrays):
        np.testing.assert_array_equal(arrays["view"], view)
