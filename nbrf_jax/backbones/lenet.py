"""LeNet, the backbone of the NBRF paper."""

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nbrf_jax.backbones.layers import LAYOUTS, InputNorm, check_image_size, make_uniform_initializer
from nbrf_jax.backbones.pooling import leaky_relu, max_pool
from nbrf_jax.device import Convolution

MIN_IMAGE_SIDE = 16
KERNEL_SIDE = 5
CHANNELS = (20, 50)


class LeNet(nn.Module):
    """Input batch norm, then two layers of 5x5 convolution, leaky ReLU and 2x2 max pool.

    Maps images [rows, height, width, channels] to features [rows, features], 800 for 28x28 images.
    """

    convolution: Convolution = "matmul"
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Array, valid_row_count: ArrayLike | None = None) -> Array:
        check_image_size(images, "lenet", MIN_IMAGE_SIDE)
        layout, channels = LAYOUTS[self.convolution], images.shape[-1]
        scale = self.param("norm_scale", nn.initializers.ones, (channels,), jnp.float32)
        shift = self.param("norm_shift", nn.initializers.zeros, (channels,), jnp.float32)
        kernel, bias = self._get_layer_params("conv1", channels, CHANNELS[0])
        # Folding the scale and shift into the kernel avoids a gradient with respect to the images.
        first_layer = (
            kernel * scale[None, None, :, None],
            bias + (kernel * shift[None, None, :, None]).sum((0, 1, 2)),
        )
        inputs = InputNorm(name="norm")(images, valid_row_count)
        maps = layout.transpose_images(inputs.astype(self.dtype))
        for kernel, bias in (first_layer, self._get_layer_params("conv2", *CHANNELS)):
            pooled = layout.convolve(maps, kernel.astype(self.dtype), max_pool)
            maps = leaky_relu(pooled + layout.broadcast_channels(bias.astype(self.dtype)))
        return layout.flatten_maps(maps)

    def _get_layer_params(
        self, name: str, in_channels: int, out_channels: int
    ) -> tuple[Array, Array]:
        shape = (KERNEL_SIDE, KERNEL_SIDE, in_channels, out_channels)
        kernel = self.param(f"{name}_kernel", make_uniform_initializer(shape), shape)
        return kernel, self.param(f"{name}_bias", make_uniform_initializer(shape), (out_channels,))
