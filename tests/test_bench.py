"""Tests that the benchmarks time the intended computation. No test asserts a speed."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, capture_figures

from nbrf_jax import heads
from nbrf_jax.benchmarks import timing
from nbrf_jax.benchmarks.heads import IMPLEMENTATIONS, compute_gradients
from nbrf_jax.benchmarks.network import Workload
from nbrf_jax.benchmarks.tables import format_benchmark_report
from nbrf_jax.cli.main import main

TINY_FLAGS = ["--classes=3", "--hidden=4", "--batch=5", "--rounds=1", "--json"]


@pytest.fixture
def run_bench(monkeypatch, capsys):
    monkeypatch.setattr(timing, "MIN_SAMPLE_SECONDS", 1e-3)
    monkeypatch.setattr(timing, "CPU_MATRIX_SIZE", 64)
    monkeypatch.setattr(timing, "GPU_MATRIX_SIZE", 64)

    def run(*arguments):
        assert main(["bench", arguments[0], *TINY_FLAGS, *arguments[1:]]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def compute_reference_logits(params, features):
    hidden = jnp.einsum("rf,chf->rch", features, params["hidden_kernel"])
    hidden = jax.nn.leaky_relu(hidden + params["hidden_bias"][None])
    logits = jnp.einsum("rch,coh->rco", hidden, params["output_kernel"])
    return logits + params["output_bias"][None]


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_head_implementations_match_reference_gradients(name):
    params = heads.init(jax.random.key(0), 3, 6, 4, 3)
    features = np.random.default_rng(0).normal(size=(5, 6)).astype("f")
    labels, implementation = np.int32([0, 1, 2, -1, 0]), IMPLEMENTATIONS[name]
    compute_expected = jax.grad(
        lambda *inputs: heads.loss(compute_reference_logits(*inputs), labels), (0, 1)
    )
    params_gradient, features_gradient = compute_expected(params, features)
    assert_close(
        compute_gradients(implementation, implementation.convert_params(params), features, labels),
        (implementation.convert_params(params_gradient), features_gradient),
    )


@pytest.mark.parametrize(
    ("name", "matmul_count", "has_loop"),
    [
        ("vmapped", 2, False),
        ("plain vmap", 2, False),
        ("scan", 2, True),
        ("jitted loop", 2 * 7, False),
    ],
)
def test_head_implementations_trace_to_expected_primitives(name, matmul_count, has_loop):
    implementation = IMPLEMENTATIONS[name]
    params = implementation.convert_params(heads.init(jax.random.key(0), 7, 6, 4, 3))
    jaxpr = str(jax.make_jaxpr(implementation.apply)(params, np.zeros((5, 6), "f")))
    assert jaxpr.count("dot_general[") == matmul_count
    assert ("scan[" in jaxpr or "while[" in jaxpr) == has_loop


def test_bench_heads_reports_faster_loops_and_keeps_existing_plot(run_bench):
    Path("bench-heads.png").write_text("existing")
    with capture_figures():
        result = run_bench("heads", "--features=6")
    assert Path("bench-heads.png").read_text() == "existing" and Path("bench-heads-2.png").exists()
    timings = result["rows"][0]["timings"]
    for name, statistics in timings.items():
        statistics["ms"] = 1 if name == "vmapped" else 2
    assert "No loop is faster" in format_benchmark_report(result)
    timings["scan"]["ms"] = 0.75
    assert "the scan takes 25.0% less time" in format_benchmark_report(result)


@pytest.mark.parametrize("subject", ["step", "predict"])
def test_speedup_uses_fastest_peer_mode(run_bench, subject):
    result = run_bench(subject, "--variant=nbrf2-sf", "--shape", "16", "16", "1")
    (row,) = result["rows"]
    baseline = row["timings"]["nbrf_jax"]
    row["timings"] |= {f"pytorch {x}": baseline | {"ms": x * baseline["ms"]} for x in (3, 2, 4)}
    assert "pytorch: geometric mean 2.00" in format_benchmark_report(result)


def test_bench_predict_accepts_single_image_and_any_backbone(run_bench):
    flags = ("--variant=RF", "--backbone=none", "--shape", "4", "4", "1")
    result = run_bench("predict", *flags, "--batch=1")
    assert "| RF, batch 1, 4x4x1, 3 classes, 4 hidden, none |" in format_benchmark_report(result)
    assert main(["bench", "step", *flags, "--peer"]) == 2


def test_bench_step_reports_time_per_seed(run_bench, monkeypatch):
    def fake_measure_seconds(function, *arguments):
        function(*arguments)
        return 0.006 * math.prod(arguments)

    monkeypatch.setattr(timing, "measure_seconds", fake_measure_seconds)
    flags = ("--variant=RF", "--backbone=none", "--shape", "4", "4", "1", "--seeds=3")
    result = run_bench("step", *flags)
    assert result["rows"][0]["timings"]["nbrf_jax"]["ms"] == 2
    assert "each of 3 seeds" in format_benchmark_report(result)


def test_bench_times_pytorch_peer(run_bench):
    pytest.importorskip("torch")
    for subject in ("step", "predict"):
        result = run_bench(subject, "--peer", "--variant=NBRF-TF", "--shape", "16", "16", "1")
        assert "Speed-up over pytorch" in format_benchmark_report(result)


def test_time_benchmarks_reports_time_per_repeat(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def make_case(seconds):
        def advance_clock(repeat_count):
            clock[0] += seconds * repeat_count

        return timing.BenchmarkCase(advance_clock)

    timings = timing.time_benchmarks(
        {"fast": make_case(0.002), "slow": make_case(0.5)}, round_count=2
    )
    assert (timings["fast"]["ms"], timings["slow"]["ms"]) == (2, 500)


def test_flop_counts_match_manual_calculation():
    conv1, conv2, dense = 24 * 24 * 25 * 20, 8 * 8 * 500 * 50, 800 * 5000
    assert Workload("NBRF2-SF").count_predict_flops() == 200 * (conv1 + conv2 + dense)
    assert Workload("NBRF2-SF").count_step_flops() == 200 * (2 * conv1 + 3 * conv2 + 5 * dense)
