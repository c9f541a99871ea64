"""`nbrf add`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nbrf_jax.cli import flags, runtime
from nbrf_jax.cli.console import print_lines
from nbrf_jax.cli.info import format_model_info, read_model_info
from nbrf_jax.errors import InputError, add_error_context
from nbrf_jax.files import MODEL_FILE, reserve_unique_path, resolve_model_path

if TYPE_CHECKING:
    from nbrf_jax.model.classifier import Model
    from nbrf_jax.model.incremental import UpdateResult

MODEL_SUFFIX = Path(MODEL_FILE).suffix
DIRECTORY_SUFFIX = "-added"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    flags.add_model_flags(parser)
    flags.add_data_flags(parser)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="a new directory or .safetensors file (default: a directory beside the model)",
    )


def run(
    model: Path,
    weights: Path | None,
    domain: str | None,
    data: str,
    out: Path | None,
    label_column: str | None,
    drop_columns: Sequence[str],
) -> None:
    """Add the examples of `data` to a model, and save the result as a new model."""
    if out is not None:
        _check_output_path(out)
    runtime.configure_process()
    from nbrf_jax.cli.progress import ProgressReporter
    from nbrf_jax.cli.summaries import describe_exclusions
    from nbrf_jax.data.image_directory.listing import OUTPUT_MARKER
    from nbrf_jax.data.sources import resolve_source
    from nbrf_jax.model.domains import load
    from nbrf_jax.model.incremental import add_examples, get_updatable_network
    from nbrf_jax.reporting.manifest import format_example_names, read_manifest, write_manifest
    from nbrf_jax.workflows.add import read_new_examples

    original = load(model, weights, domain)
    get_updatable_network(original)  # raises if the variant has no incremental update
    dataset = read_new_examples(original, data, label_column, tuple(drop_columns))
    assert dataset.train is not None
    inputs, labels = dataset.train
    print_lines(f"Data: {data}, read as {dataset.layout}", *describe_exclusions(dataset))
    if dataset.test is not None:
        print_lines(f"Note: Its test examples ({len(dataset.test.inputs):,}) are not added.")
    with ProgressReporter() as reporter, add_error_context(data):
        update = add_examples(original, inputs, labels, dataset.class_names, reporter)
        if not len(update.rows):
            raise InputError(f"the model already contains all {len(inputs):,} of these examples")
    print_lines(*_describe_update(original, update, len(inputs)))

    if out is None:
        out = _create_output_directory(resolve_model_path(model))
    else:
        _check_output_path(out)  # another process may have written there meanwhile
    is_file = out.suffix == MODEL_SUFFIX
    update.model.save(out if is_file else out / MODEL_FILE)
    if not is_file:
        (out / OUTPUT_MARKER).touch()
        if manifest := read_manifest(model, original):
            class_names = update.model.class_names
            manifest.paths.extend(format_example_names(resolve_source(data), inputs, update.rows))
            manifest.labels.extend(class_names[index] for index in update.indices)
            write_manifest(out, manifest)
    print(f"\n{format_model_info(read_model_info(out)[0])}")
    print_lines("", f"Wrote the new model to {out}")


def _describe_update(original: Model, update: UpdateResult, example_count: int) -> list[str]:
    import numpy as np

    class_names, counts = update.model.class_names, np.bincount(update.indices)
    is_existing = np.isin(update.model.classes, original.classes)
    lines = []
    for title, mask in (("New classes", ~is_existing), ("More examples of", is_existing)):
        if len(indices := np.intersect1d(update.indices, np.flatnonzero(mask))):
            entries = (f"{class_names[index]} ({counts[index]:,})" for index in indices)
            lines.append(f"{title}: {', '.join(entries)}")
    if skipped_count := example_count - len(update.rows):
        lines.append(f"Skipped, since the model already contains them: {skipped_count:,}")
    return lines


def _check_output_path(path: Path) -> None:
    if path.exists() and (path.suffix == MODEL_SUFFIX or not path.is_dir()):
        raise InputError(f"{path} exists; choose another --out")
    if any(path.glob("[!.]*")):
        raise InputError(f"{path} is not empty; choose another --out")


def _create_output_directory(model_path: Path) -> Path:
    """Create NAME-added, or NAME-added-2 and so on, beside the original run or model file."""
    from nbrf_jax.data.image_directory.listing import OUTPUT_MARKER
    from nbrf_jax.workflows.run_directory import CONFIG_FILE

    is_in_run_directory = model_path.name == MODEL_FILE and any(
        model_path.with_name(name).exists() for name in (CONFIG_FILE, OUTPUT_MARKER)
    )
    base_path = model_path.parent if is_in_run_directory else model_path.with_suffix("")
    if base_path.name in ("", ".."):
        base_path = base_path.resolve()
    name = re.sub(rf"{DIRECTORY_SUFFIX}(-\d+)?$", "", base_path.name) + DIRECTORY_SUFFIX
    return reserve_unique_path(base_path.with_name(name))
