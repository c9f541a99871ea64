"""Resumable execution of many runs into one result file."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from nbrf_jax.benchmarks.timing import get_machine_metadata
from nbrf_jax.config.run_config import RunConfig
from nbrf_jax.data.sources import read_dataset
from nbrf_jax.device import get_default_device_config
from nbrf_jax.errors import InputError, run_and_capture_error
from nbrf_jax.evaluation.results import ResultRow, record_result
from nbrf_jax.evaluation.test_set import TestSet
from nbrf_jax.model.classifier import Model
from nbrf_jax.training import fit, gradient
from nbrf_jax.training.gradient import train_seeds
from nbrf_jax.workflows.grid import format_cell_name, format_run_name, get_cell_settings
from nbrf_jax.workflows.job import TrainingJob

DATASET_CACHE_SIZE = 8


class RunResult(NamedTuple):
    """A run's configuration, and its result row or the error that ended it."""

    config: RunConfig
    result: ResultRow | Exception


class Sweep:
    """Trains and evaluates runs in one process, reusing data sets and compiled programs.

    Args:
        results_path: the JSON Lines file to write. Checkpoints are written next to it.
        seed_batch_size: the number of seeds to train at once with `vmap`; by default, the device's.
    """

    def __init__(self, results_path: Path, seed_batch_size: int | None = None) -> None:
        self._results_path = results_path
        self._seed_batch_size = seed_batch_size or get_default_device_config().vmapped_seed_count
        self._dataset_reader = lru_cache(DATASET_CACHE_SIZE)(read_dataset)
        self._machine_info = get_machine_metadata()

    def run(self, configs: Sequence[RunConfig]) -> Iterator[RunResult]:
        """Run each of `configs`, resuming from any checkpoint, and record it when it finishes."""
        for batch in self._batch_seeds(configs):
            results = run_and_capture_error(self._run_batch, batch) if len(batch) > 1 else None
            for index, config in enumerate(batch):
                # A batch fails if it exceeds memory or its data shapes differ; retry its seeds.
                result = (
                    results[index]
                    if isinstance(results, list)
                    else run_and_capture_error(self._run_single, config)
                )
                if not isinstance(result, Exception):
                    record_result(self._results_path, format_run_name(config), result)
                    checkpoint = self._get_checkpoint_path(config)
                    # The pattern also matches the temporary file of an interrupted write.
                    for path in checkpoint.parent.glob(f"*{checkpoint.name}*"):
                        path.unlink()
                yield RunResult(config, result)

    def _batch_seeds(self, configs: Sequence[RunConfig]) -> list[list[RunConfig]]:
        """Batches within a cell, sorted by seed so that a partial sweep covers every cell."""
        cells: dict[str, list[RunConfig]] = {}
        for config in configs:
            cells.setdefault(format_cell_name(config), []).append(config)
        batches = [
            runs[start : start + self._seed_batch_size]
            for runs in cells.values()
            for start in range(0, len(runs), self._seed_batch_size)
        ]
        return sorted(batches, key=lambda batch: batch[0].seed)

    def _run_single(self, config: RunConfig) -> ResultRow:
        job = TrainingJob(config, self._get_checkpoint_path(config), self._dataset_reader)
        task, test_set = job.load_data()
        return self._build_row(job, fit.train_model(task), test_set, 1)

    def _run_batch(self, configs: Sequence[RunConfig]) -> list[ResultRow | Exception]:
        jobs = [TrainingJob(config, None, self._dataset_reader) for config in configs]
        if not jobs[0].plan.variant.solver.is_iterative:
            raise InputError("only variants trained by gradient descent can batch their seeds")
        tasks, test_sets = zip(*(job.load_data() for job in jobs), strict=True)
        runs = [gradient.prepare_run(task) for task in tasks]

        def finish_run(index: int) -> ResultRow:
            model = fit.build_model(tasks[index], runs[index].get_result())
            return self._build_row(jobs[index], model, test_sets[index], len(runs))

        return [
            error or run_and_capture_error(finish_run, index)
            for index, error in enumerate(train_seeds(runs))
        ]

    def _get_checkpoint_path(self, config: RunConfig) -> Path:
        digest = hashlib.sha256(format_run_name(config).encode(errors="replace")).hexdigest()
        return self._results_path.with_name(f".{digest[:16]}.safetensors")

    def _build_row(
        self, job: TrainingJob, model: Model, test_set: TestSet, seed_count: int
    ) -> ResultRow:
        metrics = job.evaluate(model, test_set).metrics
        return {
            **{key: metrics[key] for key in ("variant", "dataset", "seed")},
            "cell": get_cell_settings(job.config),
            "config": job.resolved_config.to_dict(),
            "metrics": metrics,
            "epochs": len(model.training["history"]),
            "seeds_together": seed_count,
            "machine": self._machine_info,
        }
