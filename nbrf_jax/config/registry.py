"""Registries of backbones, scorers and variants. Importing them does not import JAX.

Code outside this module reads the fields of a spec and never compares its name. To add a
component, add an entry, such as `SCORERS["custom"] = ScorerSpec(fit, score)`.
"""

import re
import unicodedata
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

from nbrf_jax.errors import InputError

Reference = Any  # an object, or its import path as "package.module:name"


def import_reference(reference: Reference) -> Any:
    """Return the object that `reference` names, or `reference` itself if it is not a string."""
    return resolve_name(reference) if isinstance(reference, str) else reference


# Pooled layer outputs, shallowest first and ending in a class token. Only the class token is read
# from the last block, so most of that block is skipped.
DEFAULT_VIEWS = (
    "attended3",
    "class6",
    "attended6",
    "class9",
    "attended9",
    "class11",
    "attended11",
    "class12",
)


class EncoderSpec(NamedTuple):
    """A pretrained encoder: the location of its weights, its input size and its outputs."""

    hub_name: str
    revision: str  # a commit hash, because a branch can move
    sha256: str  # of the weights file at `revision`
    views: tuple[str, ...] = DEFAULT_VIEWS
    depth: int = 12  # for weights with another block count, the views' indices are rescaled
    image_size: int = 224
    patch_size: int = 14  # every image size is a multiple of this


DINOV2_SMALL = EncoderSpec(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
DINOV2_BASE = EncoderSpec(
    "facebook/dinov2-base",
    "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
)


class BackboneSpec(NamedTuple):
    """A mapping from inputs to features. Without a `module`, the features are fixed."""

    # Called with `convolution`, `dtype` and `options`, it returns the trainable Linen module.
    module: Reference = None
    options: Mapping[str, Any] = {}
    pretrained: EncoderSpec | None = None  # a frozen encoder that runs before `module`
    defaults: Mapping[str, Any] = {}  # settings, overridden by the variant's and the user's
    # Divides the prediction batch size, so that large feature maps fit in the CPU cache.
    prediction_divisor: int = 1
    # 0 for a module that updates its own running statistics.
    statistics_momentum: float = 0.9
    has_feature_maps: bool = False  # whether it sows each layer's maps, for `feature_maps.png`
    baselines: tuple[str, ...] = ()  # the benchmark baselines that implement it: peer, textbook
    # Under `vmap` a library convolution becomes a grouped one, and matrix products are faster.
    stacks_as_products: bool = False
    supports_pruning: bool = False
    # Maps the module's parameters to those that several domains can share.
    select_shared_params: Reference = None


def _create_separable_spec(**options: Any) -> BackboneSpec:
    return BackboneSpec(
        "nbrf_jax.backbones.separable:Separable",
        options,
        defaults={"dropout": 0.5},
        prediction_divisor=4,
        has_feature_maps=True,
        baselines=() if options else ("peer",),
        supports_pruning=True,
        select_shared_params="nbrf_jax.backbones.separable:select_shared_filters",
    )


BACKBONES = {
    "convnet": BackboneSpec("nbrf_jax.backbones.convnet:ConvNet"),
    "convnet-deep": BackboneSpec(
        "nbrf_jax.backbones.convnet:ConvNet",
        {"deep": True},
        defaults={"hidden": 32, "epochs": 26, "stretch": 0.08, "scorer": "neighbours"},
    ),
    "lenet": BackboneSpec(
        "nbrf_jax.backbones.lenet:LeNet", baselines=("peer", "textbook"), stacks_as_products=True
    ),
    "separable": _create_separable_spec(),
    "separable-stochastic-pool": _create_separable_spec(pooling="stochastic"),
    "separable-learned-pool": _create_separable_spec(pooling="learned"),
    "separable-ordinary-conv": _create_separable_spec(use_separable_convolution=False),
    "separable-flatten": _create_separable_spec(use_global_pooling=False),
    "separable-no-norm": _create_separable_spec(use_batch_norm=False),
    "dinov2-small": BackboneSpec(pretrained=DINOV2_SMALL),
    "dinov2-base": BackboneSpec(pretrained=DINOV2_BASE),
    "none": BackboneSpec(),
    "custom": BackboneSpec("nbrf_jax.backbones.adapters:Adapter", statistics_momentum=0.0),
}
DEFAULT_TRAINABLE_BACKBONE = "convnet-deep"
DEFAULT_PRETRAINED_BACKBONE = "dinov2-small"
IDENTITY_BACKBONE = "none"
CUSTOM_BACKBONE = "custom"


class ScorerSpec(NamedTuple):
    """A mapping from the heads' scores to the logits that are compared with the threshold.

    Attributes:
        fit: `fit(features_by_class, feature_type)` takes each class's training features
            [count, features] and `Plan.feature_type`. It returns named arrays for the model file.
        score: `score(arrays, features, scores)` is pure JAX. It maps features [rows, features]
            and head scores [rows, classes] to logits [rows, classes].
        reads_hidden: whether both take (features, hidden units [rows, units]) as the features.
    """

    fit: Reference
    score: Reference
    reads_hidden: bool = False


SCORERS = {
    "fields": ScorerSpec(
        lambda features_by_class, feature_type: {}, lambda arrays, features, scores: scores
    ),
    "gaussians": ScorerSpec(
        "nbrf_jax.heads.distances:fit_gaussians", "nbrf_jax.heads.distances:gaussian_score"
    ),
    "neighbours": ScorerSpec(
        "nbrf_jax.heads.distances:fit_neighbor_scorer",
        "nbrf_jax.heads.distances:compute_neighbor_score",
        reads_hidden=True,
    ),
}


class SolverSpec(NamedTuple):
    """A method of fitting the heads, and what it supports."""

    fit: Reference  # maps a `Task` to a `FitResult`
    create_network: Reference  # builds the `Architecture` that predicts with the fitted weights
    is_iterative: bool  # whether epochs, batches, checkpoints and data parallelism apply
    trains_backbone: bool
    has_hidden_units: bool
    reads_all_views: bool  # of a pretrained encoder; otherwise only the last class token
    # Draft decoding changes the pixels, which the checkpoints of an iterative solver have hashed.
    allows_draft_decoding: bool


GRADIENT_DESCENT = SolverSpec(
    "nbrf_jax.training.gradient:fit_heads",
    "nbrf_jax.model.network:Network",
    is_iterative=True,
    trains_backbone=True,
    has_hidden_units=True,
    reads_all_views=False,
    allows_draft_decoding=False,
)
CLOSED_FORM = SolverSpec(
    "nbrf_jax.training.closed_form:fit_heads",
    "nbrf_jax.model.kernel_network:create_kernel_network",
    is_iterative=False,
    trains_backbone=False,
    has_hidden_units=False,
    reads_all_views=True,
    allows_draft_decoding=True,
)


class VariantSpec(NamedTuple):
    """A combination of a head, a noise generator and a solver."""

    name: str
    head: str | None  # a key of `HEADS`; None if the solver defines the head
    noise: str | None  # a key of `NOISES`
    defaults: Mapping[str, Any]  # settings, which override the backbone's but not the user's
    image_noise: str | None = None  # the key of `NOISES` that applies the same rule to pixels
    solver: SolverSpec = GRADIENT_DESCENT
    has_patterns: bool = False  # whether the `patterns` setting selects its noise
    accepts_outliers: bool = True


PAPER_DEFAULTS = {
    "backbone": "lenet",
    "scorer": "fields",
    "threshold": 0.9,
    "hidden": 500,
    "epochs": 50,
    "batch_size": 100,
    "learning_rate": 0.001,
    "schedule": "constant",
    "weight_decay": 0.0,
    "augment": 0.0,
    "validation_share": 0.1,
    "noise_ratio": 1.0,
}
_PAPER_IMAGE_NOISES = {"SF": "SI", "SI": "SI", "TF": "TI", "TI": "TI", "BF": "BI", "BI": "BI"}
PAPER_VARIANTS = {
    "CNN-FF": VariantSpec("CNN-FF", "FF", None, PAPER_DEFAULTS, accepts_outliers=False),
    "RF": VariantSpec("RF", "RF", None, PAPER_DEFAULTS, accepts_outliers=False),
} | {
    f"{head}-{noise}": VariantSpec(f"{head}-{noise}", head, noise, PAPER_DEFAULTS, image_noise)
    for head in ("NBRF2", "NBRF")
    for noise, image_noise in _PAPER_IMAGE_NOISES.items()
}
VARIANTS = PAPER_VARIANTS | {
    "NBRF-PI": VariantSpec("NBRF-PI", "PI", "PI", {}, image_noise="PI", has_patterns=True),
    "NBRF-PF": VariantSpec("NBRF-PF", "PI", "PF", {}, image_noise="PI"),
    "NBRF-K": VariantSpec(
        "NBRF-K", None, None, {"scorer": "fields", "noise_ratio": 0.0}, solver=CLOSED_FORM
    ),
}
DEFAULT_IMAGE_VARIANT = "NBRF-PI"
DEFAULT_FEATURE_VARIANT = "NBRF-PF"
CLOSED_FORM_VARIANT = "NBRF-K"
BASELINE_VARIANT = "CNN-FF"  # the softmax classifier that the standard OOD detectors score


def find_variant(name: str) -> VariantSpec:
    """Return the variant called `name`, ignoring case, subscripts, dashes and whitespace."""

    def normalize_name(text: str) -> str:
        text = unicodedata.normalize("NFKC", text)
        return re.sub(r"[\s_\-\u2010-\u2015\u2212]", "", text).upper()

    for variant in VARIANTS.values():
        if normalize_name(variant.name) == normalize_name(name):
            return variant
    raise InputError(f"unknown variant {name!r}; `variant` must be one of {', '.join(VARIANTS)}")
