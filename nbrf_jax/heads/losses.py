"""The loss functions of the heads that are trained by gradient descent."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nbrf_jax.errors import InputError
from nbrf_jax.heads.validation import check_shape

NOISE = -1  # the label of a noise row
OUTPUT_COUNTS = {"NBRF": 3, "NBRF2": 2, "RF": 2}
COMPETING_NOISE_WEIGHT = 0.5
# Label smoothing bounds the logits, so that they do not outgrow the score's distance terms.
COMPETING_LABEL_SMOOTHING = 0.03


def loss(
    logits: Array,
    labels: ArrayLike,
    kind: str = "NBRF",
    class_shares: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    noise_emphasis: float = 1.0,
    smoothing: float = 0.0,
) -> Array:
    """Compute the paper's class-balanced cross-entropy (formulas 4 to 6).

    The loss is the sum over rows and fields of `w / outputs * cross_entropy`, divided by B. With p
    the prior of a field's class, B labelled rows and N noise rows, w is 1 for the field's class,
    p / (1 - p) for other classes and p B / N for noise. `NBRF2` treats other classes as noise.
    `RF` has no noise output and ignores noise rows.

    Args:
        logits: [rows, classes, outputs].
        labels: [rows], a class index, or -1 for noise. Under `jit` any other value gives NaN.
        kind: `NBRF`, `NBRF2` or `RF`.
        class_shares: [classes], class priors or counts. Uniform by default.
        mask: [rows], false for padding, which counts in neither B nor N.
        noise_emphasis: a multiplier on the weight of the noise rows.
        smoothing: the label smoothing of the labelled rows, from 0 to 1.

    Returns:
        The scalar loss.

    >>> round(float(loss(jnp.zeros((3, 2, 3)), jnp.array([0, 1, -1]))), 3)  # log(3)
    1.099
    """
    kind = kind.upper()
    _check_arguments(logits, labels, kind, class_shares, mask)
    row_count, class_count, output_count = logits.shape
    dtype = jnp.float64 if logits.dtype == jnp.float64 else jnp.float32
    labels = jnp.asarray(labels, jnp.int32)
    is_valid = jnp.ones(row_count, bool) if mask is None else jnp.asarray(mask, bool)
    priors = (
        jnp.ones(class_count, dtype) if class_shares is None else jnp.asarray(class_shares, dtype)
    )
    priors = (priors / priors.sum())[None]

    is_noise = labels == NOISE
    labelled_count = jnp.sum(is_valid & ~is_noise, dtype=dtype)
    noise_count = jnp.sum(is_valid & is_noise, dtype=dtype)
    negative_weight = priors / (1 - priors)
    noise_weight = priors * labelled_count / jnp.maximum(noise_count, 1)
    if kind == "NBRF2":
        negative_weight = jnp.where(noise_count > 0, noise_weight, negative_weight)
    if kind == "RF":
        is_valid &= ~is_noise

    # Padding may hold NaN, which would reach the gradient even with a weight of 0.
    logits = jnp.where(is_valid[:, None, None], jnp.asarray(logits, dtype), 0)
    log_p = smoothed = jax.nn.log_softmax(logits)
    is_target = labels[:, None] == jnp.arange(class_count, dtype=jnp.int32)[None]
    if smoothing:
        smoothed = (1 - smoothing) * log_p + smoothing * log_p.mean(-1, keepdims=True)
    class_terms = jnp.where(is_target, smoothed[..., 0], negative_weight * smoothed[..., 1])
    terms = jnp.where(
        is_noise[:, None], noise_emphasis * noise_weight * log_p[..., -1], class_terms
    )
    terms = jnp.where(is_valid[:, None], terms, 0)
    total = -terms.sum() / (output_count * jnp.maximum(labelled_count, 1))
    is_out_of_range = (labels < NOISE) | (labels >= class_count)
    return jnp.where(jnp.any(is_valid & is_out_of_range), jnp.nan, total)


def competing_loss(
    logits: Array,
    labels: ArrayLike,
    class_shares: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Array:
    """Compute the loss of NBRF-PI and NBRF-PF, `loss + softmax_cross_entropy / 3`.

    The first term has `noise_emphasis=0.5` and `smoothing=0.03`. The second is a softmax across
    the fields, over each field's log-odds of its class.

    Args:
        logits: [rows, classes, 3].
        labels: [rows], a class index, or -1 for noise.
        class_shares: [classes], class priors or counts. Uniform by default.
        mask: [rows], false for padding.

    Returns:
        The scalar loss per labelled row.

    >>> round(float(competing_loss(jnp.zeros((3, 2, 3)), jnp.array([0, 1, -1]))), 3)
    1.147
    """
    field_loss = loss(
        logits,
        labels,
        "NBRF",
        class_shares,
        mask,
        COMPETING_NOISE_WEIGHT,
        COMPETING_LABEL_SMOOTHING,
    )
    labels, logits = jnp.asarray(labels), jnp.asarray(logits, field_loss.dtype)
    is_labelled = labels >= 0 if mask is None else jnp.asarray(mask, bool) & (labels >= 0)
    log_odds = logits[..., 0] - jax.nn.logsumexp(logits[..., 1:], -1)
    return field_loss + compute_softmax_loss(log_odds, labels, None, is_labelled) / 3


def compute_softmax_loss(
    logits: Array, labels: Array, class_shares: Array | None, mask: Array
) -> Array:
    """Compute the mean softmax cross-entropy.

    Args:
        logits: [rows, classes].
        labels: [rows], class indices.
        class_shares: ignored, because this loss is unweighted.
        mask: [rows], true for the rows to average over.

    Returns:
        The scalar loss.
    """
    del class_shares
    is_target = labels[:, None] == jnp.arange(logits.shape[1], dtype=labels.dtype)[None]
    return -jnp.where(is_target, jax.nn.log_softmax(logits), 0).sum(1).mean(where=mask)


def _check_arguments(
    logits: Array, labels: ArrayLike, kind: str, priors: ArrayLike | None, mask: ArrayLike | None
) -> None:
    if kind not in OUTPUT_COUNTS:
        raise InputError(f"`kind` must be one of {', '.join(OUTPUT_COUNTS)}, got {kind!r}")
    check_shape("logits", logits, ("rows", "classes", OUTPUT_COUNTS[kind]))
    row_count, class_count, _ = logits.shape
    check_shape("labels", labels, (row_count,))
    if mask is not None:
        check_shape("mask", mask, (row_count,))
    if priors is not None:
        check_shape("class_shares", priors, (class_count,))
    if not any(isinstance(values, jax.core.Tracer) for values in (labels, mask)):
        unmasked = np.asarray(labels)[slice(None) if mask is None else np.asarray(mask, bool)]
        if len(invalid := np.setdiff1d(unmasked, np.arange(NOISE, class_count))):
            raise InputError(
                f"`labels` must be from 0 to {class_count - 1}, or -1 for noise, got {invalid[0]}"
            )
