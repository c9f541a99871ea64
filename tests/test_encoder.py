"""Tests of the pretrained encoder and its checkpoints, mostly on a tiny random DINOv2."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from functools import cache
from pathlib import Path

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, STORED_DIRECTORY, assert_close, assert_identical

from nbrf_jax import InputError
from nbrf_jax.config.registry import DINOV2_SMALL
from nbrf_jax.encoders import hub, runtime
from nbrf_jax.encoders.cache import FeatureCache
from nbrf_jax.encoders.pretrained import load_encoder

TINY_CHECKPOINT = STORED_DIRECTORY / "tiny-dinov2"
LARGE_IMAGES = np.random.default_rng(0).integers(0, 256, (3, 224, 224, 3), np.uint8)
IMAGES = LARGE_IMAGES[:, :70, :70]
EXPECTED_VIEWS = dict(np.load(TINY_CHECKPOINT / "views-70.npz"))


@cache
def load_tiny_encoder(views=tuple(EXPECTED_VIEWS), precision="float32", side=70):
    return load_encoder(
        source=str(TINY_CHECKPOINT), image_size=side, views=views, precision=precision
    )


def test_class_token_matches_transformers():
    assert_close(
        load_tiny_encoder(("class2",), side=224).encode(LARGE_IMAGES)[:, 0],
        np.load(TINY_CHECKPOINT / "expected.npy"),
        1e-4,
    )


@pytest.mark.parametrize("views", [tuple(EXPECTED_VIEWS), ("class2", "attended1"), ("mean1",)])
def test_views_match_transformers_at_another_image_size(views):
    expected = np.stack([EXPECTED_VIEWS[view] for view in views], 1)
    assert_close(load_tiny_encoder(views).encode(IMAGES), expected, 1e-4)
    assert_close(load_tiny_encoder(views).encode(IMAGES.astype(np.float32) / 255), expected, 1e-4)
    assert len(load_tiny_encoder(views).weights.blocks) == int(max(view[-1] for view in views))


def test_bfloat16_encoder_approximates_and_exports_float32():
    expected, encoder = load_tiny_encoder().encode(IMAGES), load_tiny_encoder(precision="bfloat16")
    assert 1e-4 < abs(encoder.encode(IMAGES) - expected).max() < 0.03 * abs(expected).max()
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 70, 70, 3"), np.uint8)
    exported = jax.export.export(jax.jit(encoder.apply))(shape)
    assert "bf16" not in exported.mlir_module()
    assert_close(exported.call(IMAGES), expected)
    assert_close(encoder.apply(IMAGES[:1]), expected[:1])


@given(st.lists(st.integers(0, 2), max_size=5), st.sampled_from(["float32", "bfloat16"]))
def test_encoder_is_batch_invariant(indices, precision):
    encoder = load_tiny_encoder(precision=precision)
    assert_identical(encoder.encode(IMAGES[indices]), encoder.encode(IMAGES)[indices])


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_gpu_code_path_matches_transformers_and_is_batch_invariant(
    monkeypatch, precision, tolerance
):
    monkeypatch.setattr(runtime, "is_cpu", lambda: False)
    monkeypatch.setattr("nbrf_jax.encoders.pretrained.is_cpu", lambda: False)
    monkeypatch.setattr(runtime, "GPU_TOKENS_PER_BATCH", 2 * 26)
    encoder = load_encoder(
        source=str(TINY_CHECKPOINT), image_size=70, views=tuple(EXPECTED_VIEWS), precision=precision
    )
    assert encoder.batch_size == 2
    features = encoder.encode(IMAGES)
    assert_close(features, np.stack(list(EXPECTED_VIEWS.values()), 1), tolerance)
    assert_identical(encoder.encode(IMAGES[1:]), features[1:])


@pytest.mark.parametrize(
    ("capability", "head_size", "expected"),
    [(9.0, 64, "cudnn"), (12.0, 64, "cudnn"), (9.0, 20, "xla"), (None, 64, "xla"), (7.5, 64, None)],
)
def test_attention_kernel_follows_compute_capability(monkeypatch, capability, head_size, expected):
    monkeypatch.delenv(runtime.PRECISION_VARIABLE, raising=False)
    monkeypatch.setattr(runtime, "is_cpu", lambda: False)
    monkeypatch.setattr(runtime, "_get_compute_capability", lambda: capability)
    assert runtime.choose_attention(runtime.choose_precision(384), head_size) == expected


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="requires the CPU backend")
def test_precision_follows_cpu_flags_unless_overridden(monkeypatch):
    monkeypatch.delenv(runtime.PRECISION_VARIABLE, raising=False)
    monkeypatch.setattr(runtime, "CPU_INFO_PATH", Path("cpuinfo"))
    assert runtime.choose_precision(384) == "float32"
    for flags, precision in (("avx2 avx512f", "float32"), ("avx512_bf16 fsrm", "bfloat16")):
        Path("cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flags}\n")
        assert runtime.choose_precision(384) == precision
    assert runtime.choose_precision(16) == "float32"
    monkeypatch.setenv(runtime.PRECISION_VARIABLE, "float32")
    assert runtime.choose_precision(384) == "float32"
    monkeypatch.setenv(runtime.PRECISION_VARIABLE, "half")
    with pytest.raises(InputError, match="float32 or bfloat16"):
        runtime.choose_precision(384)


def test_map_in_threads_is_concurrent_ordered_and_bounded():
    barrier, items = threading.Barrier(2, timeout=30), iter(range(1000))

    def process_item(item):
        if item < 2:
            barrier.wait()
        return item

    results = runtime.map_in_threads(process_item, items, 2, 2)
    assert [next(results) for _ in range(5)] == list(range(5))
    results.close()
    assert next(items) < 10


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "dinov2_with_registers"}, "model_type must be dinov2, got dinov2_with"),
        ({"hidden_act": "relu"}, "hidden_act must be gelu, got relu"),
        ({"patch_size": 16}, "patch_size must be 14, got 16"),
        ({"num_attention_heads": 3}, "must divide hidden_size"),
        ({"num_hidden_layers": 3}, "encoder.layer.2"),
    ],
)
def test_load_encoder_rejects_unsupported_config(overrides, message):
    shutil.copytree(TINY_CHECKPOINT, "weights")
    config = json.loads((TINY_CHECKPOINT / "config.json").read_text())
    Path("weights/config.json").write_text(json.dumps(config | overrides))
    with pytest.raises(InputError, match=f"not a supported DINOv2 checkpoint.*{message}"):
        load_encoder(source="weights")


def test_load_encoder_detects_modified_weights_with_unchanged_size_and_mtime():
    path = Path(shutil.copytree(TINY_CHECKPOINT, "weights"), "model.safetensors")
    sha256, status = load_encoder(source="weights").fingerprint, path.stat()
    assert load_encoder(source="weights", sha256=sha256).fingerprint == sha256
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match=f"needs the weights with SHA-256 {sha256}"):
        load_encoder(source="weights", sha256=sha256)


def test_open_checkpoint_detects_modification_while_open():
    path = Path(shutil.copytree(TINY_CHECKPOINT, "weights"), "model.safetensors")
    with (
        pytest.raises(InputError, match="modified while it was being read"),
        hub.open_checkpoint(DINOV2_SMALL, "weights", None),
    ):
        os.utime(path, (0, 0))


@pytest.mark.skipif(sys.platform != "linux", reason="the cache is redirected by XDG_CACHE_HOME")
def test_feature_cache_keeps_existing_entries_when_full():
    with closing(FeatureCache()) as feature_cache:
        feature_cache.put(b"old", b"value")
        feature_cache._execute("PRAGMA max_page_count = 1")  # any growth fails with SQLITE_FULL
        feature_cache.put(b"new", bytes(100_000))
    with closing(FeatureCache()) as feature_cache:
        assert (feature_cache.get(b"old"), feature_cache.get(b"new")) == (b"value", None)


def test_download_uses_pinned_revision_and_verifies_digest(monkeypatch):
    requests = set()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")

    def fake_download(repository, filename, revision):
        requests.add((repository, revision))
        return TINY_CHECKPOINT / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake_download)
    with pytest.raises(InputError, match=f"SHA-256 {DINOV2_SMALL.sha256}"):
        load_encoder()
    assert requests == {("facebook/dinov2-small", DINOV2_SMALL.revision)}

    def fail_download(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(InputError, match=r"could not download.*set `weights` to a directory"):
        load_encoder()


def run_python_online(code, **variables):
    """Return the stdout of `code`, run in a subprocess with the Hub's offline mode disabled."""
    environment = os.environ | variables
    del environment["HF_HUB_OFFLINE"]
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_cached_checkpoint_loads_without_network_or_flax():
    snapshot = Path("hub/models--facebook--dinov2-small/snapshots", DINOV2_SMALL.revision)
    shutil.copytree(TINY_CHECKPOINT, snapshot)
    code = f"""
import os, sys
# Exit before any DNS lookup or connection, because the client might swallow an exception.
sys.addaudithook(lambda event, _: event in ("socket.getaddrinfo", "socket.connect") and os._exit(3))
from nbrf_jax.encoders.pretrained import load_encoder
print(load_encoder(sha256={load_tiny_encoder().fingerprint!r}).width, "flax" in sys.modules)
"""
    output = run_python_online(code, HF_HUB_CACHE=str(Path("hub").resolve()))
    assert output.split() == ["16", "False"]


PRETRAINED_PREDICTION_CODE = """
import json, sys
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image
import nbrf_jax

def crop_tiles(name, top, lefts):
    photograph = load_sample_image(name)
    return [photograph[top : top + 200, left : left + 200] for left in lefts]

def to_grayscale(image):
    return np.array(Image.fromarray(image).convert("L").convert("RGB"))

images = crop_tiles("china.jpg", 100, range(60, 160, 25))
images += crop_tiles("flower.jpg", 120, range(170, 270, 25))
model = nbrf_jax.fit(np.stack(images), ["temple"] * 4 + ["flower"] * 4, backbone="dinov2-small")
queries = crop_tiles("china.jpg", 140, [100]) + crop_tiles("flower.jpg", 150, [210])
queries += [to_grayscale(image[:, ::-1]) for image in queries]
queries.append(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8))
prediction = model.predict(np.stack(queries))
print(json.dumps([prediction.best_class.tolist(), prediction.score.tolist()]))
"""


def test_pretrained_dinov2_small_classifies_photographs():
    # `HF_HUB_CACHE` was resolved at import, before the fixture redirected `XDG_CACHE_HOME`.
    output = run_python_online(
        PRETRAINED_PREDICTION_CODE, HF_HUB_CACHE=huggingface_hub.constants.HF_HUB_CACHE
    )
    labels, scores = json.loads(output)
    # Random weights classify by colour, so they fail on the mirrored greyscale queries.
    assert labels[:4] == ["temple", "flower", "temple", "flower"]
    assert min(scores[:4]) > scores[4]
