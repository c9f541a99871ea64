"""Data that exceeds memory, simulated by lowering the limits."""

import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from support import FAST_SETTINGS, assert_close, make_bar_images

import nbrf_jax
from nbrf_jax import InputError, device
from nbrf_jax.data import storage
from nbrf_jax.data.sources import read_dataset
from nbrf_jax.training import device_loop

IMAGES, LABELS = make_bar_images(130)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(storage, "MAX_IN_MEMORY_BYTES", 10_000)
    monkeypatch.setattr(storage, "BYTES_PER_CHUNK", 3_000)
    monkeypatch.setattr(device_loop, "BYTES_PER_BLOCK", 2 * 20 * 256)


@pytest.mark.parametrize("order", "CF")
def test_large_arrays_are_memory_mapped(small_limits, order):
    np.savez_compressed("set.npz", images=np.asarray(IMAGES, order=order), labels=LABELS)
    split = read_dataset("set.npz").train
    rows = np.arange(129, 30, -1)
    assert isinstance(split.inputs, np.memmap) and isinstance(split.take(rows).inputs, np.memmap)
    np.testing.assert_array_equal(split.take(rows).inputs, IMAGES[rows])


def test_streaming_loop_matches_resident_loop(small_limits, monkeypatch):
    blocks, load_block = [], device_loop.StreamingLoop._load_block
    monkeypatch.setattr(
        device_loop.StreamingLoop,
        "_load_block",
        lambda *x: blocks.append(len(x[1])) or load_block(*x),
    )
    resident, streamed = (
        nbrf_jax.fit(
            IMAGES,
            LABELS,
            variant="NBRF2-SF",
            device_config=replace(device.CPU, max_resident_bytes=size),
            **FAST_SETTINGS,
        )
        for size in (10**9, 0)
    )
    assert blocks == [40, 40, 40, 13] * 2
    assert_close(streamed.weights, resident.weights)
    assert_close(
        *(np.array([row[:-1] for row in x.training["history"]]) for x in (streamed, resident))
    )


@pytest.mark.parametrize(
    ("count", "message"), [(2**40, "over the limit of 64 GiB"), (10**7, "header declares")]
)
def test_read_dataset_rejects_oversized_array_header(count, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (count, 28, 28)}
    )
    with zipfile.ZipFile("set.npz", "w") as archive:
        archive.writestr("images.npy", header.getvalue())
    with pytest.raises(InputError, match=message):
        read_dataset("set.npz")
