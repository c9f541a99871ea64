"""The kernel heads of NBRF-K, as a model's network."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from nbrf_jax.heads import kernel
from nbrf_jax.heads.kernel.fields import embed_points, standardize
from nbrf_jax.model.inference import Activations, StoredExamples, to_float
from nbrf_jax.model.serialization import decode_record

# Each call holds this many rows of the kernel matrix, and reads every stored example once.
ROWS_PER_CALL = 320


@dataclass(frozen=True)
class KernelNetwork:
    """The `UpdatableArchitecture` whose weights are `kernel.KernelFields`."""

    input_shape: tuple[int, ...]

    @property
    def values_per_prediction(self) -> int:
        return ROWS_PER_CALL * math.prod(self.input_shape)

    def flatten_pixels(self, inputs: Any) -> Any:
        """Flatten image `inputs` [count, h, w, c] to float vectors. Features are unchanged."""
        if len(self.input_shape) < 3:
            return inputs
        return to_float(inputs).reshape(inputs.shape[0], math.prod(self.input_shape))

    def compute_activations(self, weights: kernel.KernelFields, inputs: Array) -> Activations:
        rows = self.flatten_pixels(inputs)
        outputs, scores = kernel.outputs_and_scores(weights, rows)
        return Activations(self._embed_rows(weights, rows, jnp), None, outputs, scores)

    def compute_search_embedding(self, weights: kernel.KernelFields, inputs: ndarray) -> ndarray:
        return self._embed_rows(weights, np.asarray(self.flatten_pixels(inputs)), np)

    def get_stored_examples(self, weights: kernel.KernelFields) -> StoredExamples:
        weights = jax.device_get(weights)
        count = int(np.sum(weights.labels >= 0))  # outliers and noise follow the examples
        return StoredExamples(
            weights.rows[:count].reshape(count, *self.input_shape),
            weights.labels[:count],
            weights.groups[:count],
            weights.source_indices[:count],
        )

    def update(
        self,
        seed: int,
        weights: kernel.KernelFields,
        inputs: ndarray,
        labels: ndarray,
        groups: ndarray,
        class_count: int,
        class_mapping: ndarray,
        duplicate_of: ndarray,
    ) -> tuple[kernel.KernelFields, ndarray]:
        features = np.asarray(self.flatten_pixels(inputs), np.float32)
        weights, left_out = kernel.add(
            jax.random.key(seed),
            weights,
            features,
            labels,
            class_count,
            class_mapping,
            groups,
            copy_of=duplicate_of,
        )
        return weights, left_out.scores

    def normalize_outputs(self, outputs: ndarray) -> dict[str, ndarray]:
        return {"own": outputs.clip(0, 1)}

    def restore_weights(self, arrays: Mapping[str, ndarray]) -> kernel.KernelFields:
        return decode_record(kernel.KernelFields, arrays)

    def to_portable(self) -> "KernelNetwork":
        return self

    def count_parameters(self, weights: kernel.KernelFields) -> int:
        return weights.coefficients.size

    def _embed_rows(self, weights: kernel.KernelFields, rows: Any, xp: ModuleType) -> Any:
        """Return vectors [count, size] whose Euclidean distance is the kernel's distance."""
        points = standardize(rows, xp.asarray(weights.center), xp.asarray(weights.scale), xp)
        return embed_points(points, xp.asarray(weights.view_weights), xp)


def create_kernel_network(
    variant: str, input_shape: tuple[int, ...], *_: Any, **__: Any
) -> KernelNetwork:
    """Create the network from the arguments of `Network`, of which it needs only `input_shape`."""
    return KernelNetwork(input_shape)
