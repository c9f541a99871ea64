"""The training settings, with their defaults and constraints."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from nbrf_jax.config.constraints import (
    BOOLEAN,
    HALF_OPEN_UNIT_INTERVAL,
    NON_NEGATIVE,
    OPEN_UNIT_INTERVAL,
    POSITIVE,
    STRING,
    STRING_LIST,
    UNIT_INTERVAL,
    Constraint,
    define_gradient_setting,
    define_setting,
    make_choice_constraint,
    make_float_constraint,
    make_integer_constraint,
)
from nbrf_jax.config.registry import (
    BACKBONES,
    CLOSED_FORM_VARIANT,
    DEFAULT_FEATURE_VARIANT,
    DEFAULT_IMAGE_VARIANT,
    DEFAULT_TRAINABLE_BACKBONE,
    IDENTITY_BACKBONE,
    SCORERS,
    VARIANTS,
    find_variant,
)
from nbrf_jax.errors import InputError

DEFAULT_KEEP = 0.95
DEFAULT_CONFIDENCE = 0.9
THRESHOLD_SEARCH = "search"
CYCLE_SCHEDULE = "cycle"
MIN_CYCLE_STEPS = 1000
# Heads on fixed feature vectors converge quickly, and overfit with longer training.
FIXED_FEATURE_DEFAULTS = {"learning_rate": 0.001, "augment": 0.0}
MIN_FIXED_FEATURE_STEPS = 400
# The calibration split is sized so that this many of its scores fall below the threshold.
MIN_SCORES_BELOW_THRESHOLD = 3
# The value of `precision` -> (dtype of matrix products, JAX's matmul precision).
PRECISIONS = {
    "default": ("float32", "default"),
    "float32": ("float32", "highest"),
    "bfloat16": ("bfloat16", "default"),
}

DEFAULT_PRUNING_FRACTION = 0.5
# The settings that fine-tuning after pruning accepts, with their help texts there.
FINE_TUNING_SETTINGS = {
    "epochs": "passes over the training set (default: the model's)",
    "max_steps": "maximum number of training steps (default: the model's)",
    "learning_rate": "Adam's peak learning rate (default: half of the model's)",
    "batch_size": "real examples per step (default: the model's)",
    "checkpoint_seconds": "interval between checkpoints (default: 30)",
}

_THRESHOLD = Constraint(
    f"{UNIT_INTERVAL.description}, or {THRESHOLD_SEARCH!r}",
    lambda x: make_choice_constraint([THRESHOLD_SEARCH]).convert(x) or UNIT_INTERVAL.convert(x),
    float,
)
_VARIANT = Constraint("the name of a variant", lambda x: find_variant(str(x)).name)


@dataclass(frozen=True)
class Config:
    """Training settings. Each field is also a flag, and a key of TOML config files.

    None means unset: `resolve_defaults` chooses the value from the variant, the backbone and the
    data. An invalid value raises `InputError`.
    """

    variant: str | None = define_setting(
        None,
        _VARIANT,
        "NBRF-K, NBRF-PI, NBRF-PF, CNN-FF, RF or NBRF[2]-{S,T,B}{I,F} (default: chosen from the "
        "data; a gradient-descent setting, such as epochs, rules out NBRF-K)",
    )
    backbone: str | None = define_setting(
        None,
        make_choice_constraint(BACKBONES),
        "dinov2-small, convnet-deep, convnet, lenet, separable or none (default: from the data)",
    )
    weights: str | None = define_setting(
        None, STRING, "a local directory with the pretrained backbone's files, instead of the hub"
    )
    image_size: int | None = define_setting(
        None,
        make_integer_constraint(4, 1024),
        "length of the longer side after resizing (default: 224 for a pretrained backbone, "
        "otherwise the native size up to 64)",
    )
    hidden: int | None = define_gradient_setting(
        64, make_integer_constraint(1, 100_000), "hidden units per class"
    )
    epochs: int | None = define_gradient_setting(
        20,
        make_integer_constraint(1, 1_000_000),
        "passes over the training set; if unset, a small dataset gets more",
    )
    max_steps: int | None = define_gradient_setting(
        None, make_integer_constraint(1, 2**31 - 1), "maximum number of training steps"
    )
    batch_size: int | None = define_gradient_setting(
        96, make_integer_constraint(3, 65_536), "real examples per step"
    )
    learning_rate: float | None = define_gradient_setting(
        0.008, POSITIVE, "Adam's peak learning rate; on fixed features, 0.001"
    )
    schedule: str | None = define_gradient_setting(
        CYCLE_SCHEDULE,
        make_choice_constraint([CYCLE_SCHEDULE, "constant"]),
        "learning-rate schedule: cycle (one cycle) or constant (with early stopping)",
    )
    weight_decay: float | None = define_gradient_setting(
        0.1, NON_NEGATIVE, "decoupled weight decay of the kernels, as in AdamW"
    )
    augment: float | None = define_gradient_setting(
        0.5, UNIT_INTERVAL, "fraction of training images that get a small random affine transform"
    )
    validation_share: float | None = define_gradient_setting(
        0.0,
        HALF_OPEN_UNIT_INTERVAL,
        "fraction of the training set held out for validation curves and early stopping",
    )
    patience: int = define_setting(
        3,
        make_integer_constraint(1, 1_000_000),
        "stop early after this many epochs without a lower validation loss",
        gradient_only=True,
    )
    noise_ratio: float | None = define_setting(
        None,
        make_float_constraint("a number from 0 to 16", lambda x: 0 <= x <= 16),
        "noise samples per real example; NBRF-K uses none unless this is set",
        fallback=0.25,
    )
    patterns: tuple[str, ...] | None = define_gradient_setting(
        None,
        STRING_LIST,
        "NBRF-PI's noise patterns: turned, jigsaw, retoned, strokes, blobs, shapes (default: all)",
    )
    double_softmax: bool = define_setting(
        False,
        BOOLEAN,
        "apply softmax twice in the loss, as the authors' code does",
        gradient_only=True,
    )
    threshold: float | str | None = define_setting(
        None,
        _THRESHOLD,
        f"fixed rejection threshold from 0 to 1, or {THRESHOLD_SEARCH} for the paper's grid search",
    )
    keep: float | None = define_setting(
        None,
        OPEN_UNIT_INTERVAL,
        "calibrate the threshold to this acceptance rate on known classes "
        f"(default: {DEFAULT_KEEP})",
    )
    calibration_share: float | None = define_gradient_setting(
        None,
        OPEN_UNIT_INTERVAL,
        "fraction of the training set held out for calibration (default: 0.05; up to 0.2 of a "
        "small dataset)",
    )
    precision: str = define_setting(
        "default",
        make_choice_constraint(PRECISIONS),
        "matmul precision in training: default (float32; TF32 on recent GPUs), float32 or bfloat16",
    )
    seed: int = define_setting(
        0,
        make_integer_constraint(0, 2**32 - 1),
        "random seed of the splits, initial weights, batch order and noise",
    )
    checkpoint_seconds: float = define_setting(30.0, NON_NEGATIVE, "interval between checkpoints")
    dropout: float | None = define_gradient_setting(
        None,
        HALF_OPEN_UNIT_INTERVAL,
        "dropout rate of the hidden units (default: 0; on backbone separable, 0.5)",
    )
    scorer: str | None = define_setting(
        None,
        make_choice_constraint(SCORERS),
        "OOD score: fields uses the heads' outputs, gaussians adds a distance from the class, and "
        "neighbours adds a nearest-neighbour distance too",
        fallback="gaussians",
    )
    group_copies: bool | None = define_setting(
        None, BOOLEAN, "assign duplicates and near-duplicates to the same split", fallback=True
    )
    max_error: float | None = define_setting(
        None,
        OPEN_UNIT_INTERVAL,
        "also reject low-margin predictions, to bound the error rate among accepted ones",
    )
    confidence: float | None = define_setting(
        None,
        OPEN_UNIT_INTERVAL,
        f"confidence level of the max_error bound (default: {DEFAULT_CONFIDENCE})",
    )
    noise_gradient: bool = define_setting(
        False,
        BOOLEAN,
        "backpropagate feature-space noise into the backbone, as the authors' code does",
        gradient_only=True,
    )
    stretch: float | None = define_gradient_setting(
        None,
        HALF_OPEN_UNIT_INTERVAL,
        "maximum scaling, rotation and shear of the augmentation; if unset, 0.15",
    )

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                value = field.metadata["constraint"].validate(field.name, value)
                object.__setattr__(self, field.name, value)
        if self.threshold is not None and self.keep is not None:
            raise InputError(
                f"only one of `threshold` and `keep` may be set, got {self.threshold!r} and "
                f"{self.keep!r}"
            )

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with `overrides` applied. Setting `threshold` or `keep` unsets the other.

        Raises:
            InputError: if a key of `overrides` is not a field, or its value is invalid.
        """
        values = asdict(self)
        for name in overrides.keys() - values.keys():
            matches = difflib.get_close_matches(name, values, 1)
            hint = f"did you mean {matches[0]}?" if matches else f"choose from {', '.join(values)}"
            raise InputError(f"unknown setting {name!r}; {hint}")
        if any(overrides.get(name) is not None for name in ("threshold", "keep")):
            values.update(threshold=None, keep=None)
        return type(self)(**{**values, **overrides})

    def get_training_settings(self) -> dict[str, Any]:
        """Return the fields of `Config` by name, without those that a subclass adds."""
        return {field.name: getattr(self, field.name) for field in fields(Config)}

    def get_explicit_gradient_settings(self) -> list[str]:
        """Return the names of the gradient-descent settings that differ from their defaults."""
        return [name for name, x in _GRADIENT_DEFAULTS.items() if getattr(self, name) != x]

    def with_gradient_descent(self) -> Self:
        """Return a config in which an unset `variant` resolves to a gradient-trained one."""
        if self.variant or self.schedule:
            return self
        return self.with_overrides({"schedule": CYCLE_SCHEDULE})

    def resolve_defaults(self, example_count: int, is_images: bool = True) -> "ResolvedConfig":
        """Choose a value for every unset setting.

        The user's value takes precedence over the variant's default, and that over the backbone's.

        Args:
            example_count: the size of the training set.
            is_images: whether the inputs are images rather than feature vectors.

        Returns:
            The training settings, without the fields that a subclass adds.

        Raises:
            InputError: if the settings are incompatible with each other.
        """
        variant_defaults = VARIANTS[self.variant].defaults if self.variant else {}
        image_backbone = variant_defaults.get("backbone", DEFAULT_TRAINABLE_BACKBONE)
        backbone_name = self.backbone or (image_backbone if is_images else IDENTITY_BACKBONE)
        has_fixed_features = not is_images or BACKBONES[backbone_name].pretrained is not None
        default_variant = DEFAULT_IMAGE_VARIANT if is_images else DEFAULT_FEATURE_VARIANT
        if has_fixed_features and not self.get_explicit_gradient_settings():
            default_variant = CLOSED_FORM_VARIANT
        variant = VARIANTS[self.variant or default_variant]

        values: dict[str, Any] = {
            **{field.name: field.metadata.get("fallback") for field in fields(Config)},
            **(FIXED_FEATURE_DEFAULTS if has_fixed_features else {}),
            **BACKBONES[backbone_name].defaults,
            **variant.defaults,
            **{name: x for name, x in self.get_training_settings().items() if x is not None},
            "variant": variant.name,
            "backbone": backbone_name,
        }
        if self.keep is not None or values["threshold"] is None:
            values |= {"threshold": None, "keep": self.keep or DEFAULT_KEEP}
        if self.epochs is None and values["schedule"] == CYCLE_SCHEDULE:
            min_steps = MIN_FIXED_FEATURE_STEPS if has_fixed_features else MIN_CYCLE_STEPS
            steps_per_epoch = math.ceil(example_count / values["batch_size"])
            values["epochs"] = max(values["epochs"], math.ceil(min_steps / steps_per_epoch))
        if self.max_error:
            values["confidence"] = self.confidence or DEFAULT_CONFIDENCE
        # The smallest tail probability that calibration must estimate, or 1 if there is none.
        tail_probability = min(1 - (values["keep"] or 0), (self.max_error or 3) / 3)
        if tail_probability < 1 and self.calibration_share is None:
            calibration_count = math.ceil(MIN_SCORES_BELOW_THRESHOLD / tail_probability)
            values["calibration_share"] = min(max(0.05, calibration_count / example_count), 0.2)
        if not variant.solver.is_iterative:
            values |= _GRADIENT_DEFAULTS
        config = ResolvedConfig(**values)
        _check_compatibility(config, has_fixed_features)
        return config


_GRADIENT_DEFAULTS = {
    field.name: field.default for field in fields(Config) if field.metadata.get("gradient_only")
}


class ResolvedConfig(Config):
    """A `Config` with defaults filled in. A closed-form variant leaves gradient settings unset."""

    variant: str
    backbone: str
    scorer: str
    hidden: int
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    augment: float
    validation_share: float
    noise_ratio: float

    def count_steps(self, example_count: int) -> int:
        """Return the maximum number of steps on a training set of `example_count` examples."""
        step_count = self.epochs * math.ceil(example_count / self.batch_size)
        return min(step_count, self.max_steps or step_count)


def _check_compatibility(config: ResolvedConfig, has_fixed_features: bool) -> None:
    variant, backbone = VARIANTS[config.variant], BACKBONES[config.backbone]
    if config.augment and has_fixed_features:
        raise InputError(
            f"`augment` needs images and a trainable backbone, got {config.augment} with fixed "
            "features; unset it"
        )
    if config.weights is not None and backbone.pretrained is None:
        raise InputError(
            f"`weights` needs a pretrained backbone, got backbone {config.backbone}; choose a "
            "pretrained one, or unset `weights`"
        )
    if config.patterns is not None and not variant.has_patterns:
        raise InputError(
            f"`patterns` applies only to NBRF-PI's noise, got variant {config.variant}; unset it"
        )
    if config.threshold == THRESHOLD_SEARCH and "threshold" not in variant.defaults:
        raise InputError(
            f"`threshold` {THRESHOLD_SEARCH} applies only to the paper's variants, got variant "
            f"{config.variant}; use `keep`"
        )
    if SCORERS[config.scorer].reads_hidden and not variant.solver.has_hidden_units:
        raise InputError(
            f"`scorer` {config.scorer} reads hidden units, and {config.variant} has none; unset it"
        )
    if backbone.module is not None and not variant.solver.trains_backbone:
        raise InputError(
            f"`variant` {config.variant} needs fixed features, got the trainable backbone "
            f"{config.backbone}; choose a pretrained `backbone`, or the variant NBRF-PI"
        )
