"""Tests of ONNX export, which compare ONNX Runtime with `predict`."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import linen as nn
from PIL import ExifTags, Image, ImageCms
from scipy.special import logit
from support import STORED_DIRECTORY, assert_identical, make_bar_images

import nbrf_jax
from nbrf_jax import InputError
from nbrf_jax.cli.main import main
from nbrf_jax.config.registry import BACKBONES, CUSTOM_BACKBONE
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.model import onnx_file
from nbrf_jax.model.feature_extractor import FeatureExtractor
from nbrf_jax.model.onnx_file import save_onnx, verify_onnx
from nbrf_jax.model.plan import CustomBackbone, Plan
from scripts.measure_onnx import measure_onnx_example

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

TINY_CHECKPOINT = STORED_DIRECTORY / "tiny-dinov2"
TEST_IMAGES = np.load(STORED_DIRECTORY / "images.npz")["new"]
LABELS = np.arange(90) % 3
# Offset from 0 and in mixed units, so that uniform random rows would all score near 0.
UNITS = np.geomspace(0.1, 1000, 8)
FEATURES = (np.random.default_rng(0).normal(np.eye(3, 8)[LABELS], 0.1) + 50) * UNITS
TEST_FEATURES = ((np.eye(8) + 50) * UNITS).astype(np.float32)


def load_stored_model(name):
    return nbrf_jax.load(STORED_DIRECTORY / f"model-{name}.safetensors", weights=TINY_CHECKPOINT)


def assert_onnx_matches_predict(model, values, path="model.onnx"):
    """Return the file's metadata and its `unknown` output, after comparing with `predict`."""
    session, expected = onnxruntime.InferenceSession(path), model.predict(values)
    assert [x.name for x in session.get_outputs()] == ["class_index", "score", "unknown"]
    index, score, unknown = session.run(None, {"input": values})
    assert_identical((model.classes[index], unknown), (expected.best_class, expected.unknown))
    np.testing.assert_allclose(score, expected.score, atol=1e-3)
    metadata = session.get_modelmeta().custom_metadata_map
    return {key: json.loads(text) for key, text in metadata.items()}, unknown


@pytest.fixture(scope="module")
def tabular_model():
    return nbrf_jax.fit(pd.DataFrame(FEATURES, columns=list("abcdefgé")), LABELS)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("1-NBRF2-SF", ["--dtype=float32"]),
        ("1-NBRF-PI", []),
        ("1-CNN-FF", []),
        ("1-pretrained", [f"--weights={TINY_CHECKPOINT}"]),
    ],
)
def test_export_command_converts_stored_models(name, flags, capfd):
    command = [
        "export",
        str(STORED_DIRECTORY / f"model-{name}.safetensors"),
        "--out=model.onnx",
        *flags,
    ]
    assert main(command) == 0
    model = load_stored_model(name)
    pixels = model.preprocessing(np.r_[TEST_IMAGES, 255 - TEST_IMAGES])
    values = pixels / np.float32(255) if "--dtype=float32" in flags else pixels
    metadata, _ = assert_onnx_matches_predict(model, values)
    assert metadata["class_names"] == ["top", "left", "bottom"]
    assert not capfd.readouterr().err and not Path("model.onnx.json").exists()
    onnx.checker.check_model("model.onnx", full_check=True)
    assert main(command) == 2


class CustomNetwork(nn.Module):
    @nn.compact
    def __call__(self, images):
        feature_maps = nn.relu(
            nn.Conv(4, (3, 3))(jnp.pad(images, ((0, 0), (0, 2), (1, 0), (0, 0))))
        )
        feature_maps = nn.max_pool(
            nn.BatchNorm(use_running_average=True)(feature_maps), (3, 3), (2, 2), "SAME"
        )
        with jax.numpy_dtype_promotion("standard"):
            feature_maps = nn.avg_pool(
                nn.gelu(nn.Conv(4, (3, 3), 2, feature_group_count=2)(feature_maps)), (2, 2)
            )
        return nn.LayerNorm()(feature_maps.reshape(feature_maps.shape[0], -1))


def make_untrained_model(preprocessing, custom_backbone=None, **settings):
    """Return a model with random weights, without compiling a training step."""
    plan = Plan(nbrf_jax.Config(**settings).resolve_defaults(100), preprocessing)
    network, rng = (
        plan.create_network(preprocessing.shape, 3, custom_backbone),
        np.random.default_rng(0),
    )
    shapes = jax.eval_shape(network.init, jax.random.key(0))
    weights = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(x.dtype), shapes)
    weights = weights._replace(batch_stats=jax.tree.map(lambda x: x * x + 0.1, weights.batch_stats))
    components = {"plan": plan, "stage": FeatureExtractor(preprocessing), "network": network}
    return replace(load_stored_model("1-CNN-FF"), weights=weights, **components)


# The stored models cover lenet and convnet. The other backbones cycle through the other heads.
OTHER_BACKBONES = [
    x for x, spec in BACKBONES.items() if not spec.pretrained and x not in ("lenet", "convnet")
]


@pytest.mark.parametrize("backbone", OTHER_BACKBONES)
def test_save_onnx_converts_other_backbones(backbone):
    variant = ("RF", "NBRF-TI", "NBRF2-BF")[OTHER_BACKBONES.index(backbone) % 3]
    custom_backbone = CustomBackbone(CustomNetwork()) if backbone == CUSTOM_BACKBONE else None
    model = make_untrained_model(
        Preprocessing((17, 16, 3)), custom_backbone, backbone=backbone, variant=variant, hidden=4
    )
    save_onnx(model, "model.onnx")
    assert_onnx_matches_predict(
        model, np.random.default_rng(1).integers(0, 256, (32, 17, 16, 3), "uint8")
    )


def test_save_onnx_preserves_feature_names_units_and_rejections(tabular_model):
    save_onnx(tabular_model, "model.onnx")
    metadata, unknown = assert_onnx_matches_predict(tabular_model, TEST_FEATURES)
    assert unknown.tolist() == [False] * 3 + [True] * 5
    assert metadata["feature_names"] == list("abcdefgé") and "resize" not in metadata
    with pytest.raises(InputError, match="`dtype` must be float32"):
        save_onnx(tabular_model, "bytes.onnx", "uint8")


@pytest.mark.parametrize("threshold", [0, 0.5, 1])
def test_save_onnx_exports_margin_and_threshold(tabular_model, threshold):
    model = tabular_model.with_threshold(threshold)
    min_margin = float(np.sort(model.predict_raw(model.stage(TEST_FEATURES)).margin)[5:7].mean())
    model = replace(model, rejection_rule=replace(model.rejection_rule, min_margin=min_margin))
    save_onnx(model, "model.onnx")
    _, unknown = assert_onnx_matches_predict(model, TEST_FEATURES)
    assert unknown.sum() == (8 if threshold == 1 else 6)


def test_onnx_model_rejects_non_finite_inputs():
    model = load_stored_model("2-NBRF-PF").with_threshold(0)
    save_onnx(model, "model.onnx")
    rows = np.ones((4, *model.preprocessing.shape), np.float32)
    rows[1:, -1] = np.nan, np.inf, -np.inf
    (unknown,) = onnxruntime.InferenceSession("model.onnx").run(["unknown"], {"input": rows})
    assert unknown.tolist() == [False, True, True, True]


def test_verify_onnx_detects_perturbed_model(tabular_model):
    fields = tabular_model.weights
    for output_name, perturbed in {
        "score": replace(tabular_model, weights=fields._replace(whitener=fields.whitener * 0.99)),
        "class_index": replace(
            tabular_model, weights=fields._replace(coefficients=fields.coefficients[:, ::-1])
        ),
        "unknown": tabular_model.with_threshold(1),
    }.items():
        save_onnx(perturbed, "perturbed.onnx")
        with pytest.raises(InputError, match=f"differ in {output_name}, so"):
            verify_onnx(tabular_model, Path("perturbed.onnx"))


def test_save_onnx_discards_incorrect_file_when_scores_saturate(monkeypatch):
    from nbrf_jax.model import onnx_conversion

    model = load_stored_model("1-NBRF-PI")
    arrays = model.scorer_arrays | {"spread": model.scorer_arrays["spread"] * 1e-6}
    model = replace(model, scorer_arrays=arrays)
    assert logit(model.predict(TEST_IMAGES).score).max() < -10
    pad = onnx_conversion._pad_by_concatenation
    monkeypatch.setattr(
        onnx_conversion, "_pad_by_concatenation", lambda x, _, **k: pad(x, np.float32(1), **k)
    )
    with pytest.raises(InputError, match="no file was written"):
        save_onnx(model, "out/model.onnx")
    assert not list(Path("out").iterdir())


def test_save_onnx_errors_suggest_remedy(tabular_model, monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_WEIGHT_BYTES", 1000)
    with pytest.raises(InputError, match="train a smaller model"):
        save_onnx(tabular_model, "model.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"pip install .*\[onnx\]"):
        save_onnx(tabular_model, "model.onnx")


def save_varied_images():
    """Write images with EXIF rotation, an ICC profile, alpha and several modes. Return paths."""
    rng = np.random.default_rng(0)
    photograph = Image.fromarray(rng.integers(0, 256, (31, 47, 3), "uint8")).resize((701, 443))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    # Swap the red and green primaries, so that the profile changes every colour.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    photograph.save("phone.jpg", exif=exif, icc_profile=profile)
    photograph.save("rotated.png", exif=exif)
    for mode, name in {"L": "grey.jpg", "CMYK": "cmyk.jpg", "P": "palette.gif"}.items():
        photograph.convert(mode).save(name)
    photograph.putalpha(photograph.getchannel("R"))
    photograph.save("transparent.png")
    Image.fromarray(make_bar_images(1, seed=1)[0][0]).save("known.png")
    return [str(path.resolve()) for path in Path().glob("*.*")]


@pytest.mark.parametrize("is_pretrained", [True, False])
def test_docs_example_matches_predict(is_pretrained):
    if is_pretrained:
        model = nbrf_jax.fit(*make_bar_images(30), weights=TINY_CHECKPOINT, image_size=70)
    else:
        model = make_untrained_model(
            Preprocessing((12, 20, 1)), backbone="none", variant="RF", hidden=4
        )
    assert model.preprocessing.use_draft_decoding == is_pretrained
    result = measure_onnx_example(model, save_varied_images(), sys.executable)
    assert result["same_pixels"] == result["same_class"] == result["same_rejection"] == 7
    assert result["score_difference"] < 1e-3 and (result["rejected"] == 6 or not is_pretrained)
