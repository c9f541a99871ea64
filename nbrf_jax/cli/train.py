"""`nbrf train`."""

from __future__ import annotations

import argparse
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbrf_jax.cli import flags, runtime
from nbrf_jax.cli.console import print_lines
from nbrf_jax.config.run_config import RunConfig, merge_settings, read_settings
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from nbrf_jax.workflows.job import TrainingJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run directory (default: a new one in runs/)"
    )
    parser.add_argument("--resume", action="store_true", help="continue a run from its checkpoint")
    parser.add_argument(
        "--dry-run", action="store_true", help="print the data summary and the settings, and exit"
    )
    flags.add_run_config_flags(parser)
    group = parser.add_argument_group("data parallelism, for the encoder and each batch")
    group.add_argument(
        "--devices", type=flags.parse_positive_int, metavar="N", help="number of devices per host"
    )
    group.add_argument("--host", type=_parse_host, metavar="I/N", help="this host's index, from 0")
    group.add_argument(
        "--coordinator", type=_parse_address, metavar="ADDRESS:PORT", help="where host 0 listens"
    )


def _parse_host(text: str) -> tuple[int, int]:
    index, host_count = flags.parse_index_and_count(text)
    if index == host_count:
        raise argparse.ArgumentTypeError(
            f"hosts count from 0, so the index must be below {host_count}, got {text!r}"
        )
    return index, host_count


def _parse_address(text: str) -> str:
    if not (match := re.fullmatch(r"\S+:(\d{1,5})", text)) or not 0 < int(match[1]) < 2**16:
        raise argparse.ArgumentTypeError(f"expected a host and port, as node1:7777, got {text!r}")
    return text


def run(
    config: str | None,
    out: Path | None,
    resume: bool,
    dry_run: bool,
    devices: int | None,
    host: tuple[int, int] | None,
    coordinator: str | None,
    **settings: Any,
) -> None:
    """Train a model. Flags override `config`, which overrides a resumed run's saved settings."""
    from nbrf_jax.workflows.run_directory import (
        CHECKPOINT_FILE,
        create_run_directory,
        find_latest_run_directory,
        find_resumable_config,
        lock_run_directory,
    )

    if (host is None) != (coordinator is None):
        raise InputError("--host and --coordinator must be passed together, got only one")
    layers = [read_settings(config) if config else {}, settings]
    run_config, checkpoint_path = merge_settings(*layers), None
    if resume:
        run_directory = out or find_latest_run_directory(run_config)
        run_config = merge_settings(read_settings(find_resumable_config(run_directory)), *layers)
        checkpoint_path = run_directory / CHECKPOINT_FILE
    if dry_run:
        job, _ = _prepare_job(run_config, checkpoint_path)
        full_config = run_config.with_overrides(job.plan.settings.get_training_settings())
        print(f"\n{full_config.to_toml()}", end="")
        return
    if host and host[0] > 0:  # only host 0 writes files
        _train_job(*_prepare_job(run_config, checkpoint_path, devices, host, coordinator), None)
        return
    if not resume:
        run_directory = out or create_run_directory(run_config)

    try:
        with lock_run_directory(run_directory, run_config, resume):
            checkpoint_path = run_directory / CHECKPOINT_FILE
            job, summary = _prepare_job(run_config, checkpoint_path, devices, host, coordinator)
            metrics = _train_job(job, summary, run_directory)
    except KeyboardInterrupt:
        hint = f"continue with train --resume --out {shlex.quote(str(run_directory))}"
        raise KeyboardInterrupt(hint) from None
    from nbrf_jax.cli.summaries import print_metrics, print_sample_note

    print_metrics(metrics)
    print_lines("", f"The model, metrics and plots are in {run_directory}; open report.html there")
    print_sample_note(run_config.dataset)


def _prepare_job(
    run_config: RunConfig,
    checkpoint_path: Path | None,
    device_count: int | None = None,
    host: tuple[int, int] | None = None,
    coordinator: str | None = None,
) -> tuple[TrainingJob, str]:
    """Configure the devices, read the data, and print and return its summary with the job."""
    devices = tuple(runtime.configure_devices(device_count, host, coordinator))
    from nbrf_jax.workflows.job import TrainingJob

    job_config = run_config.with_gradient_descent() if host else run_config
    job = TrainingJob(job_config, checkpoint_path, devices=devices)
    print(summary := _describe_job(job, job_config), flush=True)
    return job, summary


def _train_job(job: TrainingJob, summary: str, run_directory: Path | None) -> dict[str, Any]:
    from nbrf_jax.cli.progress import ProgressReporter
    from nbrf_jax.workflows.run import run_training

    with ProgressReporter() as reporter:
        return run_training(job, run_directory, reporter, summary)


def _describe_job(job: TrainingJob, run_config: RunConfig) -> str:
    import numpy as np

    from nbrf_jax.cli.summaries import describe_dataset, describe_plan

    train_labels, test_labels = (job.labels[indices] for indices in job.split_rows())
    is_known = np.isin(test_labels, train_labels)
    split_text = (
        f"{len(train_labels):,} training and {is_known.sum():,} test examples "
        f"({'random' if job.is_pooled else 'predefined'} split)"
    )
    unseen_labels, variant = test_labels[~is_known], job.plan.variant
    lines = [
        describe_dataset(run_config.dataset, job.dataset, train_labels, unseen_labels, split_text),
        describe_plan(job.plan),
    ]
    if (names := run_config.get_explicit_gradient_settings()) and not variant.solver.is_iterative:
        lines.append(f"Unused, since {variant.name} is fitted in closed form: {', '.join(names)}")
    return "\n".join(lines)
