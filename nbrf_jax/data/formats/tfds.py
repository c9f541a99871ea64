"""Datasets from tensorflow-datasets. Prepared data is read without TensorFlow."""

import importlib.util
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray
from PIL import Image

from nbrf_jax.data.archives import get_extraction_directory, write_directory_atomically
from nbrf_jax.data.dataset import Dataset, Split, build_dataset
from nbrf_jax.data.image_directory.directory_names import TEST, TRAIN, VALIDATION, match_split
from nbrf_jax.data.messages import format_count, format_names
from nbrf_jax.data.storage import concatenate_chunks
from nbrf_jax.errors import InputError

# A TFRecord file frames each record with its length and two checksums.
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


def read_tfds(name: str, test_only: bool = False, needs_labels: bool = True) -> Dataset:
    """Read an image classification dataset, after downloading and preparing it if necessary.

    Args:
        name: `NAME[/CONFIG][:VERSION]`.
        test_only: Whether to read only the split that serves as the test set.
        needs_labels: Whether to validate labels and to drop unlabelled evaluation splits.

    Returns:
        Images [count, height, width, channels], or paths [count] in the cache directory if the
        images vary in size.
    """
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(
            'tfds:NAME needs tensorflow-datasets; in a clone, run pip install ".[tfds]"'
        ) from error
    if ":" in name.partition("/")[0].rstrip("0123456789.*").removesuffix(":"):
        raise InputError(f"expected NAME[/CONFIG][:VERSION] with no namespace, got {name!r}")
    with _translate_errors("find"):
        builder = _create_builder(tfds, name)
    # Reject an unsupported dataset before downloading it.
    image_key = _find_feature_key(builder.info, tfds.features.Image, "image")
    label_key = _find_feature_key(builder.info, tfds.features.ClassLabel, "label")
    if not builder.is_prepared():
        with _translate_errors("prepare"), redirect_stdout(sys.stderr):
            download_config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=download_config)

    tfds_names: dict[str, str] = {}
    for tfds_name in builder.info.splits:
        if (split_name := match_split(tfds_name)) and split_name in (TRAIN, VALIDATION, TEST):
            tfds_names.setdefault(split_name, tfds_name)
    if not tfds_names:
        raise InputError(
            f"expected a train or test split, got {format_names(builder.info.splits)}; save one "
            "of them as an .npz"
        )
    notes = tuple(
        f"Left out the split {tfds_name} of {format_count(info.num_examples, 'image')}."
        for tfds_name, info in builder.info.splits.items()
        if tfds_name not in tfds_names.values()
    )
    splits = {}
    for split_name in (TEST, VALIDATION, TRAIN):
        if split_name in tfds_names:
            with _translate_errors("read"):
                split = _read_split(tfds, builder, tfds_names[split_name], image_key, label_key)
            splits[split_name] = split
            if test_only and (split.labels is not None or not needs_labels):
                break
    class_names = dict(enumerate(builder.info.features[label_key].names))
    metadata = Dataset(None, None, class_names, "a tensorflow-datasets set", notes=notes)
    return build_dataset(metadata, splits, needs_labels)


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # builders propagate the exceptions of arbitrary libraries
        cause = str(error).strip().partition("\n")[0]
        hint = (
            "install the package that its builder needs, often tensorflow-cpu"
            if isinstance(error, ImportError)
            else "check the name and the network"
        )
        raise InputError(
            f"tensorflow-datasets could not {action} the dataset ({cause}); {hint}, or set "
            "TFDS_DATA_DIR to the directory where it is prepared"
        ) from error


def _create_builder(tfds: Any, name: str) -> Any:
    """Unlike `tfds.builder`, this never looks up a name on the network."""
    directory = os.environ.get("TFDS_DATA_DIR") or None  # the library reads it only on import
    with suppress(tfds.core.DatasetNotFoundError):
        return tfds.core.read_only_builder.builder_from_files(name, data_dir=directory)
    parsed_name, options = tfds.core.naming.parse_builder_name_kwargs(name, data_dir=directory)
    builder_class = tfds.core.registered.imported_builder_cls(parsed_name.name)
    if not importlib.util.find_spec("tensorflow"):
        return builder_class(**options, file_format="parquet")  # writing TFRecords needs it
    import tensorflow as tf

    # TensorFlow only performs file I/O here, and must not reserve the GPU that JAX needs.
    with suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
    return builder_class(**options)


def _find_feature_key(info: Any, feature_type: type, default_key: str) -> str:
    """Prefer a supervised key, then `default_key`, then the only feature of `feature_type`."""
    keys = [key for key, feature in info.features.items() if isinstance(feature, feature_type)]
    for key in (*(info.supervised_keys or ()), default_key):
        if key in keys:
            return key
    if len(keys) != 1:
        raise InputError(
            "expected images with one class label each, got "
            f"{len(keys)} features of type {feature_type.__name__}"
        )
    return keys[0]


def _read_split(tfds: Any, builder: Any, split_name: str, image_key: str, label_key: str) -> Split:
    from tensorflow_datasets.proto import tf_example_pb2

    info, image_feature = builder.info.splits[split_name], builder.info.features[image_key]
    labels = np.zeros(info.num_examples, np.int64)

    def iterate_encoded_images() -> Iterator[bytes]:
        """Fill `labels` as a side effect, so that the records are read once."""
        records = _iterate_records(tfds, builder, split_name)
        for index, record in zip(range(len(labels)), records, strict=True):
            features = tf_example_pb2.Example.FromString(record).features.feature
            labels[index] = features[label_key].int64_list.value[0]
            yield features[image_key].bytes_list.value[0]

    if None in image_feature.shape:
        modified_ns = Path(builder.data_dir, "dataset_info.json").stat().st_mtime_ns
        directory = get_extraction_directory(f"{builder.data_dir} {modified_ns} {split_name}")
        inputs = _cache_images(iterate_encoded_images(), directory, len(labels), info.num_bytes)
    else:
        images = (_decode_image(x, image_feature)[None] for x in iterate_encoded_images())
        inputs = concatenate_chunks(images, len(labels))
    # tensorflow-datasets stores withheld test labels as -1.
    return Split(inputs, None if labels.max() < 0 else labels)


def _iterate_records(tfds: Any, builder: Any, split_name: str) -> Iterator[bytes]:
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        method = tfds.decode.DeserializeMethod.RAW_BYTES
        yield from builder.as_data_source(split_name, deserialize_method=method)
        return
    for path in builder.info.splits[split_name].filepaths:
        with Path(path).open("rb") as file:
            while header := file.read(_LENGTH_BYTES + _CHECKSUM_BYTES):
                length = int.from_bytes(header[:_LENGTH_BYTES], "little")
                yield file.read(length + _CHECKSUM_BYTES)[:-_CHECKSUM_BYTES]


def _decode_image(content: bytes, feature: Any) -> ndarray:
    """Decode to `feature.shape`. A colour feature can be stored as a greyscale or palette file."""
    if feature.np_dtype != np.uint8:
        return feature.decode_example_np(content)
    mode = ("L", "LA", "RGB", "RGBA")[feature.shape[-1] - 1]
    with Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "GIF", "BMP")) as image:
        return np.asarray(image.convert(mode)).reshape(feature.shape)


def _cache_images(
    images: Iterator[bytes], directory: Path, image_count: int, byte_count: int
) -> ndarray:
    """Write the files unless they exist, and return their paths. Always exhausts `images`."""
    paths = np.array([str(directory / str(index)) for index in range(image_count)], object)
    if all(Path(path).is_file() for path in paths):
        for _ in images:
            pass
        return paths
    with write_directory_atomically(directory, int(byte_count)) as temporary_directory:
        for index, content in enumerate(images):
            (temporary_directory / str(index)).write_bytes(content)
    return paths
