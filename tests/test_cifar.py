"""The `cifar10` reader, tested on a small archive with the official layout."""

import hashlib
import http.server
import io
import tarfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from nbrf_jax import InputError
from nbrf_jax.data.formats import catalog
from nbrf_jax.data.sources import read_dataset, read_ood_inputs, resolve_source

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
LABELS = np.arange(12) % 10
# A record is a label, then the red, green and blue planes, each row by row.
RECORDS = [
    bytes([label]) + b"".join(image[..., channel].tobytes() for channel in range(3))
    for image, label in zip(IMAGES, LABELS, strict=True)
]
NAMES = [*(f"data_batch_{number}.bin" for number in "12345"), "test_batch.bin"]
BATCHES = {name: b"".join(RECORDS[2 * x : 2 * x + 2]) for x, name in enumerate(NAMES)}
ARCHIVE, DATA_DIRECTORY = "cifar-10-binary.tar.gz", Path("data/cifar10")


def write_archive(directory, batches=BATCHES):
    directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(directory / ARCHIVE, "w:gz") as tar:
        for name, content in [("readme.html", b"<p>"), *reversed(batches.items())]:
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return directory / ARCHIVE


def write_batches(directory, batches=BATCHES):
    directory.mkdir(parents=True)
    for name, content in batches.items():
        (directory / name).write_bytes(content)


@pytest.fixture(autouse=True)
def requests(isolated_environment, monkeypatch, tmp_path):
    """Serve the archive from a loopback server, and yield the list of requested paths."""
    requested_paths, archive = [], write_archive(tmp_path / "host")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested_paths.append(self.path)

    handler = partial(Handler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        entry = {
            "url": f"http://127.0.0.1:{server.server_port}/",
            "files": {ARCHIVE: {"download": hashlib.sha256(archive.read_bytes()).hexdigest()}},
            "batches": {name: hashlib.sha256(x).hexdigest() for name, x in BATCHES.items()},
        }
        assert all(catalog.CATALOG["cifar10"][x].keys() == entry[x].keys() for x in list(entry)[1:])
        monkeypatch.setitem(catalog.CATALOG, "cifar10", catalog.CATALOG["cifar10"] | entry)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield requested_paths
        server.shutdown()


def assert_is_complete(dataset):
    np.testing.assert_array_equal(dataset.merge_splits().inputs, IMAGES, strict=True)
    np.testing.assert_array_equal(dataset.merge_splits().labels, LABELS)
    assert len(dataset.test.labels) == 2 and dataset.class_names[9] == "truck"


def test_cifar10_is_downloaded_once_and_not_extracted(requests):
    for spelling in ("cifar10", "CIFAR-10"):
        assert_is_complete(read_dataset(spelling))
    np.testing.assert_array_equal(read_ood_inputs(["cifar10"])["cifar10"], IMAGES[10:])
    assert requests == [f"/{ARCHIVE}"] and list(DATA_DIRECTORY.iterdir()) == [
        DATA_DIRECTORY / ARCHIVE
    ]


@pytest.mark.parametrize(
    "write_files",
    [write_archive, write_batches, lambda x: write_batches(x / "cifar-10-batches-bin")],
)
def test_cifar10_uses_local_files_without_download(write_files, requests):
    write_files(DATA_DIRECTORY)
    assert_is_complete(read_dataset("cifar10"))
    assert not requests


@pytest.mark.parametrize(
    ("write_files", "batches"),
    [
        (write_archive, BATCHES | {"data_batch_3.bin": BATCHES["test_batch.bin"]}),
        (write_archive, {name: x for name, x in BATCHES.items() if "3" not in name}),
        (write_batches, BATCHES | {"data_batch_3.bin": BATCHES["data_batch_3.bin"][:-1]}),
    ],
)
def test_cifar10_rejects_batch_with_wrong_hash(write_files, batches):
    write_files(DATA_DIRECTORY, batches)
    with pytest.raises(InputError, match=r"has no data_batch_3\.bin that matches"):
        read_dataset("cifar10")


@pytest.mark.parametrize("size", [0, 5, 20_000])
def test_cifar10_rejects_truncated_archive(size):
    archive = write_archive(DATA_DIRECTORY)
    archive.write_bytes(archive.read_bytes()[:size])
    with pytest.raises(InputError, match="truncated"):
        read_dataset("cifar10")


def test_cifar10_files_outside_data_directory_raise_with_hint():
    write_batches(Path("mine"))
    for source in ("mine", f"host/{ARCHIVE}"):
        with pytest.raises(InputError, match="name cifar10"):
            read_dataset(source)


def test_cifar10_name_takes_precedence_over_local_directory():
    Path("cifar10").mkdir()
    Path("cifar10/images.npy").touch()
    assert resolve_source("cifar10") == "cifar10"
    assert resolve_source("./cifar10") == str(Path("cifar10").resolve())
