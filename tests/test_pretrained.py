"""Models on a pretrained encoder, using a tiny DINOv2 with random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import FAST_SETTINGS, STORED_DIRECTORY, assert_close, assert_identical, make_bar_images

import nbrf_jax
from nbrf_jax import InputError
from nbrf_jax.encoders.pretrained import PretrainedEncoder
from nbrf_jax.encoders.runtime import PRECISION_VARIABLE
from nbrf_jax.model.export import export_stablehlo

TINY = STORED_DIRECTORY / "tiny-dinov2"
IMAGES, LABELS = make_bar_images(30)
BACKBONE = {"backbone": "dinov2-small", "weights": TINY, "image_size": 70}
SETTINGS = FAST_SETTINGS | BACKBONE | {"epochs": 30, "learning_rate": 0.01}


def test_image_and_noise_features_are_computed_once(monkeypatch):
    computed, compute = [], PretrainedEncoder.compute_views
    monkeypatch.setattr(
        PretrainedEncoder, "compute_views", lambda e, x: computed.append(len(x)) or compute(e, x)
    )
    first = nbrf_jax.fit(IMAGES, LABELS, variant="NBRF-PI", **SETTINGS)
    assert 30 + 150 < (count := sum(computed)) <= 30 + 192  # some noise images may be identical
    repeated = nbrf_jax.fit(IMAGES, LABELS, variant="NBRF-PI", **SETTINGS)
    assert_identical(repeated.weights, first.weights)
    assert sum(computed) == count
    new, labels = make_bar_images(9, seed=1)
    np.testing.assert_array_equal(first.predict(new).best_class, labels)
    assert_close(
        export_stablehlo(first).call(first.preprocessing(new))["score"],
        first.predict(new).score,
        1e-2,
    )


@pytest.mark.parametrize("variant", ["NBRF2-TF", "NBRF-SF"])
def test_paper_variants_train_on_pretrained_features(variant):
    model = nbrf_jax.fit(IMAGES, LABELS, variant=variant, **SETTINGS)
    assert np.mean(model.predict(IMAGES).best_class == LABELS) > 0.9


def test_predictions_agree_across_encoder_precisions(monkeypatch):
    nbrf_jax.fit(IMAGES, LABELS, variant="NBRF-SF", **SETTINGS).save("model")
    predictions = {}
    for precision in ("float32", "bfloat16"):
        monkeypatch.setenv(PRECISION_VARIABLE, precision)
        predictions[precision] = nbrf_jax.load("model").predict(IMAGES)
    exact, rounded = predictions.values()
    assert_identical(rounded.best_class, exact.best_class)
    assert 0 < abs(rounded.score - exact.score).max() < 0.05


def test_load_verifies_encoder_weights_hash():
    shutil.copytree(TINY, "weights")
    model = nbrf_jax.fit(IMAGES, LABELS, variant="NBRF-SF", **SETTINGS | {"weights": "weights"})
    model.save("model")
    expected = model.predict(IMAGES[:2])
    # The weights' hash does not cover the head count, so the model file stores it.
    config = json.loads((TINY / "config.json").read_text())
    Path("weights/config.json").write_text(json.dumps(config | {"num_attention_heads": 4}))
    assert_identical(nbrf_jax.load("model").predict(IMAGES[:2]), expected)
    tensors = safetensors.numpy.load_file("weights/model.safetensors")
    safetensors.numpy.save_file(
        {name: x + 1 for name, x in tensors.items()}, "weights/model.safetensors"
    )
    with pytest.raises(InputError, match="needs the weights with SHA-256"):
        nbrf_jax.load("model")
    assert_identical(nbrf_jax.load("model", weights=TINY).predict(IMAGES[:2]), expected)
