"""Decoding, resizing and scaling of inputs, identical in training and prediction."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray
from PIL import Image

from nbrf_jax.data.dataset import Dataset, Split
from nbrf_jax.data.image_directory.image_datasets import read_image_table
from nbrf_jax.data.image_directory.label_tables import ColumnOptions
from nbrf_jax.data.images import flatten_image, read_images, resize_image
from nbrf_jax.data.inputs import (
    MAX_CHANNEL_COUNT,
    compute_finite_range,
    convert_inputs,
    infer_pixel_scale,
    normalize_pixels,
    to_channels_last,
    to_numeric_array,
    to_uint8,
)
from nbrf_jax.data.messages import format_names
from nbrf_jax.data.splits import compute_fingerprints
from nbrf_jax.data.storage import allocate_array, iterate_chunks, map_rows
from nbrf_jax.data.tabular.columns import find_column_indices
from nbrf_jax.data.tabular.tables import TABLE_SUFFIXES, read_table_inputs
from nbrf_jax.data.tabular.values import reshape_to_images
from nbrf_jax.errors import InputError, add_error_context

MAX_REPORTED_ERRORS = 5
# Integer training images with a lower maximum, such as binary masks, are not on the 0-255 scale.
MIN_TRAINING_PIXEL_PEAK = 64
# The largest accepted magnitude of non-pixel images, as a multiple of the training maximum.
MAX_RANGE_RATIO = 16


@dataclass(frozen=True)
class Preprocessing:
    """The input format of a model. Calling it converts examples to that format.

    Attributes:
        shape: (height, width, channels), or (features,).
        scale: The divisor of the inputs, or None for pixels: bytes, or floats up to 1 or 255.
        allow_resize: Whether arrays of another size are resized. Image files always are.
        columns: The feature names, if the training table had a header.
        use_draft_decoding: Whether files are downscaled during decoding, which is faster and
            gives slightly different pixels.
    """

    shape: tuple[int, ...]
    scale: float | None = None
    allow_resize: bool = False
    columns: tuple[str, ...] | None = None
    use_draft_decoding: bool = False

    @property
    def accepts_images(self) -> bool:
        """Whether the inputs are greyscale or RGB pixels, so that image files can be decoded."""
        return self.scale is None and self.shape[-1] in (1, 3)

    @classmethod
    def infer(cls, values: Any) -> "Preprocessing":
        """Infer the input format from training data.

        Args:
            values: Images [count, height, width(, channels)], or features [count, features].
        """
        array, columns = convert_inputs(values, allow_resize=False)
        if array.ndim not in (2, 3, 4) or not array.size:
            raise InputError(
                "expected images [count, height, width(, channels)] or features "
                f"[count, features], got shape {array.shape}"
            )
        shape = (*array.shape[1:], 1) if array.ndim == 3 else array.shape[1:]
        if len(shape) == 3 and shape[0] <= MAX_CHANNEL_COUNT < shape[2]:
            shape = (*shape[1:], shape[0])
        minimum, maximum = compute_finite_range(array)
        pixel_scale = infer_pixel_scale(array.dtype, minimum, maximum) if len(shape) == 3 else None
        is_pixels = pixel_scale == 1 or (pixel_scale and maximum >= MIN_TRAINING_PIXEL_PEAK)
        return cls(shape, None if is_pixels else max(-minimum, maximum) or 1.0, columns=columns)

    def __call__(self, values: Any) -> ndarray:
        """Preprocess examples.

        Args:
            values: Anything that `select_inputs` accepts.

        Returns:
            Inputs [count, *shape]: uint8 for byte pixels, and otherwise float32 of order 1.
        """
        array = self.select_inputs(values)
        if array.dtype == object:
            return self._decode_images(array)
        array = self._scale_values(self._arrange_axes(array))
        return array if array.shape[1:] == self.shape else map_rows(self._resize_images, array)

    def select_inputs(self, values: Any) -> ndarray:
        """Collect examples into one array, without decoding or scaling them.

        Args:
            values: The path of a table, or anything that `convert_inputs` accepts.

        Returns:
            Numbers [count, ...] with the features in the model's order, or an object array [count]
            of paths and Pillow images.
        """
        if isinstance(values, str | PathLike) and Path(values).suffix.lower() in TABLE_SUFFIXES:
            with add_error_context(values):
                return self._read_table(Path(values).expanduser())
        array = convert_inputs(values, self.columns, self.allow_resize).values
        if array.shape == (0,):
            return np.zeros((0, *self.shape), np.uint8 if self.scale is None else np.float32)
        if array.dtype == object and not self.accepts_images and isinstance(array[0], Image.Image):
            return to_numeric_array(array.tolist())  # the model was trained on raw image values
        return array

    def align_dataset(self, dataset: Dataset) -> Dataset:
        """Reorder and reshape the columns of a tabular `dataset` to match the model's inputs."""
        if not dataset.is_tabular:
            return dataset
        names, order = dataset.feature_names, None
        if self.columns and names and names != self.columns:
            names, order = self.columns, find_column_indices(self.columns, names)

        def align_split(split: Split | None) -> Split | None:
            if split is None:
                return None
            if order is None:
                return split._replace(inputs=self._reshape_table_rows(split.inputs))
            return split._replace(inputs=map_rows(lambda rows: rows[:, order], split.inputs))

        train, test = align_split(dataset.train), align_split(dataset.test)
        return replace(dataset, train=train, test=test, feature_names=names)

    def validate_batch(self, array: ndarray) -> ndarray:
        """Validate a numeric `array`, and return a batch [count, ...] that is safe to slice."""
        batch = self._arrange_axes(array)
        scaled = self._scale_values(batch)
        # Pixel scaling is idempotent, and a dark unscaled slice could be rejected in isolation.
        return scaled if self.scale is None else batch

    def invert_pixels(self, inputs: ndarray) -> ndarray:
        """Return the negatives of preprocessed `inputs` [count, *shape]."""
        if self.scale is not None:
            raise InputError("only pixels can be inverted, and this model's inputs are not pixels")
        return (255 if inputs.dtype == np.uint8 else 1) - inputs

    def compute_fingerprints(self, values: Any) -> ndarray:
        """Hash each example of `values` to uint64 [count]. Byte and float pixels hash equally."""
        return map_rows(lambda rows: compute_fingerprints(self._quantize(rows)), self(values))

    def check_accepts_images(self) -> None:
        """Raise `InputError` unless the model accepts image files."""
        if not self.accepts_images:
            raise InputError(f"this model reads arrays of shape {self.shape}, not image files")

    def _read_table(self, path: Path) -> ndarray:
        if self.accepts_images and (dataset := read_image_table(path, False, ColumnOptions())):
            return dataset.merge_splits().inputs
        return self._reshape_table_rows(read_table_inputs(path, self.columns))

    def _reshape_table_rows(self, rows: ndarray) -> ndarray:
        """Override the table reader's choice between images and features with the model's shape."""
        if rows[0].size != np.prod(self.shape) or (rows.ndim == 3 and len(self.shape) == 3):
            return rows
        if len(self.shape) == 1:
            return rows.reshape(len(rows), -1).astype(np.float32, copy=False)
        return reshape_to_images(rows) if self.shape[1:] == (self.shape[0], 1) else rows

    def _decode_images(self, paths: ndarray) -> ndarray:
        self.check_accepts_images()
        images = allocate_array((len(paths), *self.shape), np.uint8)
        errors: list[InputError] = []
        for chunk in iterate_chunks(len(paths), images[:1].nbytes):
            images[chunk], error_by_index = read_images(
                list(paths[chunk]), self.shape, self.use_draft_decoding
            )
            errors += error_by_index.values()
        if errors:
            omitted_count = len(errors) - MAX_REPORTED_ERRORS
            suffix = f"; and {omitted_count} more" if omitted_count > 0 else ""
            raise InputError(". ".join(map(str, errors[:MAX_REPORTED_ERRORS])) + suffix)
        return images

    def _resize_images(self, array: ndarray) -> ndarray:
        """Resize pixels [count, height, width, channels] to uint8 [count, *shape]."""
        images = self._quantize(array[..., 0] if array.shape[-1] == 1 else array)
        resized = [resize_image(flatten_image(Image.fromarray(x)), self.shape) for x in images]
        return np.array(resized, np.uint8).reshape(-1, *self.shape)

    def _quantize(self, inputs: ndarray) -> ndarray:
        return to_uint8(inputs) if self.scale is None else inputs

    def _scale_values(self, array: ndarray) -> ndarray:
        if (scale := self.scale) is None:
            return normalize_pixels(array)
        if not array.size:
            return array
        minimum, maximum = compute_finite_range(array)
        if len(self.shape) == 3 and max(-minimum, maximum) > MAX_RANGE_RATIO * scale:
            raise InputError(
                f"values range from {minimum:g} to {maximum:g}, but the largest magnitude in "
                f"training was {scale:g}; scale them like the training images"
            )
        if scale == 1 and array.dtype == np.float32:
            return array
        return map_rows(lambda rows: (rows / scale).astype(np.float32), array)

    def _arrange_axes(self, array: ndarray) -> ndarray:
        """Add any missing batch or channel axis, and move the channel axis last."""
        for batch in (array, array[None]):
            if batch.shape[1:] == self.shape:
                return batch
            if len(self.shape) == 3 and (*batch.shape[1:], 1) == self.shape:
                return batch[..., None]
            if len(self.shape) == 3 and batch.shape[1:] == (self.shape[2], *self.shape[:2]):
                return np.moveaxis(batch, 1, 3)
        if self.allow_resize:
            return to_channels_last(array, self.shape[2])
        if len(self.shape) == 1:
            names = f" ({format_names(self.columns)})" if self.columns else ""
            raise InputError(
                f"this model takes rows of {self.shape[0]} features{names}, got shape "
                f"{array.shape}; pass the columns that it was trained on"
            )
        raise InputError(
            f"this model takes arrays [count, {', '.join(map(str, self.shape))}], got shape "
            f"{array.shape}; resize them to match"
        )
