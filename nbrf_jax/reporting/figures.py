"""Matplotlib figures of evaluations, training runs, searches and benchmarks.

Figures are created without pyplot, so no backend is selected and no global state changes.
"""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy import ndarray

from nbrf_jax.files import write_atomically
from nbrf_jax.model.thresholds import format_score, to_membership
from nbrf_jax.reporting.tables import truncate_text

MARKERS = "osD^v"
MAX_LABEL_LENGTH = 24
MAX_MATRIX_CLASSES, MAX_ANNOTATED_CLASSES = 100, 30
MAX_FEATURE_MAPS = 8


def create_figure(
    row_count: int, column_count: int, size: tuple[float, float], **subplot_options: Any
) -> tuple[Figure, Any]:
    """Create a figure of `size` inches, and its axes [row_count, column_count].

    `subplot_options` are passed to `Figure.subplots`.
    """
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, **subplot_options)


def escape_label(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Truncate user-supplied `text` to `max_length`, and keep it from being parsed as mathtext."""
    return truncate_text(text, max_length).replace("$", r"\$")


def render_png(figure: Figure) -> bytes:
    """Render `figure` as PNG."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def save_figure(figure: Figure | bytes, path: Path) -> bytes:
    """Write `figure`, or its rendered PNG, to `path` atomically, and return the PNG."""
    png = figure if isinstance(figure, bytes) else render_png(figure)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(png)
    return png


def compute_score_ticks(min_logit: float, max_logit: float) -> dict[float, str]:
    """Label positions from `min_logit` to `max_logit` with round scores, such as 0.01 and 0.999."""
    low, high = min_logit / math.log(10), max_logit / math.log(10)
    steps = (factor * 10**power for power in range(309) for factor in (1, 2, 5))
    step = next(step for step in steps if step >= (high - low) / 6)
    ticks = {}
    for power in range(step * math.ceil(low / step), math.floor(high) + 1, step):
        is_small = 0 < abs(power) < 9
        magnitude = math.log(10.0 ** abs(power) - 1) if is_small else abs(power) * math.log(10)
        if power < 0:
            ticks[-magnitude] = f"{10.0**power:g}" if power >= -4 else f"1e{power}"
        else:
            ticks[magnitude] = f"1 - 1e-{power}" if power > 4 else f"{1 - 10.0**-power or 0.5:g}"
    if len(ticks) >= 2:
        return ticks
    logits = np.linspace(min_logit, max_logit, 3).tolist()
    return {logit: format_score(float(to_membership(logit))) for logit in logits}


def label_score_axis(axes: Axes) -> None:
    """Label the x axis of `axes`, whose coordinates are logits, with membership scores."""
    ticks = compute_score_ticks(*axes.get_xlim())
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlabel("score (logit scale)")


def plot_confusion_matrix(counts: ndarray, class_names: Sequence[str]) -> Figure:
    """Plot correct predictions in blue, errors in red and rejections in grey, shaded by row.

    Args:
        counts: [classes, classes + 1]. Beyond `MAX_MATRIX_CLASSES`, the classes involved in the
            most errors are plotted.
        class_names: [classes].
    """
    support = counts.sum(1)
    error_counts = support + counts.sum(0)[:-1] - 2 * counts.diagonal()
    classes = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_MATRIX_CLASSES])
    size, cells = len(classes), counts[np.ix_(classes, np.append(classes, len(counts)))]
    colors = np.where(np.eye(size, size + 1, dtype=bool)[..., None], to_rgba("C0"), to_rgba("C3"))
    colors[:, -1] = to_rgba("0.4")
    opacity = (cells > 0) * (0.15 + 0.85 * np.sqrt(cells / np.maximum(support[classes, None], 1)))
    colors[..., 3] = opacity
    side = min(3.5 + 0.3 * size, 12)
    figure, ((axes,),) = create_figure(1, 1, (side, side))
    axes.imshow(colors, interpolation="nearest")
    names = [escape_label(class_names[index]) for index in classes]
    font_size = min(10, 600 // size)
    axes.set_xticks(range(size + 1), [*names, "(unknown)"], rotation=90, size=font_size)
    axes.set_yticks(range(size), names, size=font_size)
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.axvline(size - 0.5, color="black", linewidth=0.8)
    if size < len(counts):
        axes.set_title(f"The {size} of {len(counts):,} classes with the most errors")
    if size <= MAX_ANNOTATED_CLASSES:
        style = {"ha": "center", "va": "center", "size": 9 if size <= 10 else 7, "in_layout": False}
        for row, column in np.argwhere(cells):
            color = "white" if opacity[row, column] > 0.7 else "black"
            axes.text(column, row, str(cells[row, column]), color=color, **style)
    return figure


def plot_score_histograms(
    known_logits: ndarray, ood_logits: Mapping[str, ndarray], threshold_logit: float
) -> Figure:
    """Plot the score distribution of each test set.

    Args:
        known_logits: [known]. The margin rule can make some of them -inf.
        ood_logits: [count] for each OOD set, by name.
        threshold_logit: drawn as a vertical line if it is finite.
    """
    series = [("known", known_logits)]
    series += [(f"OOD: {escape_label(name)}", logits) for name, logits in ood_logits.items()]
    thresholds = [threshold_logit] if math.isfinite(threshold_logit) else []
    values = np.concatenate([thresholds, *(logits for _, logits in series)], dtype=np.float64)
    edges = np.histogram_bin_edges(values[np.isfinite(values)], 70 if len(values) > 500 else 35)
    figure, ((axes,),) = create_figure(1, 1, (8, 4))
    for label, logits in series:
        fractions = np.histogram(np.maximum(logits, edges[0]), edges)[0] / len(logits)
        axes.stairs(fractions, edges, fill=True, alpha=0.55, label=label)
    if thresholds:
        axes.axvline(threshold_logit, color="black", label="threshold")
    axes.set_ylabel("fraction of the set")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    label_score_axis(axes)
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def plot_risk_coverage(
    coverage: ndarray, risk: ndarray, operating_point: tuple[float, float] | None
) -> Figure:
    """Plot a risk-coverage curve.

    Args:
        coverage: [points], the fraction of known examples accepted.
        risk: [points], the error rate among them.
        operating_point: the model's coverage and risk, if it accepts any example.
    """
    figure, ((axes,),) = create_figure(1, 1, (8, 4))
    axes.plot(np.r_[0, coverage], np.r_[risk[0], risk], label="accepting by decreasing margin")
    if operating_point:
        axes.plot(*operating_point, "s", color="C3", clip_on=False, label="this model")
    # Risk is noisy below 10% coverage, so that range does not set the axis limit.
    max_risk = max(risk[coverage >= 0.1].max(), operating_point[1] if operating_point else 0, 0.01)
    axes.set(xlim=(0, 1), xlabel="coverage: known images accepted")
    axes.set(ylim=(0, 1.1 * max_risk), ylabel="risk: error rate among accepted")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def plot_learning_curves(history: Sequence[Any], best_epoch: int) -> Figure:
    """Plot the loss and accuracy of each `Epoch` in `history`, and mark `best_epoch`."""
    figure, grid = create_figure(1, 2, (9, 3.5))
    for axes, metric in zip(grid[0], ("loss", "accuracy"), strict=True):
        for split in ("train", "validation"):
            values = [getattr(row, f"{split}_{metric}") for row in history]
            if None not in values:
                axes.plot([row.epoch for row in history], values, "o-", markersize=3, label=split)
        axes.axvline(best_epoch, color="grey", linestyle=":", label="selected epoch")
        axes.set(xlabel="epoch", ylabel=metric)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    grid[0, 0].legend()
    return figure


def plot_samples(groups: Mapping[str, ndarray]) -> Figure:
    """Plot one strip of samples per group.

    Args:
        groups: by title, images [count, height, width, channels] or features [count, size]. The
            first group of each rank holds real data, and sets the intensity range of the others.
    """
    figure, grid = create_figure(len(groups), 1, (9, 1.3 * len(groups)))
    for (axes,), (title, samples) in zip(grid, groups.items(), strict=True):
        reference = next(group for group in groups.values() if group.ndim == samples.ndim)
        low, high = np.percentile(reference, (0.5, 99.5))
        scaled = ((samples - low) / (high - low or 1)).clip(0, 1)
        if samples.ndim == 2:
            axes.imshow(scaled, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        else:
            rgb = scaled[..., :3] if samples.shape[-1] >= 3 else scaled[..., :1].repeat(3, -1)
            padded = np.pad(rgb, ((0, 0), (0, 0), (1, 1), (0, 0)), constant_values=1)
            axes.imshow(np.hstack(list(padded)))
        axes.set_title(title, size=10, loc="left")
        axes.set_axis_off()
    return figure


def plot_feature_maps(image: ndarray, layers: Sequence[Sequence[ndarray]]) -> Figure:
    """Plot an input and the first channels of its feature maps.

    Args:
        image: [height, width, channels].
        layers: for each layer, the maps [1, height, width, channels] before and after activation.
    """
    size = (12, 0.4 + 0.95 * len(layers))
    figure, grid = create_figure(len(layers), 3, size, width_ratios=(1, 7, 7))
    grid[0, 0].imshow(image.mean(-1), cmap="gray")
    grid[0, 0].set_title("input", size=9)
    operations = ("convolution and any pooling", "ReLU and batch norm")
    for layer_number, (row, layer) in enumerate(zip(grid, layers, strict=True), 1):
        for axes, maps, operation in zip(row[1:], layer, operations, strict=True):
            channels = np.moveaxis(maps[0, ..., :MAX_FEATURE_MAPS], -1, 0)
            limit, (_, height, width) = float(np.abs(channels).max()) or 1.0, channels.shape
            for index, channel in enumerate(channels):
                extent = (1.08 * width * index, 1.08 * width * index + width, 0, height)
                axes.imshow(channel, cmap="RdBu_r", vmin=-limit, vmax=limit, extent=extent)
            axes.set_xlim(0, 1.08 * width * len(channels))
            scale = f"red is {limit:.1f}, blue {-limit:.1f}"
            axes.set_title(f"layer {layer_number}, after {operation}; {scale}", size=9, loc="left")
    for axes in grid.flat:
        axes.set_axis_off()
    return figure


def plot_search_progress(objectives: Sequence[float | None], objective_name: str) -> Figure:
    """Plot each trial's objective and the running minimum.

    Args:
        objectives: one fraction per trial, or None if the trial failed.
        objective_name: for the axis label.
    """
    figure, ((axes,),) = create_figure(1, 1, (7, 3.8))
    percentages, trials = 100 * np.array(objectives, float), np.arange(1, len(objectives) + 1)
    axes.plot(trials, percentages, "o", color="0.6", markersize=4, label="each trial")
    axes.step(trials, np.fmin.accumulate(percentages), where="post", label="best so far")
    axes.set(xlabel="trials", ylabel=f"{objective_name} on validation images, %")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()
    return figure


def plot_head_benchmark(rows: Sequence[dict[str, Any]], hardware_name: str) -> Figure:
    """Plot each implementation's step time, with its quartiles, and its compilation time.

    Args:
        rows: the results of the heads benchmark, one per problem size.
        hardware_name: for the title.
    """
    size = (max(7, 1.15 * len(rows)), 6.5)
    figure, ((step_axes,), (compile_axes,)) = create_figure(2, 1, size, sharex=True)
    methods = list(rows[0]["timings"])
    for index, method in enumerate(methods):
        positions = np.arange(len(rows)) + (index - (len(methods) - 1) / 2) * 0.12
        lower, median, upper, compile_seconds = (
            np.array([row["timings"][method][key] for row in rows], float)
            for key in ("ms_q1", "ms", "ms_q3", "compile_seconds")
        )
        style = {"marker": MARKERS[index % len(MARKERS)], "color": f"C{index}", "linestyle": ""}
        errors = (median - lower, upper - median)
        step_axes.errorbar(positions, median, errors, label=method, **style)
        compile_axes.plot(positions, compile_seconds, **style)
    step_axes.set(
        yscale="log", ylabel="forward and backward, ms", title=f"Heads on {hardware_name}"
    )
    compile_axes.set(yscale="log", ylabel="compilation, s")
    labels = ["{classes} classes\n{hidden} hidden\nbatch {batch}".format(**row) for row in rows]
    compile_axes.set_xticks(range(len(rows)), labels, size=9)
    for axes in (step_axes, compile_axes):
        axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(methods))
    return figure
