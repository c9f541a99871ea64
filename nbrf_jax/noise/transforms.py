"""Random geometric transforms of images: mild augmentation, and strong distortion for noise.

Coordinates are normalized to run from -1 to 1 across the image.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

MAX_SHIFT = 1 / 7  # in normalized coordinates: 2 pixels in 28
DEFAULT_STRETCH = 0.15
CROP_FRACTION = 5 / 7
PERSPECTIVE_SCALE = 0.5
CORNERS = ((-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0))  # (x, y), clockwise from top left


def get_pixel_coordinates(images: Array) -> tuple[ndarray, ndarray]:
    """Return pixel centers y [1, height, 1] and x [1, 1, width] for [count, height, width, _]."""
    y, x = ((2 * np.arange(size, dtype=np.float32) + 1) / size - 1 for size in images.shape[1:3])
    return y[None, :, None], x[None, None, :]


def resample_nearest(images: Array, y: Array, x: Array) -> Array:
    """Resample images by nearest neighbor, replicating the border.

    Interpolation would blur the result, and a network would learn to detect the blur.

    Args:
        images: [count, height, width, channels].
        y: [count, height, width], the vertical source coordinate of each output pixel.
        x: [count, height, width], the horizontal one.

    Returns:
        Images of the same shape.
    """
    count, height, width, channels = images.shape
    row, column = (
        jnp.floor((coordinate + 1) * (size / 2)).astype(jnp.int32).clip(0, size - 1)
        for coordinate, size in ((y, height), (x, width))
    )
    indices = (row * width + column).reshape(count, -1, 1)
    pixels = images.reshape(count, -1, channels)
    return jnp.take_along_axis(pixels, indices, 1, mode="promise_in_bounds").reshape(images.shape)


def augment(
    key: Array, images: Array, probability: float, stretch: float = DEFAULT_STRETCH
) -> Array:
    """Apply small random affine transforms, which preserve the class.

    Args:
        key: a PRNG key.
        images: [count, height, width, channels].
        probability: the probability that each image is transformed.
        stretch: the maximum change to each entry of the 2x2 matrix that scales, rotates and shears.

    Returns:
        Images of the same shape.
    """
    uniforms = jax.random.uniform(key, (7, len(images), 1, 1), jnp.float32, -1, 1)
    yy, yx, xy, xx, shift_y, shift_x = jnp.where(
        uniforms[:1] < 2 * probability - 1, uniforms[1:], 0
    )
    y, x = get_pixel_coordinates(images)
    source_y = y + stretch * (yy * y + yx * x) + MAX_SHIFT * shift_y
    source_x = x + stretch * (xy * y + xx * x) + MAX_SHIFT * shift_x
    # Without the barrier, XLA repeats the resampling for each consumer.
    return jax.lax.optimization_barrier(resample_nearest(images, source_y, source_x))


class Distortion(NamedTuple):
    """The parameters of one image's distortion, in the order in which they are applied."""

    crop_size: Array  # [], the retained fraction of each side; the crop is centered and padded
    crop_center: Array  # [2]
    flip: Array  # [], -1 for a horizontal flip, and otherwise 1
    corners: Array  # [4, 2], the positions of CORNERS after the perspective transform
    angle: Array  # [], in radians


def distort(key: Array, images: Array) -> Array:
    """Apply a random crop, flip, perspective transform and rotation, in one resampling.

    Args:
        key: a PRNG key.
        images: [count, height, width, channels].

    Returns:
        Images of the same shape, with 0 outside the source image.
    """
    distortions = jax.vmap(sample_distortion)(jax.random.split(key, len(images)))
    return jax.vmap(warp_image)(distortions, images)


def sample_distortion(key: Array) -> Distortion:
    """Sample a uniform rotation, and a crop, flip and perspective each with probability 0.5."""
    uniforms = jax.random.uniform(key, (14,), jnp.float32)
    has_crop, has_flip, has_perspective = uniforms[:3] < 0.5
    crop_size = jnp.where(has_crop, jnp.float32(CROP_FRACTION), 1)
    insets = jnp.where(has_perspective, PERSPECTIVE_SCALE * uniforms[6:].reshape(4, 2), 0)
    return Distortion(
        crop_size=crop_size,
        crop_center=(1 - crop_size) * (2 * uniforms[3:5] - 1),
        flip=jnp.where(has_flip, jnp.float32(-1), 1),
        corners=jnp.array(CORNERS, jnp.float32) * (1 - insets),
        angle=2 * jnp.pi * uniforms[5],
    )


def warp_image(distortion: Distortion, image: Array) -> Array:
    """Apply `distortion` to `image` [height, width, channels] by inverse bilinear mapping."""
    height, width, _ = image.shape
    dy = jnp.arange(height, dtype=jnp.float32)[:, None] - (height - 1) / 2
    dx = jnp.arange(width, dtype=jnp.float32)[None] - (width - 1) / 2
    cos, sin = jnp.cos(distortion.angle), jnp.sin(distortion.angle)
    x, y = (cos * dx + sin * dy) * (2 / width), (cos * dy - sin * dx) * (2 / height)

    x, y, depth = (a * x + b * y + c for a, b, c in _compute_inverse_homography(distortion.corners))
    x, y = distortion.flip * x / depth, y / depth
    is_inside = jnp.maximum(abs(x), abs(y)) <= distortion.crop_size

    row = (y + distortion.crop_center[1]) * (height / 2) + (height - 1) / 2
    column = (x + distortion.crop_center[0]) * (width / 2) + (width - 1) / 2

    def warp_channel(channel: Array) -> Array:
        values = jax.scipy.ndimage.map_coordinates(channel, [row, column], order=1, mode="nearest")
        return jnp.where(is_inside, values, 0)

    return jax.vmap(warp_channel, in_axes=2, out_axes=2)(image)


def _compute_inverse_homography(corners: Array) -> Array:
    """Return the homography [3, 3] that maps `corners` [4, 2] to CORNERS."""
    points = jnp.pad(corners, ((0, 0), (0, 1)), constant_values=1)
    # The forward map's columns are the two vanishing points and the center. In homogeneous
    # coordinates, a cross product gives the line through two points, or two lines' intersection.
    top, right, bottom, left = jnp.cross(points, jnp.roll(points, -1, axis=0))
    vanishing_x, vanishing_y = jnp.cross(top, bottom), jnp.cross(left, right)
    center = jnp.cross(jnp.cross(points[0], points[2]), jnp.cross(points[1], points[3]))
    columns = jnp.stack([vanishing_x, vanishing_y, center])
    inverse = jnp.cross(jnp.roll(columns, -1, axis=0), jnp.roll(columns, -2, axis=0))
    # Scale each row so that the bottom right corner maps to (1, 1, 1).
    return inverse / (inverse * points[2][None]).sum(1, keepdims=True)
