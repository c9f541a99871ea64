"""Real tensorflow-datasets builders, prepared and read without TensorFlow or a network."""

import io
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from support import make_bar_images

from nbrf_jax import InputError
from nbrf_jax.data.sources import read_dataset

IMAGES, LABELS = make_bar_images(12)
SPLITS = {"train": range(6), "validation": range(6, 9), "test": range(9, 12)}
BUILDER_IDS = itertools.count()


@pytest.fixture(autouse=True)
def isolate_tfds(monkeypatch, tmp_path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def register_builder(splits=SPLITS, variable_size=False, withheld=(), label=None):
    """Register a new dataset. With `variable_size`, image i is cropped by i rows of pixels."""
    features = {
        "image": tfds.features.Image(shape=(None if variable_size else 16, 16, 1)),
        "label": label or tfds.features.ClassLabel(names=["a", "b", "c"]),
    }

    class Bars(tfds.core.GeneratorBasedBuilder):
        name = f"bars{next(BUILDER_IDS)}"
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {split: self._generate_examples(rows) for split, rows in splits.items()}

        def _generate_examples(self, rows):
            for row in rows:
                Image.fromarray(IMAGES[row, row * variable_size :]).save(
                    image := io.BytesIO(), "PNG"
                )
                image.seek(0)
                yield row, {"image": image, "label": -1 if row in withheld else LABELS[row]}

    return Bars


def assert_split_matches(split, rows, variable_size=False):
    arrays = [np.asarray(Image.open(x)) if variable_size else x for x in split.inputs]
    actual = sorted((x.tobytes(), y) for x, y in zip(arrays, split.labels, strict=True))
    assert actual == sorted((IMAGES[x, x * variable_size :].tobytes(), LABELS[x]) for x in rows)


@pytest.mark.parametrize("variable_size", [False, True])
def test_tfds_dataset_is_prepared_and_reread(variable_size):
    name = register_builder(variable_size=variable_size).name
    for source in (f"tfds:{name}", f"TFDS:{name}:1.0.0"):
        dataset = read_dataset(source)
        assert_split_matches(dataset.train, range(9), variable_size)
        assert_split_matches(dataset.test, range(9, 12), variable_size)
    assert dataset.class_names == {0: "a", 1: "b", 2: "c"}


@pytest.mark.parametrize("test_only", [False, True])
def test_tfds_uses_validation_split_if_test_labels_are_withheld(test_only):
    name = register_builder(SPLITS | {"extra": range(2)}, withheld=SPLITS["test"]).name
    dataset = read_dataset(f"tfds:{name}", test_only)
    assert_split_matches(dataset.test, range(6, 9))
    assert (dataset.train is None) == test_only
    assert "split extra of 2" in dataset.notes[0] and "no label" in dataset.notes[1]


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_tfds_reads_array_record_and_tfrecord_formats(file_format, tmp_path):
    pytest.importorskip("array_record")  # built for Linux only
    builder = register_builder()(data_dir=tmp_path / "tfds", file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    if file_format == "tfrecord":
        for split in SPLITS:
            raw = tfds.decode.DeserializeMethod.RAW_BYTES
            records = builder.as_data_source(split, deserialize_method=raw)
            frames = [len(x).to_bytes(8, "little") + bytes(4) + x + bytes(4) for x in records]
            (path,) = builder.info.splits[split].filepaths
            Path(str(path).replace(".array_record", ".tfrecord")).write_bytes(b"".join(frames))
            path.unlink()
        info = Path(builder.data_dir, "dataset_info.json")
        info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    assert_split_matches(read_dataset(f"tfds:{builder.name}").train, range(9))


def test_tfds_rejects_unsupported_dataset_before_preparing():
    name = register_builder(label=tfds.features.Scalar(np.float32)).name
    with pytest.raises(InputError, match="expected images with one class label"):
        read_dataset(f"tfds:{name}")
    assert not list(Path().rglob("dataset_info.json"))


def test_tfds_without_package_raises_input_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match="needs tensorflow-datasets"):
        read_dataset("tfds:mnist")
