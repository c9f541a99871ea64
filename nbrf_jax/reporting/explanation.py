"""A figure that explains one prediction: the input, head outputs, scores and nearest neighbours."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray

from nbrf_jax.data.image_directory.listing import OUTPUT_MARKER
from nbrf_jax.errors import InputError
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.thresholds import format_score, to_membership
from nbrf_jax.reporting.figures import create_figure, escape_label, label_score_axis, save_figure
from nbrf_jax.reporting.neighbors import index_stored_examples

MAX_PLOT_CLASSES, NEIGHBOR_COUNT = 12, 5


class _Neighbor(NamedTuple):
    label: str
    file_name: str
    image: ndarray | None  # preprocessed; None if the file is missing or has changed


def save_explanations(
    models: Sequence[Model],
    paths: Sequence[str],
    images: ndarray,
    inputs: ndarray,
    output_directory: Path,
    start_index: int,
    training_paths: Sequence[str] | None = None,
) -> None:
    """Write one numbered PNG for each example of a batch.

    Args:
        models: [count], the model of the domain that predicted each example.
        paths: [count], the examples' names.
        images: [count, ...], the preprocessed examples.
        inputs: [count, *input_shape], the same after feature extraction.
        output_directory: created if it does not exist.
        start_index: the number of examples in earlier batches.
        training_paths: the file of each training row, for showing the nearest neighbours.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / OUTPUT_MARKER).touch()
    neighbor_indexes = {
        domain: index_stored_examples(model, training_paths)
        for domain, model in {model.domain: model for model in models}.items()
        if model.stored_examples
    }
    for row, (model, path) in enumerate(zip(models, paths, strict=True)):
        example, neighbors = inputs[row : row + 1], []
        if index := neighbor_indexes.get(model.domain):
            for neighbor_row in index.find_nearest(model, example, NEIGHBOR_COUNT)[0]:
                name, label = (column[neighbor_row] for column in index.manifest)
                image = _read_training_image(model, name) if training_paths else None
                neighbors.append(_Neighbor(label, Path(name).name, image))
        figure = _plot_explanation(model, path, images[row], example, neighbors)
        stem = re.sub(r"[^\w-]+", "_", Path(path).stem)[:40]
        save_figure(figure, output_directory / f"{start_index + row + 1:05}-{stem}.png")


def _read_training_image(model: Model, path: str) -> ndarray | None:
    with suppress(InputError, OSError):
        if Path(path).is_file():
            images = model.preprocessing([path])
            if model.preprocessing.compute_fingerprints(images)[0] in model.training_fingerprints:
                return images[0]
    return None


def _plot_explanation(
    model: Model, path: str, image: ndarray, example: ndarray, neighbors: Sequence[_Neighbor]
) -> Figure:
    outputs, logits = (
        model.compute_activations(example).outputs[0],
        model.compute_logits(example)[0],
    )
    classes = np.argsort(-logits, kind="stable")[:MAX_PLOT_CLASSES]
    logits, names = logits[classes], [escape_label(model.class_names[x]) for x in classes]
    figure, ((input_axes, output_axes, score_axes),) = create_figure(1, 3, (11, 3.8))
    if model.preprocessing.accepts_images:
        _draw_image(input_axes, image)
    else:
        input_axes.plot(image.ravel())
    input_axes.set_title(escape_label(Path(path).name))

    positions, offsets = range(len(classes)), np.zeros(len(classes))
    colors = {"own": "C0", "others": "0.8", "noise": "C1"}
    for label, fractions in model.network.normalize_outputs(outputs).items():
        widths = fractions[classes]
        output_axes.barh(positions, widths, left=offsets, color=colors[label], label=label)
        offsets = offsets + widths
    output_axes.set_yticks(positions, names)
    output_axes.set(xlim=(0, 1), title="outputs of each class's head")

    score_axes.sharey(output_axes)
    score_axes.plot(logits, positions, "o", color="black", markerfacecolor="white")
    score_axes.plot(logits[0], 0, "o", color="black")
    for position, logit in enumerate(logits):
        score = format_score(float(to_membership(logit)), model.threshold)
        score_axes.annotate(score, (logit, position), (7, -3), textcoords="offset points", size=8)
    if math.isfinite(model.cutoff):
        label = f"threshold, {format_score(model.threshold)}"
        score_axes.axvline(model.cutoff, color="C3", linestyle="--", label=label)
    prediction = names[0] if logits[0] > model.cutoff else "(unknown)"
    score_axes.set(title=f"prediction: {prediction}", xmargin=0.25)
    label_score_axis(score_axes)
    score_axes.tick_params(labelleft=False)
    output_axes.invert_yaxis()
    if neighbors:
        _draw_neighbors(figure, neighbors)
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def _draw_image(axes: Axes, image: ndarray) -> None:
    pixels = (image / 255 if image.dtype == np.uint8 else image).clip(0, 1)
    axes.imshow(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
    axes.set_axis_off()


def _draw_neighbors(figure: Figure, neighbors: Sequence[_Neighbor]) -> None:
    """Add a row of images below the existing axes, or only a title if no image is available."""
    if all(neighbor.image is None for neighbor in neighbors):
        names = (
            f"{escape_label(x.label, 16)} ({escape_label(x.file_name)})" for x in neighbors[:3]
        )
        figure.suptitle(f"nearest training examples: {', '.join(names)}", size=9)
        return
    figure.set_figheight(6.2)
    grid = figure.add_gridspec(2, len(figure.axes), height_ratios=(3, 2))
    for column, axes in enumerate(figure.axes):
        axes.set_subplotspec(grid[0, column])
    neighbor_grid = grid[1, :].subgridspec(1, len(neighbors))
    for index, (label, file_name, image) in enumerate(neighbors):
        axes = figure.add_subplot(neighbor_grid[index])
        caption = f"{escape_label(label)}\n{escape_label(file_name)}"
        if image is None:
            axes.set_axis_off()
            axes.text(0.5, 0.5, f"{caption}\n(moved or changed)", ha="center", size=9)
        else:
            _draw_image(axes, image)
            axes.set_title(f"nearest {index + 1}: {caption}", size=9)
