"""One receptive field per class, evaluated with `jax.vmap` or with a loop."""

import jax
import jax.numpy as jnp
from jax import Array

from nbrf_jax.errors import InputError
from nbrf_jax.heads.mlp import Params, field, init_field
from nbrf_jax.heads.stacked_matmul import apply_output_layers, project_stacked
from nbrf_jax.heads.validation import check_shape


def init(
    key: Array, num_classes: int = 10, in_features: int = 800, hidden: int = 500, outputs: int = 3
) -> Params:
    """Initialize one receptive field per class.

    Args:
        key: a PRNG key.
        num_classes: the number of fields.
        in_features: the size of a feature vector.
        hidden: the number of hidden units in each field.
        outputs: 3 for the field's class, other classes and noise; 2 for one class against the rest.

    Returns:
        `hidden_kernel` [classes, hidden, in_features], `hidden_bias` [classes, hidden],
        `output_kernel` [classes, outputs, hidden] and `output_bias` [classes, outputs].

    >>> init(jax.random.key(0), 4, 8, 16)["hidden_kernel"].shape
    (4, 16, 8)
    """
    if num_classes < 2:
        raise InputError(f"`num_classes` must be at least 2, got {num_classes}")
    if outputs not in (2, 3):
        raise InputError(f"`outputs` must be 2 or 3, got {outputs}")
    if min(in_features, hidden) < 1:
        raise InputError(
            f"`in_features` and `hidden` must be positive, got {in_features}, {hidden}"
        )
    keys = jax.random.split(key, num_classes)
    return jax.vmap(lambda key: init_field(key, in_features, hidden, outputs))(keys)


def apply(params: Params, features: Array) -> Array:
    """Compute every field's logits, `W2 leaky_relu(W1 x + b1) + b2`.

    This equals `jax.vmap(field, (0, None), 1)`. All fields share their input, so `W1 x` is one
    matrix multiplication outside the vmap.

    Args:
        params: from `init`.
        features: [batch, in_features].

    Returns:
        Logits [batch, classes, outputs].

    >>> apply(init(jax.random.key(0), 4, 8, 16), jnp.ones((5, 8))).shape
    (5, 4, 3)
    """
    return second_half(params, first_half(params, features))


def first_half(params: Params, features: Array) -> Array:
    """Compute the first step of `apply`, `W1 x`. Dropout and `BF` noise are applied to its result.

    Args:
        params: from `init`.
        features: [batch, in_features].

    Returns:
        The projected features [batch, classes * hidden].

    >>> first_half(init(jax.random.key(0), 4, 8, 16), jnp.ones((5, 8))).shape
    (5, 64)
    """
    check_shape("features", features, (..., params["hidden_kernel"].shape[-1]))
    return project_stacked(params["hidden_kernel"], features)


def second_half(params: Params, projected: Array) -> Array:
    """Compute the rest of `apply`, `W2 leaky_relu(projected + b1) + b2`, vmapped over classes.

    Args:
        params: from `init`.
        projected: [batch, classes * hidden], from `first_half`.

    Returns:
        Logits [batch, classes, outputs].

    >>> second_half(init(jax.random.key(0), 4, 8, 16), jnp.ones((5, 64))).shape
    (5, 4, 3)
    """
    check_shape("projected", projected, (..., params["hidden_bias"].size))
    return apply_output_layers(params, projected)


def apply_looped(params: Params, features: Array) -> Array:
    """Compute the same logits as `apply`, with a Python loop over the fields.

    Args:
        params: from `init`.
        features: [batch, in_features].

    Returns:
        Logits [batch, classes, outputs].

    >>> params, features = init(jax.random.key(0), 4, 8, 16), jnp.ones((5, 8))
    >>> bool(jnp.allclose(apply_looped(params, features), apply(params, features), atol=1e-5))
    True
    """
    check_shape("features", features, (..., params["hidden_kernel"].shape[-1]))
    # The gradient of `unstack` costs O(classes); that of indexing each class costs O(classes²).
    arrays_by_class = zip(*(jnp.unstack(stacked) for stacked in params.values()), strict=True)
    fields = [dict(zip(params, arrays, strict=True)) for arrays in arrays_by_class]
    return jnp.stack([field(field_params, features) for field_params in fields], axis=-2)
