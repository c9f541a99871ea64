"""The backbone of NBRF-PI: 3x3 convolutions with batch norm. Larger images get more layers."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nbrf_jax.backbones.layers import (
    LAYOUTS,
    BatchNorm,
    InputNorm,
    check_image_size,
    make_uniform_initializer,
)
from nbrf_jax.backbones.pooling import leaky_relu, max_pool
from nbrf_jax.device import Convolution

MIN_IMAGE_SIDE = 4


class LayerSpec(NamedTuple):
    """A layer's output channel count, its zero padding, and whether it has 2x2 pooling."""

    channels: int
    padding: int
    pool: bool


def get_layer_specs(side: int, deep: bool = False) -> list[LayerSpec]:
    """Choose the layers so that the final feature maps are 1 to 8 pixels wide.

    Args:
        side: the images' shorter side, in pixels.
        deep: whether to insert an extra layer before the last.
    """
    layers = [LayerSpec(16, 1, True)]
    while side >> len(layers) >= 24:
        layers.append(LayerSpec(32, 1, True))
    padding = 0 if side >> len(layers) >= 10 else 1
    extra_layers = [LayerSpec(64, 1, False)] if deep else []
    return [*layers, LayerSpec(48, padding, True), *extra_layers, LayerSpec(96, padding, False)]


class ConvNet(nn.Module):
    """Input normalization, then layers of 3x3 convolution, 2x2 max pool, batch norm, leaky ReLU.

    Maps images [rows, height, width, channels] to features [rows, features], 1,536 for 28x28.
    """

    convolution: Convolution = "matmul"
    dtype: DTypeLike = jnp.float32
    deep: bool = False  # whether to insert an extra layer before the last

    @nn.compact
    def __call__(self, images: Array, valid_row_count: ArrayLike | None = None) -> Array:
        check_image_size(images, "convnet", MIN_IMAGE_SIDE)
        layout = LAYOUTS[self.convolution]
        inputs = InputNorm(name="norm")(images, valid_row_count)
        maps = layout.transpose_images(inputs.astype(self.dtype))
        layers = get_layer_specs(min(images.shape[1:3]), self.deep)
        for number, (channels, padding, pool) in enumerate(layers, 1):
            shape = (3, 3, maps.shape[layout.channel_axis], channels)
            kernel = self.param(f"conv{number}_kernel", make_uniform_initializer(shape), shape)
            padded = jnp.pad(maps, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
            maps = layout.convolve(padded, kernel.astype(self.dtype), max_pool if pool else None)
            maps = leaky_relu(BatchNorm(layout, name=f"norm{number}")(maps, valid_row_count))
        return layout.flatten_maps(maps)
