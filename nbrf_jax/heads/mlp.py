"""A single receptive field: an MLP with one hidden layer and a leaky ReLU."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from nbrf_jax.heads.validation import check_shape

Params = dict[str, Array]
NEGATIVE_SLOPE = 0.01


def init_field(key: Array, in_features: int, hidden: int, outputs: int) -> Params:
    """Initialize one field's parameters uniformly within `1 / sqrt(fan_in)`.

    Args:
        key: a PRNG key.
        in_features: the size of a feature vector.
        hidden: the number of hidden units.
        outputs: the number of logits.

    Returns:
        `hidden_kernel` [hidden, in_features], `hidden_bias` [hidden], `output_kernel`
        [outputs, hidden] and `output_bias` [outputs]. Kernels are [out, in], so that a stack of
        hidden kernels reshapes to one matrix without a copy.

    >>> init_field(jax.random.key(0), in_features=8, hidden=16, outputs=3)["output_kernel"].shape
    (3, 16)
    """

    def init_layer(key: Array, fan_in: int, unit_count: int) -> tuple[Array, Array]:
        bound = 1 / math.sqrt(fan_in)
        values = jax.random.uniform(key, (unit_count, fan_in + 1), jnp.float32, -bound, bound)
        return values[:, :-1], values[:, -1]

    hidden_key, output_key = jax.random.split(key)
    params = {}
    params["hidden_kernel"], params["hidden_bias"] = init_layer(hidden_key, in_features, hidden)
    params["output_kernel"], params["output_bias"] = init_layer(output_key, hidden, outputs)
    return params


def field(params: Params, features: Array) -> Array:
    """Compute one field's logits, `W2 leaky_relu(W1 x + b1) + b2`.

    Args:
        params: from `init_field`.
        features: [..., in_features].

    Returns:
        Logits [..., outputs].

    >>> field(init_field(jax.random.key(0), 8, 16, 3), jnp.ones((5, 8))).shape
    (5, 3)
    """
    check_shape("features", features, (..., params["hidden_kernel"].shape[-1]))
    return apply_output_layer(params, project(params["hidden_kernel"], features))


def project(kernel: Array, inputs: Array) -> Array:
    """Multiply `inputs` [..., in] by `kernel` [*units, in], giving [..., prod(units)].

    A stacked kernel's class and unit axes are merged. If they stay separate, as under `jax.vmap`,
    XLA transposes the whole kernel in the backward pass.
    """
    return jnp.inner(inputs, kernel.reshape(-1, kernel.shape[-1]))


def apply_output_layer(params: Params, projected: Array) -> Array:
    """Map `projected` [..., hidden], which is `W1 x`, to one field's logits [..., outputs]."""
    hidden = projected + jnp.broadcast_to(params["hidden_bias"], projected.shape)
    logits = project(params["output_kernel"], jax.nn.leaky_relu(hidden, NEGATIVE_SLOPE))
    return logits + jnp.broadcast_to(params["output_bias"], logits.shape)
