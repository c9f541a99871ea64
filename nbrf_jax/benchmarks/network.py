"""Time the training step and the prediction of a trainable network, on random images."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from numpy import ndarray

from nbrf_jax.backbones.lenet import CHANNELS, KERNEL_SIDE
from nbrf_jax.benchmarks import reference
from nbrf_jax.benchmarks.timing import (
    BenchmarkCase,
    get_torch_device,
    load_peer,
    make_blocking_case,
    measure_matmul_gflops,
    measure_seconds,
    time_benchmarks,
)
from nbrf_jax.config.registry import BACKBONES, PAPER_VARIANTS, find_variant
from nbrf_jax.config.settings import PRECISIONS, Config
from nbrf_jax.data.summary import summarise
from nbrf_jax.evaluation.results import ResultRow
from nbrf_jax.training.assembly import make_learner
from nbrf_jax.training.device_loop import DeviceLoop, MetricAccumulator
from nbrf_jax.training.fit import fit
from nbrf_jax.training.forward import Batch
from nbrf_jax.training.gradient import stack_trees

EXAMPLE_COUNT = 5000


class Workload(NamedTuple):
    """A variant and a problem size. The field names are keys of the result rows."""

    variant: str
    batch: int = 100
    shape: tuple[int, ...] = (28, 28, 1)
    classes: int = 10
    hidden: int = 500
    backbone: str = "lenet"

    def make_config(self) -> Config:
        """Return the training settings."""
        return Config(self.variant, self.backbone, hidden=self.hidden)

    def make_examples(self) -> tuple[ndarray, ndarray]:
        """Return random uint8 images [count, *shape] and labels [count], in whole batches."""
        rng = np.random.default_rng(0)
        count = self.batch * math.ceil(max(EXAMPLE_COUNT, self.classes) / self.batch)
        labels = rng.permutation(count) % self.classes
        return rng.integers(0, 256, (count, *self.shape), np.uint8), labels

    def count_predict_flops(self) -> int:
        """Count the FLOPs of LeNet's convolutions and the heads' hidden layer, for one batch."""
        return self.batch * sum(self._count_layer_flops())

    def count_step_flops(self) -> int:
        """Count the same layers' FLOPs in a training step, with only the necessary gradients."""
        conv1, conv2, dense = self._count_layer_flops()
        per_image = 2 * conv1 + 3 * conv2 + 3 * dense  # the images need no gradient
        per_noise_row = {None: 0, "SF": 2 * dense, "TF": conv1 + conv2 + 2 * dense, "BF": dense}
        noise = find_variant(self.variant).noise
        return self.batch * (per_image + per_noise_row.get(noise, per_image))

    def _count_layer_flops(self) -> list[int]:
        height, width, in_channels = self.shape
        flops = []
        for out_channels in CHANNELS:
            height, width = ((size - KERNEL_SIDE + 1) // 2 for size in (height, width))
            flops.append(2 * 4 * height * width * KERNEL_SIDE**2 * in_channels * out_channels)
            in_channels = out_channels
        return [*flops, 2 * height * width * in_channels * self.classes * self.hidden]


def benchmark_step(
    workloads: Sequence[Workload],
    precision: str,
    with_peer: bool,
    with_reference: bool,
    round_count: int,
    seed_count: int = 1,
) -> Iterator[ResultRow]:
    """Time a step of the real training loop, and yield one result row per workload.

    Args:
        workloads: The variants and sizes.
        precision: The `precision` setting of `Config`.
        with_peer: Whether to time the PyTorch peer too.
        with_reference: Whether to time the textbook JAX implementation too.
        round_count: Number of timing samples.
        seed_count: Number of models to train at once. Times are per model.
    """
    peak_gflops = measure_matmul_gflops(*PRECISIONS[precision])
    settings = {"precision": precision, "seeds": seed_count}
    for workload in workloads:
        peer_cases = _make_peer_cases("step", workload, precision, seed_count) if with_peer else {}
        cases = _make_step_cases(workload, precision, with_reference, seed_count)
        timings = time_benchmarks(cases | peer_cases, round_count)
        results = _summarize_timings(workload, timings, workload.count_step_flops(), peak_gflops)
        yield workload._asdict() | settings | results


def benchmark_predict(
    workloads: Sequence[Workload], with_peer: bool, round_count: int
) -> Iterator[ResultRow]:
    """Time `Model.predict` from host arrays to host results, and yield one row per workload.

    Args:
        workloads: The variants and sizes.
        with_peer: Whether to time the PyTorch peer too.
        round_count: Number of timing samples.
    """
    peak_gflops = measure_matmul_gflops(precision="highest")
    for workload in workloads:
        peer_cases = _make_peer_cases("predict", workload, "float32") if with_peer else {}
        images, labels = workload.make_examples()
        # About 4 examples per class.
        subset = labels.argsort(kind="stable")[:: max(1, len(labels) // (4 * workload.classes))]
        config = workload.make_config()
        model = fit(images[subset], labels[subset], config, max_steps=1, validation_share=0)
        predict = partial(model.predict, images[: workload.batch])
        compile_seconds = max(measure_seconds(predict) - measure_seconds(predict), 0)
        cases = {"nbrf_jax": make_blocking_case(predict, compile_seconds)}
        timings = time_benchmarks(cases | peer_cases, round_count)
        results = _summarize_timings(workload, timings, workload.count_predict_flops(), peak_gflops)
        yield workload._asdict() | results


def _summarize_timings(
    workload: Workload, timings: dict[str, ResultRow], flop_count: int, peak_gflops: float
) -> ResultRow:
    """Add the FLOP utilisation, which is defined only for the paper's network."""
    utilization = None
    if "textbook" in BACKBONES[workload.backbone].baselines and workload.variant in PAPER_VARIANTS:
        utilization = round(flop_count / (timings["nbrf_jax"]["ms"] * peak_gflops * 1e6), 3)
    return {"matrix_gflops": peak_gflops, "share_of_matrix_rate": utilization, "timings": timings}


def _make_peer_cases(
    task: str, workload: Workload, precision: str, seed_count: int = 1
) -> dict[str, BenchmarkCase]:
    """Return a case for each of the peer's execution modes. `task` is "step" or "predict"."""
    peer = load_peer("torch_peer")
    runners = peer.make_runners(
        task, peer.Workload(*workload), get_torch_device(), precision, seed_count
    )
    return {
        f"pytorch {mode}": BenchmarkCase(run, items_per_repeat=seed_count)
        for mode, run in runners.items()
    }


def _make_step_cases(
    workload: Workload, precision: str, with_reference: bool, seed_count: int
) -> dict[str, BenchmarkCase]:
    config = workload.make_config().with_overrides(
        {"batch_size": workload.batch, "precision": precision}
    )
    images, labels = workload.make_examples()
    learner = make_learner(config, workload.shape, workload.classes, len(images))
    loop = DeviceLoop(learner, workload.batch, images, labels)
    summary = summarise(images, labels)
    state, reference_state = loop.init(0, summary), loop.init(0, summary)
    order = jax.device_put(np.arange(len(images), dtype=np.int32))
    loop.compile_seconds = 0.0
    if seed_count > 1:
        state, order = stack_trees([(state, order)] * seed_count)

    def run_steps(step_count: int) -> None:
        nonlocal state
        if seed_count > 1:
            state, metrics = loop.train_seeds(range(seed_count), state, order, step_count)
        else:
            state, metrics = loop.train(0, state, MetricAccumulator.create(), order, step_count)
        jax.device_get(metrics)

    device_config = learner.network.device_config
    step_count = device_config.choose_step_count(math.inf)
    run_steps(step_count)
    if seed_count == 1:  # stacked seeds would recompile for another step count
        seconds_per_step = measure_seconds(run_steps, step_count) / step_count
        step_count = device_config.choose_step_count(seconds_per_step)
    cases = {"nbrf_jax": BenchmarkCase(run_steps, loop.compile_seconds, step_count, seed_count)}
    if with_reference:
        key, inputs = jax.random.key(0), loop.data.inputs[: workload.batch]
        batch_labels = loop.data.labels[: workload.batch]
        batch = Batch(inputs, batch_labels, jax.device_put(len(inputs)), inputs)

        def run_reference_step() -> object:
            nonlocal reference_state
            reference_state = reference.train_step(learner, key, reference_state, batch)
            return reference_state

        compile_seconds = measure_seconds(
            lambda: reference.train_step.lower(learner, key, reference_state, batch).compile()
        )
        cases["textbook jax"] = make_blocking_case(run_reference_step, compile_seconds)
    return cases
