"""Resolve the settings that the user left unset, from the data or from a checkpoint."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy import ndarray

from nbrf_jax.config.registry import BACKBONES, DEFAULT_PRETRAINED_BACKBONE, VARIANTS
from nbrf_jax.config.settings import Config
from nbrf_jax.data.images import open_image, resize_image
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.errors import InputError
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.migrations import migrate_checkpoint
from nbrf_jax.model.plan import Plan
from nbrf_jax.model.serialization import CHECKPOINT_FORMAT, open_file

SIZE_SAMPLE_COUNT = 100
MAX_TRAINED_IMAGE_SIZE = 64  # the default limit for a backbone that is trained from scratch
# Up to these sizes, a small trained network matches a pretrained encoder and needs no download.
MAX_SMALL_GRAYSCALE_SIZE, MAX_SMALL_COLOR_SIZE = 32, 20
MIN_PRETRAINED_IMAGE_SIZE = 8
MAX_SMALL_IMAGE_COUNT = 100_000  # above this, there are enough small images to learn features
# A later release may resolve these differently, so a resumed run takes them from its checkpoint.
_INHERITED_SETTINGS = ("variant", "backbone", "scorer", "calibration_share", "group_copies")


def inherit_checkpoint_settings[ConfigType: Config](
    config: ConfigType, checkpoint: Path | None
) -> ConfigType:
    """Fill the automatically resolved settings of `config` from `checkpoint`, if it exists."""
    if checkpoint is None or not checkpoint.exists():
        return config
    with open_file(checkpoint, CHECKPOINT_FORMAT) as contents:
        saved = migrate_checkpoint(*contents)[0]["settings"]
        unset_names = [name for name in _INHERITED_SETTINGS if getattr(config, name) is None]
        return config.with_overrides({name: saved[name] for name in unset_names})


def create_plan(
    config: Config,
    values: ndarray,
    columns: tuple[str, ...] | None = None,
    shared_backbone_model: Model | None = None,
    is_distributed: bool = False,
) -> Plan:
    """Resolve the settings and the preprocessing for a training set.

    Args:
        config: the user's settings.
        values: arrays [count, ...], or image files [count].
        columns: the feature names of a table.
        shared_backbone_model: a model whose backbone and preprocessing the plan must use.
        is_distributed: whether several devices need work to divide, which requires a pretrained
            encoder or an iterative solver.
    """
    if not len(values):
        raise InputError("the training set must contain at least 1 example, got 0")
    distributed_config = config.with_gradient_descent() if is_distributed else config
    if shared_backbone_model is not None:
        config = _inherit_backbone_config(shared_backbone_model, distributed_config)
        return replace(shared_backbone_model.plan, settings=config.resolve_defaults(len(values)))
    native = _infer_image_format(values) if values.dtype == object else Preprocessing.infer(values)
    if (
        native.accepts_images
        and config.backbone is None
        and _should_use_pretrained(distributed_config, native.shape, len(values))
    ):
        config = config.with_overrides({"backbone": DEFAULT_PRETRAINED_BACKBONE})
    if is_distributed and not (config.backbone and BACKBONES[config.backbone].pretrained):
        config = config.with_gradient_descent()
    settings = config.resolve_defaults(len(values), len(native.shape) == 3)
    encoder_spec = BACKBONES[settings.backbone].pretrained
    if not native.accepts_images:
        if encoder_spec or settings.image_size:
            parameter = f"`backbone` {settings.backbone}" if encoder_spec else "`image_size`"
            raise InputError(
                f"{parameter} requires grayscale or color pixels from 0 to 255 or 0 to 1, got "
                f"features of shape {native.shape}; unset it"
            )
        return Plan(settings, replace(native, columns=columns))
    if encoder_spec:
        requested_size = settings.image_size or encoder_spec.image_size
        size = max(1, round(requested_size / encoder_spec.patch_size)) * encoder_spec.patch_size
        use_draft = VARIANTS[settings.variant].solver.allows_draft_decoding
        return Plan(
            settings,
            Preprocessing((size, size, 3), allow_resize=True, use_draft_decoding=use_draft),
        )
    height, width, channels = native.shape
    native_size = max(height, width)
    scale = (settings.image_size or min(native_size, MAX_TRAINED_IMAGE_SIZE)) / native_size
    shape = (*(max(round(size * scale), min(size, 16)) for size in (height, width)), channels)
    resizes = native.allow_resize or shape != native.shape
    return Plan(settings, replace(native, shape=shape, allow_resize=resizes))


def _should_use_pretrained(config: Config, shape: tuple[int, ...], count: int) -> bool:
    """Decide whether `count` images of `shape` default to the pretrained backbone."""
    variant = VARIANTS.get(config.variant or "")
    if config.weights or (variant and not variant.solver.trains_backbone):
        return True
    if config.augment or (variant and "backbone" in variant.defaults):
        return False
    if config.image_size:
        return config.image_size > MAX_TRAINED_IMAGE_SIZE
    if min(shape[:2]) >= MAX_TRAINED_IMAGE_SIZE:
        return True
    max_small_size = MAX_SMALL_GRAYSCALE_SIZE if shape[2] == 1 else MAX_SMALL_COLOR_SIZE
    is_small = max(shape[:2]) <= max_small_size or min(shape[:2]) < MIN_PRETRAINED_IMAGE_SIZE
    prefers_training = (
        variant or config.get_explicit_gradient_settings() or count > MAX_SMALL_IMAGE_COUNT
    )
    return not (is_small or prefers_training)


def _inherit_backbone_config(model: Model, config: Config) -> Config:
    backbone, image_size = model.plan.settings.backbone, max(model.preprocessing.shape[:2])
    if not model.shared_params:
        raise InputError(
            f"the first domain's backbone {backbone} has no pointwise filters to share; train it "
            "with `backbone` separable"
        )
    if config.backbone not in (None, backbone) or config.image_size not in (None, image_size):
        raise InputError(
            f"`backbone` and `image_size` must be unset or match the first domain's {backbone} "
            f"and {image_size}, got {config.backbone} and {config.image_size}"
        )
    return config.with_overrides({"backbone": backbone})


def _infer_image_format(images: ndarray) -> Preprocessing:
    """Return the median size of a sample of `images`, with 3 channels if any has color."""
    sizes, has_color = [], False
    sample_indices = np.unique(np.linspace(0, len(images) - 1, SIZE_SAMPLE_COUNT).astype(int))
    for source in images[sample_indices]:
        # No decision depends on sizes above this one, and a large JPEG decodes faster at it.
        image = open_image(source, 2 * MAX_TRAINED_IMAGE_SIZE)
        sizes.append((image.height, image.width))
        has_color = has_color or np.ptp(resize_image(image, (32, 32, 3)), axis=-1).max() > 2
    height, width = np.median(sizes, 0).round().astype(int).tolist()
    return Preprocessing((height, width, 3 if has_color else 1), allow_resize=True)
