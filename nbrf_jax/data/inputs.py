"""Conversion of user inputs to arrays, and inference of their axis order and pixel scale."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike
from PIL import Image

from nbrf_jax.data.image_directory.listing import find_images
from nbrf_jax.data.image_formats import IMAGE_SUFFIXES
from nbrf_jax.data.messages import format_names
from nbrf_jax.data.storage import map_rows
from nbrf_jax.data.tabular.columns import deduplicate_names, find_column_indices
from nbrf_jax.errors import InputError

MAX_CHANNEL_COUNT = 4
# Resampling can overshoot the pixel range by this fraction.
PIXEL_RANGE_TOLERANCE = 0.25
# Floats are on the 0-255 scale if their maximum reaches this value.
MIN_BYTE_SCALE_PEAK = 16


class Inputs(NamedTuple):
    """Examples before decoding and scaling."""

    values: ndarray  # numbers [count, ...], or objects [count]: paths and Pillow images
    columns: tuple[str, ...] | None = None  # the feature names, if a DataFrame provided them


def convert_inputs(
    values: Any, columns: Sequence[str] | None = None, allow_resize: bool = True
) -> Inputs:
    """Convert examples in any supported container to one array.

    Args:
        values: An array; a path, a directory or a Pillow image; any iterable of these; or a pandas
            Series or DataFrame of paths or features.
        columns: The features to select from a DataFrame, by name and in this order.
        allow_resize: Whether arrays may differ in size. They are then converted to Pillow images.

    >>> convert_inputs(f"{name}.png" for name in "ab").values
    array(['a.png', 'b.png'], dtype=object)
    """
    # `values` can be a pandas object only if the caller has imported pandas.
    if pandas := sys.modules.get("pandas"):
        if isinstance(values, pandas.Series) and columns and values.index.isin(columns).any():
            values = values.to_frame().T  # one row of a DataFrame
        if isinstance(values, pandas.DataFrame):
            return _convert_frame(values, columns)
    if isinstance(values, Mapping):
        raise InputError("expected examples, got a mapping; pass its values, or a DataFrame")
    if _is_image_or_path(values):
        values = [values]
    if hasattr(values, "__array__") or not isinstance(values, Iterable):
        array = np.asarray(values)
        if array.dtype.kind not in "OUT" or not array.ndim:
            return Inputs(to_numeric_array(array))
        values = array.tolist()
    items = list(values)
    is_image = list(map(_is_image_or_path, items))
    if all(is_image):
        return Inputs(_to_object_array(_expand_directories(items)))
    if any(is_image):
        index = is_image.index(not is_image[0])
        raise InputError(
            f"examples 0 and {index} have incompatible types, {type(items[0]).__name__} and "
            f"{type(items[index]).__name__}; pass only images or paths, or only arrays"
        )
    shapes = {getattr(item, "shape", ()) for item in items}
    if allow_resize and len(shapes) > 1 and all(len(shape) in (2, 3) for shape in shapes):
        return Inputs(_to_object_array(map(_to_pillow_image, items)))
    return Inputs(to_numeric_array(items))


def to_numeric_array(values: ArrayLike) -> ndarray:
    """Convert `values` to a boolean, integer or float array. 16-bit floats become float32."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError("the examples differ in size; resize them to one shape") from error
    if array.dtype.name in ("float16", "bfloat16"):
        return map_rows(lambda rows: rows.astype(np.float32), np.atleast_1d(array))
    if array.dtype.kind not in "biuf":
        raise InputError(f"expected an array of numbers, got dtype {array.dtype}")
    return array


def to_channels_last(array: ndarray, channel_count: int) -> ndarray:
    """Infer the axis order of images of any size.

    Args:
        array: One image or a batch, with the channel axis first, last or absent.
        channel_count: The model's channel count. If it is 3, [3, height, width] is ambiguous.

    Returns:
        Images [count, height, width, channels].
    """
    first, last = (array.shape[axis] if array.ndim > 2 else 0 for axis in (-3, -1))
    if array.ndim in (3, 4) and last in (1, 3, 4) and first > MAX_CHANNEL_COUNT:
        return array.reshape(-1, *array.shape[-3:])
    if array.ndim == 4 and first in (1, 3, 4) and last > MAX_CHANNEL_COUNT:
        return np.moveaxis(array, 1, 3)
    if array.ndim == 3 and last > MAX_CHANNEL_COUNT and not first == channel_count == 3:
        return array[..., None]
    raise InputError(
        f"the layout of shape {array.shape} is ambiguous; pass [count, height, width, channels]"
    )


def normalize_pixels(images: ndarray) -> ndarray:
    """Convert `images` [count, ...] to uint8 if they are integers, else to float32 in [0, 1].

    The scale of float images is inferred per image, so that results do not depend on the batch.
    """
    if images.dtype == np.uint8 or not images.size:
        return images
    minimum, maximum = compute_finite_range(images)
    if (pixel_scale := infer_pixel_scale(images.dtype, minimum, maximum)) is None:
        raise InputError(
            "pixels must be bytes, or floats from 0 to 1 with no other normalisation, got values "
            f"from {minimum:g} to {maximum:g}"
        )
    if images.dtype.kind in "iu":
        return map_rows(lambda rows: rows.astype(np.uint8), images)
    if pixel_scale == 1 and images.dtype == np.float32:
        return images

    def scale_rows(rows: ndarray) -> ndarray:
        peaks = rows.max(tuple(range(1, rows.ndim)), keepdims=True)
        return np.where(peaks <= 1 + PIXEL_RANGE_TOLERANCE, rows, rows / 255).astype(np.float32)

    return map_rows(scale_rows, images)


def to_uint8(pixels: ndarray) -> ndarray:
    """Quantise `pixels`, a result of `normalize_pixels`, to uint8 of the same shape."""
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)


def compute_finite_range(array: ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of `array` [count, ...], which must be finite."""
    minimum, maximum = float(array.min()), float(array.max())
    if not np.isfinite([minimum, maximum]).all():
        indices = np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(1))
        raise InputError(
            f"NaN or infinity in {len(indices)} of {len(array)} examples, first at index "
            f"{indices[0]}; remove or impute them"
        )
    return minimum, maximum


def infer_pixel_scale(dtype: np.dtype, minimum: float, maximum: float) -> int | None:
    """Return the value of white (1 or 255), or None if `minimum` to `maximum` is no pixel range."""
    if dtype.kind in "iu":
        return 255 if minimum >= 0 and maximum <= 255 else None
    scale = 255 if maximum >= MIN_BYTE_SCALE_PEAK else 1
    tolerance = PIXEL_RANGE_TOLERANCE * scale
    return scale if minimum >= -tolerance and maximum <= scale + tolerance else None


def _is_image_or_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Image.Image)


def _has_image_suffix(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and Path(value).suffix.lower() in IMAGE_SUFFIXES


def _to_object_array(items: Iterable[Any]) -> ndarray:
    """Unlike `np.array`, this does not convert Pillow images to pixels."""
    return np.fromiter(items, object)


def _to_pillow_image(array: ArrayLike) -> Image.Image:
    image = to_uint8(normalize_pixels(to_channels_last(to_numeric_array(array)[None], 0)))[0]
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)


def _expand_directories(items: list[Any]) -> Iterator[Any]:
    """Replace each directory with its image files, sorted by name."""
    for item in items:
        is_image = isinstance(item, Image.Image) or _has_image_suffix(item)
        if is_image or not item or not (directory := Path(item).expanduser()).is_dir():
            yield item
        elif paths := list(find_images(directory)):
            yield from paths
        else:
            raise InputError(f"the directory {item} holds no image files")


def _convert_frame(frame: Any, columns: Sequence[str] | None) -> Inputs:
    has_names = list(frame.columns) != list(range(frame.shape[1]))
    names = deduplicate_names(map(str, frame.columns))
    if columns is not None and has_names:
        frame, names = frame.iloc[:, find_column_indices(columns, names)], list(columns)
    frame = frame.set_axis(names, axis=1).infer_objects()
    non_numeric = {
        name: frame[name].iloc[0]
        for name, dtype in frame.dtypes.items()
        if dtype.kind not in "biuf" and len(frame)
    }
    image_columns = [
        name for name, cell in non_numeric.items() if isinstance(cell, Image.Image | os.PathLike)
    ] or [name for name, cell in non_numeric.items() if _has_image_suffix(cell)]
    if len(image_columns) == 1:
        return convert_inputs(frame[image_columns[0]])
    if non_numeric:
        raise InputError(
            f"the DataFrame has non-numeric values in {format_names(non_numeric)}; pass only the "
            "feature columns, or the column of image paths"
        )
    if (has_missing := frame.isna().any()).any():
        raise InputError(
            f"column {has_missing.idxmax()!r} has NaN or missing values; remove or impute them"
        )
    values = frame.to_numpy()
    values = values if values.dtype.kind in "biuf" else frame.to_numpy(np.float64)
    return Inputs(values, tuple(names) if has_names else None)
