"""The backbones' layers: convolution in each memory layout, and masked batch normalization.

Pooling is fused with the convolution, so it precedes the bias and the activation. Both are
monotonic, so the result is the same, and they process a quarter of the values.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax
from jax.typing import ArrayLike

from nbrf_jax.backbones import cpu_convolution
from nbrf_jax.backbones.pooling import Pool
from nbrf_jax.device import Convolution
from nbrf_jax.errors import InputError

BATCH_NORM_EPSILON = 1e-5
_DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")


class Layout(NamedTuple):
    """A memory layout for feature maps, and the convolutions that operate on it.

    Attributes:
        channel_axis: 3 for [rows, height, width, channels], 0 for [channels, height, width, rows].
        convolve: takes maps, a kernel [side, side, in, out] and an optional pooling. No padding.
        convolve_pointwise: the same for a 1x1 kernel [in, out].
        convolve_depthwise: takes maps and a kernel [3, 3, channels]. Pads with zeros.
    """

    channel_axis: int
    convolve: Callable[[Array, Array, Pool | None], Array]
    convolve_pointwise: Callable[[Array, Array, Pool | None], Array]
    convolve_depthwise: Callable[[Array, Array], Array]

    def transpose_images(self, images: Array) -> Array:
        """Convert `images` [rows, height, width, channels] to this layout, or the reverse."""
        return images.swapaxes(3, self.channel_axis)

    def flatten_maps(self, maps: Array) -> Array:
        """Convert `maps` in this layout to features [rows, height * width * channels]."""
        images = self.transpose_images(maps)
        return images.reshape(images.shape[0], -1)

    def broadcast_channels(self, values: Array) -> Array:
        """Reshape `values` [channels] to broadcast against maps in this layout."""
        return self.transpose_images(values[None, None, None])


def _split_windows(maps: Array) -> Array:
    """Stack the four positions of each 2x2 window, as maps [4, ...] of half the size."""
    count, height, width = maps.shape[0], maps.shape[1] // 2, maps.shape[2] // 2
    windows = maps[:, : 2 * height, : 2 * width].reshape(count, height, 2, width, 2, -1)
    return windows.transpose(2, 4, 0, 1, 3, 5).reshape(4, count, height, width, -1)


def _convolve_xla(maps: Array, kernel: Array, pool: Pool | None) -> Array:
    """Use XLA's convolution, which is cuDNN on a GPU."""
    maps = lax.conv_general_dilated(
        maps, kernel, (1, 1), "VALID", dimension_numbers=_DIMENSION_NUMBERS
    )
    return pool(_split_windows(maps)) if pool else maps


def _convolve_pointwise_xla(maps: Array, kernel: Array, pool: Pool | None) -> Array:
    maps = jnp.tensordot(maps, kernel, 1)
    return pool(_split_windows(maps)) if pool else maps


def _convolve_depthwise_xla(maps: Array, kernel: Array) -> Array:
    """Use a grouped convolution. The CPU version's gradient exceeds a GPU block's shared memory."""
    return lax.conv_general_dilated(
        maps,
        kernel[:, :, None],
        (1, 1),
        "SAME",
        dimension_numbers=_DIMENSION_NUMBERS,
        feature_group_count=maps.shape[-1],
    )


def _make_matmul_layout(keep_batch_axis: bool) -> Layout:
    def convolve_pointwise(maps: Array, kernel: Array, pool: Pool | None) -> Array:
        # Splitting the input is cheaper than splitting the output, which has more channels.
        windows = _split_windows(maps) if pool else maps[None]
        windows = cpu_convolution.convolve_pointwise(windows, kernel, keep_batch_axis)
        return pool(windows) if pool else windows[0]

    convolve = partial(cpu_convolution.convolve, keep_batch_axis=keep_batch_axis)
    return Layout(0, convolve, convolve_pointwise, cpu_convolution.convolve_depthwise)


LAYOUTS: dict[Convolution, Layout] = {
    "matmul": _make_matmul_layout(keep_batch_axis=False),
    "sharded_matmul": _make_matmul_layout(keep_batch_axis=True),
    "xla": Layout(3, _convolve_xla, _convolve_pointwise_xla, _convolve_depthwise_xla),
}


def make_uniform_initializer(
    kernel_shape: tuple[int, ...],
) -> Callable[[Array, tuple[int, ...]], Array]:
    """Make PyTorch's initializer, uniform within `1 / sqrt(fan_in)`, for a kernel or its bias.

    Args:
        kernel_shape: [..., out], from which the fan-in is computed.

    Returns:
        A function from a PRNG key and a shape to a float32 array.
    """
    bound = 1 / math.sqrt(math.prod(kernel_shape[:-1]))
    return lambda key, shape: jax.random.uniform(key, shape, jnp.float32, -bound, bound)


def check_image_size(inputs: Array, backbone: str, min_side: int) -> None:
    """Raise `InputError` unless the inputs are large enough images.

    Args:
        inputs: expected to be [rows, height, width, channels].
        backbone: the backbone's name, for the error message.
        min_side: the minimum height and width.
    """
    if inputs.ndim != 4 or min(inputs.shape[1:3]) < min_side:
        raise InputError(
            f"`backbone` {backbone} needs images of at least {min_side}x{min_side}, got shape "
            f"{inputs.shape[1:]}; enlarge them, or set `backbone` to none"
        )


class InputNorm(nn.Module):
    """Normalize each channel of inputs [rows, ..., channels] to zero mean and unit variance.

    It has no scale or shift, because the next layer can fold those into its kernel.
    """

    @nn.compact
    def __call__(self, inputs: Array, valid_row_count: ArrayLike | None = None) -> Array:
        channels = inputs.shape[-1]
        mean = self.variable("batch_stats", "mean", jnp.zeros, channels, jnp.float32)
        variance = self.variable("batch_stats", "variance", jnp.ones, channels, jnp.float32)
        values = jnp.asarray(inputs).reshape(inputs.shape[0], -1, channels)
        if valid_row_count is not None:
            is_valid = (jnp.arange(inputs.shape[0]) < valid_row_count)[:, None]
            mean.value = values.mean(1).mean(0, where=is_valid)
            deviations = values - mean.value[None, None]
            variance.value = jnp.square(deviations).mean(1).mean(0, where=is_valid)
        scale = lax.rsqrt(variance.value + BATCH_NORM_EPSILON)
        return ((values - mean.value[None, None]) * scale[None, None]).reshape(inputs.shape)


class BatchNorm(nn.Module):
    """Batch normalization of feature maps, with statistics from the first `valid_row_count` rows.

    Attributes:
        layout: the layout of the feature maps.
        use_batch_statistics: if false, only the learned scale and shift are applied.
    """

    layout: Layout
    use_batch_statistics: bool = True

    @nn.compact
    def __call__(self, maps: Array, valid_row_count: ArrayLike | None = None) -> Array:
        channels = maps.shape[self.layout.channel_axis]
        mean = self.variable("batch_stats", "mean", jnp.zeros, channels, jnp.float32)
        variance = self.variable("batch_stats", "variance", jnp.ones, channels, jnp.float32)
        scale = self.param("scale", nn.initializers.ones, (channels,), jnp.float32)
        shift = self.param("shift", nn.initializers.zeros, (channels,), jnp.float32)
        values = maps.astype(jnp.float32)
        if valid_row_count is not None and self.use_batch_statistics:
            # Without the barrier, XLA repeats the pooling for each consumer.
            values = lax.optimization_barrier(values)
            row_moments = [
                x.mean((1, 2)).swapaxes(1, min(self.layout.channel_axis, 1))
                for x in (values, values**2)
            ]
            is_valid = (jnp.arange(len(row_moments[0])) < valid_row_count)[:, None]
            mean.value, mean_square = (x.mean(0, where=is_valid) for x in row_moments)
            variance.value = jnp.maximum(mean_square - mean.value**2, 0)
        scale *= lax.rsqrt(variance.value + BATCH_NORM_EPSILON)
        shift -= mean.value * scale
        scaled = values * self.layout.broadcast_channels(scale)
        return (scaled + self.layout.broadcast_channels(shift)).astype(maps.dtype)
