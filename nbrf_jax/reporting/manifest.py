"""`training.csv`, the manifest of a model's training examples, which its model file omits."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from numpy import ndarray

from nbrf_jax.csv_output import escape_formula, format_csv_row
from nbrf_jax.files import resolve_model_path, write_atomically

if TYPE_CHECKING:
    from nbrf_jax.model.classifier import Model

MANIFEST_FILE = "training.csv"
MANIFEST_COLUMNS = ["row", "path", "label"]


class TrainingManifest(NamedTuple):
    """The training examples [count], in the order that `KernelFields.source` indexes."""

    paths: list[str]  # from `format_example_names`
    labels: list[str]  # class names


def format_example_names(source: str, inputs: ndarray, rows: ndarray) -> list[str]:
    """Name each example by its file path, or as `source[row]` if it is not a file.

    Args:
        source: the data set's name or path.
        inputs: [total, ...], all of its examples.
        rows: [count], indices into `inputs`.
    """
    items = ((row, inputs[row] if inputs.dtype == object else None) for row in rows.tolist())
    return [str(x) if isinstance(x, str | PathLike) else f"{source}[{row}]" for row, x in items]


def parse_row_index(source: str, name: str) -> int | None:
    """Return the row if `name` has the form `source[row]`, and otherwise None."""
    match = re.fullmatch(rf"{re.escape(source)}\[([0-9]+)\]", name)
    return int(match[1]) if match else None


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write `rows` to `path`, escaping spreadsheet formulas and preserving non-UTF-8 file names."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        for row in rows:
            cells = [
                escape_formula(x) if isinstance(x, str) else "" if x is None else str(x)
                for x in row
            ]
            file.write(format_csv_row(cells) + "\n")


def write_manifest(directory: Path, manifest: TrainingManifest) -> None:
    """Write `manifest` in the `directory` that contains its model."""
    rows = zip(range(len(manifest.paths)), *manifest, strict=True)
    write_csv(directory / MANIFEST_FILE, [MANIFEST_COLUMNS, *rows])


def read_manifest(model_path: Path, model: "Model") -> TrainingManifest | None:
    """Read the manifest next to a model file. The files that it lists may no longer exist.

    Args:
        model_path: the model file or its run directory.
        model: the loaded model.

    Returns:
        None if the manifest is missing, malformed, or has other class counts than `model`.
    """
    path = resolve_model_path(model_path).with_name(MANIFEST_FILE)
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            header, *rows = csv.reader(file)
        indices, paths, labels = zip(*rows, strict=True)
    except (OSError, ValueError, csv.Error):
        return None
    names_by_cell = {escape_formula(name): name for name in model.class_names}
    class_counts = dict(zip(names_by_cell, model.training.get("class_counts", ()), strict=False))
    is_well_formed = header == MANIFEST_COLUMNS and indices == tuple(map(str, range(len(rows))))
    if not is_well_formed or Counter(labels) != class_counts:
        return None
    unescaped_paths = [cell[1:] if escape_formula(cell[1:]) == cell else cell for cell in paths]
    return TrainingManifest(unescaped_paths, [names_by_cell[label] for label in labels])
