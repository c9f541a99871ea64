"""The encoder interface, the identity encoder, and the batched reading that encoders share."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy import ndarray

from nbrf_jax.data import duplicates
from nbrf_jax.data.images import read_images
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.data.storage import allocate_array, iterate_chunks, map_rows
from nbrf_jax.encoders.runtime import map_in_threads
from nbrf_jax.errors import InputError

ProgressCallback = Callable[[int, int], None]  # receives the completed count and the total count
# Thumbnails [count, size] and feature vectors [count, width]; either may be unavailable.
DuplicateSignatures = tuple[ndarray | None, ndarray | None]


class Encoding(NamedTuple):
    """Encoded examples, with the data that duplicate detection needs."""

    inputs: ndarray  # [count, *output_shape]
    fingerprints: ndarray  # [count], a hash of each example's preprocessed values
    thumbnails: ndarray | None = None  # [count, size], if `inputs` no longer holds the pixels


class Encoder(Protocol):
    """A frozen mapping from preprocessed examples to the inputs of a network."""

    @property
    def source(self) -> str | None:
        """The hub name or directory of the weights, if there are any."""

    @property
    def fingerprint(self) -> str:
        """A hash of the weights; empty if there are none."""

    @property
    def batch_size(self) -> int:
        """Throughput is highest for multiples of this many examples."""

    @property
    def preserves_inputs(self) -> bool:
        """Whether the outputs equal the inputs, so that pixel-space noise is a network input."""

    def get_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of one encoded example, for examples of `input_shape`."""

    def encode(self, images: ndarray) -> ndarray:
        """Encode preprocessed `images` [count, *input_shape] on the calling thread."""

    def apply(self, images: Any) -> Any:
        """Like `encode`, but traceable by JAX and in float32 on every device, for export."""

    def pool_features(self, features: ndarray) -> ndarray:
        """Reduce `features` [count, *output_shape] to what a single-view head reads."""

    def distribute(self, devices: Sequence[Any]) -> "Encoder":
        """Return an encoder that divides its batches among this host's `devices`."""

    def split_batches(self, count: int) -> list[slice]:
        """Divide `count` examples into at least one batch."""

    def map_batches[Batch, Result](
        self, function: Callable[[Batch], Result], batches: Iterable[Batch]
    ) -> Generator[Result, None, None]:
        """Compute `map(function, batches)` in enough threads to keep the devices busy."""

    def extract(self, preprocessing: Preprocessing, values: Any, invert: bool) -> ndarray:
        """Preprocess and encode raw `values` without the cache, negated if `invert`."""

    def extract_cached(self, preprocessing: Preprocessing, values: Any) -> ndarray:
        """Like `extract`, but through the feature cache if the encoder uses one."""

    def read(
        self, preprocessing: Preprocessing, values: ndarray, on_progress: ProgressCallback | None
    ) -> Encoding:
        """Like `extract_cached`, but also fingerprint `values` and report to `on_progress`."""

    def get_duplicate_signatures(
        self, preprocessing: Preprocessing, inputs: ndarray, thumbnails: ndarray | None
    ) -> DuplicateSignatures:
        """Return what duplicate detection compares, for `inputs` and `thumbnails` from `read`."""

    def to_stored(self) -> dict[str, Any] | None:
        """Return the header entry from which a model file restores this encoder."""


@dataclass(frozen=True)
class IdentityEncoder:
    """The `Encoder` of models that read pixels or precomputed features."""

    source = None
    fingerprint = ""
    batch_size = 1
    preserves_inputs = True

    def get_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def encode(self, images: Any) -> Any:
        return images

    def apply(self, images: Any) -> Any:
        return images

    def pool_features(self, features: ndarray) -> ndarray:
        return features

    def distribute(self, devices: Sequence[Any]) -> "IdentityEncoder":
        return self

    def split_batches(self, count: int) -> list[slice]:
        return [slice(0, count)]

    def map_batches[Batch, Result](
        self, function: Callable[[Batch], Result], batches: Iterable[Batch]
    ) -> Generator[Result, None, None]:
        return map_in_threads(function, batches, 1, 1)

    def extract(self, preprocessing: Preprocessing, values: Any, invert: bool) -> ndarray:
        images = preprocessing(values)
        return map_rows(preprocessing.invert_pixels, images) if invert else images

    def extract_cached(self, preprocessing: Preprocessing, values: Any) -> ndarray:
        return preprocessing(values)

    def read(
        self, preprocessing: Preprocessing, values: ndarray, on_progress: ProgressCallback | None
    ) -> Encoding:
        if values.dtype == object and preprocessing.accepts_images:
            batches = iterate_chunks(len(values), math.prod(preprocessing.shape))
            results = ([preprocessing(values[batch])] for batch in batches)
            (images,) = collect_batches(results, preprocessing, values, on_progress)
        else:
            images = preprocessing(values)
        is_pixels = preprocessing.scale is None
        return Encoding(images, preprocessing.compute_fingerprints(images if is_pixels else values))

    def get_duplicate_signatures(
        self, preprocessing: Preprocessing, inputs: ndarray, thumbnails: ndarray | None
    ) -> DuplicateSignatures:
        if preprocessing.accepts_images:
            return map_rows(duplicates.compute_signatures, inputs), None
        return None, inputs.reshape(len(inputs), -1)

    def to_stored(self) -> None:
        return None


def collect_batches(
    results: Generator[Sequence[ndarray], None, None],
    preprocessing: Preprocessing,
    values: ndarray,
    on_progress: ProgressCallback | None = None,
) -> list[ndarray]:
    """Concatenate per-batch results into arrays that are memory-mapped if they are large.

    Args:
        results: yields arrays [rows, ...] for consecutive batches of `values`. It is closed.
        preprocessing: how `values` are decoded.
        values: raw examples [count, ...].
        on_progress: called before the first batch and after every batch.

    Returns:
        One array [count, ...] for each array of a batch.

    Raises:
        InputError: one error that lists every unreadable file.
    """
    count, completed_count, outputs = len(values), 0, list[ndarray]()
    report_progress = on_progress or (lambda completed_count, total_count: None)
    with closing(results):
        try:
            report_progress(0, count)
            for arrays in results:
                outputs = outputs or [
                    allocate_array((count, *x.shape[1:]), x.dtype) for x in arrays
                ]
                for output, array in zip(outputs, arrays, strict=True):
                    output[completed_count : completed_count + len(array)] = array
                completed_count += len(arrays[0])
                report_progress(completed_count, count)
        except InputError:
            if values.dtype == object:
                remaining = values[completed_count:]
                preprocessing(remaining[list(find_unreadable(remaining, preprocessing.shape))])
            raise
    return outputs


def find_unreadable(
    images: ndarray, shape: tuple[int, ...], use_draft: bool = False
) -> dict[int, InputError]:
    """Return the decoding error of each unreadable image, by its index.

    Args:
        images: paths or Pillow images [count].
        shape: the (height, width, channels) to decode to.
        use_draft: whether to decode JPEG files at a reduced resolution.
    """
    return {
        batch.start + index: error
        for batch in iterate_chunks(len(images), math.prod(shape))
        for index, error in read_images(list(images[batch]), shape, use_draft)[1].items()
    }
