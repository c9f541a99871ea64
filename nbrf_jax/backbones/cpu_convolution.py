"""Convolutions that are tuned for XLA on the CPU.

Feature maps are [channels, height, width, rows]. With the batch axis last, every slice, comparison
and copy is vectorized, whatever the channel count. The operations and optimization barriers were
chosen by measurement; the tests compare each function with a plain convolution.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy import ndarray

from nbrf_jax.backbones.pooling import Pool, max_pool

# With infinity, the eight interpolation points that minimize the Winograd algorithm's error.
_WINOGRAD_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
# With fewer input channels, the Winograd transforms cost more than they save.
MIN_WINOGRAD_CHANNELS = 8
# With a smaller `width * rows`, each band's matrix multiplication is too small to be efficient.
MIN_BAND_PIXELS = 1024


def convolve(maps: Array, kernel: Array, pool: Pool | None, keep_batch_axis: bool = False) -> Array:
    """Convolve without padding, and optionally pool, by the fastest algorithm for the shapes.

    Args:
        maps: [in, height, width, rows].
        kernel: [side, side, in, out], where the side is 3 or 5.
        pool: a 2x2 pooling function, or None.
        keep_batch_axis: whether the rows stay a separate axis in each matrix multiplication. This
            allows sharding them across devices, but XLA then makes more copies.

    Returns:
        Feature maps [out, new height, new width, rows].
    """
    # Cancellation in the Winograd algorithm loses about one digit, which is too much for bfloat16.
    if len(maps) >= MIN_WINOGRAD_CHANNELS and maps.dtype != jnp.bfloat16:
        return convolve_winograd(maps, kernel, pool, keep_batch_axis)
    # Under a vmap, stochastic pooling would reuse its random numbers in every band.
    if pool is max_pool and math.prod(maps.shape[2:]) >= MIN_BAND_PIXELS:
        return convolve_banded(maps, kernel, keep_batch_axis)
    return convolve_im2col(maps, kernel, pool, keep_batch_axis)


def convolve_pointwise(maps: Array, kernel: Array, keep_batch_axis: bool) -> Array:
    """Apply a 1x1 convolution to a stack of feature maps.

    Args:
        maps: [stack, in, height, width, rows].
        kernel: [in, out].
        keep_batch_axis: as in `convolve`.

    Returns:
        Feature maps [stack, out, height, width, rows].
    """
    kernels = jnp.broadcast_to(kernel.T, (len(maps), *kernel.T.shape))
    return _multiply_stacked(kernels, maps, keep_batch_axis)


def convolve_im2col(
    maps: Array, kernel: Array, pool: Pool | None, keep_batch_axis: bool = False
) -> Array:
    """`convolve` as one matrix multiplication. A pooling window's four outputs share one patch."""
    side, _, in_channels, out_channels = kernel.shape
    stride = 2 if pool else 1
    height, width = ((size - side + 1) // stride for size in maps.shape[1:3])
    patches, order = _extract_tiles(maps, side, stride, height, width)
    shifted_kernels = [
        jnp.pad(kernel, ((y, stride - 1 - y), (x, stride - 1 - x), (0, 0), (0, 0)))
        for y, x in np.ndindex(stride, stride)
    ]
    matrix = jnp.stack(shifted_kernels).reshape(stride**2, -1, in_channels, out_channels)[:, order]
    matrix = jnp.moveaxis(matrix, 3, 1).reshape(-1, len(order) * in_channels)
    windows = _multiply_stacked(matrix, patches.reshape(-1, *patches.shape[2:]), keep_batch_axis)
    windows = windows.reshape(stride**2, out_channels, height, width, -1)
    return pool(windows) if pool else windows[0]


def convolve_banded(maps: Array, kernel: Array, keep_batch_axis: bool = False) -> Array:
    """`convolve_im2col` with max pooling, as one matrix multiplication per output row.

    The kernel's gradient is otherwise one small matrix summed over every pixel, which XLA can
    neither parallelize nor keep in cache.
    """
    halo = len(kernel) // 2
    height = maps.shape[1] // 2 - halo
    cropped = maps[:, : 2 * (height + halo)]
    row_pairs = cropped.reshape(len(maps), -1, 2, *maps.shape[2:]).swapaxes(0, 1)
    bands = jnp.concatenate([row_pairs[y : y + height] for y in range(halo + 1)], axis=2)
    kernels = jnp.broadcast_to(kernel, (height, *kernel.shape))
    convolve_bands = jax.vmap(
        lambda band, kernel: convolve_im2col(band, kernel, max_pool, keep_batch_axis)[:, 0]
    )
    # Without the barrier, XLA recomputes each pixel for every patch that contains it.
    return convolve_bands(lax.optimization_barrier(bands), kernels).swapaxes(0, 1)


def convolve_winograd(
    maps: Array, kernel: Array, pool: Pool | None, keep_batch_axis: bool = False
) -> Array:
    """`convolve` by Winograd's algorithm: 64 products, not 400, per 16 outputs of a 5x5 kernel."""
    side, _, in_channels, out_channels = kernel.shape
    stride = 2 if pool else 1
    height, width = ((size - side + 1) // stride for size in maps.shape[1:3])

    def get_grid_shape(tile_size: int) -> tuple[int, int]:
        return math.ceil(height * stride / tile_size), math.ceil(width * stride / tile_size)

    def count_products(tile_size: int) -> int:
        return math.prod(get_grid_shape(tile_size)) * (tile_size + side - 1) ** 2

    tile_size = min({4, 9 - side}, key=count_products)
    (grid_height, grid_width), pooled_size = get_grid_shape(tile_size), tile_size // stride
    tiles, order = _extract_tiles(maps, side, tile_size, grid_height, grid_width)
    input_transform, kernel_transform, output_transform = _build_winograd_transforms(
        side, tile_size, stride, maps.dtype
    )
    tiles = _multiply_stacked(input_transform[:, order], tiles, keep_batch_axis)
    kernels = kernel_transform @ kernel.swapaxes(2, 3).reshape(side**2, -1)
    kernels = kernels.reshape(-1, out_channels, in_channels)
    products = _multiply_stacked(kernels, tiles, keep_batch_axis)
    windows = _multiply_stacked(output_transform, products, keep_batch_axis).reshape(
        stride**2, pooled_size, pooled_size, out_channels, grid_height, grid_width, -1
    )
    outputs = (pool(windows) if pool else windows[0]).transpose(2, 3, 0, 4, 1, 5)
    outputs = outputs.reshape(out_channels, pooled_size * grid_height, pooled_size * grid_width, -1)
    return outputs[:, :height, :width]


def _multiply_stacked(matrix: Array | ndarray, values: Array, keep_batch_axis: bool) -> Array:
    """Multiply matrices [*stack, out, in] by values [*stack, in, ..., rows]."""
    stack_axes, axis = tuple(range(matrix.ndim - 2)), matrix.ndim - 1
    merged = values.reshape(*values.shape[:axis], -1, *values.shape[-1:] * keep_batch_axis)
    result = lax.dot_general(matrix, merged, (((axis,), (axis - 1,)), (stack_axes, stack_axes)))
    return result.reshape(*matrix.shape[:-1], *values.shape[axis:])


def _extract_tiles(
    maps: Array, kernel_side: int, step: int, grid_height: int, grid_width: int
) -> tuple[Array, ndarray]:
    """Extract the overlapping input tiles, each of which gives `step` x `step` outputs.

    Returns the tiles [pixels, channels, grid_height, grid_width, rows] and each pixel's row-major
    index [pixels]. The pixels are ordered by block, because each block is a plain slice.
    """
    channels, height, width, row_count = maps.shape
    span = step + kernel_side - 1
    halo = math.ceil(span / step) - 1
    # Negative padding crops.
    padding = (step * (grid_height + halo) - height, step * (grid_width + halo) - width)
    padded = lax.pad(maps, maps.dtype.type(0), [(0, size, 0) for size in (0, *padding, 0)])
    blocks = padded.reshape(channels, grid_height + halo, step, grid_width + halo, step, row_count)
    blocks = blocks.transpose(2, 4, 0, 1, 3, 5)
    pixel_indices = np.arange(span**2).reshape(span, span)
    slices, order = [], []
    for y, x in np.ndindex(halo + 1, halo + 1):
        indices = pixel_indices[step * y : step * (y + 1), step * x : step * (x + 1)]
        block_height, block_width = indices.shape
        block = blocks[:block_height, :block_width, :, y : y + grid_height, x : x + grid_width]
        slices.append(block.reshape(-1, *block.shape[2:]))
        order.append(indices.ravel())
    return jnp.concatenate(slices), np.concatenate(order)


def _build_winograd_transforms(
    kernel_side: int, tile_size: int, stride: int, dtype: np.dtype
) -> list[ndarray]:
    """Return the input, kernel and output transforms, the last ordered by pooling position.

    Correlation is the transpose of polynomial multiplication by evaluation and interpolation.
    """
    span = tile_size + kernel_side - 1

    def build_vandermonde(term_count: int) -> ndarray:
        finite = np.vander(_WINOGRAD_POINTS[: span - 1], term_count, increasing=True)
        return np.vstack([finite, np.eye(term_count)[-1]])

    inputs, kernels = np.linalg.inv(build_vandermonde(span)).T, build_vandermonde(kernel_side)
    outputs = build_vandermonde(tile_size).T.reshape(-1, stride, span)
    outputs = np.einsum("ypa,xqb->pqyxab", outputs, outputs).reshape(tile_size**2, span**2)
    return [x.astype(dtype) for x in (np.kron(inputs, inputs), np.kron(kernels, kernels), outputs)]


@jax.custom_vjp
def convolve_depthwise(maps: Array, kernel: Array) -> Array:
    """Apply a zero-padded 3x3 depthwise convolution as nine shifted products.

    XLA's grouped convolution is slow on the CPU.

    Args:
        maps: [channels, height, width, rows].
        kernel: [3, 3, channels].

    Returns:
        Feature maps of the same shape.
    """
    taps = kernel.reshape(9, -1, 1, 1, 1)
    first, *rest = (shifted * tap for shifted, tap in zip(_shift_maps(maps), taps, strict=True))
    # Without the barrier, XLA repeats the convolution for each consumer.
    return lax.optimization_barrier(sum(rest, first))


def _shift_maps(maps: Array) -> list[Array]:
    height, width = maps.shape[1:3]
    padded = lax.optimization_barrier(jnp.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0))))
    return [padded[:, y : y + height, x : x + width] for y, x in np.ndindex(3, 3)]


def _convolve_depthwise_fwd(maps: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return convolve_depthwise(maps, kernel), (maps, kernel)


def _convolve_depthwise_bwd(
    residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    maps, kernel = residuals
    # One reduction of nine operands reads the maps once. Nine reductions take four times as long.
    sums = lax.reduce(
        [(shifted * cotangent).astype(jnp.float32) for shifted in _shift_maps(maps)],
        [np.float32(0)] * 9,
        lambda left, right: list(map(jnp.add, left, right)),
        (1, 2, 3),
    )
    kernel_gradient = jnp.stack(sums).reshape(kernel.shape).astype(kernel.dtype)
    return convolve_depthwise(cotangent, kernel[::-1, ::-1]), kernel_gradient


convolve_depthwise.defvjp(_convolve_depthwise_fwd, _convolve_depthwise_bwd)
