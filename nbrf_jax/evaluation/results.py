"""Result files in JSON Lines, and confidence intervals over their seeds. Loads without JAX.

Each row has a unique name, a format version and a description of the machine.
"""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from nbrf_jax.errors import InputError
from nbrf_jax.files import write_text_atomically

FORMAT_VERSION = 1
CONFIDENCE_LEVEL = 0.95

ResultRow = dict[str, Any]


def read_results(path: Path) -> dict[str, ResultRow]:
    """Read the rows at `path`, keyed by name.

    Args:
        path: a file, or a directory of `.jsonl` files. A missing path has no rows.
    """
    if path.is_dir():
        files = sorted(path.glob("*.jsonl"))
        return {name: row for file in files for name, row in read_results(file).items()}
    rows = {}
    for line_number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            rows[row["name"]], is_newer = row, row["version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"line {line_number} of {path} must be a JSON object with a name and a version; "
                "remove it"
            ) from error
        if is_newer:
            raise InputError(
                f"{path} is from a later release (format version {row['version']}, supported: "
                f"{FORMAT_VERSION}); upgrade nbrf_jax"
            )
    return rows


def record_result(path: Path, name: str, row: ResultRow) -> None:
    """Write `row` to the file `path` under a lock, replacing any row with the same `name`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        rows = read_results(path) | {name: {"version": FORMAT_VERSION, "name": name, **row}}
        write_text_atomically(path, "".join(json.dumps(rows[key]) + "\n" for key in sorted(rows)))


def describe_hardware(row: ResultRow) -> str:
    """Name the accelerator, or the CPU and core count, on which `row` was measured."""
    machine = row["machine"]
    cores = f"{machine['cores']} core{'' if machine['cores'] == 1 else 's'} of {machine['cpu']}"
    return cores if machine["device"] == "cpu" else machine["device"]


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` as sorted, space-separated `name=value` pairs."""
    return " ".join(
        f"{name}={','.join(value) if isinstance(value, tuple | list) else value}"
        for name, value in sorted(settings.items())
    )


class Estimate(NamedTuple):
    """A sample mean and the half-width of its confidence interval, which is None for one value."""

    mean: float
    margin: float | None

    def format(self, digits: int) -> str:
        """Format as `mean ± margin` with `digits` decimal places."""
        margin = "" if self.margin is None else f" ± {self.margin:,.{digits}f}"
        return f"{self.mean:,.{digits}f}{margin}"


def estimate_mean(values: Sequence[float]) -> Estimate | None:
    """Estimate the mean of `values` with a Student's t interval, or return None if it is empty."""
    if len(values) < 2:
        return Estimate(values[0], None) if values else None
    from scipy.special import stdtrit

    quantile = float(stdtrit(len(values) - 1, (1 + CONFIDENCE_LEVEL) / 2))
    return Estimate(
        statistics.fmean(values), quantile * statistics.stdev(values) / math.sqrt(len(values))
    )


def average_by_seed(groups: Sequence[Mapping[int, float | None]]) -> dict[int, float]:
    """Average across groups for each seed that has a value in every group.

    Args:
        groups: for each group, such as a data set, its values by seed.

    >>> average_by_seed([{0: 1.0, 1: 5.0, 2: 7.0}, {0: 3.0, 1: None}])
    {0: 2.0}
    """
    seeds = sorted({seed for group in groups for seed in group})
    values = {seed: [x for group in groups if (x := group.get(seed)) is not None] for seed in seeds}
    return {seed: statistics.fmean(x) for seed, x in values.items() if len(x) == len(groups)}
