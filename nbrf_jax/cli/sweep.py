"""`nbrf sweep`."""

import argparse
import shlex
from pathlib import Path

from nbrf_jax.cli import flags, runtime
from nbrf_jax.cli.console import print_error, print_lines
from nbrf_jax.errors import InputError, escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    parser.add_argument("config", help="a TOML grid, or a packaged one such as paper")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/CONFIG")
    parser.add_argument(
        "--seeds", type=flags.parse_positive_int, metavar="N", help="overrides the config's seeds"
    )
    parser.add_argument("--dataset", help="overrides the config's datasets")
    flags.add_shard_flag(parser, "runs")
    parser.add_argument(
        "--together",
        type=flags.parse_positive_int,
        metavar="N",
        help="number of seeds to train in one vectorized run (default: 1; on a GPU, 10)",
    )
    parser.add_argument(
        "--list", action="store_true", dest="list_only", help="list the pending runs, and exit"
    )


def run(
    config: str,
    out: Path | None,
    seeds: int | None,
    dataset: str | None,
    shard: tuple[int, int],
    together: int | None,
    list_only: bool,
) -> None:
    """Train the runs of the grid `config` that have no result in the output directory yet."""
    runtime.configure_process()
    from nbrf_jax.evaluation.results import read_results
    from nbrf_jax.workflows.grid import format_run_name, read_grid, take_shard
    from nbrf_jax.workflows.run_directory import RUNS_DIRECTORY, acquire_lock

    shard_index, shard_count = shard
    output_directory = out or RUNS_DIRECTORY / Path(config).stem
    run_configs = take_shard(read_grid(config, seeds, dataset), shard_index, shard_count)
    completed = read_results(output_directory)
    pending = [
        run_config for run_config in run_configs if format_run_name(run_config) not in completed
    ]
    if list_only:
        for run_config in pending:
            print(escape_control_characters(format_run_name(run_config)))
        return
    print_lines(
        f"{len(pending):,} of {len(run_configs):,} runs are pending; results go to "
        f"{output_directory}"
    )
    from nbrf_jax.workflows.sweep import Sweep

    # Each shard writes a separate file, so that jobs on several machines never share one.
    stem = "rows" if shard_count == 1 else f"rows-{shard_index}-of-{shard_count}"
    failure_count = 0
    try:
        with acquire_lock(output_directory / f".{stem}.lock"):
            results = Sweep(output_directory / f"{stem}.jsonl", together).run(pending)
            for number, (run_config, result) in enumerate(results, 1):
                prefix = f"{number}/{len(pending)} {format_run_name(run_config)}"
                if isinstance(result, Exception):
                    print_error(f"{prefix}: {str(result) or type(result).__name__}")
                    failure_count += 1
                else:
                    template = "accuracy {accuracy:.2%}, {steps:,} steps, {train_seconds:.0f} s"
                    print_lines(f"{prefix}: {template.format(**result['metrics'])}")
    except KeyboardInterrupt:
        raise KeyboardInterrupt("the same command continues the sweep") from None
    if failure_count:
        raise InputError(
            f"{failure_count:,} failed, as listed above; the same command retries them"
        )
    print_lines(f"Plot the results with report {shlex.quote(str(output_directory))}")
