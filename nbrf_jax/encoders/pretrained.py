"""The pretrained DINOv2 encoder, and reading through the feature cache."""

import hashlib
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
import PIL
from jax import Array
from numpy import ndarray

from nbrf_jax import __version__
from nbrf_jax.batching import pad_rows
from nbrf_jax.config.registry import DINOV2_SMALL, EncoderSpec
from nbrf_jax.data import duplicates
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.device import is_cpu, use_full_precision
from nbrf_jax.encoders import runtime, vit
from nbrf_jax.encoders.base import (
    DuplicateSignatures,
    Encoding,
    IdentityEncoder,
    ProgressCallback,
    collect_batches,
)
from nbrf_jax.encoders.cache import FeatureCache
from nbrf_jax.encoders.hub import open_checkpoint
from nbrf_jax.encoders.vit import parse_view

LAST_CLASS_TOKEN = "last"  # a view name for the class token of the last block, at any depth
HASH_BYTES, FINGERPRINT_BYTES = 32, 8
SUMMARY_VERSION = 1  # part of the cache key: increment it when the thumbnail format changes

# One program for all blocks compiles more slowly, but a GPU runs it in a single dispatch.
_apply_jitted = jax.jit(vit.compute_views, static_argnums=(2, 3, 4))


@dataclass(frozen=True, eq=False)
class PretrainedEncoder:
    """The `Encoder` that maps images [count, image_size, image_size, 3] to DINOv2 features."""

    spec: EncoderSpec
    source: str
    fingerprint: str  # the SHA-256 of the weights file
    image_size: int
    head_count: int
    views: tuple[str, ...]  # the last is a class token
    weights: vit.ViTWeights = field(repr=False)
    # Whether the output is only the last class token. Every view is still computed, so that all
    # variants share one cache entry.
    class_token_only: bool = False
    # Cycles through a copy of the weights on each device. None selects the default device.
    replicas: Iterator[vit.ViTWeights] | None = field(default=None, repr=False)
    device_count: int = 1

    preserves_inputs = False

    @property
    def batch_size(self) -> int:
        return runtime.choose_batch_size(len(self.weights.position_embeddings))

    @property
    def width(self) -> int:
        return len(self.weights.norm.scale)

    @property
    def precision(self) -> str:
        return self.weights.patch_embedding.kernel.dtype.name

    @property
    def cache_key(self) -> tuple[Any, ...]:
        """Everything other than the pixels that determines an image's views."""
        network = self.fingerprint, self.image_size, self.head_count, self.views, self.precision
        return *network, jax.default_backend(), *filter(None, [self._attention])

    def get_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.width,) if self.class_token_only else (len(self.views), self.width)

    def encode(self, images: ndarray) -> ndarray:
        return self.select_views(self.compute_views(images))

    def compute_views(self, images: ndarray) -> ndarray:
        """Return all views [count, views, width] of `images`, given as uint8 or from 0 to 1."""
        batch_size = self.batch_size
        views = np.empty((len(images), len(self.views), self.width), np.float32)
        apply = vit.compute_views if is_cpu() else _apply_jitted
        for start in range(0, len(images), batch_size):
            batch = images[start : start + batch_size]
            weights = next(self.replicas) if self.replicas else self.weights
            padded = pad_rows(batch, batch_size)
            with use_full_precision():
                encoded = apply(weights, padded, self.views, self.head_count, self._attention)
            views[start : start + batch_size] = np.asarray(encoded)[: len(batch)]
        return views

    def select_views(self, views: Any) -> Any:
        """Reduce `views` [count, views, width] to the output shape."""
        return views[:, -1] if self.class_token_only else views

    def pool_features(self, features: ndarray) -> ndarray:
        return features if self.class_token_only else features[:, -1]

    def apply(self, images: Array | ndarray) -> Array:
        with use_full_precision():
            views = vit.compute_views(self._float32_weights, images, self.views, self.head_count)
        return self.select_views(views)

    def distribute(self, devices: Sequence[Any]) -> "PretrainedEncoder":
        local_devices = [x for x in devices if x.process_index == jax.process_index()]
        if not local_devices:
            return self
        replicas = itertools.cycle([jax.device_put(self.weights, x) for x in local_devices])
        return replace(self, replicas=replicas, device_count=len(local_devices))

    def split_batches(self, count: int) -> list[slice]:
        batch_size = self.batch_size
        return [slice(start, start + batch_size) for start in range(0, count or 1, batch_size)]

    def map_batches[Batch, Result](
        self, function: Callable[[Batch], Result], batches: Iterable[Batch]
    ) -> Generator[Result, None, None]:
        stream_count = runtime.choose_thread_count(self.device_count)
        prefetch_count = stream_count * (4 if self.batch_size == 1 else 2)
        return runtime.map_in_threads(function, batches, stream_count, prefetch_count)

    def extract(self, preprocessing: Preprocessing, values: Any, invert: bool) -> ndarray:
        def encode_batch(batch: ndarray) -> list[ndarray]:
            return [self.encode(IdentityEncoder().extract(preprocessing, batch, invert))]

        return self._map_values(encode_batch, preprocessing, values)[0]

    def extract_cached(self, preprocessing: Preprocessing, values: Any) -> ndarray:
        return self.read(preprocessing, values, None).inputs

    def read(
        self, preprocessing: Preprocessing, values: ndarray, on_progress: ProgressCallback | None
    ) -> Encoding:
        with closing(FeatureCache()) as cache:
            reader = _CachedReader(preprocessing, self, cache)
            return Encoding(*self._map_values(reader.read, preprocessing, values, on_progress))

    def get_duplicate_signatures(
        self, preprocessing: Preprocessing, inputs: ndarray, thumbnails: ndarray | None
    ) -> DuplicateSignatures:
        return thumbnails, self.pool_features(inputs)

    def to_stored(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "sha256": self.fingerprint,
            "heads": self.head_count,
            "views": self.views,
        }

    def _map_values(
        self,
        function: Callable[[ndarray], Sequence[Any]],
        preprocessing: Preprocessing,
        values: Any,
        on_progress: ProgressCallback | None = None,
    ) -> list[ndarray]:
        array = preprocessing.select_inputs(values)
        # Validate the array as a whole, so that each batch can be preprocessed independently.
        array = array if array.dtype == object else preprocessing.validate_batch(array)
        results = self.map_batches(function, (array[x] for x in self.split_batches(len(array))))
        return collect_batches(results, preprocessing, array, on_progress)

    @cached_property
    def _attention(self) -> vit.FusedAttention:
        return runtime.choose_attention(self.precision, self.width // self.head_count)

    @cached_property
    def _float32_weights(self) -> vit.ViTWeights:
        if self.precision == "float32":
            return self.weights
        with jax.ensure_compile_time_eval():  # the first access may happen under jit
            arguments = (self.spec, self.source, self.fingerprint, self.image_size, self.views)
            return load_encoder(*arguments, precision="float32").weights


def load_encoder(
    spec: EncoderSpec = DINOV2_SMALL,
    source: str | None = None,
    sha256: str | None = None,
    image_size: int | None = None,
    views: tuple[str, ...] | None = None,
    precision: str | None = None,
) -> PretrainedEncoder:
    """Load a pretrained encoder onto the default device.

    Args:
        spec: the encoder, which supplies the default `source`, `image_size` and `views`.
        source: a directory that contains the hub's two files.
        sha256: the expected hash of the weights.
        image_size: the image height and width, a multiple of the patch size.
        views: names such as "class12". Blocks after the deepest view are neither loaded nor run.
        precision: "float32" or "bfloat16". The default is the faster one on this hardware.
    """
    source, image_size = source or spec.hub_name, image_size or spec.image_size
    with open_checkpoint(spec, source, sha256) as checkpoint:
        views = tuple(
            f"class{checkpoint.depth}" if view == LAST_CLASS_TOKEN else view
            for view in views or _rescale_layer_indices(spec, checkpoint.depth)
        )
        depth = max(parse_view(view)[1] for view in views)
        precision = precision or runtime.choose_precision(checkpoint.width)
        weights = jax.block_until_ready(
            vit.load_dinov2_weights(checkpoint.get_tensor, image_size, depth, precision)
        )
    return PretrainedEncoder(
        spec, source, checkpoint.sha256, image_size, checkpoint.head_count, views, weights
    )


def _rescale_layer_indices(spec: EncoderSpec, depth: int) -> tuple[str, ...]:
    """Return `spec.views` for weights with `depth` blocks, keeping the last of equal views."""
    views = [
        f"{pooling}{math.ceil(layer * depth / spec.depth)}"
        for pooling, layer in map(parse_view, spec.views)
    ]
    return tuple(view for index, view in enumerate(views) if view not in views[index + 1 :])


@dataclass(frozen=True)
class _CachedReader:
    """A thread-safe reader that encodes only the images that the cache lacks.

    The cache maps a file's content hash to a summary (pixel hash, fingerprint and thumbnail), and
    a pixel hash to the views. So a cached file is not decoded, even after it is renamed, and a
    modified file is always a cache miss.
    """

    preprocessing: Preprocessing
    encoder: PretrainedEncoder
    cache: FeatureCache

    def read(self, values: ndarray) -> Encoding:
        if not len(values):
            images = self.preprocessing(values)
            inputs = self.encoder.encode(images)
            return Encoding(inputs, np.zeros(0, "<u8"), duplicates.compute_signatures(images))
        file_keys = [self._compute_file_key(value) for value in values]
        summaries = [key and self.cache.get(key) for key in file_keys]
        views = [x and self.cache.get(self._compute_views_key(x)) for x in summaries]
        if misses := [index for index, cached in enumerate(views) if not cached]:
            images = self.preprocessing(values[misses])
            new_summaries = self._summarize_images(images)
            new_views = self._get_views(images, new_summaries)
            for index, summary, image_views in zip(misses, new_summaries, new_views, strict=True):
                summaries[index], views[index] = summary, image_views
                # If the file was replaced after it was hashed, the pixels belong to another key.
                if (key := file_keys[index]) and key == self._compute_file_key(values[index]):
                    self.cache.put(key, summary)
        features = _stack_bytes(views, np.float32).reshape(len(values), -1, self.encoder.width)
        _, fingerprints, thumbnails = np.split(
            _stack_bytes(summaries, np.uint8), [HASH_BYTES, HASH_BYTES + FINGERPRINT_BYTES], axis=1
        )
        inputs = self.encoder.select_views(features)
        return Encoding(inputs, fingerprints.copy().view("<u8")[:, 0], thumbnails)

    def _summarize_images(self, images: ndarray) -> list[bytes]:
        columns = (
            images,
            self.preprocessing.compute_fingerprints(images),
            duplicates.compute_signatures(images),
        )
        return [
            hashlib.sha256(image.tobytes()).digest() + fingerprint.tobytes() + thumbnail.tobytes()
            for image, fingerprint, thumbnail in zip(*columns, strict=True)
        ]

    def _get_views(self, images: ndarray, summaries: list[bytes]) -> list[bytes | None]:
        keys = list(map(self._compute_views_key, summaries))
        views = list(map(self.cache.get, keys))
        misses = [index for index, cached in enumerate(views) if not cached]
        for index, computed in zip(misses, self.encoder.compute_views(images[misses]), strict=True):
            views[index] = computed.tobytes()
            self.cache.put(keys[index], computed.tobytes())
        return views

    def _compute_file_key(self, value: object) -> bytes | None:
        """Return None unless `value` is a readable regular file: a pipe can be read only once."""
        if not isinstance(value, str | os.PathLike) or not os.path.isfile(value):  # noqa: PTH113
            return None
        try:
            with Path(value).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
        except OSError:
            return None
        return _hash_key(digest, self.preprocessing, PIL.__version__, SUMMARY_VERSION)

    def _compute_views_key(self, summary: bytes) -> bytes:
        return _hash_key(summary[:HASH_BYTES], self.encoder.cache_key)


def _hash_key(*components: object) -> bytes:
    return hashlib.sha256(repr((__version__, *components)).encode()).digest()


def _stack_bytes(rows: list[Any], dtype: type) -> ndarray:
    return np.frombuffer(b"".join(rows), dtype).reshape(len(rows), -1)
