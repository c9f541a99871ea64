"""Tests of `bin/measure gpu`, with `--rehearse` on the default device."""

import subprocess
import sys

import pytest
from support import ROOT

from nbrf_jax.encoders.pretrained import load_encoder
from nbrf_jax.evaluation import results
from scripts import doc_tables, measure_gpu
from scripts.random_weights import write_random_dinov2


def test_rehearsal_records_every_measurement(tmp_path, monkeypatch):
    command = [sys.executable, ROOT / "bin" / "measure", "gpu", "--rehearse", "--results", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    recorded = results.read_results(tmp_path / "rehearsal.jsonl")
    trainings = [f"train/{name}" for name in measure_gpu.TRAININGS]
    assert set(recorded) == {*trainings, *measure_gpu.BENCHMARKS, "study"}
    assert [recorded[name]["compared"] for name in trainings] == [20] * 4
    assert recorded["photos"]["weights"] == recorded["train/photos"]["weights"] == "random"
    assert recorded["study"]["seeds_together"] == 2
    assert str(tmp_path.parents[2]) not in (tmp_path / "rehearsal.jsonl").read_text()
    (tmp_path / "rehearsal.jsonl").rename(tmp_path / "speed-gpu.jsonl")
    monkeypatch.setattr(doc_tables, "RESULTS", tmp_path)
    table = doc_tables.TABLES["gpu"]()
    assert "each of 2 seeds" in table and "0 of 20" in table and "2 seeds of NBRF2-SF" in table


def test_measurements_record_failure_and_continue(tmp_path, monkeypatch):
    def run_benchmark(_, name):
        if name != "predict":
            raise measure_gpu.MeasurementError("no memory")
        return {"rows": []}

    monkeypatch.setattr(measure_gpu.commands, "query_machine_metadata", lambda: {"device": "cpu"})
    monkeypatch.setattr(measure_gpu.Runner, "run_benchmark", run_benchmark)
    results.record_result(tmp_path / "rehearsal.jsonl", "heads", {"rows": ["earlier"]})
    assert measure_gpu.run_gpu_measurements(tmp_path, "[hp]*", True, "sample") == [
        "heads",
        "photos",
    ]
    recorded = results.read_results(tmp_path / "rehearsal.jsonl")
    assert recorded["heads"]["rows"] == ["earlier"] and recorded["predict"]["rows"] == []
    assert "no memory" in recorded["photos"]["error"]


def test_run_command_times_out_at_deadline(tmp_path):
    runner = measure_gpu.Runner(tmp_path, 0, True, "sample", ())
    with pytest.raises(measure_gpu.MeasurementError, match="timed out"):
        runner.run_command("train")


@pytest.mark.parametrize(
    ("score", "has_error"), [(0.505, False), (0.6, True), (float("nan"), True)]
)
def test_compare_predictions_reports_scores_beyond_tolerance(score, has_error):
    expected = [{"label": "a", "score": 0.9}, {"label": "unknown", "score": 0.5}]
    actual = [expected[0], {"label": "b", "score": score}]
    row = measure_gpu.compare_predictions(actual, expected, 0.01)
    assert ("error" in row, row["changed_answers"]) == (has_error, 1)


def test_random_weights_match_dinov2_small_architecture(tmp_path):
    write_random_dinov2(tmp_path / "weights")
    encoder = load_encoder(source=str(tmp_path / "weights"))
    assert (len(encoder.weights.blocks), encoder.head_count, encoder.get_output_shape(())) == (
        12,
        6,
        (8, 384),
    )
