"""A trainable backbone and its heads, as pure functions of their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike
from numpy import ndarray

from nbrf_jax import device, heads
from nbrf_jax.backbones.adapters import Passthrough
from nbrf_jax.config.registry import BACKBONES, BackboneSpec, find_variant, import_reference
from nbrf_jax.errors import InputError
from nbrf_jax.heads.trainable import HEADS, Head
from nbrf_jax.model.inference import Activations, compute_features, compute_softmax, to_float
from nbrf_jax.model.plan import CustomBackbone
from nbrf_jax.model.serialization import get_shapes, restore_tree

Tree = dict[str, Any]
MAX_PARAMETER_COUNT = 500_000_000


class Weights(NamedTuple):
    """The arrays that a `Network` predicts with."""

    params: Tree  # has the keys "backbone" and "heads"
    batch_stats: Tree

    def get_backbone_variables(self) -> Tree:
        """Return the backbone's Linen variable collections."""
        return {"params": self.params["backbone"], "batch_stats": self.batch_stats}


@dataclass(frozen=True)
class Network:
    """The `Architecture` of the variants that are trained by gradient descent."""

    variant: str
    input_shape: tuple[int, ...]  # (height, width, channels) or (features,)
    num_classes: int
    hidden: int = 500
    backbone: str = "lenet"
    dtype: str = "float32"  # of products and activations; weights and logits stay float32
    device_config: device.DeviceConfig = field(default_factory=device.get_default_device_config)
    custom_backbone: CustomBackbone | None = None
    widths: tuple[int, ...] | None = None  # each layer's filter count after pruning

    @property
    def head(self) -> Head:
        return HEADS[str(find_variant(self.variant).head)]

    @property
    def backbone_spec(self) -> BackboneSpec:
        return BACKBONES[self.backbone]

    @property
    def module(self) -> nn.Module:
        options = dict(self.backbone_spec.options)
        options |= {"own": self.custom_backbone.module} if self.custom_backbone else {}
        options |= {"widths": self.widths} if self.widths else {}
        create = import_reference(self.backbone_spec.module) or Passthrough
        convolution = self.device_config.convolution
        return create(convolution=convolution, dtype=jnp.dtype(self.dtype), **options)

    @property
    def values_per_prediction(self) -> int:
        return self.device_config.values_per_prediction // self.backbone_spec.prediction_divisor

    @property
    def feature_size(self) -> int:
        return self._get_abstract_weights().params["heads"]["hidden_kernel"].shape[-1]

    def init(self, key: Array) -> Weights:
        """Draw initial weights from the PRNG `key`."""
        backbone_key, heads_key = jax.random.split(key)
        example = jnp.zeros((1, *self.input_shape), jnp.float32)
        features, variables = self.module.init_with_output(backbone_key, example)
        parameter_count = features.shape[1] * self.num_classes * self.hidden
        if parameter_count > MAX_PARAMETER_COUNT:
            raise InputError(
                f"the heads would have {parameter_count:,} weights, over the limit of "
                f"{MAX_PARAMETER_COUNT:,}; reduce `image_size` or `hidden`"
            )
        head_params = self.head.init(heads_key, self.num_classes, features.shape[1], self.hidden)
        params = {"backbone": variables.get("params", {}), "heads": head_params}
        return Weights(params, dict(variables.get("batch_stats", {})))

    def apply_backbone(
        self,
        weights: Weights,
        inputs: Array,
        valid_row_count: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[Array, Tree]:
        """Compute features.

        Args:
            weights: the network's weights.
            inputs: [rows, *input_shape].
            valid_row_count: selects training mode, in which batch norm uses the statistics of
                this many leading rows. None selects the stored statistics.
            key: the PRNG key of the stochastic layers in training mode.

        Returns:
            Features [rows, features], and the batch statistics that were used.
        """
        rngs = None if key is None else {"pooling": key, "dropout": key}
        variables = weights.get_backbone_variables()
        features, mutated = self.module.apply(
            variables, to_float(inputs), valid_row_count, rngs=rngs, mutable="batch_stats"
        )
        return features, mutated.get("batch_stats", {})

    def cast_head_params(self, weights: Weights) -> Tree:
        """Return the head parameters of `weights`, cast to `self.dtype`."""
        return {name: array.astype(self.dtype) for name, array in weights.params["heads"].items()}

    def compute_activations(self, weights: Weights, inputs: Array) -> Activations:
        features, _ = self.apply_backbone(weights, inputs)
        params = self.cast_head_params(weights)
        projected = heads.first_half(params, features)
        hidden = jax.nn.leaky_relu(projected + params["hidden_bias"].reshape(1, -1))
        if self.backbone_spec.module is None:
            features = to_float(inputs).reshape(features.shape)
        logits = self.head.second_half(params, projected).astype(jnp.float32)
        return Activations(features, hidden, logits, self.head.score(logits))

    @partial(jax.jit, static_argnums=0)
    def compute_feature_maps(self, weights: Weights, images: Array) -> Sequence[Sequence[Array]]:
        """Return each layer's maps [rows, h, w, channels] of `images`, if the backbone has any."""
        variables = weights.get_backbone_variables()
        _, mutated = self.module.apply(variables, to_float(images), mutable="intermediates")
        return mutated["intermediates"]["maps"]

    def compute_search_embedding(self, weights: Weights, inputs: ndarray) -> ndarray:
        return compute_features(self, weights, inputs).astype(np.float64)

    def get_stored_examples(self, weights: Weights) -> None:
        return None

    def normalize_outputs(self, outputs: ndarray) -> dict[str, ndarray]:
        columns = compute_softmax(outputs).reshape(self.num_classes, -1).T
        return dict(zip(self.head.outputs, columns, strict=True))

    def restore_weights(self, arrays: Mapping[str, ndarray]) -> Weights:
        template = self._get_abstract_weights()
        if self.custom_backbone and get_shapes(template) != get_shapes(arrays):
            raise InputError(
                "the parameter shapes of `backbone` differ from the stored ones; pass the same "
                "module that was passed to fit"
            )
        return restore_tree(template, arrays)

    def to_portable(self) -> "Network":
        return replace(self, device_config=device.GPU)

    def to_vmappable(self) -> "Network":
        """Return an equivalent network that is fast under `jax.vmap` over sets of weights."""
        if not self.backbone_spec.stacks_as_products:
            return self
        return replace(self, device_config=replace(self.device_config, convolution="matmul"))

    def count_parameters(self, weights: Weights) -> int:
        return sum(array.size for array in jax.tree.leaves(weights.params))

    def _get_abstract_weights(self) -> Weights:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))
