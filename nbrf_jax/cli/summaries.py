"""The summaries that commands print: data and plan before a run, and metrics after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from nbrf_jax.cli.console import join_lines, print_lines
from nbrf_jax.data.sources import SAMPLES
from nbrf_jax.model.thresholds import format_score
from nbrf_jax.text_tables import format_table

if TYPE_CHECKING:
    from nbrf_jax.data.dataset import Dataset
    from nbrf_jax.model.plan import Plan

MAX_NAME_COUNT = 20
_OOD_COLUMN_TITLES = {"rejected": "rejected", "auroc": "AUROC", "aupr": "AUPR", "oscr": "OSCR"}


def describe_source(source: str, dataset: Dataset, with_features: bool = True) -> list[str]:
    """Return lines on how `source` was parsed: its layout, label column and feature columns."""
    lines = [f"Data: {source}, read as {dataset.layout}"]
    if dataset.label_column:
        lines.append(f"Label column: {dataset.label_column}")
    if with_features and dataset.feature_names:
        lines.append(f"Features: {_join_names(dataset.feature_names)}")
    return lines


def describe_exclusions(dataset: Dataset) -> list[str]:
    """Return one line for each note on what was excluded from `dataset`."""
    return [f"Note: {note}" for note in dataset.notes]


def describe_dataset(
    source: str, dataset: Dataset, known_labels: ndarray, unseen_labels: ndarray, split_text: str
) -> str:
    """Return the summary with which `train` and `evaluate` begin.

    Args:
        source: the name or path of the dataset.
        dataset: the parsed dataset.
        known_labels: [known_count], the labels of the examples of known classes.
        unseen_labels: [unseen_count], the labels of the examples that count as OOD.
        split_text: a description of the split sizes.
    """
    lines = describe_source(source, dataset)
    lines += [f"Classes: {_format_class_counts(dataset, known_labels)}", f"Split: {split_text}"]
    if len(unseen_labels):
        lines.append(f"Counted as unseen: {_format_class_counts(dataset, unseen_labels)}")
    return join_lines(lines + describe_exclusions(dataset))


def describe_plan(plan: Plan) -> str:
    """Return a line with the variant, input shape, backbone and threshold rule of `plan`."""
    settings = plan.settings
    network = describe_network(
        settings.variant, plan.preprocessing.shape, settings.backbone, plan.feature_type
    )
    if settings.keep:
        return f"Plan: {network}, target acceptance rate {100 * settings.keep:g}%"
    return f"Plan: {network}, threshold {settings.threshold}"


def describe_network(variant: str, shape: Sequence[int], backbone: str, feature_type: str) -> str:
    """Describe `variant` on inputs of `shape`, whose `backbone` gives `feature_type` features."""
    inputs = f"images of {'x'.join(map(str, shape))}" if shape[1:] else f"{shape[0]:,} features"
    return f"{variant} on {inputs}, backbone {backbone} ({feature_type} features)"


def describe_error_bound(max_error: float, confidence: float) -> str:
    """Describe the bound `max_error` on the error rate, which holds with `confidence`."""
    return (
        f"low-margin predictions are rejected too, so that with {confidence:.0%} confidence at "
        f"most {max_error:.2%} of the accepted predictions on known classes are wrong"
    )


def _format_class_counts(dataset: Dataset, labels: ndarray) -> str:
    values, counts = (array.tolist() for array in np.unique(labels, return_counts=True))
    names = (dataset.class_names.get(value, value) for value in values)
    return _join_names([f"{name} ({count:,})" for name, count in zip(names, counts, strict=True)])


def _join_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_NAME_COUNT
    suffix = f", and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:MAX_NAME_COUNT]) + suffix or "none"


def print_metrics(metrics: dict[str, Any]) -> None:
    """Print `metrics`, which has the structure of `metrics.json`, as tables and notes."""
    print("\n" + _format_classification_table(metrics))
    if excluded_count := metrics["training_images_left_out"]:
        print(f"Excluded: {excluded_count:,} more test images, which duplicate training images.")
    if metrics["keep"] is not None:
        is_below_target = metrics["guaranteed_keep"] < metrics["keep"] - 1e-9
        note = f": too few calibration images for {metrics['keep']:.2%}" if is_below_target else ""
        lower, upper = metrics["keep_interval"]
        print(
            f"The threshold is calibrated to accept {metrics['guaranteed_keep']:.2%} of known "
            f"images (95% interval {lower:.1%} to {upper:.1%}){note}."
        )
        if names := ", ".join(metrics["too_small_to_calibrate"]):
            print_lines(f"Too few distinct examples to calibrate, so fewer may pass: {names}")
    if metrics["max_error"]:
        print(f"Error bound: {describe_error_bound(metrics['max_error'], metrics['confidence'])}.")
    if not metrics["foreign"]:
        print("\nTo measure OOD detection, pass out-of-distribution datasets with --foreign.")
        return
    print("\n" + _format_ood_table(metrics["foreign"]))
    if "comparison" in metrics:
        print("\n" + _format_baseline_table(metrics))


def print_sample_note(source: str) -> None:
    """If `source` is a packaged sample, say that its metrics are not the full dataset's."""
    if name := SAMPLES.get(source):
        print(f"These metrics are for a small sample of {name}. For all of it: --dataset {name}")


def _format_classification_table(metrics: dict[str, Any]) -> str:
    threshold, acceptance_rates = format_score(metrics["threshold"]), metrics["kept_by_class"]
    worst_class = min(acceptance_rates, key=acceptance_rates.__getitem__)
    rates = {
        "accuracy": metrics["accuracy"],
        "accuracy, counting rejections as errors": metrics["accuracy_with_rejection"],
        f"known images rejected at threshold {threshold}": metrics["known_rejected"],
        "error rate among accepted predictions": metrics["error_among_accepted"],
        f"lowest per-class acceptance rate ({worst_class})": acceptance_rates[worst_class],
    }
    rows = [(title, f"{rate:.2%}") for title, rate in rates.items()]
    if parameter_count := metrics.get("own_parameters"):
        cell = f"{parameter_count:,} ({parameter_count / metrics['parameters']:.1%})"
        rows.append(("domain-specific parameters (fraction of the network)", cell))
    if "train_seconds" in metrics:
        seconds = f"{metrics['train_seconds'] + metrics['calibration_seconds']:.1f}"
        if metrics["steps"]:
            title = f"seconds for {metrics['steps']:,} steps + compilation"
            rows.append((title, f"{seconds} + {metrics['compile_seconds']:.1f}"))
        else:
            rows.append(("seconds to fit", seconds))
    return format_table((f"{metrics['variant']} on {metrics['images']:,} test images", ""), rows)


def _format_ood_table(ood_metrics: dict[str, Any]) -> str:
    rows = [
        (name, f"{values['images']:,}", *(f"{values[key]:.2%}" for key in _OOD_COLUMN_TITLES))
        for name, values in _flatten_ood_metrics(ood_metrics, ood_metrics).items()
    ]
    return format_table(("OOD set", "images", *_OOD_COLUMN_TITLES.values()), rows)


def _format_baseline_table(metrics: dict[str, Any]) -> str:
    baseline, reference = metrics["comparison"], metrics["foreign"]

    def format_row(name: str, accuracy: float, ood_metrics: dict[str, Any]) -> list[str]:
        results = _flatten_ood_metrics(ood_metrics, reference).values()
        return [name, f"{accuracy:.2%}", *(f"{result['auroc']:.2%}" for result in results)]

    rows = [format_row(metrics["variant"], metrics["accuracy"], reference)]
    for detector, results in baseline["detectors"].items():
        name = f"CNN-FF, {detector.replace('_', ' ')}"
        rows.append(format_row(name, baseline["accuracy"], results))
    titles = [f"AUROC {name}" for name in _flatten_ood_metrics(reference, reference)]
    return format_table(("", "accuracy", *titles), rows)


def _flatten_ood_metrics(ood_metrics: dict[str, Any], reference: dict[str, Any]) -> dict[str, Any]:
    """Add a "test only" entry for each OOD set whose test split is smaller in `reference`."""
    flattened = {}
    for name, values in ood_metrics.items():
        flattened[name], counts = values, reference[name]
        if counts.get("test_only", counts)["images"] < counts["images"]:
            flattened[f"{name}, test only"] = values["test_only"]
    return flattened
