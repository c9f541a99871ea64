"""`nbrf predict`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbrf_jax.cli import flags, runtime
from nbrf_jax.cli.console import configure_csv_stdout, print_csv_rows, print_error, print_lines
from nbrf_jax.csv_output import UNKNOWN_LABEL, format_class_label
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from numpy import ndarray

    from nbrf_jax.model.domains import Domains

Row = dict[str, Any]  # a string for each column and for "domain", and a bool for "unknown"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    flags.add_model_flags(parser)
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="PATH",
        help="image files, directories of images, or arrays (.npy, .npz, CSV, IDX)",
    )
    flags.add_threshold_flags(parser)
    parser.add_argument(
        "--top",
        type=flags.parse_positive_int,
        metavar="K",
        help="add the top K classes and their probabilities",
    )
    parser.add_argument(
        "--sort", type=Path, metavar="DIR", help="copy the images into one directory per label"
    )
    parser.add_argument("--link", action="store_true", help="with --sort, link instead of copying")
    flags.add_shard_flag(parser, "inputs")
    parser.add_argument(
        "--devices", type=flags.parse_positive_int, metavar="N", help="run the encoder on N devices"
    )
    parser.add_argument("--jsonl", action="store_true", help="print JSON Lines instead of CSV")
    parser.add_argument(
        "--invert", action="store_true", help="invert the pixels, for dark-on-light scans"
    )
    parser.add_argument(
        "--explain",
        nargs="?",
        const="",
        metavar="DIR",
        help="plot each image with its per-class outputs, into DIR (default: explanations)",
    )


def run(
    model: Path,
    weights: Path | None,
    domain: str | None,
    sources: Sequence[str],
    jsonl: bool,
    invert: bool,
    explain: str | None,
    top: int | None,
    sort: Path | None,
    link: bool,
    devices: int | None,
    shard: tuple[int, int],
    **threshold_options: Any,
) -> None:
    """Print one prediction per input. Unreadable inputs are reported on stderr and skipped."""
    if shard[1] > 1 and (sort is not None or explain is not None):
        raise InputError(
            "--shard cannot be combined with --sort or --explain, because concurrent shards would "
            "write to one directory; run those without --shard"
        )
    if link and sort is None:
        raise InputError("--link applies only to sorting; add --sort DIR")
    encoder_devices = runtime.configure_devices(devices)
    explanation_directory = None if explain is None else _get_explanation_directory(explain)
    sorter = None
    if sort is not None:
        from nbrf_jax.workflows.sort import Sorter

        sorter = Sorter(sort, link)
    from nbrf_jax.data.batches import iterate_batches

    domains = _load_models(model, weights, domain, flags.ThresholdOverrides(**threshold_options))
    first_model, formatter = domains.first, _PredictionFormatter(domains, top)
    if len(encoder_devices) > 1 and first_model.plan.backbone.pretrained is None:
        raise InputError(
            f"--devices {devices} needs a model with a pretrained encoder; divide this model's "
            "inputs among processes with --shard"
        )
    batches = iterate_batches(
        sources, first_model.preprocessing, first_model.stage.batch_size, shard
    )
    if explanation_directory is not None:
        from nbrf_jax.reporting.explanation import save_explanations
        from nbrf_jax.reporting.manifest import read_manifest

        manifest = read_manifest(model, first_model)
        training_paths = manifest.paths if manifest else None
    configure_csv_stdout()
    if not jsonl:
        print_csv_rows([formatter.columns])

    prediction_count = error_count = 0
    extractor = first_model.stage.distribute(encoder_devices)
    for paths, images, inputs, errors in extractor.stream(batches, invert):
        for error in errors:
            print_error(error)
        error_count += len(errors)
        if not paths:
            continue
        rows = formatter.predict_rows(paths, inputs)
        if sorter is not None:
            class_names = [formatter.get_qualified_class_name(row) for row in rows]
            is_unknown = [row[UNKNOWN_LABEL] for row in rows]
            sorter.add(paths, class_names, is_unknown, first_model.compute_embedding(inputs))
        formatter.print_rows(rows, jsonl)
        if explanation_directory is not None:
            models = [domains[row["domain"]] for row in rows]
            save_explanations(
                models,
                paths,
                images,
                inputs,
                explanation_directory,
                prediction_count,
                training_paths,
            )
        prediction_count += len(paths)

    if explanation_directory is not None:
        print_lines(f"Wrote the explanations to {explanation_directory}", file=sys.stderr)
    if sorter is not None and prediction_count:
        print(sorter.finish(), file=sys.stderr)
    if error_count:
        raise InputError(
            f"{error_count:,} could not be read, as listed above; {prediction_count:,} were "
            "predicted"
        )


def _load_models(
    path: Path, weights: Path | None, domain: str | None, overrides: flags.ThresholdOverrides
) -> Domains:
    """Load all domains, or only `domain`, with `overrides` applied to each."""
    from nbrf_jax.model.domains import Domains, load_domains

    domains = load_domains(path, weights)
    models = domains if domain is None else {domain: domains.select_model(domain)}
    return Domains({name: overrides.apply_to(model) for name, model in models.items()})


def _get_explanation_directory(argument: str) -> Path:
    """Validate the optional value of --explain, which may be an input that it consumed."""
    from nbrf_jax.data.batches import ARRAY_SUFFIXES
    from nbrf_jax.data.image_directory.listing import OUTPUT_MARKER, find_images
    from nbrf_jax.data.image_formats import IMAGE_SUFFIXES

    path = Path(argument or "explanations")
    has_images = path.is_dir() and any(find_images(path))
    if has_images and (not argument or (path / OUTPUT_MARKER).exists()):
        raise InputError(f"{path} already contains images; pass another directory to --explain")
    has_arrays = any("idx" in file.name or file.suffix in ARRAY_SUFFIXES for file in path.glob("*"))
    is_file = path.is_file() or path.suffix.lower() in (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES)
    if has_images or is_file or (argument and has_arrays):
        raise InputError(
            f"--explain expects an output directory, got the input {path}; put --explain last, or "
            "follow it with a new or empty directory"
        )
    return path


class _PredictionFormatter:
    """Builds and prints the output rows, with the `top_count` most probable classes if set."""

    def __init__(self, domains: Domains, top_count: int | None) -> None:
        if top_count and any(model.temperature is None for model in domains.values()):
            raise InputError("--top needs calibrated probabilities; train the model with --keep")
        self._domains = domains
        self._top_count = min(top_count or 0, max(len(x.classes) for x in domains.values()))
        self._class_names = {
            name: dict(zip(model.classes.tolist(), model.class_names, strict=True))
            for name, model in domains.items()
        }
        self._thresholds = {name: model.threshold for name, model in domains.items()}
        self.columns = ["path", "label", "best_class", "score"]
        if len(domains) > 1:
            self.columns.append("domain")
        for rank in range(1, self._top_count + 1):
            self.columns += [f"class_{rank}", f"probability_{rank}"]

    def predict_rows(self, paths: Sequence[str], inputs: ndarray) -> list[Row]:
        """Return a row for each of `paths`, from the extracted `inputs` [len(paths), ...]."""
        from nbrf_jax.model.thresholds import format_score

        columns = (column.tolist() for column in self._domains.predict_encoded(inputs))
        rows = []
        for path, domain, best_class, score, is_unknown in zip(paths, *columns, strict=True):
            class_name = self._class_names[domain][best_class]
            rows.append(
                {
                    "path": path,
                    "label": UNKNOWN_LABEL if is_unknown else format_class_label(class_name),
                    "best_class": class_name,
                    "score": format_score(score, self._thresholds[domain]),
                    "domain": domain,
                    UNKNOWN_LABEL: is_unknown,
                }
            )
        if self._top_count:
            self._add_top_classes(rows, inputs)
        return rows

    def _add_top_classes(self, rows: list[Row], inputs: ndarray) -> None:
        for domain, model in self._domains.items():
            class_names = model.class_names
            all_probabilities = model.compute_probabilities(model.compute_logits(inputs))
            for row, probabilities in zip(rows, all_probabilities, strict=True):
                if row["domain"] != domain:
                    continue
                top_indices = (-probabilities).argsort(kind="stable")[: self._top_count]
                for rank, index in enumerate(top_indices, 1):
                    row[f"class_{rank}"] = class_names[index]
                    row[f"probability_{rank}"] = f"{probabilities[index]:.4f}"

    def get_qualified_class_name(self, row: Row) -> str:
        """Return the best class of `row`, prefixed with its domain in a multi-domain model."""
        prefix = f"{row['domain']} " if len(self._domains) > 1 else ""
        return prefix + row["best_class"]

    def print_rows(self, rows: list[Row], as_json: bool) -> None:
        """Print `rows` as CSV, or as JSON Lines with numeric scores and the key "unknown"."""
        if as_json:
            for row in rows:
                record = {
                    key: float(row[key]) if key.startswith(("score", "probability")) else row[key]
                    for key in (*self.columns, UNKNOWN_LABEL)
                    if key in row
                }
                print(json.dumps(record))
            sys.stdout.flush()
        else:
            print_csv_rows([[row.get(column, "") for column in self.columns] for row in rows])
