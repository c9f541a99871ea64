"""The depthwise separable backbone of the second paper, with its ablations."""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nbrf_jax.backbones.layers import LAYOUTS, BatchNorm, InputNorm, Layout, check_image_size
from nbrf_jax.backbones.pooling import Pool, max_pool, mixed_pool, relu, stochastic_pool
from nbrf_jax.device import Convolution

MIN_IMAGE_SIDE = 1
POINTWISE = "pointwise"


class LayerSpec(NamedTuple):
    """A layer's output channel count, and whether it has 2x2 pooling."""

    channels: int
    pool: bool


def get_layer_specs(side: int, widths: tuple[int, ...] | None = None) -> list[LayerSpec]:
    """Choose the layers for an image size. No feature map is pooled below 2 pixels.

    Args:
        side: the images' shorter side, in pixels.
        widths: each layer's channel count in a pruned network, or None for the defaults.
    """
    layers = [LayerSpec(32, True)]
    while side >> len(layers) >= 24:
        layers.append(LayerSpec(32, True))
    layers += [
        LayerSpec(64, True),
        LayerSpec(128, False),
        LayerSpec(128, True),
        LayerSpec(256, False),
    ]
    for index, layer in enumerate(layers):
        layers[index] = layer._replace(pool=layer.pool and side >= 4)
        side >>= layers[index].pool
    if widths is None:
        return layers
    return [LayerSpec(width, layer.pool) for width, layer in zip(widths, layers, strict=True)]


def select_shared_filters(params: dict[str, Any]) -> dict[str, Any]:
    """Select the pointwise kernels, which domains share, from a backbone's `params`."""
    return {name: array for name, array in params.items() if name.startswith(POINTWISE)}


class Separable(nn.Module):
    """Layers of 3x3 depthwise and pointwise convolution, ReLU, pooling and batch norm.

    Maps images [rows, height, width, channels] to features [rows, 256]. The first layer is a
    standard convolution, because an image has too few channels to benefit from separation.

    Attributes:
        convolution: the convolution's implementation.
        dtype: the dtype of the computation.
        pooling: the type of 2x2 pooling.
        use_separable_convolution: if false, every layer is a standard convolution.
        use_global_pooling: whether the final feature maps are averaged, instead of flattened.
        use_batch_norm: if false, each layer has only a learned scale and shift.
        widths: each layer's channel count in a pruned network, or None for the defaults.
    """

    convolution: Convolution = "matmul"
    dtype: DTypeLike = jnp.float32
    pooling: Literal["max", "stochastic", "learned"] = "max"
    use_separable_convolution: bool = True
    use_global_pooling: bool = True
    use_batch_norm: bool = True
    widths: tuple[int, ...] | None = None

    @nn.compact
    def __call__(self, images: Array, valid_row_count: ArrayLike | None = None) -> Array:
        check_image_size(images, "separable", MIN_IMAGE_SIDE)
        layout = LAYOUTS[self.convolution]
        inputs = InputNorm(name="norm")(images, valid_row_count)
        maps = layout.transpose_images(inputs.astype(self.dtype))
        layers = get_layer_specs(min(images.shape[1:3]), self.widths)
        is_training = valid_row_count is not None
        for number, (channels, has_pool) in enumerate(layers, 1):
            in_channels = maps.shape[layout.channel_axis]
            pool = self._make_pool(layout, number, channels, is_training) if has_pool else None
            if self.use_separable_convolution and number > 1:
                kernel = self._get_kernel(f"depthwise{number}", (3, 3, in_channels), 1 / 9)
                maps = layout.convolve_depthwise(maps, kernel)
                shape = (in_channels, channels)
                kernel = self._get_kernel(f"{POINTWISE}{number}", shape, 2 / in_channels)
                maps = layout.convolve_pointwise(maps, kernel, pool)
            else:
                kernel_shape = (3, 3, in_channels, channels)
                kernel = self._get_kernel(f"conv{number}", kernel_shape, 2 / (9 * in_channels))
                padded = jnp.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0)))
                maps = layout.convolve(padded, kernel, pool)
            norm = BatchNorm(layout, self.use_batch_norm, name=f"norm{number}")
            normalized = norm(relu(maps), valid_row_count)
            intermediates = [layout.transpose_images(x) for x in (maps, normalized)]
            self.sow("intermediates", "maps", intermediates)
            maps = normalized
        if self.use_global_pooling:
            maps = maps.mean((1, 2), keepdims=True)
        return layout.flatten_maps(maps)

    def _get_kernel(self, name: str, shape: tuple[int, ...], variance: float) -> Array:
        # He initialization, which the ablation without batch norm needs in order to train.
        initializer = nn.initializers.normal(math.sqrt(variance))
        return self.param(f"{name}_kernel", initializer, shape, jnp.float32).astype(self.dtype)

    def _make_pool(self, layout: Layout, number: int, channels: int, is_training: bool) -> Pool:
        if self.pooling == "stochastic":
            return partial(stochastic_pool, self.make_rng("pooling") if is_training else None)
        if self.pooling == "learned":
            gate = self.param(f"pool{number}_gate", nn.initializers.zeros, (channels,), jnp.float32)
            max_weight = jax.nn.sigmoid(gate).astype(self.dtype)
            return partial(mixed_pool, layout.broadcast_channels(max_weight))
        return max_pool
