"""The frozen first stage of a model, which maps raw examples to the inputs of its network."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from numpy import ndarray

from nbrf_jax.data import duplicates
from nbrf_jax.data.images import read_images
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.data.storage import take_rows
from nbrf_jax.encoders.base import DuplicateSignatures, Encoder, IdentityEncoder, ProgressCallback
from nbrf_jax.encoders.pretrained import load_encoder
from nbrf_jax.errors import InputError
from nbrf_jax.model.plan import Plan

RawBatch = tuple[list[str], ndarray, list[InputError]]  # names, raw values and read errors


class EncodedExamples(NamedTuple):
    """Examples that a `FeatureExtractor` has read."""

    source: ndarray  # [total], the raw arrays or paths
    rows: ndarray  # [count], each example's index in `source`
    inputs: ndarray  # [count, *input_shape]
    fingerprints: ndarray  # [count], a hash of each example's preprocessed values
    thumbnails: ndarray | None = None  # [count, size], if `inputs` no longer holds the pixels

    def take(self, indices: ndarray) -> "EncodedExamples":
        """Select the examples at `indices`, in that order."""
        if np.array_equal(indices, np.arange(len(self.rows))):
            return self
        return EncodedExamples(
            self.source,
            self.rows[indices],
            take_rows(self.inputs, indices),
            self.fingerprints[indices],
            None if self.thumbnails is None else self.thumbnails[indices],
        )

    def get_raw_values(self, indices: ndarray | slice) -> ndarray:
        """Return the raw arrays or paths of the examples at `indices`."""
        return self.source[self.rows[indices]]


class EncodedBatch(NamedTuple):
    """A batch of a stream. Unreadable files appear only in `errors`."""

    names: list[str]
    images: ndarray  # [len(names), *shape], preprocessed
    inputs: ndarray  # [len(names), *input_shape]
    errors: list[InputError]


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    """Decoding and scaling, followed by an encoder. It has no trainable parameters."""

    preprocessing: Preprocessing
    encoder: Encoder = field(default_factory=IdentityEncoder)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one network input."""
        return self.encoder.get_output_shape(self.preprocessing.shape)

    @property
    def batch_size(self) -> int:
        """Throughput is highest for multiples of this many examples."""
        return self.encoder.batch_size

    def distribute(self, devices: Sequence[Any]) -> "FeatureExtractor":
        """Return an extractor whose encoder divides its batches among `devices`."""
        return replace(self, encoder=self.encoder.distribute(devices))

    def __call__(self, values: Any, invert: bool = False) -> ndarray:
        """Return network inputs [count, *input_shape], without the feature cache.

        Args:
            values: anything that `Model.predict` accepts.
            invert: whether to negate the images.
        """
        return self.encoder.extract(self.preprocessing, values, invert)

    def extract_cached(self, values: Any) -> ndarray:
        """Return network inputs [count, *input_shape] for `values`, through the feature cache."""
        return self.encoder.extract_cached(self.preprocessing, values)

    def apply(self, values: Array) -> Array:
        """Map unscaled `values` [rows, *shape] to network inputs, traceably, for export."""
        if self.preprocessing.scale is not None:
            values /= self.preprocessing.scale
        return self.encoder.apply(values)

    def read(self, values: ndarray, on_progress: ProgressCallback | None = None) -> EncodedExamples:
        """Encode and fingerprint training or test examples, through the feature cache.

        Args:
            values: arrays [count, ...] or paths [count].
            on_progress: receives the completed count and the total count.
        """
        encoding = self.encoder.read(self.preprocessing, values, on_progress)
        return EncodedExamples(values, np.arange(len(values)), *encoding)

    def get_duplicate_signatures(self, examples: EncodedExamples) -> DuplicateSignatures:
        """Return the thumbnails and features of `examples` that duplicate detection compares."""
        return self.encoder.get_duplicate_signatures(
            self.preprocessing, examples.inputs, examples.thumbnails
        )

    def stream(self, batches: Iterable[RawBatch], invert: bool = False) -> Iterator[EncodedBatch]:
        """Encode each of `batches` while prefetching the next ones, negated if `invert`."""

        def split_batches() -> Iterator[tuple[int, RawBatch]]:
            for index, (names, values, errors) in enumerate(batches):
                for chunk in self.encoder.split_batches(len(names)):
                    yield index, (names[chunk], values[chunk], [] if chunk.start else errors)

        def encode_chunk(item: tuple[int, RawBatch]) -> tuple[int, EncodedBatch]:
            return item[0], self._encode_readable(*item[1], invert)

        results = self.encoder.map_batches(encode_chunk, split_batches())
        for _, group in itertools.groupby(results, lambda item: item[0]):
            names, images, inputs, errors = zip(*(chunk for _, chunk in group), strict=True)
            arrays = np.concatenate(images), np.concatenate(inputs)
            yield EncodedBatch([*itertools.chain(*names)], *arrays, [*itertools.chain(*errors)])

    def _encode_readable(
        self, names: list[str], values: ndarray, errors: list[InputError], invert: bool
    ) -> EncodedBatch:
        preprocessing = self.preprocessing
        if values.dtype == object:
            images, failures = read_images(
                list(values), preprocessing.shape, preprocessing.use_draft_decoding
            )
            readable = [index for index in range(len(names)) if index not in failures]
            names, images = [names[index] for index in readable], images[readable]
            errors = [*errors, *failures.values()]
        else:
            images = preprocessing(values)
        images = preprocessing.invert_pixels(images) if invert else images
        return EncodedBatch(names, images, self.encoder.encode(images), errors)


def create_encoder(
    plan: Plan, stored: dict[str, Any] | None = None, weights_directory: str | None = None
) -> Encoder:
    """Create the encoder that `plan` specifies.

    Args:
        plan: selects the encoder and its image size.
        stored: the result of `Encoder.to_stored`, to restore a saved model's encoder exactly.
        weights_directory: replaces the stored source of the weights.
    """
    if (spec := plan.backbone.pretrained) is None:
        return IdentityEncoder()
    image_size = plan.preprocessing.shape[0]
    if stored is None:
        encoder = load_encoder(spec, plan.settings.weights, image_size=image_size)
    else:
        source = weights_directory or stored["source"]
        encoder = load_encoder(spec, source, stored["sha256"], image_size, tuple(stored["views"]))
        encoder = replace(encoder, head_count=stored["heads"] or encoder.head_count)
    return replace(encoder, class_token_only=not plan.variant.solver.reads_all_views)


def find_duplicate_groups(
    plan: Plan, stage: FeatureExtractor, examples: EncodedExamples
) -> ndarray:
    """Return a group ID [count] for `examples`, shared by duplicates if `plan` groups them."""
    if not plan.settings.group_copies:
        return np.arange(len(examples.rows))
    return duplicates.find_groups(*stage.get_duplicate_signatures(examples))
