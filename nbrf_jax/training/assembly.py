"""Build a `Learner` from settings."""

import math
from dataclasses import replace

from nbrf_jax.config.registry import VARIANTS
from nbrf_jax.config.settings import CYCLE_SCHEDULE, PRECISIONS, Config, ResolvedConfig
from nbrf_jax.device import DeviceConfig, get_default_device_config
from nbrf_jax.errors import InputError
from nbrf_jax.model.network import Network
from nbrf_jax.noise import NOISES, Generator, Noise, Procedural
from nbrf_jax.training.steps import Learner


def make_learner(
    config: Config,
    input_shape: tuple[int, ...],
    num_classes: int,
    examples: int,
    device_config: DeviceConfig | None = None,
    generator: Generator | None = None,
) -> Learner:
    """Build the pure training steps for inputs [examples, *input_shape].

    Args:
        config: the settings of a variant that is trained by gradient descent.
        input_shape: (height, width, channels) or (features,).
        num_classes: the number of heads.
        examples: the size of the training set, which determines the schedule's length.
        device_config: selects the implementations; by default, those for JAX's default device.
        generator: a generator of such inputs, which replaces the variant's noise.

    >>> make_learner(Config("NBRF2-SF"), (28, 28, 1), 10, examples=5000).count_noise_rows(100)
    100
    """
    settings = config.with_gradient_descent().resolve_defaults(examples, len(input_shape) == 3)
    if not VARIANTS[settings.variant].solver.is_iterative:
        raise InputError(f"`variant` must be trained by gradient descent, got {settings.variant}")
    arguments = (settings.variant, input_shape, num_classes, settings.hidden, settings.backbone)
    network = Network(*arguments, device_config=device_config or get_default_device_config())
    return create_learner(settings, network, select_noise(settings, generator), examples)


def create_learner(
    settings: ResolvedConfig, network: Network, noise: Noise | None, example_count: int
) -> Learner:
    """Build the steps that train `network` against `noise`, on `example_count` examples."""
    if len(network.input_shape) != 3 and settings.noise_ratio and noise and noise.needs_images:
        raise InputError(
            f"`variant` {settings.variant} requires images, got rows of "
            f"{math.prod(network.input_shape)} features; use NBRF-PF or NBRF2-SF, or reshape them "
            "to [count, height, width]"
        )
    dtype, matmul_precision = PRECISIONS[settings.precision]
    return Learner(
        replace(network, dtype=dtype),
        noise,
        learning_rate=settings.learning_rate,
        noise_ratio=settings.noise_ratio,
        double_softmax=settings.double_softmax,
        noise_gradient=settings.noise_gradient,
        matmul_precision=matmul_precision,
        augment=settings.augment,
        stretch=Learner.stretch if settings.stretch is None else settings.stretch,
        weight_decay=settings.weight_decay,
        cycle_steps=settings.count_steps(example_count)
        if settings.schedule == CYCLE_SCHEDULE
        else None,
        dropout=settings.dropout or 0.0,
    )


def select_noise(settings: ResolvedConfig, generator: Generator | None = None) -> Noise | None:
    """Return the noise that `settings` select, or `generator` in its place if it is given."""
    if (name := VARIANTS[settings.variant].noise) is None:
        return None
    if generator is not None:
        return Noise(generator, "images")
    noise = NOISES[name]
    return noise._replace(generate=Procedural(settings.patterns)) if settings.patterns else noise
