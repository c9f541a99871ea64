"""What all benchmarks share: interleaved timing, machine metadata and loading the peers.

A peer is a tuned implementation of the same computation in another framework, such as PyTorch.
"""

import importlib.util
import math
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nbrf_jax import __version__
from nbrf_jax.data.images import count_cores
from nbrf_jax.device import is_cpu
from nbrf_jax.errors import InputError
from nbrf_jax.files import get_resource_directory

MIN_SAMPLE_SECONDS = 0.2
# Idle worker threads busy-wait for a short time, which would slow down the next case.
COOLDOWN_SECONDS = 0.02
CPU_MATRIX_SIZE, GPU_MATRIX_SIZE = 2048, 8192


class BenchmarkCase(NamedTuple):
    """One implementation to time."""

    run: Callable[[int], object]  # repeats the work that many times, and blocks until it is done
    compile_seconds: float | None = None
    repeat_count: int | None = None  # per sample; None repeats for `MIN_SAMPLE_SECONDS`
    items_per_repeat: int = 1  # times are reported per item


def make_blocking_case(
    function: Callable[[], object], compile_seconds: float | None = None
) -> BenchmarkCase:
    """Return a case that calls `function`, and blocks until each call's result is ready."""

    def run(repeat_count: int) -> None:
        for _ in range(repeat_count):
            jax.block_until_ready(function())

    return BenchmarkCase(run, compile_seconds)


def measure_seconds(function: Callable[..., object], *arguments: Any) -> float:
    """Return the wall-clock duration of `function(*arguments)`."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_benchmarks(
    cases: Mapping[str, BenchmarkCase], round_count: int
) -> dict[str, dict[str, Any]]:
    """Time the cases in interleaved rounds, so that drift in machine speed affects all equally.

    Args:
        cases: The cases by name. Each is run once beforehand as a warm-up.
        round_count: Number of samples of each case.

    Returns:
        For each name, the median "ms" and quartiles "ms_q1" and "ms_q3" in milliseconds per item,
        and "compile_seconds".
    """
    repeat_counts = {}
    for name, case in cases.items():
        case.run(case.repeat_count or 1)
        repeat_counts[name] = case.repeat_count or math.ceil(
            MIN_SAMPLE_SECONDS / measure_seconds(case.run, 1)
        )
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(round_count):
        for name, case in cases.items():
            time.sleep(COOLDOWN_SECONDS)
            item_count = repeat_counts[name] * case.items_per_repeat
            samples[name].append(1e3 * measure_seconds(case.run, repeat_counts[name]) / item_count)
    timings = {}
    for name, case in cases.items():
        q1, median, q3 = np.percentile(samples[name], (25, 50, 75)).round(5).tolist()
        compile_seconds = case.compile_seconds and round(case.compile_seconds, 3)
        timings[name] = {"ms": median, "ms_q1": q1, "ms_q3": q3, "compile_seconds": compile_seconds}
    return timings


def measure_matmul_gflops(dtype: str = "float32", precision: str = "default") -> float:
    """Return the default device's peak GFLOP/s on a large square matrix product in XLA.

    Args:
        dtype: dtype of the operands.
        precision: The `precision` argument of `jax.numpy.matmul`.
    """
    size = CPU_MATRIX_SIZE if is_cpu() else GPU_MATRIX_SIZE
    matrix = jnp.ones((size, size), dtype)
    square = jax.jit(lambda x: jnp.matmul(x, x, precision=precision))
    seconds = min(measure_seconds(lambda: square(matrix).block_until_ready()) for _ in range(8))
    return round(2 * size**3 / seconds / 1e9, 1)


def get_machine_metadata() -> dict[str, Any]:
    """Return this process's device, CPU model, usable core count and package versions."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu_names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = {package.name: package.version for package in metadata.distributions()}
    return {
        "device": jax.devices()[0].device_kind,
        "cpu": next(cpu_names, platform.processor() or platform.machine()),
        "cores": count_cores(),
        "nbrf_jax": __version__,
        "python": platform.python_version(),
        **{x: versions[x] for x in ("flax", "jax", "onnxruntime", "torch") if x in versions},
    }


def load_peer(name: str, required_packages: Sequence[str] = ("torch",)) -> ModuleType:
    """Import a module from the `peers` resource directory.

    Args:
        name: The module's file name, without ".py".
        required_packages: The optional packages that it imports.
    """
    if missing := [x for x in required_packages if importlib.util.find_spec(x) is None]:
        raise InputError(f"the peers require more packages; run pip install {' '.join(missing)}")
    path = get_resource_directory("peers") / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def get_torch_device() -> str:
    """Return PyTorch's name for JAX's default device."""
    import torch

    if is_cpu():
        return "cpu"
    if not torch.cuda.is_available():
        raise InputError("JAX uses a GPU, but PyTorch has no CUDA support; install its CUDA build")
    return "cuda"
