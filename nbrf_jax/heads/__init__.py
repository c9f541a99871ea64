"""Per-class heads, which the paper calls receptive fields, as pure functions of any features.

Training and prediction call these same functions, so they reproduce any model's predictions.

>>> import jax, jax.numpy as jnp
>>> from nbrf_jax import heads
>>> params = heads.init(jax.random.key(0), num_classes=4, in_features=8, hidden=16, outputs=3)
>>> logits = heads.apply(params, jnp.ones((5, 8)))
>>> logits.shape
(5, 4, 3)
>>> heads.decide(logits, threshold=0.9).tolist()  # untrained fields reject every input
[-1, -1, -1, -1, -1]
"""

from typing import TYPE_CHECKING, Any

from nbrf_jax.heads import kernel
from nbrf_jax.heads.calibration import calibrate
from nbrf_jax.heads.distances import (
    fit_gaussians,
    fit_neighbours,
    gaussian_score,
    log_distance,
    log_neighbour_distance,
)
from nbrf_jax.heads.fields import apply, apply_looped, first_half, init, second_half
from nbrf_jax.heads.losses import NOISE, competing_loss, loss
from nbrf_jax.heads.mlp import Params, field, init_field
from nbrf_jax.heads.scores import UNKNOWN, decide, membership, noise_aware_score, score

if TYPE_CHECKING:
    from nbrf_jax.heads.linen import ReceptiveFields

__all__ = [
    "NOISE",
    "UNKNOWN",
    "Params",
    "ReceptiveFields",
    "apply",
    "apply_looped",
    "calibrate",
    "competing_loss",
    "decide",
    "field",
    "first_half",
    "fit_gaussians",
    "fit_neighbours",
    "gaussian_score",
    "init",
    "init_field",
    "kernel",
    "log_distance",
    "log_neighbour_distance",
    "loss",
    "membership",
    "noise_aware_score",
    "score",
    "second_half",
]


def __getattr__(name: str) -> Any:
    # Flax is slow to import, and nothing else here needs it.
    if name == "ReceptiveFields":
        from nbrf_jax.heads.linen import ReceptiveFields

        return ReceptiveFields
    raise AttributeError(f"module 'nbrf_jax.heads' has no attribute {name!r}")
