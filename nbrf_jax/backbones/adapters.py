"""Backbones that adapt a user's Linen module, or precomputed features, to the interface."""

import inspect

import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from nbrf_jax.device import Convolution

# The conventional names of a module's mode argument, with each one's value during training.
_TRAINING_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Adapter(nn.Module):
    """Apply a user's module to inputs [rows, ...], and flatten its output to [rows, features].

    Attributes:
        own: the module, which receives pixels from 0 to 1. This name is a key in model files.
        convolution: unused.
        dtype: the dtype of the features.
    """

    own: nn.Module
    convolution: Convolution = "matmul"
    dtype: DTypeLike = jnp.float32

    def __call__(self, inputs: Array, valid_row_count: ArrayLike | None = None) -> Array:
        parameters = inspect.signature(self.own.__call__).parameters
        mode_arguments = {
            name: value == (valid_row_count is not None)
            for name, value in _TRAINING_ARGUMENTS.items()
            if name in parameters
        }
        return self.own(inputs, **mode_arguments).reshape(inputs.shape[0], -1).astype(self.dtype)


class Passthrough(nn.Module):
    """Standardize precomputed features [rows, ..., channels], and flatten them to [rows, features].

    The features do not change in training, so every batch uses the training set's statistics. No
    epsilon is added to the variance, so the result does not depend on a channel's unit.
    """

    convolution: Convolution = "matmul"
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, inputs: Array, valid_row_count: ArrayLike | None = None) -> Array:
        channels = inputs.shape[-1]
        statistics = self.variable(
            "batch_stats",
            "norm",
            lambda: {"mean": jnp.zeros(channels), "variance": jnp.ones(channels)},
        ).value
        scale = lax.rsqrt(jnp.where(statistics["variance"] > 0, statistics["variance"], 1))
        standardized = (inputs.reshape(-1, channels) - statistics["mean"][None]) * scale[None]
        return standardized.reshape(inputs.shape[0], -1).astype(self.dtype)
