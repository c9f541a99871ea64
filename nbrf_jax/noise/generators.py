"""The noise generators, and their registry.

A generator is a pure function `(key, state, source, count) -> (samples, state)`:

- `key` is a PRNG key;
- `state` is a `Moments`, which the caller carries from one training step to the next;
- `source` is a `Source`, which holds the training data that the generator may use;
- `count` is the static number of samples;
- `samples` is [count, ...], with each sample shaped like a row of `source.batch`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nbrf_jax.errors import InputError
from nbrf_jax.noise.patterns import PATTERNS, render_patterns
from nbrf_jax.noise.transforms import distort

SOURCES_PER_MEAN = 3
MOMENTUM = 0.9


class Moments(NamedTuple):
    """The state of a generator: scalar statistics over all dimensions of the data."""

    mean: Array
    variance: Array
    # The moving average's bias correction, from 0 to 1. At 0 the next batch replaces the estimate.
    weight: Array


class Source(NamedTuple):
    """The training data that a generator may use.

    Attributes:
        batch: [rows, ...], the current batch as floats, in the space of the noise.
        real: the number of valid leading rows in `batch`. The rest are padding.
        pool: [pool_size, *input_shape], distinct training images, or the user's outliers.
        embed: maps images to the space of the noise.
    """

    batch: Array
    real: ArrayLike
    pool: Array | None = None
    embed: Callable[[Array], Array] = lambda images: images


Generator = Callable[[Array, Moments, Source, int], tuple[Array, Moments]]


def statistical(key: Array, state: Moments, source: Source, count: int) -> tuple[Array, Moments]:
    """Generate S noise: `count` Gaussian samples with the mean and variance in `state`."""
    normals = jax.random.normal(key, (count, *source.batch.shape[1:]), jnp.float32)
    return (state.mean + jnp.sqrt(state.variance) * normals).astype(source.batch.dtype), state


def running_statistical(
    key: Array, state: Moments, source: Source, count: int
) -> tuple[Array, Moments]:
    """Generate S noise for learned features, after updating `state` from `source.batch`."""
    values = source.batch.reshape(len(source.batch), -1).astype(jnp.float32)
    is_valid = (jnp.arange(len(values)) < source.real)[:, None]
    weight = MOMENTUM * state.weight + (1 - MOMENTUM)
    rate = (1 - MOMENTUM) / weight
    mean = state.mean + rate * (values.mean(where=is_valid) - state.mean)
    variance = state.variance + rate * (values.var(where=is_valid) - state.variance)
    return statistical(key, Moments(mean, variance, weight), source, count)


def training_mean(key: Array, state: Moments, source: Source, count: int) -> tuple[Array, Moments]:
    """Generate T noise: `count` means of three distinct distorted images from `source.pool`."""
    if source.pool is None:
        raise ValueError("`source.pool` must hold training images for T noise, got None")
    distortion_key, index_key = jax.random.split(key)
    # Without the barrier, XLA resamples an image for every mean that includes it.
    pool = source.embed(jax.lax.optimization_barrier(distort(distortion_key, source.pool)))
    return _sample_means(index_key, pool, len(pool), count), state


def batch_mean(key: Array, state: Moments, source: Source, count: int) -> tuple[Array, Moments]:
    """Generate B noise: `count` means of three distinct valid rows of `source.batch`."""
    return _sample_means(key, source.batch, source.real, count), state


@dataclass(frozen=True)
class Procedural:
    """The generator of P noise for images: a mixture of patterns, made from `source.batch`.

    Attributes:
        patterns: keys of `PATTERNS`, in any case. All of them by default.
    """

    patterns: tuple[str, ...] = tuple(PATTERNS)

    def __post_init__(self) -> None:
        object.__setattr__(self, "patterns", tuple(map(str.lower, self.patterns)))
        if not self.patterns or set(self.patterns) - set(PATTERNS):
            raise InputError(
                f"`patterns` must be among {', '.join(PATTERNS)}, got {list(self.patterns)}"
            )

    def __call__(
        self, key: Array, state: Moments, source: Source, count: int
    ) -> tuple[Array, Moments]:
        patterns, weights = zip(*(PATTERNS[name] for name in self.patterns), strict=True)
        ends = np.cumsum([math.ceil(count * weight / sum(weights)) for weight in weights])
        indices = jnp.arange(ends[-1], dtype=jnp.int32) % source.real
        images = jnp.split(jnp.asarray(source.batch)[indices], ends[:-1])
        keys = jax.random.split(key, 1 + len(patterns))
        rendered = render_patterns(patterns, keys[1:], images)
        # Without the barrier, XLA renders a pattern again for each consumer.
        samples = jnp.concatenate(jax.lax.optimization_barrier(rendered))
        # Shuffle, because rounding up gives extra samples and a short batch uses only a prefix.
        return samples[jax.random.permutation(keys[0], len(indices))[:count]], state


def mixed_features(key: Array, state: Moments, source: Source, count: int) -> tuple[Array, Moments]:
    """Generate P noise for features: half column-wise resamples of `source.batch`, half S noise."""
    normal_key, index_key = jax.random.split(key)
    normals, state = running_statistical(normal_key, state, source, count // 2)
    shape = (count - count // 2, *source.batch.shape[1:])
    indices = jax.random.randint(index_key, shape, 0, source.real)
    return jnp.concatenate([jnp.take_along_axis(source.batch, indices, 0), normals]), state


def take_from_pool(key: Array, state: Moments, source: Source, count: int) -> tuple[Array, Moments]:
    """Return the first `count` outliers of `source.pool`, which the training loop samples."""
    if source.pool is None or len(source.pool) < count:
        size = None if source.pool is None else len(source.pool)
        raise ValueError(f"`source.pool` must hold at least {count} outliers, got {size}")
    return source.pool[:count], state


def _sample_means(key: Array, rows: Array, valid_row_count: ArrayLike, count: int) -> Array:
    """Return `count` means of three distinct rows among the first `valid_row_count`."""
    upper_bounds = jnp.maximum(valid_row_count - jnp.arange(SOURCES_PER_MEAN), 1)[:, None]
    first, second, third = jax.random.randint(key, (SOURCES_PER_MEAN, count), 0, upper_bounds)
    # Sampling without replacement: each index has a smaller range, and skips the earlier indices.
    second += (second >= first).astype(second.dtype)
    third += (third >= jnp.minimum(first, second)).astype(third.dtype)
    third += (third >= jnp.maximum(first, second)).astype(third.dtype)
    indices = jnp.minimum(jnp.stack([first, second, third]), valid_row_count - 1)
    a, b, c = (jnp.asarray(rows).at[index].get(mode="promise_in_bounds") for index in indices)
    return (a + b + c) / SOURCES_PER_MEAN


class Noise(NamedTuple):
    """A registry entry: a generator, and the layer at which its samples enter the network.

    Attributes:
        generate: the generator.
        space: `images`, `features`, or `projected` for the result of `heads.first_half`. That
            function is linear, so a mean of features can be taken after it, at a lower cost.
        needs_images: whether the inputs must be images, not feature vectors.
    """

    generate: Generator
    space: Literal["images", "features", "projected"]
    needs_images: bool = False


NOISES = {
    "SI": Noise(statistical, "images"),
    "SF": Noise(running_statistical, "features"),
    "TI": Noise(training_mean, "images", needs_images=True),
    "TF": Noise(training_mean, "features", needs_images=True),
    "BI": Noise(batch_mean, "images"),
    "BF": Noise(batch_mean, "projected"),
    "PF": Noise(mixed_features, "features"),
    "PI": Noise(Procedural(), "images", needs_images=True),
}
