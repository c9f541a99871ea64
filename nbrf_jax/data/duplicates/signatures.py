"""Compact image signatures, and the descriptors and similarity measures computed from them.

Coordinates are (x, y), from -1 to 1 across a thumbnail.
"""

import functools
import math
import zlib
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

THUMBNAIL_SIDE, DCT_FREQUENCY_COUNT = 32, 8
CHROMA_BYTES, HASH_BYTES = 2, 8
VALUES_PER_CHUNK, PAIRS_PER_CHUNK = 2**18, 256  # small enough for the CPU cache
# Two colors conflict if both have at least this chroma and a lower cosine between their hues.
MIN_CHROMA, MIN_HUE_COSINE = 6, 0.6
MIN_LINE_ART_EXTREME_FRACTION = 0.4

# Only a central disk is aligned: cropping removes the border, and rotation fills it with black.
ALIGNMENT_RADIUS = 0.72
RING_RADII, ANGLE_COUNT = np.array([0.2, 0.4, 0.6, 0.8]), 24
COARSE_SIDE, COARSE_STEP_COUNT, FINE_STEP_COUNT = 14, 4, 2
MIN_COARSE_CORRELATION = 0.93
COARSE_BLUR_RADIUS, HIGH_PASS_RADIUS = 1.5, 3  # in pixels


class Signatures(NamedTuple):
    """The components of the output of `compute_signatures`."""

    thumbnails: ndarray  # grayscale, uint8 [count, side, side]
    chromas: ndarray  # int8 [count, 2], the color at the image's center
    hashes: ndarray  # uint64 [count], equal for identical images

    @classmethod
    def unpack(cls, packed: ndarray) -> Self:
        """Split `packed`, uint8 [count, byte_count], into its components."""
        pixels, chromas, hashes = np.split(packed, [-CHROMA_BYTES - HASH_BYTES, -HASH_BYTES], 1)
        side = math.isqrt(pixels.shape[1])
        hashes = np.ascontiguousarray(hashes).view("<u8")[:, 0]
        return cls(pixels.reshape(-1, side, side), chromas.view(np.int8), hashes)

    def match_colors(self, left: ndarray, right: ndarray) -> ndarray:
        """Return whether pairs of indices [pair_count] have compatible hues. Gray matches any."""
        chromas = self.chromas[np.stack([left, right])].astype(np.float32)
        magnitudes = np.linalg.norm(chromas, axis=2)
        is_same_hue = chromas.prod(0).sum(1) >= MIN_HUE_COSINE * magnitudes.prod(0)
        return is_same_hue | (magnitudes.min(0) < MIN_CHROMA)

    def detect_line_art(self) -> ndarray:
        """Return whether each image [count] is gray, with a mostly black-or-white center."""
        margin = self.thumbnails.shape[1] // 8
        center = self.thumbnails[:, margin : -margin or None, margin : -margin or None]
        center = center.reshape(len(center), -1)
        low, high = center.min(1, keepdims=True), center.max(1, keepdims=True)
        is_extreme = np.minimum(center - low, high - center) <= (high - low) // 16
        is_gray = np.linalg.norm(self.chromas, axis=1) < MIN_CHROMA
        min_extreme_count = MIN_LINE_ART_EXTREME_FRACTION * center.shape[1]
        return is_gray & (np.count_nonzero(is_extreme, axis=1) > min_extreme_count)


def compute_signatures(images: ndarray) -> ndarray:
    """Compute each image's signature, which does not depend on the rest of the batch.

    Args:
        images: [count, height, width, channels], as uint8, or as floats from -1 or 0 to 1.

    Returns:
        uint8 [count, at most 1034]: a grayscale thumbnail of up to 32x32 pixels, the chroma and a
        hash. `Signatures.unpack` separates them.

    >>> compute_signatures(np.zeros((5, 224, 224, 3), np.uint8)).shape
    (5, 1034)
    """
    count, height, width, channel_count = images.shape
    side = min(THUMBNAIL_SIDE, max(height, width))
    row_matrix, column_matrix = _build_resampler(height, side), _build_resampler(width, side)
    center_weights = _build_resampler(side, 1, 0.5)[0]
    rgb_to_chroma = np.array([[1, -1, 0], [0.58, 0.58, -1.16]], "f4") / 2  # orthogonal to gray
    signatures = np.zeros((count, side**2 + CHROMA_BYTES + HASH_BYTES), np.uint8)
    chunk_size = max(1, VALUES_PER_CHUNK // math.prod(images.shape[1:]))
    for start in range(0, count, chunk_size):
        chunk, output = images[start : start + chunk_size], signatures[start : start + chunk_size]
        if height != side:
            chunk = _multiply_banded(row_matrix, chunk.reshape(len(chunk), height, -1))
        chunk = chunk.reshape(-1, side, width, channel_count)
        planes = np.moveaxis(chunk, 3, 1).astype("f4", order="C")
        if width != side:
            planes = planes @ column_matrix.T  # [chunk_size, channels, side, side]
        # Hash before rounding, which would make all very dark images identical.
        halves = planes.reshape(len(output), -1).view(np.uint8).reshape(len(output), 2, -1)
        hashes = [(zlib.crc32(first), zlib.crc32(second)) for first, second in halves]
        output[:, -HASH_BYTES:] = np.array(hashes, "<u4").view(np.uint8)
        if images.dtype != np.uint8:
            is_signed = planes.min((1, 2, 3), keepdims=True) < 0
            planes = np.where(is_signed, (planes + 1) / 2, planes) * 255
        output[:, : side**2] = np.rint(planes.mean(1)).clip(0, 255).reshape(len(output), -1)
        if channel_count == 3:
            center_colors = planes @ center_weights @ center_weights
            chromas = np.rint(rgb_to_chroma @ center_colors[..., None])[..., 0].clip(-127, 127)
            output[:, side**2 : -HASH_BYTES] = chromas.astype(np.int8).view(np.uint8)
    return signatures


def compute_dct_descriptors(thumbnails: ndarray) -> ndarray:
    """Compute the normalized low-frequency coefficients of the discrete cosine transform (DCT).

    They are robust to compression, brightness and contrast. A reflection changes their signs, and
    a 90-degree rotation also transposes them.

    Args:
        thumbnails: [count, side, side].

    Returns:
        float32 [count, n, n], where n is min(8, side), with a norm of nearly 1 unless blank.
    """
    side = thumbnails.shape[1]
    frequencies = np.arange(min(DCT_FREQUENCY_COUNT, side))
    basis = np.cos(np.outer(frequencies, np.arange(side) + 0.5) * np.pi / side)
    basis[0] /= 2**0.5
    # Weighting by frequency whitens the spectrum, which the lowest frequencies would dominate.
    weights = np.hypot(frequencies[:, None], frequencies).ravel()
    projection = (np.kron(basis, basis).T * weights).astype("f4")
    chunks = np.array_split(thumbnails.reshape(len(thumbnails), -1), len(thumbnails) // 1024 + 1)
    coefficients = np.vstack([chunk @ projection for chunk in chunks])
    # The offset keeps normalization from amplifying the rounding errors of a blank image.
    coefficients /= np.linalg.norm(coefficients, axis=1, keepdims=True) + side / 8
    return coefficients.reshape(-1, len(frequencies), len(frequencies))


def compute_ring_descriptors(thumbnails: ndarray) -> ndarray:
    """Compute rotation-invariant unit vectors from the spectra of concentric rings.

    Args:
        thumbnails: [count, side, side].

    Returns:
        [count, dimension].
    """
    resampler = _build_resampler(thumbnails.shape[1], COARSE_SIDE, COARSE_BLUR_RADIUS)
    chunks = np.array_split(thumbnails, len(thumbnails) // PAIRS_PER_CHUNK + 1)
    rings = np.concatenate(
        [_sample_rings(resampler @ chunk.astype(np.float32) @ resampler.T) for chunk in chunks]
    )
    spectra = np.fft.rfft(rings - rings.mean((1, 2), keepdims=True))[..., : ANGLE_COUNT // 3]
    descriptors = np.sqrt(abs(spectra)).reshape(len(thumbnails), -1)
    return descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6)


def compute_aligned_correlations(
    thumbnails: ndarray, left: ndarray, right: ndarray, force_reflection: bool = False
) -> ndarray:
    """Align pairs of thumbnails by an affine warp, and correlate their high-pass components.

    Args:
        thumbnails: [count, side, side].
        left: Indices [pair_count].
        right: Indices [pair_count].
        force_reflection: Whether the warp must include a reflection.

    Returns:
        float32 [pair_count], with 0 for pairs that already differ at a coarse resolution.
    """
    side, correlations = thumbnails.shape[1], np.zeros(len(left), np.float32)
    resampler = _build_resampler(side, COARSE_SIDE, COARSE_BLUR_RADIUS)
    blur = _build_resampler(side, side, HIGH_PASS_RADIUS)
    for start in range(0, len(left), PAIRS_PER_CHUNK):
        chunk = slice(start, start + PAIRS_PER_CHUNK)
        pairs = thumbnails[np.stack([left[chunk], right[chunk]])].astype(np.float32)
        coarse_pairs = resampler @ pairs @ resampler.T
        warps = _estimate_rotations(coarse_pairs, force_reflection)
        warps, coarse_correlations = _refine_warps(coarse_pairs, warps, COARSE_STEP_COUNT)
        if (is_similar := coarse_correlations > MIN_COARSE_CORRELATION).any():
            high_pass = pairs[:, is_similar] - blur @ pairs[:, is_similar] @ blur.T
            _, fine_correlations = _refine_warps(high_pass, warps[is_similar], FINE_STEP_COUNT)
            correlations[chunk][is_similar] = fine_correlations
    return correlations


def _build_resampler(input_size: int, output_size: int, blur_radius: float = 1) -> ndarray:
    """Return a triangle filter matrix [output_size, input_size]; the radius is in output pixels."""
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    radius = blur_radius * max(input_size / output_size, 1)
    weights = np.maximum(1 - abs(centers[:, None] - np.arange(input_size)) / radius, 0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _multiply_banded(matrix: ndarray, images: ndarray) -> ndarray:
    """Compute `matrix @ images` in blocks of 8 rows, skipping each block's zero columns."""
    products = []
    for start in range(0, len(matrix), 8):
        block = matrix[start : start + 8]
        nonzero_columns = np.flatnonzero(block.any(0))
        band = slice(nonzero_columns[0], nonzero_columns[-1] + 1)
        products.append(block[:, band] @ images[:, band].astype(np.float32))
    return np.concatenate(products, 1)


def _sample_rings(thumbnails: ndarray) -> ndarray:
    """Map thumbnails [..., side, side] to polar samples [..., ring_count, ANGLE_COUNT]."""
    side = thumbnails.shape[-1]
    samples = thumbnails.reshape(-1, side**2) @ _build_ring_sampler(side)
    return samples.reshape(*thumbnails.shape[:-2], len(RING_RADII), ANGLE_COUNT)


@functools.cache
def _build_ring_sampler(side: int) -> ndarray:
    """Return the sampling matrix [side**2, sample_count], weighted by the rings' circumferences."""
    angles = np.arange(ANGLE_COUNT)
    points = (RING_RADII[:, None] * np.exp(2j * np.pi * angles / ANGLE_COUNT)).ravel()
    impulses = np.eye(side**2).reshape(-1, side, side)
    weights = (
        _sample_bilinear(impulses, np.array([[points.real, points.imag]])) * abs(points) ** 0.5
    )
    return weights.astype(np.float32)


def _estimate_rotations(pairs: ndarray, force_reflection: bool) -> ndarray:
    """Return the rotations or reflections [pair_count, 2, 3] that maximize ring correlation."""
    rings = _sample_rings(pairs)
    first, second = np.fft.rfft(rings - rings.mean(3, keepdims=True))
    cross_spectra = np.stack([(first.conj() * second).sum(1), (first * second).sum(1)], 1)
    if force_reflection:
        cross_spectra[:, 0] = 0
    peaks = np.fft.irfft(cross_spectra).reshape(len(first), -1).argmax(1)
    is_reflection, angle_index = np.divmod(peaks, ANGLE_COUNT)
    angle, sign = 2 * np.pi * angle_index / ANGLE_COUNT, 1 - 2 * is_reflection
    cos, sin, zero = np.cos(angle), np.sin(angle), np.zeros(len(first))
    return np.array([[cos, -sin * sign, zero], [sin, cos * sign, zero]], "f4").transpose(2, 0, 1)


def _refine_warps(pairs: ndarray, warps: ndarray, step_count: int) -> tuple[ndarray, ndarray]:
    """Run inverse compositional Lucas-Kanade alignment on pairs [2, pair_count, side, side].

    Returns the warps [pair_count, 2, 3] and the correlations [pair_count] under them.
    """
    pair_count, side = pairs.shape[1:3]
    y, x = (np.indices((side, side), np.float32).reshape(2, -1) + 0.5) * 2 / side - 1
    disk = np.flatnonzero(np.hypot(x, y) < ALIGNMENT_RADIUS)
    grid = np.stack([x[disk], y[disk], np.ones_like(x[disk])])  # [3, pixel_count]
    pixels = pairs[0].reshape(pair_count, -1)
    template, norms = _standardize_rows(pixels.take(disk, 1))
    # The template's derivatives with respect to contrast and the six affine parameters.
    jacobian = np.empty((pair_count, 7, len(disk)), np.float32)
    jacobian[:, 0] = template
    for offset, stride in ((1, 1), (4, side)):
        differences = pixels.take(disk + stride, 1) - pixels.take(disk - stride, 1)
        gradient = differences * (side / 4 / norms)
        np.multiply(gradient[:, None], grid, out=jacobian[:, offset : offset + 3])
    jacobian -= jacobian.mean(2, keepdims=True)
    inverse_hessian = np.linalg.inv(jacobian @ jacobian.mT + np.eye(7, dtype=np.float32) * 1e-2)
    for step in range(step_count + 1):
        warped, _ = _standardize_rows(_sample_bilinear(pairs[1], warps @ grid))
        projections = jacobian @ warped[..., None]
        if step < step_count:
            solution = inverse_hessian @ projections
            update = (solution[:, 1:] / np.maximum(solution[:, :1], 0.5)).reshape(-1, 2, 3)
            warps = warps - warps[..., :2] @ update
    return warps, projections[:, 0, 0]


def _standardize_rows(values: ndarray) -> tuple[ndarray, ndarray]:
    """Return the centered rows divided by their regularized norms, and those norms."""
    values = values - values.mean(1, keepdims=True)
    norms = np.sqrt(np.einsum("ij,ij->i", values, values))[:, None] + 1e-2
    return values / norms, norms


def _sample_bilinear(thumbnails: ndarray, coordinates: ndarray) -> ndarray:
    """Interpolate values [count, point_count] at coordinates [count or 1, 2, point_count]."""
    side = thumbnails.shape[1]
    positions = (coordinates * (side / 2) + (side - 1) / 2).clip(0, side - 1.001)
    floors = np.floor(positions)
    x_fraction, y_fraction = (positions - floors).swapaxes(0, 1)
    image_offsets = np.arange(len(thumbnails))[:, None] * side**2
    indices = (floors[:, 1] * side + floors[:, 0]).astype(np.intp) + image_offsets
    pixels = thumbnails.reshape(-1)
    top_left, top_right, bottom_left, bottom_right = (
        pixels[offset:].take(indices) for offset in (0, 1, side, side + 1)
    )
    top = top_left + x_fraction * (top_right - top_left)
    return top + y_fraction * (bottom_left + x_fraction * (bottom_right - bottom_left) - top)
