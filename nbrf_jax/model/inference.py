"""The interface of a trained network, and the jitted programs that run it.

They use full float32 precision on every device, so a stored threshold is device-independent.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from nbrf_jax.batching import apply_in_batches
from nbrf_jax.config.registry import ScorerSpec, import_reference
from nbrf_jax.device import use_full_precision


class Activations(NamedTuple):
    """The output of each layer of a network."""

    features: Any  # [rows, features]
    hidden: Any  # [rows, units], or None if the heads have no hidden layer
    outputs: Any  # [rows, classes, outputs], or [rows, classes] for one output per class
    scores: Any  # [rows, classes], the heads' logits before the scorer


class RawPrediction(NamedTuple):
    """A prediction before thresholding. Each field is [rows]."""

    class_index: Any
    logit: Any  # the score of that class
    margin: Any  # its head score minus the highest head score of the other classes


class StoredExamples(NamedTuple):
    """The training examples whose network inputs are part of the weights."""

    inputs: ndarray  # [count, *input_shape], float32
    labels: ndarray  # [count], class indices
    groups: ndarray  # [count], equal for duplicates
    training_indices: ndarray  # [count], the index of each in the training set


class Architecture(Protocol):
    """A variant's network. It holds no arrays, so it can be a static argument of `jax.jit`."""

    @property
    def values_per_prediction(self) -> int:
        """The maximum number of input values in one call."""

    def compute_activations(self, weights: Any, inputs: Array) -> Activations:
        """Run the network with `weights` on `inputs` [rows, *input_shape]."""

    def compute_search_embedding(self, weights: Any, inputs: ndarray) -> ndarray:
        """Return features [count, size] of a few `inputs`, compiling as little as possible."""

    def get_stored_examples(self, weights: Any) -> StoredExamples | None:
        """Return the training examples in `weights`, or None if the network stores none."""

    def normalize_outputs(self, outputs: ndarray) -> dict[str, ndarray]:
        """Map one row of `Activations.outputs` to values [classes] in [0, 1], by output name."""

    def restore_weights(self, arrays: Mapping[str, ndarray]) -> Any:
        """Build the weights from a model file's `arrays`."""

    def to_portable(self) -> "Architecture":
        """Return an equivalent network that runs at any batch size on any device."""

    def count_parameters(self, weights: Any) -> int:
        """Return the number of fitted values in `weights`."""


@runtime_checkable
class UpdatableArchitecture(Architecture, Protocol):
    """A network that can learn new examples without the original training set."""

    def update(
        self,
        seed: int,
        weights: Any,
        inputs: ndarray,
        labels: ndarray,
        groups: ndarray,
        class_count: int,
        class_mapping: ndarray,
        duplicate_of: ndarray,
    ) -> tuple[Any, ndarray]:
        """Refit the heads to the stored examples and new ones.

        Args:
            seed: seeds the sampling of the examples to store.
            weights: the current weights.
            inputs: [count, *input_shape], the new examples.
            labels: [count], their class indices.
            groups: [count], equal for duplicates among them.
            class_count: the number of classes after the update.
            class_mapping: [old classes], each existing class's new index.
            duplicate_of: [count], the training index that each example duplicates, or -1.

        Returns:
            The new weights, and leave-one-out scores [n, classes] of the first n stored examples.
        """


def to_float(inputs: Array | ndarray) -> Array:
    """Convert `inputs` to float32 on the device, scaling uint8 to [0, 1]."""
    return jnp.asarray(inputs, jnp.float32) / (255 if inputs.dtype == jnp.uint8 else 1)


def compute_softmax(logits: ndarray) -> ndarray:
    """Apply softmax to the last axis of `logits`, in NumPy: SciPy's import would slow `predict`."""
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def compute_squared_distances(queries: ndarray, points: ndarray) -> ndarray:
    """Return squared distances [q, p] from `queries` [q, size] to `points` [p, size]."""
    return np.square(queries).sum(1)[:, None] + np.square(points).sum(1) - 2 * queries @ points.T


def find_nearest_indices(queries: ndarray, points: ndarray, count: int) -> ndarray:
    """Return indices [q, count] into `points` [p, size], nearest to `queries` [q, size] first."""
    return np.argsort(compute_squared_distances(queries, points), axis=1, kind="stable")[:, :count]


@partial(jax.jit, static_argnums=0)
def compute_activations(network: Architecture, weights: Any, inputs: Array) -> Activations:
    """Run `network` with `weights` on `inputs` [rows, *input_shape], at full precision."""
    with use_full_precision():
        return network.compute_activations(weights, inputs)


def compute_features(network: Architecture, weights: Any, inputs: ndarray) -> ndarray:
    """Return the features [count, size] of any number of `inputs` [count, *input_shape]."""
    return _compute_layers_in_batches(network, 1, weights, inputs)[0]


def compute_scorer_inputs(
    network: Architecture, scorer: ScorerSpec, weights: Any, inputs: ndarray
) -> Any:
    """Return what `scorer` reads of `inputs` [count, ...]: features, or (features, hidden)."""
    if scorer.reads_hidden:
        return _compute_layers_in_batches(network, 2, weights, inputs)
    return compute_features(network, weights, inputs)


def _compute_layers_in_batches(
    network: Architecture, layer_count: int, weights: Any, inputs: ndarray
) -> Any:
    function = partial(_compute_layers, network, layer_count, weights)
    return apply_in_batches(function, network.values_per_prediction, inputs)


@partial(jax.jit, static_argnums=(0, 1))
def _compute_layers(network: Architecture, layer_count: int, weights: Any, inputs: Array) -> Any:
    return compute_activations(network, weights, inputs)[:layer_count]


@partial(jax.jit, static_argnums=0)
def score_predictions(
    scorer: ScorerSpec, scorer_arrays: Any, scorer_inputs: Any, scores: Array
) -> tuple[Any, ...]:
    """Apply a scorer to the heads' scores.

    Args:
        scorer: the scorer.
        scorer_arrays: its fitted arrays.
        scorer_inputs: as from `compute_scorer_inputs`.
        scores: the heads' scores [rows, classes].

    Returns:
        The fields of a `RawPrediction`, followed by all logits [rows, classes].
    """
    with use_full_precision():
        logits = import_reference(scorer.score)(scorer_arrays, scorer_inputs, scores)
    class_index = logits.argmax(1)
    is_best = jnp.arange(scores.shape[1], dtype=class_index.dtype)[None] == class_index[:, None]
    best, runner_up = (jnp.where(mask, scores, -jnp.inf).max(1) for mask in (is_best, ~is_best))
    return class_index, logits.max(1), best - runner_up, logits


@partial(jax.jit, static_argnums=(0, 1, 2))
def predict_batch(
    network: Architecture, scorer: ScorerSpec, return_logits: bool, arrays: Any, inputs: Array
) -> tuple[Any, ...]:
    """Run a network and its scorer.

    Args:
        network: the network.
        scorer: the scorer.
        return_logits: whether to append all logits [rows, classes] to the result.
        arrays: the pair of the network's weights and the scorer's arrays.
        inputs: [rows, *input_shape].

    Returns:
        The fields of a `RawPrediction`, and optionally the logits.
    """
    weights, scorer_arrays = arrays
    features, hidden, _, scores = compute_activations(network, weights, inputs)
    scorer_inputs = (features, hidden) if scorer.reads_hidden else features
    outputs = score_predictions(scorer, scorer_arrays, scorer_inputs, scores)
    return outputs if return_logits else outputs[:-1]
