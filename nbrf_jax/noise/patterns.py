"""The patterns of procedural noise, for any image size, channel count and value range.

Each maps training images [count, height, width, channels] to noise images of the same shape. Three
transform the images, and three render new content in the images' colors.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nbrf_jax.noise.transforms import get_pixel_coordinates, resample_nearest

MAX_STROKE_COUNT = 4
SEGMENTS_PER_STROKE = 6

ShapeFunction = Callable[[int, int, int, int], Sequence[tuple[int, ...]]]


@dataclass(frozen=True)
class Pattern:
    """A function from a PRNG key and images [count, height, width, channels] to noise images.

    Attributes:
        render: takes the images, then one array of uniform samples in [0, 1) per shape.
        get_shapes: takes the images' count, height, width and channels, and returns those shapes.
    """

    render: Callable[..., Array]
    get_shapes: ShapeFunction

    def __call__(self, key: Array, images: Array) -> Array:
        return render_patterns([self], key[None], [images])[0]


def render_patterns(
    patterns: Sequence[Pattern], keys: Array, images: Sequence[Array]
) -> list[Array]:
    """Render several patterns with a single call of the random number generator.

    On a CPU, XLA takes about 0.2 s to compile each `jax.random` call, and the patterns use sixteen
    arrays. A pattern splits its key into one per array, unless it has only one. Generating extra
    keys or samples does not change the earlier ones, so the patterns do not affect each other.

    Args:
        patterns: the patterns to render.
        keys: [patterns], PRNG keys.
        images: each pattern's input [count, height, width, channels].

    Returns:
        Each pattern's noise, shaped like its input.
    """
    shape_lists = [x.get_shapes(*batch.shape) for x, batch in zip(patterns, images, strict=True)]
    subkeys = jax.vmap(lambda key: jax.random.split(key, max(map(len, shape_lists))))(keys)
    array_keys = [
        subkeys[index, : len(shapes)] if len(shapes) > 1 else keys[index, None]
        for index, shapes in enumerate(shape_lists)
    ]
    max_size = max(math.prod(shape) for shapes in shape_lists for shape in shapes)
    sample_uniforms = jax.vmap(lambda key: jax.random.uniform(key, (max_size,), jnp.float32))
    # Without the barrier, each pattern's fused kernel repeats the generator's final steps.
    rows = iter(jax.lax.optimization_barrier(sample_uniforms(jnp.concatenate(array_keys))))
    return [
        pattern.render(batch, *(next(rows)[: math.prod(shape)].reshape(shape) for shape in shapes))
        for pattern, batch, shapes in zip(patterns, images, shape_lists, strict=True)
    ]


def _define_pattern(get_shapes: ShapeFunction) -> Callable[[Callable[..., Array]], Pattern]:
    return lambda render: Pattern(render, get_shapes)


@_define_pattern(lambda count, *_: [(3, count, 1, 1)])
def _render_rotation(images: Array, uniforms: Array) -> Array:
    """Rotate by at least 45 degrees, zoom slightly, and flip with probability 0.5."""
    angle, flip, zoom = uniforms
    angle, zoom = jnp.pi * (0.25 + 1.5 * angle), jnp.exp(0.5 * zoom - 0.25)
    cos, sin = zoom * jnp.cos(angle), zoom * jnp.sin(angle)
    y, x = get_pixel_coordinates(images)
    return resample_nearest(
        images, cos * y + sin * x, jnp.where(flip < 0.5, 1, -1) * (cos * x - sin * y)
    )


@_define_pattern(lambda count, *_: [(10, count, 1, 1)])
def _render_jigsaw(images: Array, uniforms: Array) -> Array:
    """Combine four randomly shifted quadrants of two images."""
    uniforms = 2 * uniforms - 1
    y, x = get_pixel_coordinates(images)
    is_lower, is_right = y > 0.3 * uniforms[0], x > 0.3 * uniforms[1]
    shift_y, shift_x = (
        0.7 * jnp.where(is_lower, jnp.where(is_right, a, b), jnp.where(is_right, c, d))
        for a, b, c, d in (uniforms[2:6], uniforms[6:])
    )
    first, second = (
        resample_nearest(source, y + shift_y, x + shift_x)
        for source in (images, jnp.roll(images, 1, 0))
    )
    return jnp.where((is_lower == is_right)[..., None], first, second)


@_define_pattern(lambda count, *image_shape: [(4, count, 1, 1, 1), (count, *image_shape)])
def _render_intensity_change(images: Array, uniforms: Array, white_noise: Array) -> Array:
    """Invert the intensities, or reduce the contrast and add white noise."""
    invert, contrast, brightness, noise_level = uniforms
    low, high = (reduce(images, (1, 2, 3), keepdims=True) for reduce in (jnp.min, jnp.max))
    white_noise = (0.3 + 0.5 * noise_level) * _rescale_symmetric(white_noise, 1)
    noisy = low + contrast * (images - low) + (high - low) * (0.5 * brightness + white_noise)
    return jnp.where(invert < 0.5, low + high - images, noisy.clip(low, high))


@_define_pattern(lambda count, *_: [(4, count, 1, 1), (2, MAX_STROKE_COUNT, 4, count)])
def _render_strokes(images: Array, uniforms: Array, control_points: Array) -> Array:
    """Render one to four cubic Bezier curves of random width."""
    stroke_count, width, sharpness, opacity = uniforms
    t = np.linspace(0, 1, SEGMENTS_PER_STROKE + 1, dtype=np.float32)[:, None]
    bernstein = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    control_points = _rescale_symmetric(control_points, 0.95)
    points = jnp.einsum("tk,askn->astn", bernstein, control_points)[..., None, None]

    # The distance from each pixel to each segment: [strokes, segments, count, height, width].
    (start_y, start_x), (dy, dx) = points[:, :, :-1], jnp.diff(points, axis=2)
    y, x = (coordinate[None, None] for coordinate in get_pixel_coordinates(images))
    y, x = y - start_y, x - start_x
    projection = ((y * dy + x * dx) / (dy**2 + dx**2 + 1e-6)).clip(0, 1)
    squared_distances = (y - projection * dy) ** 2 + (x - projection * dx) ** 2
    stroke_indices = np.arange(MAX_STROKE_COUNT, dtype=np.float32).reshape(-1, 1, 1, 1, 1)
    is_visible = stroke_indices <= MAX_STROKE_COUNT * stroke_count[None, None]
    distance = jnp.sqrt(jnp.where(is_visible, squared_distances, jnp.inf).min((0, 1)))
    coverage = _compute_coverage(
        (0.04 * jnp.exp(1.8 * width**1.5) - distance) * (8 + 12 * sharpness)
    )
    return _colorize_mask(coverage * jnp.minimum(1, 0.5 + 2 * opacity), images)


@_define_pattern(lambda count, *_: [(4, count, 1, 1), (count, 4, 4), (count, 8, 8)])
def _render_blobs(images: Array, uniforms: Array, coarse_knots: Array, fine_knots: Array) -> Array:
    """Threshold a smooth random surface at a random level and sharpness."""
    resolution, level, sharpness, center_bias = uniforms
    surface = jnp.where(
        resolution < 0.5,
        _interpolate_surface(coarse_knots, images),
        _interpolate_surface(fine_knots, images),
    )
    y, x = get_pixel_coordinates(images)
    height = surface + 2 * level - 1.3 + center_bias * (1 - 3 * (y**2 + x**2))
    return _colorize_mask(_compute_coverage(height * jnp.exp(3 * sharpness - 1.2)), images)


@_define_pattern(
    lambda count, *shape: [(8, count, 1, 1), (count, 5, 5), (count, 9, 9), (count, *shape[:2])]
)
def _render_superellipse(
    images: Array, uniforms: Array, outline_knots: Array, shading_knots: Array, grain: Array
) -> Array:
    """Render one filled superellipse with a perturbed outline, shading and grain."""
    squareness, height, width, waviness, symmetry, tone, shading, grain_level = uniforms
    y, x = get_pixel_coordinates(images)
    power = 2 + 6 * squareness**2
    radius = (abs(y) / (0.3 + 0.75 * height)) ** power + (abs(x) / (0.3 + 0.75 * width)) ** power
    waves = _interpolate_surface(outline_knots, images)
    waves = jnp.where(symmetry < 0.4, 0.7 * (waves + waves[:, :, ::-1]), waves)
    coverage = _compute_coverage(10 * (1 - radius ** (1 / power) + 0.5 * waviness * waves))
    grain = 0.5 * grain_level**2 * _rescale_symmetric(grain, 1)
    opacity = (
        0.2 + 0.9 * tone + 0.25 * shading * _interpolate_surface(shading_knots, images) + grain
    )
    return _colorize_mask(coverage * opacity.clip(0, 1), images)


# Each value of the `patterns` setting, with its pattern and its mixture weight.
PATTERNS: dict[str, tuple[Pattern, int]] = {
    "turned": (_render_rotation, 4),
    "jigsaw": (_render_jigsaw, 4),
    "retoned": (_render_intensity_change, 2),
    "strokes": (_render_strokes, 6),
    "blobs": (_render_blobs, 3),
    "shapes": (_render_superellipse, 5),
}


def _rescale_symmetric(uniforms: Array, bound: float) -> Array:
    """Map [0, 1) to [-bound, bound)."""
    return uniforms * (2 * bound) - bound


def _compute_coverage(signed_distance: Array) -> Array:
    """Antialias an outline, given a signed distance that is positive inside it."""
    return (signed_distance + 0.5).clip(0, 1)


def _interpolate_surface(knots: Array, images: Array) -> Array:
    """Interpolate uniform `knots` [count, n, n] to unit-variance values [count, height, width]."""
    knot_count = knots.shape[1]

    def compute_rbf_weights(coordinates: np.ndarray) -> np.ndarray:
        offsets = coordinates.reshape(-1, 1) - np.linspace(-1, 1, knot_count)
        weights = np.exp(-((offsets * (knot_count - 1) / 1.4) ** 2) / 2)
        return (weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype(np.float32)

    weights = map(compute_rbf_weights, get_pixel_coordinates(images))
    return jnp.einsum("ya,xb,nab->nyx", *weights, _rescale_symmetric(knots, 3**0.5))


def _colorize_mask(alpha: Array, images: Array) -> Array:
    """Blend each image's background and foreground colors by `alpha` [count, height, width].

    The background is the mean of the corner pixels. The foreground is the pixel furthest from it.
    """
    count, height, width, channels = images.shape
    corners = images[:, :: max(1, height - 1), :: max(1, width - 1)]
    background = corners.mean((1, 2), keepdims=True)
    contrasts = (images - background).reshape(count, 1, -1, channels)
    foreground_index = jnp.square(contrasts).sum(3, keepdims=True).argmax(2, keepdims=True)
    return background + alpha[..., None] * jnp.take_along_axis(contrasts, foreground_index, 2)
