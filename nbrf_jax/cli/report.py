"""`nbrf report`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from nbrf_jax.cli.console import print_lines
from nbrf_jax.errors import InputError
from nbrf_jax.text_tables import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    parser.add_argument(
        "sources",
        type=Path,
        nargs="*",
        default=[Path("runs/paper")],
        metavar="RESULTS",
        help="sweep directories or .jsonl files (default: runs/paper)",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: report/ beside the first results"
    )
    parser.add_argument(
        "--step-times",
        type=Path,
        metavar="FILE",
        help="output of bench step --json, which replaces the runs' recorded step times",
    )


def run(sources: Sequence[Path], out: Path | None, step_times: Path | None) -> None:
    """Write the report of the sweep results in `sources`, and print its main tables."""
    from nbrf_jax.evaluation.results import read_results
    from nbrf_jax.evaluation.study import Study, read_step_benchmark
    from nbrf_jax.reporting.study_report import PAGE_FILE, is_study_report, write_study_report
    from nbrf_jax.reporting.tables import build_accuracy_table, build_class_split_table

    results = {}
    for source in sources:
        if not source.exists():
            raise InputError(f"{source} not found; run sweep, and pass its output directory")
        results.update(read_results(source))
    study = Study(results.values())
    output_directory = out or (sources[0] if sources[0].is_dir() else sources[0].parent) / "report"
    page_path = output_directory / PAGE_FILE
    if page_path.exists() and not is_study_report(page_path):
        raise InputError(f"{page_path} exists and is not a sweep report; choose another --out")
    write_study_report(
        study, output_directory, read_step_benchmark(step_times) if step_times else None
    )
    has_only_class_splits = all("known" in row["cell"] for row in study.rows)
    tables = (
        [build_class_split_table(study)]
        if has_only_class_splits
        else [build_accuracy_table(study), build_class_split_table(study)]
    )
    print("\n\n".join(format_table(*table) for table in tables if table.rows))
    print_lines("", f"Wrote the report to {page_path}, with its figures in the same directory")
