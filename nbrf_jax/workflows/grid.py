"""Expansion of a sweep file into run configurations. Loads without JAX."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from nbrf_jax.config.constraints import STRING_LIST, make_integer_constraint
from nbrf_jax.config.run_config import (
    RunConfig,
    merge_settings,
    normalize_keys,
    read_settings,
    read_toml,
)
from nbrf_jax.errors import InputError, add_error_context
from nbrf_jax.evaluation.results import format_settings

MAX_RUN_COUNT = 20_000
_SEED_COUNT_RULE = make_integer_constraint(1, MAX_RUN_COUNT)
_LIST_SETTINGS = {
    field.name for field in fields(RunConfig) if field.metadata["constraint"] is STRING_LIST
}


def read_grid(
    config: str | Path, seeds: int | None = None, dataset: str | None = None
) -> list[RunConfig]:
    """Expand a sweep file into its runs, sorted by grid cell and then by seed.

    Top-level settings apply to each `[[grid]]` table. A list of values is an axis of the grid.

    Args:
        config: a TOML file, or the name of a packaged config.
        seeds: overrides the file's number of seeds.
        dataset: overrides the file's data sets.
    """
    path, shared_settings = read_toml(config)
    with add_error_context(path):
        tables = shared_settings.pop("grid", [{}])
        tables = [tables] if isinstance(tables, dict) else tables
        if not isinstance(tables, list) or not all(isinstance(x, dict) for x in tables):
            raise InputError(f"grid must be tables that start with [[grid]], got {tables!r}")
        overrides = {} if dataset is None else {"dataset": dataset}
        grids = [
            _parse_axes(shared_settings | normalize_keys(x) | overrides, seeds) for x in tables
        ]
        run_count = sum(math.prod(map(len, axes.values())) for axes in grids)
        if not 0 < run_count <= MAX_RUN_COUNT:
            raise InputError(f"a sweep must have 1 to {MAX_RUN_COUNT:,} runs, got {run_count:,}")
        runs = {format_run_name(x): x for axes in grids for x in _expand_axes(axes, path.parent)}
    return sorted(runs.values(), key=lambda x: (x.variant or "", format_cell_name(x), x.seed))


def take_shard(configs: list[RunConfig], index: int, count: int) -> list[RunConfig]:
    """Return shard `index` of `count` contiguous shards, as adjacent `configs` share programs."""
    return configs[len(configs) * index // count : len(configs) * (index + 1) // count]


def get_cell_settings(config: RunConfig) -> dict[str, Any]:
    """Return the non-default settings of `config` that identify its grid cell."""
    return {
        field.name: value
        for field in fields(config)
        if (value := getattr(config, field.name)) != field.default
        and field.name not in ("seed", "checkpoint_seconds")
    }


def format_cell_name(config: RunConfig) -> str:
    """Name the grid cell of `config`, which all of its seeds share."""
    return format_settings(get_cell_settings(config))


def format_run_name(config: RunConfig) -> str:
    """Name the result row of `config`. Runs with different settings never have the same name."""
    return f"{format_cell_name(config)} seed={config.seed}".strip()


def _parse_axes(table: dict[str, Any], seed_count: int | None) -> dict[str, list[Any]]:
    """The list of values of each setting in `table`."""
    if "seed" in table and "seeds" in table:
        raise InputError("give only one of seed (a list of seeds) and seeds (their count)")
    file_seed_count = table.pop("seeds", None)
    if (seed_count := seed_count or file_seed_count) is not None:
        if _SEED_COUNT_RULE.convert(seed_count) is None:
            raise InputError(f"seeds must be {_SEED_COUNT_RULE.description}, got {seed_count!r}")
        table["seed"] = list(range(seed_count))
    axes = {}
    for name, value in table.items():
        is_axis = isinstance(value, list) and (
            name not in _LIST_SETTINGS or any(isinstance(item, list) for item in value)
        )
        if is_axis and not value:
            raise InputError(f"{name} must list at least 1 value, got []")
        axes[name] = value if is_axis else [value]
    return axes


def _expand_axes(axes: dict[str, list[Any]], directory: Path) -> Iterator[RunConfig]:
    """The Cartesian product of `axes`. Base configs are looked up in `directory` first."""
    base_settings = {
        name: read_settings(path if (path := directory / name).is_file() else name)
        for name in map(str, axes.get("config", ()))
    }
    for values in itertools.product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        base = base_settings[str(settings.pop("config"))] if base_settings else {}
        config = merge_settings(base, settings)
        # Drop the training set from the OOD sets, so that one list serves every data set in it.
        ood_sources = config.foreign and [x for x in config.foreign if x != config.dataset]
        yield config.with_overrides({"foreign": ood_sources})
