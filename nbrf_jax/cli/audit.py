"""`nbrf audit`."""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from nbrf_jax.cli import flags, runtime
from nbrf_jax.cli.console import configure_csv_stdout, print_csv_rows, print_lines
from nbrf_jax.config.run_config import merge_settings, read_settings
from nbrf_jax.errors import add_error_context

COLUMNS = ("kind", "path", "label", "suggested", "other", "score")
MAX_PRINTED_ERROR_COUNT = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    flags.add_data_flags(parser)
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML report")
    parser.add_argument("--config", metavar="FILE", help="TOML settings, such as photos-best")
    for name in ("backbone", "weights"):
        parser.add_argument(f"--{name}", help=flags.get_setting_help(name))


def run(data: str, report: Path | None, config: str | None, **options: Any) -> None:
    """Print the issues of the dataset `data` to stdout as CSV, and everything else to stderr."""
    settings = {name: value for name, value in (options | {"dataset": data}).items() if value}
    run_config = merge_settings(read_settings(config) if config else {}, settings)
    runtime.configure_process()
    from nbrf_jax.cli.progress import ProgressReporter
    from nbrf_jax.cli.summaries import describe_exclusions, describe_source
    from nbrf_jax.workflows.audit import audit_dataset, read_audit_dataset

    if report is not None:
        from nbrf_jax.reporting.html import check_replaceable
        from nbrf_jax.workflows.audit import write_audit_report

        check_replaceable(report)
    dataset = read_audit_dataset(data, run_config.label_column, run_config.drop_columns or ())
    summary = describe_source(data, dataset, with_features=False) + describe_exclusions(dataset)
    if any(split.labels is None for split in dataset.splits):
        summary.append("Note: Some or all examples have no label, so no label is checked.")
    print_lines(*summary, file=sys.stderr)
    with add_error_context(data), ProgressReporter() as reporter:
        audit = audit_dataset(data, dataset, run_config, reporter)
    if report is not None:
        write_audit_report(report, data, audit, summary)
    configure_csv_stdout()
    rows = [[*map(str, cells), f"{score:z.4f}"] for *cells, score, _ in audit.findings]
    print_csv_rows([COLUMNS, *rows])

    read_errors = list(audit.read_errors.values())[:MAX_PRINTED_ERROR_COUNT]
    lines = [f"Unreadable: {error}" for error in read_errors]
    counts = Counter(issue_type for issue_type, *_ in audit.findings)
    count_text = ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "no issues"
    lines.append(f"Found among {len(audit.inputs):,} examples: {count_text}")
    if report is not None:
        lines.append(f"Wrote the report to {report}")
    print_lines(*lines, file=sys.stderr)
