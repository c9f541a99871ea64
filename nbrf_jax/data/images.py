"""Decoding of image files and Pillow images to upright, 8-bit, opaque sRGB or grayscale pixels.

Stored models contain hashes of the decoded bytes, so the output of this module must not change.
"""

import functools
import io
import os
import re
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from nbrf_jax.data import image_formats
from nbrf_jax.errors import InputError

ImageSource = str | os.PathLike[str] | Image.Image

MAX_PIXEL_COUNT = 160_000_000
# Below this size, decoding time is mostly spent in Python, and threads only add contention.
MIN_THREADED_PIXEL_COUNT = 128 * 128
MAX_DECODER_COUNT = 32  # the GIL limits the throughput of more threads

# Sensors with 10, 12 or 14 bits write 16-bit files without declaring their bit depth.
WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)
# A high-bit-depth image that would span fewer of the 256 output levels is contrast-stretched.
MIN_LEVEL_COUNT = 100
MIN_LEVEL_COUNT_8_BIT = 32  # the same limit for 8-bit values stored in a wider type
HOT_PIXEL_FRACTION = 1e-4
# A transparent image is composited onto black if this fraction of it has at least this level.
MIN_LIGHT_FRACTION, MIN_LIGHT_LEVEL = 0.8, 200

# The transposition that undoes each EXIF orientation. Orientations 5 to 8 swap width and height.
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The same Pillow image may occur twice in a batch, and its file object has a single offset.
_PILLOW_IMAGE_LOCK = threading.Lock()


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def open_image(
    source: ImageSource, target_side: int | None = None, use_draft_decoding: bool = False
) -> Image.Image:
    """Decode one image to a new, upright Pillow image in mode L or RGB.

    Args:
        source: A file path, or a Pillow image, which is not modified.
        target_side: If set, a JPEG may be downscaled to at least twice this side length.
        use_draft_decoding: Whether it may be downscaled to `target_side` itself.

    Raises:
        InputError: If the image cannot be decoded. The message starts with its file name.

    >>> open_image(Image.new("CMYK", (4, 3))).getpixel((0, 0))
    (255, 255, 255)
    """
    min_side = target_side if use_draft_decoding or not target_side else 2 * target_side
    return _decode_image(source, min_side)


def read_images(
    sources: Sequence[ImageSource], shape: tuple[int, ...], use_draft_decoding: bool = False
) -> tuple[ndarray, dict[int, InputError]]:
    """Decode a batch of images and resize each to `shape`.

    Args:
        sources: File paths or Pillow images.
        shape: (height, width, channels), with 1 or 3 channels.
        use_draft_decoding: Whether to downscale before color conversion and rotation. This is
            faster and changes the pixels slightly, so a model must always use the same value.

    Returns:
        The uint8 images [count, *shape], and the errors by index. Failed images are all zeros.
    """
    images, errors = np.zeros((len(sources), *shape), np.uint8), {}
    side = max(shape[:2])
    min_side, size = (side, (shape[1], shape[0])) if use_draft_decoding else (2 * side, None)

    def read_image(index: int) -> int:
        """Fill `images[index]`, and return the decoded pixel count."""
        try:
            image = _decode_image(sources[index], min_side, size)
        except InputError as error:
            errors[index] = error.with_traceback(None)
            return 0
        images[index] = resize_image(image, shape)
        return image.width * image.height

    indices = range(len(sources))
    use_threads = len(sources) > 1
    if use_threads and not use_draft_decoding and shape[0] * shape[1] < MIN_THREADED_PIXEL_COUNT:
        use_threads, indices = read_image(0) >= MIN_THREADED_PIXEL_COUNT, indices[1:]
    list((_get_decoder_pool(os.getpid()).map if use_threads else map)(read_image, indices))
    return images, dict(sorted(errors.items()))


def resize_image(image: Image.Image, shape: tuple[int, ...]) -> ndarray:
    """Resize an image without cropping it or preserving its aspect ratio.

    Args:
        image: An image in mode L or RGB.
        shape: (height, width, channels), with 1 or 3 channels.

    Returns:
        A uint8 array of that shape.
    """
    height, width, channel_count = shape
    mode = "L" if channel_count == 1 else "RGB"
    if image.mode not in ("L", mode):  # grayscale is faster to resize before conversion to RGB
        image = image.convert(mode)
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(shape)


def flatten_image(image: Image.Image) -> Image.Image:
    """Convert `image` from any mode to L or RGB, compositing transparent pixels onto a background.

    The background is white, or black if the opaque content is mostly light.
    """
    if _is_high_bit_depth(image):
        values = np.asarray(image)
        is_opaque = values != image.info.get("transparency", np.nan)
        gray = Image.fromarray(quantize_to_uint8(values, is_opaque))
        if is_opaque.all():
            return gray
        gray.putalpha(Image.fromarray(is_opaque))
        return flatten_image(gray).convert("L")
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        background = Image.new("RGBA", image.size, _choose_background_color(image))
        image = Image.alpha_composite(background, image)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def quantize_to_uint8(values: ndarray, is_opaque: ndarray | bool = True) -> ndarray:
    """Scale the values of one high-bit-depth image to 8 bits.

    The white level is the smallest of 1 (for floats) and `WHITE_LEVELS` that bounds the values.
    If none does, or too little contrast would remain, the values are min-max scaled instead.

    Args:
        values: Integers or floats of any shape.
        is_opaque: A mask, broadcastable to `values`, of the values that determine the scale.

    Returns:
        A uint8 array of the same shape.

    >>> quantize_to_uint8(np.array([0, 2048, 4095])).tolist()
    [0, 128, 255]
    >>> quantize_to_uint8(np.array([-40, 0, 60])).tolist()
    [0, 102, 255]
    """
    valid_values = values[np.isfinite(values) & is_opaque]
    if not valid_values.size:
        return np.zeros(values.shape, np.uint8)
    low, high = float(valid_values.min()), float(valid_values.max())
    robust_high = float(np.quantile(valid_values, 1 - HOT_PIXEL_FRACTION, method="higher"))
    if robust_high > low:
        high = robust_high
    white_levels = (1, *WHITE_LEVELS) if values.dtype.kind == "f" else WHITE_LEVELS
    white_level = next((level for level in white_levels if high <= level), high)
    # Conversion from 8 to 16 bits repeats each byte, which multiplies the value by 257.
    if is_upconverted := white_level > 255 and high <= 65535 and not (valid_values % 257).any():
        white_level = 65535
    is_8_bit = is_upconverted or white_level <= 255
    min_level_count = MIN_LEVEL_COUNT_8_BIT if is_8_bit else MIN_LEVEL_COUNT
    if high > low and (low < 0 or 255 * (high - low) < min_level_count * white_level):
        values, white_level = values.astype(np.float64) - low, high - low
    scaled = np.nan_to_num(values).clip(0, white_level) * (255 / white_level)
    return np.rint(scaled).astype(np.uint8)


@functools.cache
def _get_decoder_pool(process_id: int) -> ThreadPoolExecutor:
    """Return one pool per process, so that concurrent batches finish in order."""
    return ThreadPoolExecutor(min(count_cores(), MAX_DECODER_COUNT), "decoder")


def _decode_image(
    source: ImageSource, min_side: int | None, size: tuple[int, int] | None = None
) -> Image.Image:
    """Decode with sides of at least `min_side`, and resize to (width, height) if `size` is set."""
    try:
        image, orientation = load_image(source, min_side)
        supports_profile = image.mode in ("RGB", "CMYK") and not image.has_transparency_data
        icc_profile = image.info.get("icc_profile") if supports_profile else None
        if not icc_profile:
            image = flatten_image(image)
        if size:
            size = size[::-1] if orientation >= 5 else size
            image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
        if icc_profile:
            transform = _build_srgb_transform(icc_profile, image.mode)
            image = transform.apply(image) if transform else image.convert("RGB")
        if orientation in _ORIENTATION_TRANSPOSES:
            image = image.transpose(_ORIENTATION_TRANSPOSES[orientation])
        image.info = {}  # the orientation and the ICC profile must not be applied again
        return image
    except InputError as error:
        reason = str(error)
    except Image.DecompressionBombError:
        reason = f"is over the limit of {MAX_PIXEL_COUNT:,} pixels; downscale it"
    except UnidentifiedImageError:
        reason = "is not a readable image; save it as JPEG or PNG, or remove it"
    except Exception as error:  # Pillow's decoders raise arbitrary exceptions on corrupt files
        reason = f"cannot be read ({str(error) or type(error).__name__}); replace or remove it"
    if isinstance(source, Image.Image):
        source = getattr(source, "filename", "") or "a Pillow image"
    raise InputError(f"{source} {reason}")


def load_image(source: ImageSource, min_side: int | None) -> tuple[Image.Image, int]:
    """Load an image's pixels, without applying its orientation or ICC profile.

    Args:
        source: A file path, or a Pillow image, which is not modified.
        min_side: If set, a JPEG may be downscaled to at least this side length.

    Returns:
        A new image, and its EXIF orientation from 1 to 8.
    """
    file: Path | bytes
    if isinstance(source, Image.Image):
        with _PILLOW_IMAGE_LOCK:
            if not (file := _read_encoded_content(source)):
                _check_image_size(source)
                return _copy_pixels(source), _get_orientation(source)
    else:
        file = Path(source)
    try:
        return _load_image_file(file, min_side)
    except ValueError as error:
        if not image_formats.is_text_limit_error(error):
            raise
        content = file if isinstance(file, bytes) else file.read_bytes()
        return _load_image_file(image_formats.strip_long_text_chunks(content), min_side)


def _load_image_file(file: Path | bytes, min_side: int | None) -> tuple[Image.Image, int]:
    with image_formats.open_image_file(file) as image:
        _check_image_size(image)
        if isinstance(file, Path):
            image_formats.check_single_page(image)
        if min_side:
            image.draft(None, (min_side, min_side))
        is_16_bit_color = bool(image.tile and _swap_byte_order(image.tile[0].args))
        if is_16_bit_color and "transparency" in image.info:
            # Pillow reduces the pixels to 8 bits, but not the transparent color.
            image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])
        loaded_image = _copy_pixels(image)
        if is_16_bit_color and "transparency" not in image.info:
            loaded_image = _restore_low_bytes(loaded_image, file)
        return loaded_image, _get_orientation(image)


def _read_encoded_content(image: Image.Image) -> bytes:
    """Return the file content of a lazily opened image, or b"". Decoding discards header data."""
    if not (
        isinstance(image, ImageFile.ImageFile)
        and image.format in ("JPEG", "MPO", "PNG", "TIFF")
        and image.tile
        and image.fp
        and image.tell() == 0
    ):
        return b""
    offset = image.fp.tell()
    image.fp.seek(0)
    content = image.fp.read()
    image.fp.seek(offset)
    return content


def _check_image_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXEL_COUNT:
        raise Image.DecompressionBombError
    if 0 in image.size:
        raise ValueError(f"width and height must be at least 1, got {image.size}")


def _get_orientation(image: Image.Image) -> int:
    """Read only this tag: `ImageOps.exif_transpose` rewrites all tags and fails on invalid ones."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation and orientation in range(1, 9) else 1
    except Exception:
        return 1


def _is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether the mode has over 8 bits per channel. All such modes are grayscale."""
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def _copy_pixels(image: Image.Image) -> Image.Image:
    """Copy an image, inverting a WhiteIsZero TIFF, which Pillow does only for up to 8 bits."""
    copy, tags = image.copy(), getattr(image, "tag_v2", {})
    if _is_high_bit_depth(copy) and tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        return ImageOps.invert(flatten_image(copy))
    return copy


def _restore_low_bytes(image: Image.Image, file: Path | bytes) -> Image.Image:
    """Rescale 16-bit color: Pillow keeps only the high bytes, so 12-bit data is nearly black."""
    pixels = np.array(image)
    high_bytes = pixels[..., :3]
    if np.ptp(high_bytes) >= MIN_LEVEL_COUNT:
        return image
    with image_formats.open_image_file(file) as swapped:
        swapped.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in swapped.tile]
        low_bytes = np.asarray(swapped)[..., :3]
    pixels[..., :3] = quantize_to_uint8(high_bytes.astype(np.uint16) << 8 | low_bytes)
    restored = Image.fromarray(pixels)
    restored.info = image.info
    return restored


def _swap_byte_order(decoder_args: Any) -> Any:
    """Return a tile's decoder arguments with the opposite byte order; None unless 16-bit color."""
    raw_mode = decoder_args[0] if isinstance(decoder_args, tuple) and decoder_args else decoder_args
    if not (match := re.fullmatch("(RGB[AX]?;16)([BLN])", str(raw_mode))):
        return None
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    swapped_mode = match[1] + ("L" if is_big_endian else "B")
    return (swapped_mode, *decoder_args[1:]) if isinstance(decoder_args, tuple) else swapped_mode


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> Any:
    """Return a cached transform to sRGB, since building one costs more than applying it."""
    from PIL import ImageCms

    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        return ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ImageCms.PyCMSError):
        return None  # like image viewers, ignore a profile that is corrupt or for another mode


def _choose_background_color(image: Image.Image) -> str:
    """Return the background color that contrasts with the content of an RGBA image."""
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() == 255:
        return "white"
    total_alpha = int(alpha.sum(dtype=np.int64))
    dark_alpha = int(alpha[np.asarray(image.convert("L")) < MIN_LIGHT_LEVEL].sum(dtype=np.int64))
    # A white document with transparent corners has more dark area than transparent area.
    max_dark_alpha = min((1 - MIN_LIGHT_FRACTION) * total_alpha, 255 * alpha.size - total_alpha)
    return "black" if dark_alpha < max_dark_alpha else "white"
