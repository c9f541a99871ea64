"""Class scores and open-set decisions from a head's logits (the paper's formulas 2 and 3)."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nbrf_jax.errors import InputError
from nbrf_jax.heads.validation import check_shape

UNKNOWN = -1  # the prediction for a rejected input
NOT_NOISE_WEIGHT = 0.5


def score(logits: Array) -> Array:
    """Compute the logit of `membership`, which does not saturate and so suits ranking.

    M is a product of factors f, so 1 - M = (1 - f0) + f0 (1 - f1) + f0 f1 (1 - f2). Summing those
    terms in log space avoids cancellation at any margin.

    Args:
        logits: [..., classes, 2 or 3].

    Returns:
        Scores [..., classes].

    >>> round(float(score(jnp.array([[100.0, 0.0]]))[0]))
    99
    """
    check_shape("logits", logits, (..., "classes", {2, 3}))
    dtype = jnp.float64 if logits.dtype == jnp.float64 else jnp.float32
    outputs = jnp.unstack(jnp.asarray(logits, dtype), axis=-1)
    positive, *negatives = (
        output - reduce(jnp.logaddexp, outputs[:index] + outputs[index + 1 :])
        for index, output in enumerate(outputs)
    )
    log_product, log_complement = jax.nn.log_sigmoid(positive), jax.nn.log_sigmoid(-positive)
    for negative in negatives:
        log_complement = jnp.logaddexp(log_complement, log_product + jax.nn.log_sigmoid(negative))
        log_product += jax.nn.log_sigmoid(-negative)
    return log_product - log_complement


def membership(logits: Array) -> Array:
    """Compute `M = p(class) * (1 - p(other classes)) * (1 - p(noise))` from each field's softmax.

    Args:
        logits: [..., classes, 2 or 3]. A missing output has probability 0.

    Returns:
        Memberships [..., classes], from 0 to 1.

    >>> round(float(membership(jnp.zeros((1, 2)))[0]), 2)
    0.25
    """
    return jax.nn.sigmoid(score(logits))


def decide(logits: Array, threshold: ArrayLike = 0.9) -> Array:
    """Predict the class of highest membership, or reject the input.

    Args:
        logits: [..., classes, 2 or 3].
        threshold: the membership, from 0 to 1, that an accepted input must exceed.

    Returns:
        Class indices [...], with `UNKNOWN` (-1) for rejected inputs.

    >>> decide(jnp.array([[[0.0, 9], [9, 0]], [[0, 9], [1, 0]]])).tolist()
    [1, -1]
    """
    if isinstance(threshold, int | float) and not 0 <= threshold <= 1:
        raise InputError(f"`threshold` must be from 0 to 1, got {threshold}")
    scores = score(logits)
    threshold = jnp.asarray(threshold, scores.dtype)
    is_accepted = scores.max(-1) > jnp.log(threshold) - jnp.log1p(-threshold)
    return jnp.where(is_accepted, scores.argmax(-1), UNKNOWN)


def noise_aware_score(logits: Array) -> Array:
    """Compute `logit(M) + 0.5 * mean(logit(1 - p(noise)))`, with the mean over all fields.

    Args:
        logits: [rows, classes, 3].

    Returns:
        Scores [rows, classes], as logits. NBRF-PI passes them to `gaussian_score`.

    >>> noise_aware_score(jnp.array([[[4.0, 0, 0], [0, 4.0, 0]]])).argmax(1).tolist()
    [0]
    """
    check_shape("logits", logits, ("rows", "classes", 3), float)
    not_noise = jax.nn.logsumexp(logits[..., :2], -1) - logits[..., 2]
    return score(logits) + NOT_NOISE_WEIGHT * not_noise.mean(1, keepdims=True)


def compute_softmax_score(logits: Array) -> Array:
    """Compute the logit of each softmax probability, [rows, classes], from logits of that shape.

    The top class's score is its margin over the logsumexp of the others, which does not saturate.
    """
    is_other = jnp.arange(logits.shape[1])[None] != logits.argmax(1, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    other_logit = jax.nn.logsumexp(logits, axis=1, where=is_other, keepdims=True)
    return jnp.where(is_other, log_p - jnp.log1p(-jnp.exp(log_p)), logits - other_logit)
