"""The HTML report of a sweep, with figures 3 to 8 of the NBRF paper. Loads without JAX."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nbrf_jax.errors import InputError
from nbrf_jax.evaluation.results import Estimate, ResultRow, describe_hardware
from nbrf_jax.evaluation.study import (
    Study,
    build_seconds_estimator,
    get_step_count,
    get_train_seconds,
)
from nbrf_jax.reporting import tables
from nbrf_jax.reporting.figures import MARKERS, create_figure, escape_label, save_figure
from nbrf_jax.reporting.html import write_page

PAGE_FILE, PAGE_TITLE = "index.html", "nbrf_jax: accuracy and rejection by method"
MAX_METHOD_COUNT, MAX_TEST_SET_COUNT = 200, 24
MATRICES_PER_ROW = 3
# The methods of the paper's figures 4 to 7, and NBRF-PI.
FEATURED_METHODS = ("CNN-FF", "NBRF2-TI", "NBRF2-TF", "RF", "NBRF-PI")


def write_study_report(
    study: Study, output_directory: Path, step_benchmark: ResultRow | None = None
) -> Path:
    """Write the page and its figures, and return the page's path.

    Args:
        study: the results.
        output_directory: created if it does not exist.
        step_benchmark: if given, training times are estimated from its step times.
    """
    if len(study.methods) > MAX_METHOD_COUNT or len(study.test_sets) > MAX_TEST_SET_COUNT:
        raise InputError(
            f"a report supports at most {MAX_METHOD_COUNT} methods and {MAX_TEST_SET_COUNT} test "
            f"sets, got {len(study.methods)} and {len(study.test_sets)}; give fewer results"
        )
    get_seconds = build_seconds_estimator(step_benchmark) if step_benchmark else get_train_seconds
    accuracy_labels = {"accuracy": "best class", "accuracy_with_rejection": "rejection as error"}
    accuracies = {
        dataset: {
            label: [study.estimate_percentage(method, dataset, key) for method in study.methods]
            for key, label in accuracy_labels.items()
        }
        for dataset in study.datasets
    }
    costs = {
        title: {
            dataset: [study.estimate_metric(method, dataset, getter) for method in study.methods]
            for dataset in study.datasets
        }
        for title, getter in (("training steps", get_step_count), ("training seconds", get_seconds))
    }

    def save_png(name: str, figure: Figure) -> bytes:
        return save_figure(figure, output_directory / f"{name}.png")

    pngs = {
        "accuracy": save_png("accuracy", _plot_estimates(study, accuracies, "accuracy, %")),
        "time": save_png("time", _plot_estimates(study, costs, starts_at_zero=True)),
    }
    method_pngs = {}
    if any(row["metrics"]["foreign"] for row in study.rows):
        featured = [method for method in FEATURED_METHODS if method in study.methods]
        featured = list(dict.fromkeys(featured + study.methods))[: len(FEATURED_METHODS)]
        pngs["rejection"] = save_png("rejection", plot_rejection_matrices(study, featured))
        stems = [re.sub(r"[^\w-]+", "_", method)[:100] for method in study.methods]
        for index, (method, stem) in enumerate(zip(study.methods, stems, strict=True)):
            name = f"rejection-{stem}-{index}" if stems.count(stem) > 1 else f"rejection-{stem}"
            method_pngs[method] = save_png(name, plot_rejection_matrices(study, [method]))
    write_page(
        output_directory / PAGE_FILE,
        "study_report.html",
        title=PAGE_TITLE,
        run_counts=Counter(
            f"{describe_hardware(x)} (jax {x['machine']['jax']})" for x in study.rows
        ),
        benchmark_hardware=step_benchmark and describe_hardware(step_benchmark),
        pngs=pngs,
        method_pngs=method_pngs,
        class_split_table=tables.build_class_split_table(study),
        accuracy_table=tables.build_accuracy_table(study),
        rejection_table=tables.build_ood_table(study, "rejected", 1),
        auroc_table=tables.build_ood_table(study, "auroc", 2),
        cost_table=tables.build_cost_table(study, get_seconds),
    )
    return output_directory / PAGE_FILE


def is_study_report(path: Path) -> bool:
    """Return whether `write_study_report` wrote the file `path`, and so may overwrite it."""
    return f"<title>{PAGE_TITLE}</title>".encode() in path.read_bytes()


def plot_rejection_matrices(study: Study, methods: Sequence[str]) -> Figure:
    """Plot the rejection rate by training set and test set, for each of `methods` in `study`."""
    datasets, test_sets = study.datasets, study.test_sets
    column_count = min(len(methods), MATRICES_PER_ROW)
    row_count = math.ceil(len(methods) / column_count)
    size = (column_count * (1.5 + 0.8 * len(test_sets)), row_count * (1.6 + 0.6 * len(datasets)))
    figure, grid = create_figure(row_count, column_count, size)
    for axes in grid.flat[len(methods) :]:
        axes.set_axis_off()
    for axes, method in zip(grid.flat, methods, strict=False):
        percentages = np.full((len(datasets), len(test_sets)), np.nan)
        for row, column in np.ndindex(percentages.shape):
            pair = datasets[row], test_sets[column]
            if estimate := study.estimate_ood_percentage(method, *pair, "rejected"):
                percentages[row, column] = estimate.mean
                text = estimate.format(1).replace(" ±", "\n±")
                color = "white" if estimate.mean > 62 else "black"
                axes.text(column, row, text, color=color, size=9, ha="center", va="center")
        axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, aspect="auto")
        axes.set_xticks(range(len(test_sets)), map(escape_label, test_sets), size=8)
        axes.set_yticks(range(len(datasets)), map(escape_label, datasets), size=8)
        axes.set(xlabel="tested on: % rejected", ylabel="trained on")
        subtitle = f"{study.format_threshold(method)}; seeds: {study.format_seed_count(method)}"
        lines = (textwrap.fill(escape_label(line, 90), 36) for line in (method, subtitle))
        axes.set_title("\n".join(lines), size=10)
    return figure


def _plot_estimates(
    study: Study,
    panels: Mapping[str, Mapping[str, Sequence[Estimate | None]]],
    x_label: str = "",
    starts_at_zero: bool = False,
) -> Figure:
    """Plot error bars from `panels[title][series][method_index]`, with one row per method."""
    labels = [f"{method} (n = {study.format_seed_count(method)})" for method in study.methods]
    size = (2.5 + 3 * len(panels), 1.5 + 0.3 * len(labels))
    figure, (row,) = create_figure(1, len(panels), size, sharey=True)
    for axes, (title, series) in zip(row, panels.items(), strict=True):
        for index, (name, estimates) in enumerate(series.items()):
            means, margins = np.array([x or (None, None) for x in estimates], float).T
            positions = np.arange(len(labels)) + 0.2 * (index - (len(series) - 1) / 2)
            marker, label = MARKERS[index % len(MARKERS)], escape_label(name, 40)
            axes.errorbar(means, positions, xerr=margins, fmt=marker, markersize=4, label=label)
        axes.set(title=escape_label(title), xlabel=x_label)
        axes.grid(alpha=0.3)
        if starts_at_zero:
            axes.set_xlim(0, 1.03 * axes.get_xlim()[1])
    row[0].set_yticks(range(len(labels)), [escape_label(label, 60) for label in labels])
    row[0].set_ylim(len(labels) - 0.5, -0.5)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
