"""Tests that `bench photos` times the intended computation. No test asserts a speed."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import STORED_DIRECTORY, make_bar_images, save_image_directory

from nbrf_jax.benchmarks import photos, timing
from nbrf_jax.benchmarks.tables import format_benchmark_report
from nbrf_jax.cli.main import main
from nbrf_jax.encoders.pretrained import load_encoder
from nbrf_jax.model.classifier import Model

TINY_CHECKPOINT = STORED_DIRECTORY / "tiny-dinov2"


@pytest.fixture
def run_bench(monkeypatch, capsys):
    monkeypatch.setattr(timing, "MIN_SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(photos, "LARGE_IMAGE_SIZE", (800, 600))
    Path("tiny.toml").write_text(f"weights = {json.dumps(str(TINY_CHECKPOINT))}\nimage_size = 70")

    def run(*flags):
        flags = ("--config=tiny.toml", "--count=5", "--rounds=1", "--json", *flags)
        assert main(["bench", "photos", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_bench_photos_reports_predict_time_per_image(run_bench, monkeypatch):
    def fake_measure_seconds(function, repeat_count):
        initial_count = len(predicted_inputs)
        function(repeat_count)
        return (len(predicted_inputs) - initial_count) / 1000

    predicted_inputs, predict = [], Model.predict
    monkeypatch.setattr(Model, "predict", lambda m, x: predicted_inputs.extend(x) or predict(m, x))
    monkeypatch.setattr(timing, "measure_seconds", fake_measure_seconds)
    result = run_bench()
    assert [(x["files"], x["batch"], x["timings"]["nbrf_jax"]["ms"]) for x in result["rows"]] == [
        ("small files", 5, 1),
        ("12-megapixel files", 5, 1),
        ("one file at a time", 1, 1),
        ("decoded arrays", 5, 1),
    ]
    result["rows"] = result["rows"][:1]
    result["rows"][0]["timings"]["pytorch"] = {"ms": 3, "ms_q1": 3, "ms_q3": 3}
    result["rows"][0]["timings"]["slower peer"] = {"ms": 4, "ms_q1": 4, "ms_q3": 4}
    cells = [x.strip() for x in format_benchmark_report(result).splitlines()[-1].split("|")]
    assert cells[3:7] == ["1000.0", "pytorch", "3.00 ± 0.00", "3.00"]
    predicted_inputs.clear()
    user_paths = save_image_directory("images", *make_bar_images(3))
    assert run_bench("--folder=images")["rows"][0]["files"] == "given files"
    assert {Path(x) for x in predicted_inputs if isinstance(x, str)} == set(user_paths)


def test_peer_matches_encoder_features_in_every_mode():
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    pytest.importorskip("onnxscript")
    module = timing.load_peer("torch_photos")
    paths = photos.generate_jpegs(Path(), photos.SMALL_IMAGE_SIZE, 5)
    baseline = module.Peer(str(TINY_CHECKPOINT), "main", "cpu", paths)
    images = torch.stack(list(map(module.decode_image, paths))).numpy()
    tokens = load_encoder(source=str(TINY_CHECKPOINT)).encode(images)[:, -1]
    expected = tokens / np.linalg.norm(tokens, axis=1, keepdims=True)
    np.testing.assert_allclose(baseline.training_features, expected, atol=1e-4)
    baseline.encoder = baseline.float32_encoder
    load = baseline._make_process_loader()
    predict_in_processes = partial(baseline._predict_batches, load, baseline.encoder, 2)
    for predict in (*baseline.make_predictors().values(), predict_in_processes):
        assert predict(paths[::-1]).tolist() == [4, 3, 2, 1, 0]
        assert predict(paths[1:3]).tolist() == predict(images[1:3]).tolist() == [1, 2]
