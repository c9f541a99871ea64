"""The heads that are trained by gradient descent, behind one interface."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax import Array

from nbrf_jax.heads import fields, losses, mlp, scores
from nbrf_jax.heads.mlp import Params


class Head(NamedTuple):
    """The functions that define a head. All heads start with `first_half(params, features)`."""

    init: Callable[[Array, int, int, int], Params]  # key, classes, in_features, hidden per class
    second_half: Callable[[Params, Array], Array]  # params, projected [rows, units] -> logits
    loss: Callable[..., Array]  # logits, labels, class_shares=, mask=
    score: Callable[[Array], Array]  # logits -> scores [rows, classes]
    outputs: tuple[str, ...]  # the display name of each of a class's logits


def _init_softmax_head(key: Array, num_classes: int, in_features: int, hidden: int) -> Params:
    """Initialize the baseline CNN-FF: one MLP with as many hidden units as all fields together."""
    return mlp.init_field(key, in_features, num_classes * hidden, num_classes)


def _make_field_head(kind: str, *outputs: str) -> Head:
    init = partial(fields.init, outputs=len(outputs))
    return Head(init, fields.second_half, partial(losses.loss, kind=kind), scores.score, outputs)


_NBRF = _make_field_head("NBRF", "own", "others", "noise")
HEADS = {
    "FF": Head(
        _init_softmax_head,
        mlp.apply_output_layer,
        losses.compute_softmax_loss,
        scores.compute_softmax_score,
        ("own",),
    ),
    "RF": _make_field_head("RF", "own", "others"),
    "NBRF2": _make_field_head("NBRF2", "own", "noise"),
    "NBRF": _NBRF,
    "PI": _NBRF._replace(loss=losses.competing_loss, score=scores.noise_aware_score),
}
