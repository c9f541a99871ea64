import hashlib
import http.server
import io
import threading
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import encode_idx, make_bar_images

from nbrf_jax import InputError
from nbrf_jax.data import storage
from nbrf_jax.data.formats import catalog
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.data.sources import SAMPLE_DIRECTORY, read_dataset, read_ood_inputs
from nbrf_jax.data.splits import compute_fingerprints, split_stratified
from nbrf_jax.data.summary import summarise

IMAGES, LABELS = make_bar_images(12)
FILES = {
    "train-images-idx3-ubyte.gz": IMAGES[:9],
    "train-labels-idx1-ubyte.gz": LABELS[:9],
    "t10k-images-idx3-ubyte.gz": IMAGES[9:],
    "t10k-labels-idx1-ubyte.gz": LABELS[9:],
}


def write_idx_directory(directory, rename=str, compress=True):
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in FILES.items():
        (directory / rename(name)).write_bytes(encode_idx(array, compress))
    return str(directory)


def assert_matches_source_arrays(dataset):
    np.testing.assert_array_equal(dataset.merge_splits().inputs, IMAGES)
    np.testing.assert_array_equal(dataset.merge_splits().labels, LABELS)
    assert len(dataset.test.labels) == 3


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize(
    "rename",
    [
        str,
        str.upper,
        lambda x: x[:-3].replace("-idx", ".idx"),
        lambda x: "notmnist-" + x.replace("t10k", "test"),
    ],
)
def test_idx_directory_accepts_filename_and_compression_variants(tmp_path, rename, compress):
    directory = write_idx_directory(tmp_path / "set", rename, compress)
    (tmp_path / "set" / "._train-images-idx3-ubyte.gz").write_text("resource fork")
    assert_matches_source_arrays(read_dataset(directory))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX file"),
        (b"<html>Not found</html>", "not an IDX file"),
        (encode_idx(IMAGES[:9])[:-1], "truncated"),
        (encode_idx(IMAGES[:9]) + b"x", "corrupt"),
        (encode_idx(IMAGES[:9], True)[:-20], "truncated"),
        (encode_idx(IMAGES[:8]), "8 examples need 8 labels"),
        (encode_idx(IMAGES[:9, 1:]), "differ in size"),
        (b"\0\0\x08\x03" + b"\x7f\0\0\0" * 3, "over the limit"),
    ],
    ids=range(8),
)
def test_invalid_idx_file_raises_input_error(tmp_path, content, message):
    directory = write_idx_directory(tmp_path / "set")
    (tmp_path / "set" / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_dataset(directory)


@pytest.mark.parametrize(
    "keys",
    [
        ("images", "labels", "test_images", "test_labels"),
        ("x_train", "y_train", "X_test", "Y_test"),
        ("trainX", "trainY", "testX", "testY"),
        ("train_set_x", "train_set_y", "test_set_x", "test_set_y"),
        ("train_data", "train_targets", "val_data", "val_targets"),
        ("imgs_train", "label_train", "imgs_valid", "label_valid"),
        ("train", "train_labels", "test", "test_labels"),
    ],
)
def test_npz_accepts_conventional_array_names(keys):
    np.savez("set.npz", **dict(zip(keys, FILES.values(), strict=True)))
    assert_matches_source_arrays(read_dataset("set.npz"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"scans": IMAGES}, "expected an array named images"),
        ({"images": IMAGES, "features": IMAGES}, "keep one"),
        ({"images": IMAGES, "labels": 1 - np.eye(3)[LABELS]}, "no class or several"),
        ({"images": IMAGES, "labels": np.eye(3)[LABELS] * 0.9}, "argmax"),
        ({"images": IMAGES, "labels": np.r_[LABELS[:9], -1, -1, -1]}, "missing, first '-1'"),
        (
            {"x": IMAGES, "y": LABELS, "x_test": IMAGES, "y_test": LABELS.astype(str)},
            "strings in every split",
        ),
        ({"x": IMAGES[:1], "y": ["cat"], "x_test": IMAGES[:1], "y_test": ["Cat"]}, "only in case"),
        ({f"arr_{i}": IMAGES for i in range(4)}, "no names"),
        ({"images": IMAGES, "labels": LABELS + 0.5}, "integers or strings"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "no object arrays"),
    ],
)
def test_invalid_npz_raises_input_error(arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_dataset("set.npz")


def test_validation_split_joins_training_split_if_test_split_exists():
    slices = {"train": slice(6), "val": slice(6, 9), "test": slice(9, 12)}
    images = {f"{split}_images": IMAGES[rows] for split, rows in slices.items()}
    np.savez("set.npz", **images, **{f"{x}_labels": LABELS[y, None] for x, y in slices.items()})
    assert_matches_source_arrays(dataset := read_dataset("set.npz"))
    assert dataset.notes == ("The validation examples (3) join the training ones.",)


def test_unlabelled_test_split_is_dropped_except_for_ood_inputs():
    np.savez("set.npz", images=IMAGES[:9], labels=LABELS[:9], test_images=IMAGES[9:], ids=LABELS)
    dataset = read_dataset("set.npz")
    assert dataset.test is None and len(dataset.train.inputs) == 9
    assert "ids" in dataset.notes[0] and "3 test examples with no label" in dataset.notes[1]
    np.testing.assert_array_equal(read_ood_inputs(["set.npz"])["set"], IMAGES[9:])


@pytest.mark.parametrize("count", [12, 16])
def test_npz_accepts_example_axis_last(count):
    images, labels = make_bar_images(count)
    rgb_images = np.stack([images, images // 2, images // 3], -1)
    np.savez("set.npz", X=np.moveaxis(rgb_images, 0, -1), y=labels[:, None])
    np.testing.assert_array_equal(read_dataset("set.npz").train.inputs, rgb_images)


@pytest.mark.parametrize("labels", [LABELS, np.eye(3)[LABELS], LABELS[None], LABELS + 1])
def test_npz_class_names_align_with_any_label_encoding(labels):
    np.savez("set.npz", IMAGES, labels, classes=np.array([b"top", b"left", "bäs".encode()]))
    dataset = read_dataset("set.npz")
    assert [dataset.class_names[x] for x in dataset.train.labels] == ["top", "left", "bäs"] * 4


def test_read_dataset_reads_directory_of_arrays(tmp_path):
    (tmp_path / "set").mkdir()
    for name, array in zip(("X_train", "y_train", "X_test", "y_test"), FILES.values(), strict=True):
        np.save(f"set/{name}", array)
    assert_matches_source_arrays(read_dataset("set"))
    np.savez("train.npz", x=IMAGES[:9], y=LABELS[:9])
    np.savez("test.npz", x=IMAGES[9:], y=LABELS[9:])
    for path in (tmp_path / "set").iterdir():
        path.unlink()
    assert_matches_source_arrays(read_dataset("."))


@pytest.mark.parametrize("has_test_labels", [True, False])
def test_read_dataset_reads_directory_of_pixel_tables(tmp_path, has_test_labels):
    header = ["label", *(f"pixel{i}" for i in range(256))]
    rows = np.c_[LABELS, IMAGES.reshape(12, -1)].tolist()
    for name, split_rows, first_column in (
        ("train", rows[:9], 0),
        ("test", rows[9:], not has_test_labels),
    ):
        lines = [",".join(map(str, row[first_column:])) for row in [header, *split_rows]]
        (tmp_path / f"digits_{name}.csv").write_text("\n".join(lines))
    (tmp_path / "sample_submission.csv").write_text("ImageId,Label\n1,0\n")
    dataset = read_dataset(".")
    np.testing.assert_array_equal(dataset.merge_splits().inputs, IMAGES[: 9 + 3 * has_test_labels])
    np.testing.assert_array_equal(dataset.merge_splits().labels, LABELS[: 9 + 3 * has_test_labels])
    assert (dataset.test is not None) == has_test_labels


def test_idx_files_are_found_in_torchvision_and_kaggle_layouts(tmp_path):
    write_idx_directory(tmp_path / "set/MNIST/raw")
    write_idx_directory(tmp_path / "set/MNIST/raw", lambda name: name[:-3], compress=False)
    assert_matches_source_arrays(read_dataset("set"))
    for name, array in FILES.items():
        (tmp_path / "kaggle" / name[:-3]).mkdir(parents=True)
        (tmp_path / "kaggle" / name[:-3] / name[:-3]).write_bytes(encode_idx(array))
    assert_matches_source_arrays(read_dataset("kaggle"))
    write_idx_directory(tmp_path / "set/FashionMNIST/raw")
    with pytest.raises(InputError, match=r"several data ?sets"):
        read_dataset("set")


def test_emnist_images_are_transposed(tmp_path):
    for name, array in FILES.items():
        stored = array.swapaxes(1, 2) if array.ndim == 3 else array
        (tmp_path / f"emnist-digits-{name.replace('t10k', 'test')}").write_bytes(encode_idx(stored))
    assert_matches_source_arrays(read_dataset("."))


def test_ood_sources_with_same_stem_get_unique_keys(tmp_path):
    for path in ("a/x.npz", "b/x.npz", "b/y.npz"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        np.savez(path, images=IMAGES)
    assert list(read_ood_inputs(["a/x.npz", "b/x.npz", "b/y.npz"])) == ["a/x", "b/x", "y"]


def test_sample_is_small_balanced_and_deduplicated():
    sample = read_dataset("sample")
    assert np.bincount(sample.train.labels).tolist() == [500] * 10
    assert len(np.unique(compute_fingerprints(sample.merge_splits().inputs))) == 6000
    assert read_ood_inputs(["fashion_sample"])["fashion_sample"].shape == (1000, 28, 28)
    assert sum(path.stat().st_size for path in SAMPLE_DIRECTORY.iterdir()) < 2_000_000


@pytest.fixture
def server(monkeypatch):
    """Replace MNIST's host with a loopback server."""
    state = SimpleNamespace(files={x: encode_idx(y, True) for x, y in FILES.items()}, requests=[])
    state.failure_count = 0
    monkeypatch.setattr(time, "sleep", lambda seconds: None)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            content = len(state.requests) > state.failure_count and state.files[self.path[1:]]
            self.send_response(200 if content else 503)
            self.end_headers()
            self.wfile.write(content or b"")

    hashes = {
        name: {
            "download": hashlib.sha256(state.files[name]).hexdigest(),
            "values": hashlib.sha256(array.astype(np.uint8).tobytes()).hexdigest(),
        }
        for name, array in FILES.items()
    }
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as state.http:
        entry = {"url": f"http://127.0.0.1:{state.http.server_port}/", "files": hashes}
        monkeypatch.setitem(catalog.CATALOG, "mnist", catalog.CATALOG["mnist"] | entry)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=state.http.serve_forever, args=[0.01], daemon=True).start()
        yield state
        state.http.shutdown()


def test_catalog_dataset_is_downloaded_once(server):
    for spelling in ("mnist", "MNIST"):
        assert_matches_source_arrays(read_dataset(spelling))
    assert len(server.requests) == 4


def test_download_is_attempted_three_times(server):
    server.failure_count = 5
    with pytest.raises(InputError, match="could not download"):
        read_dataset("mnist")
    assert len(server.requests) == 3
    assert_matches_source_arrays(read_dataset("mnist"))
    assert len(server.requests) == 5 + 4


def test_download_with_wrong_hash_is_discarded(server, tmp_path):
    server.files["train-images-idx3-ubyte.gz"] = encode_idx(IMAGES[3:], True)
    with pytest.raises(InputError, match="hash mismatch"):
        read_dataset("mnist")
    assert not list((tmp_path / "data" / "mnist").iterdir())


def test_download_error_names_data_directory(server, tmp_path):
    server.http.shutdown()
    server.http.server_close()
    with pytest.raises(InputError, match="put train-images") as error:
        read_dataset("mnist")
    assert str(tmp_path / "data" / "mnist") in str(error.value)


def test_catalog_dataset_accepts_repackaged_local_files(server, tmp_path):
    write_idx_directory(tmp_path / "data" / "mnist", lambda name: name[:-3], compress=False)
    assert_matches_source_arrays(read_dataset("mnist"))
    assert not server.requests


def test_catalog_dataset_rejects_files_of_another_dataset(tmp_path):
    write_idx_directory(tmp_path / "data" / "kmnist")
    with pytest.raises(InputError, match="hash of kmnist's"):
        read_dataset("kmnist")


@given(st.lists(st.integers(1, 60), min_size=2, max_size=8), st.floats(0.01, 0.9))
def test_split_stratified_returns_stratified_partition(counts, fraction):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    retained, held_out = split_stratified(labels, fraction, np.random.default_rng(1))
    assert sorted([*retained, *held_out]) == list(range(len(labels)))
    assert len(set(labels[retained])) == len(counts)
    assert (
        abs(np.bincount(labels[held_out], minlength=len(counts)) - fraction * np.array(counts)) <= 1
    ).all()


def test_summarise_matches_numpy_for_large_mean():
    values = np.random.default_rng(0).normal([1e4, -3], [0.5, 2], (3000, 9, 9, 2))
    rows = np.arange(0, 3000, 2)
    summary = summarise(values, np.arange(3000) // 2000, rows)
    np.testing.assert_allclose(summary.mean, values[rows].mean((0, 1, 2)), rtol=1e-6)
    np.testing.assert_allclose(summary.variance, values[rows].var((0, 1, 2)), rtol=1e-6)
    np.testing.assert_allclose(summary.class_shares, [2 / 3, 1 / 3])


PIXEL_CONVERSIONS = [
    lambda x: x,
    lambda x: x / 255,
    lambda x: x.astype(np.float32),
    lambda x: x.astype(np.int64),
    lambda x: x[..., None],
    lambda x: x[:, None] / 255,
    lambda x: x.tolist(),
]


@given(st.sampled_from(PIXEL_CONVERSIONS), st.sampled_from(PIXEL_CONVERSIONS))
def test_preprocessing_is_invariant_to_pixel_format(convert_training, convert_inputs):
    preprocessing = Preprocessing.infer(convert_training(IMAGES))
    inputs = preprocessing(convert_inputs(IMAGES))
    np.testing.assert_allclose(
        inputs / (255 if inputs.dtype == np.uint8 else 1), IMAGES[..., None] / 255, atol=1e-6
    )
    np.testing.assert_array_equal(
        preprocessing.compute_fingerprints(convert_inputs(IMAGES)), compute_fingerprints(IMAGES)
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.where(IMAGES[4, 0, 0] == IMAGES, np.nan, 0.5)[4:], "NaN or infinity"),
        (IMAGES / 127.5 - 1, "no other normalisation"),
        (IMAGES[:, 1:], "resize"),
        ([IMAGES[0], IMAGES[1, 1:]], "differ in size"),
        (["a.png"], "a.png"),
    ],
)
def test_preprocessing_rejects_invalid_inputs(values, message):
    with pytest.raises(InputError, match=message):
        Preprocessing.infer(IMAGES)(values)


@pytest.mark.parametrize("filename", ["set.npz", "set.npy"])
@pytest.mark.parametrize("max_in_memory_bytes", [2**20, 100])
def test_numpy_reader_converts_byte_order_and_enforces_size_limit(
    monkeypatch, filename, max_in_memory_bytes
):
    monkeypatch.setattr(storage, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    np.savez_compressed("set.npz", images=IMAGES.astype(">f4"))
    np.save("set.npy", IMAGES.astype(">f4"))
    inputs = read_dataset(filename).train.inputs
    np.testing.assert_array_equal(inputs, IMAGES.astype(np.float32), strict=True)
    assert isinstance(inputs, np.memmap) == (inputs.nbytes > max_in_memory_bytes)
    monkeypatch.setattr(storage, "MAX_ARRAY_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read_dataset(filename)


@pytest.mark.parametrize("filename", ["set.npz", "set.npy"])
@pytest.mark.parametrize("byte_count", [0, 3, 50, 1000])
def test_truncated_numpy_array_raises_input_error(filename, byte_count):
    np.save(buffer := io.BytesIO(), IMAGES)
    Path("set.npy").write_bytes(buffer.getvalue()[:byte_count])
    with zipfile.ZipFile("set.npz", "w") as archive:
        archive.write("set.npy", "images.npy")
    with pytest.raises(InputError, match="not a readable"):
        read_dataset(filename)
