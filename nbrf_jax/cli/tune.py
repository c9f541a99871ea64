"""`nbrf tune`."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbrf_jax.cli import flags, runtime
from nbrf_jax.cli.console import print_lines
from nbrf_jax.config.run_config import merge_settings, read_settings
from nbrf_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    parser.add_argument(
        "--trials", type=flags.parse_positive_int, default=20, metavar="N", help="default: 20"
    )
    parser.add_argument(
        "--search",
        nargs="+",
        metavar="SETTING",
        help="the search space, each as NAME, NAME=LOW:HIGH or NAME=A,B,C (default: "
        "learning_rate, weight_decay, dropout and augment)",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: in runs/; an existing search is resumed"
    )
    flags.add_run_config_flags(parser)


def run(
    config: str | None, out: Path | None, trials: int, search: Sequence[str] | None, **settings: Any
) -> None:
    """Run a hyperparameter search until its output directory holds `trials` trials."""
    run_config = merge_settings(read_settings(config) if config else {}, settings)
    runtime.configure_process()
    import optuna

    from nbrf_jax.workflows.run_directory import (
        LOCK_FILE,
        RUNS_DIRECTORY,
        acquire_lock,
        format_directory_name,
    )
    from nbrf_jax.workflows.tune import (
        BEST_CONFIG_FILE,
        PLOT_FILE,
        TRIALS_FILE,
        HyperparameterSearch,
    )

    output_directory = out or RUNS_DIRECTORY / f"tune-{format_directory_name(run_config)}"
    if not (output_directory / TRIALS_FILE).exists() and any(output_directory.glob("[!.]*")):
        raise InputError(
            f"{output_directory} is not empty, and contains no search; choose another --out"
        )
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with acquire_lock(output_directory / LOCK_FILE):
            tuner = HyperparameterSearch(run_config, search, output_directory)
            print_lines(f"{len(tuner.trials)} of {trials} trials are done, in {output_directory}")
            for trial in tuner.run(trials):
                print_lines(_format_trial(trial, tuner.objective))
            tuner.write_results()
    except KeyboardInterrupt:
        raise KeyboardInterrupt("the same command continues the search") from None
    if "failure" in tuner.best:
        raise InputError("every trial failed, as listed above; pass other values to --search")
    config_path = shlex.quote(str(output_directory / BEST_CONFIG_FILE))
    print_lines(
        "",
        f"The best is {_format_trial(tuner.best, tuner.objective)}",
        f"The plot is {output_directory / PLOT_FILE}",
        f"Train it on the full training set with train --config {config_path}",
    )


def _format_trial(trial: dict[str, Any], objective_name: str) -> str:
    settings = " ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in trial["settings"].items()
    )
    outcome = trial.get("failure") or f"{objective_name} {trial['objective']:.2%}"
    return f"trial {trial['number']}, {settings}: {outcome}"
