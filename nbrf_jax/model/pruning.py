"""Structured pruning of a separable network: layer widths, filter ranking and weight slicing."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy import ndarray

from nbrf_jax.backbones import separable
from nbrf_jax.backbones.layers import BATCH_NORM_EPSILON
from nbrf_jax.errors import InputError
from nbrf_jax.model.network import Weights

# Widths are positive multiples of this, because a vector register holds a multiple of 8 floats.
WIDTH_STEP = 8
# If the other layers keep a fraction p of their filters, the last keeps p ** this exponent. Each
# of its filters carries a column of head weights, and training leaves many of them unused.
LAST_LAYER_EXPONENT = 1.6


def get_widths(weights: Weights) -> tuple[int, ...]:
    """Return each layer's filter count in `weights`."""
    backbone = weights.params["backbone"]
    layer_count = sum(name.startswith("norm") for name in backbone)
    return tuple(len(backbone[f"norm{index + 1}"]["scale"]) for index in range(layer_count))


def choose_widths(weights: Weights, share: float) -> tuple[int, ...]:
    """Return the widths that remove at least the fraction `share` of `weights`, and little more.

    All layers lose a similar fraction of their filters, and the last loses more. Late layers hold
    most of the parameters but early ones take most of the time, so pruning only the late layers
    would give little speedup.
    """
    original_widths = get_widths(weights)
    total_count, widths = count_pruned_parameters(weights, original_widths), list(original_widths)

    def compute_kept_fraction(layer: int) -> float:
        fraction = (widths[layer] - WIDTH_STEP / 2) / original_widths[layer]
        return fraction ** (1 / LAST_LAYER_EXPONENT) if layer == len(widths) - 1 else fraction

    while (count := count_pruned_parameters(weights, widths)) > (1 - share) * total_count:
        prunable_layers = [layer for layer, width in enumerate(widths) if width > WIDTH_STEP]
        if not prunable_layers:
            max_fraction = math.floor(1000 * (1 - count / total_count)) / 1000
            raise InputError(
                f"`share` must be at most {max_fraction}, got {share}; each layer needs at least "
                f"{WIDTH_STEP} filters"
            )
        widths[max(prunable_layers, key=compute_kept_fraction)] -= WIDTH_STEP
    return tuple(widths)


def prune_weights(weights: Weights, widths: Sequence[int]) -> Weights:
    """Reduce each layer of `weights` to its `widths[layer]` most important filters."""
    rankings = (np.argsort(-x, kind="stable") for x in compute_filter_importances(weights))
    kept = [np.sort(ranking[:width]) for ranking, width in zip(rankings, widths, strict=True)]
    return select_filters(weights, kept)


def select_filters(weights: Weights, filter_indices: Sequence[ndarray]) -> Weights:
    """Return `weights` on the host, with only the filters `filter_indices[layer]` of each layer."""
    widths = get_widths(weights)

    def slice_array(key_path: Any, array: Any) -> ndarray:
        array = np.asarray(array)
        for axis, layer in _get_filter_axes(key_path, len(widths)).items():
            # A flattened feature map repeats every filter once for each pixel.
            is_kept = np.isin(np.arange(array.shape[axis]) % widths[layer], filter_indices[layer])
            array = array.compress(is_kept, axis)
        return array

    return jax.tree.map_with_path(slice_array, weights)


def compute_filter_importances(weights: Weights) -> list[ndarray]:
    """Return an importance [width] for the filters of each layer of `weights`.

    It is the variance of the filter's map after batch norm, times the squared norm of the weights
    that read the map, each divided by the variance of its own output. This is invariant to the
    scale that batch norm removes and to the scale that it restores.
    """
    (params, statistics), widths = jax.device_get(weights), get_widths(weights)
    backbone = params["backbone"]
    importances: list[ndarray] = []
    for layer, width in reversed(list(enumerate(widths, 1))):
        if layer == len(widths):
            sensitivity = np.square(params["heads"]["hidden_kernel"]).reshape(-1, width).sum(0)
        else:
            next_layer = layer + 1
            if (kernel := backbone.get(f"conv{next_layer}_kernel")) is None:
                depthwise = backbone[f"depthwise{next_layer}_kernel"]
                pointwise = backbone[f"pointwise{next_layer}_kernel"]
                kernel = depthwise[..., None] * pointwise[None, None]
            next_variance = statistics[f"norm{next_layer}"]["variance"] + BATCH_NORM_EPSILON
            sensitivity = np.square(kernel).sum((0, 1)) @ (importances[0] / next_variance)
        variance, scale = statistics[f"norm{layer}"]["variance"], backbone[f"norm{layer}"]["scale"]
        importances.insert(
            0, np.square(scale) * variance / (variance + BATCH_NORM_EPSILON) * sensitivity
        )
    return importances


def count_pruned_parameters(weights: Weights, widths: Sequence[int]) -> int:
    """Return the parameter count of `weights` after pruning to `widths`."""
    current_widths, total_count = get_widths(weights), 0
    for key_path, array in jax.tree.leaves_with_path(weights.params):
        layers = _get_filter_axes(key_path, len(current_widths)).values()
        count_per_filter = array.size // math.prod(current_widths[x] for x in layers)
        total_count += count_per_filter * math.prod(widths[x] for x in layers)
    return total_count


def count_multiplications(weights: Weights, input_shape: tuple[int, ...]) -> int:
    """Return the multiplications in the filters and heads, for one image of `input_shape`."""
    backbone, (height, width) = weights.params["backbone"], input_shape[:2]
    total = sum(x.size for name, x in weights.params["heads"].items() if name.endswith("kernel"))
    for number, layer in enumerate(separable.get_layer_specs(min(height, width)), 1):
        names = (f"{prefix}{number}_kernel" for prefix in ("conv", "depthwise", "pointwise"))
        total += height * width * sum(backbone[name].size for name in names if name in backbone)
        height, width = height >> layer.pool, width >> layer.pool
    return total


def _get_filter_axes(key_path: Sequence[Any], layer_count: int) -> dict[int, int]:
    """Map each axis of an array that indexes filters to the zero-based layer of those filters."""
    name = jax.tree_util.keystr(tuple(key_path), simple=True, separator="/")
    if name.endswith("heads/hidden_kernel"):
        return {-1: layer_count - 1}
    if not (match := re.search(r"(conv|depthwise|pointwise|norm|pool)(\d+)", name)):
        return {}
    layer_type, layer = match[1], int(match[2]) - 1
    if layer_type == "depthwise":
        return {-1: layer - 1}
    has_input_axis = layer and layer_type in ("conv", "pointwise")
    return {-1: layer} | ({-2: layer - 1} if has_input_axis else {})
