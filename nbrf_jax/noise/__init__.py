"""Synthetic outliers for training, generated on the device from explicit PRNG keys."""

from nbrf_jax.noise.generators import (
    NOISES,
    SOURCES_PER_MEAN,
    Generator,
    Moments,
    Noise,
    Procedural,
    Source,
    batch_mean,
    mixed_features,
    running_statistical,
    statistical,
    take_from_pool,
    training_mean,
)
from nbrf_jax.noise.patterns import PATTERNS
from nbrf_jax.noise.transforms import augment, distort

__all__ = [
    "NOISES",
    "PATTERNS",
    "SOURCES_PER_MEAN",
    "Generator",
    "Moments",
    "Noise",
    "Procedural",
    "Source",
    "augment",
    "batch_mean",
    "distort",
    "mixed_features",
    "running_statistical",
    "statistical",
    "take_from_pool",
    "training_mean",
]
