"""Vmapped seeds, multiple devices and multiple hosts match a single-device run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import (
    FAST_SETTINGS,
    ROOT,
    STORED_DIRECTORY,
    assert_close,
    make_bar_images,
    save_bar_dataset,
    save_image_directory,
)

import nbrf_jax
from nbrf_jax.cli.main import main
from nbrf_jax.errors import DivergedError
from nbrf_jax.training.fit import build_model, create_task
from nbrf_jax.training.gradient import prepare_run, train_seeds

# Covers batch norm in each layer, image noise, dropout, padding and an odd row count.
TRAIN = [
    *("train", "--dataset=bars.npz", "--variant=NBRF-TI", "--backbone=convnet", "--hidden=8"),
    *("--batch-size=25", "--noise-ratio=0.5", "--dropout=0.2", "--epochs=2", "--threshold=search"),
]
LOOPBACK_ONLY = [
    *("unshare", "--map-root-user", "--net", "--uts", sys.executable, "-c"),
    """
import fcntl, socket, struct, subprocess, sys
SET_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
socket.sethostname("localhost")
hosts = [subprocess.Popen([*sys.argv[3:], *flags.split()]) for flags in sys.argv[1:3]]
try:
    print([host.wait(200) for host in hosts])
finally:
    for host in hosts:
        host.kill()
""",
]


def test_train_seeds_matches_separate_runs_with_early_stopping():
    images, labels = make_bar_images()
    labels = np.where(np.arange(120) % 4, labels, np.random.default_rng(0).permutation(labels))
    settings = FAST_SETTINGS | {"variant": "NBRF2-TI", "epochs": 12, "patience": 1}
    tasks = [create_task(images, labels, seed=seed, **settings) for seed in range(3)]
    runs = list(map(prepare_run, tasks))
    assert train_seeds(runs) == [None] * 3
    vmapped = [build_model(task, run.get_result()) for task, run in zip(tasks, runs, strict=True)]
    assert len({model.training["steps"] for model in vmapped}) > 1
    for seed, model in enumerate(vmapped):
        separate = nbrf_jax.fit(images, labels, seed=seed, **settings)
        for name in ("steps", "best_epoch"):
            assert model.training[name] == separate.training[name]
        assert_close(*(np.array(x.training["history"])[:, :-1] for x in (model, separate)), 1e-4)
        assert_close(model.predict(images).score, separate.predict(images).score, 1e-2)


def test_train_seeds_isolates_diverged_seed():
    settings = FAST_SETTINGS | {"variant": "NBRF2-TI", "epochs": 12, "patience": 1}
    tasks = [create_task(*make_bar_images(), seed=seed, **settings) for seed in range(3)]
    runs = list(map(prepare_run, tasks))
    runs[1].progress.state.weights.params["heads"]["output_bias"] *= np.nan
    errors = train_seeds(runs)
    assert [type(x) for x in errors] == [type(None), DivergedError, type(None)]
    assert (
        build_model(tasks[2], runs[2].get_result()).predict(make_bar_images()[0]).best_class
        == make_bar_images()[1]
    ).all()
    with pytest.raises(nbrf_jax.InputError, match="same data and settings"):
        train_seeds(
            [prepare_run(create_task(*make_bar_images(seed=seed), **settings)) for seed in range(2)]
        )


def run_command(*prefix):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    return subprocess.run(prefix, env=environment, capture_output=True, text=True, check=True)


def assert_same_run(run_directory):
    assert main([*TRAIN, "--out=one"]) == 0
    actual, expected = (load_file(f"{x}/checkpoint.safetensors") for x in (run_directory, "one"))
    assert any("batch_stats/norm2/variance" in name for name in expected)
    for name in expected:
        # Adam normalizes a near-zero gradient to a full step, which amplifies its rounding error.
        assert_close(
            {name: actual[name]}, {name: expected[name]}, 1e-2 if "params" in name else 1e-3
        )
    assert actual.keys() == expected.keys()
    assert nbrf_jax.load(run_directory).threshold == nbrf_jax.load("one").threshold


def test_two_devices_match_one_device():
    save_bar_dataset("bars.npz")
    process = run_command(sys.executable, "-m", "nbrf_jax", *TRAIN, "--devices=2", "--out=two")
    assert "2 devices" in process.stdout
    assert_same_run("two")


DEVICE_RECORDING_SCRIPT = """
import sys
from nbrf_jax.encoders import vit
from nbrf_jax.cli.main import main
device_ids = set()
def record(function):
    def call(*arguments):
        views = function(*arguments)
        device_ids.update(device.id for device in views.devices())
        return views
    return call
vit.compute_views = record(vit.compute_views)
status = main(sys.argv[1:])
print(sorted(device_ids), file=sys.stderr)
sys.exit(status)
"""


def test_encoding_on_two_devices_matches_one_device(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    save_image_directory("photos", *make_bar_images(30, side=64))
    train = (
        "train",
        "--dataset=photos",
        f"--weights={STORED_DIRECTORY / 'tiny-dinov2'}",
        "--image-size=70",
    )
    outputs = [
        run_command(sys.executable, "-c", DEVICE_RECORDING_SCRIPT, *arguments)
        for arguments in (
            (*train, "--out=two", "--devices=2"),
            ("predict", "two", "photos", "--devices=2"),
            ("predict", "two", "photos"),
        )
    ]
    assert [x.stderr.splitlines()[-1] for x in outputs] == ["[0, 1]", "[0, 1]", "[0]"]
    assert outputs[1].stdout == outputs[2].stdout
    assert nbrf_jax.load("two").plan.settings.variant == "NBRF-K"


def run_on_two_hosts(*host_flags, program=("-m", "nbrf_jax")):
    """Run both hosts in a network namespace that has only a loopback interface."""
    if not shutil.which("unshare") or subprocess.run([*LOOPBACK_ONLY[:4], "true"]).returncode:
        pytest.skip("needs a network namespace")
    host_arguments = [f"--host={index}/2 {flags}" for index, flags in enumerate(host_flags)]
    shared = (sys.executable, *program, *TRAIN, "--coordinator=127.0.0.1:7777")
    return run_command(*LOOPBACK_ONLY, *host_arguments, *shared)


# The first host's evaluation blocks until the second host exits.
SLOW_EVALUATION_SCRIPT = """
import fcntl, functools, sys
import jax
from nbrf_jax.cli.main import main
from nbrf_jax.workflows.job import TrainingJob
join = jax.distributed.initialize
jax.distributed.initialize = functools.partial(join, shutdown_timeout_seconds=30)
alive, score = open("alive", "w"), TrainingJob.evaluate
def score_slowly(*arguments, **keywords):
    fcntl.flock(alive, fcntl.LOCK_EX)
    return score(*arguments, **keywords)
TrainingJob.evaluate = score_slowly
if "--host=1/2" in sys.argv:
    fcntl.flock(alive, fcntl.LOCK_EX)
sys.exit(main())
"""


def test_two_hosts_match_one_and_only_primary_writes():
    save_bar_dataset("bars.npz")
    process = run_on_two_hosts("--out=two", "--out=unused", program=("-c", SLOW_EVALUATION_SCRIPT))
    assert process.stdout.endswith("[0, 0]\n"), process.stderr
    assert process.stdout.count("2 devices") == 2 and not Path("unused").exists()
    assert_same_run("two")


def test_hosts_with_different_settings_are_rejected():
    save_bar_dataset("bars.npz")
    process = run_on_two_hosts("--seed=1", "--seed=2")
    assert process.stdout.endswith("[2, 2]\n") and "the hosts differ" in process.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host=0/2"], "must be passed together"),
        (["--host=2/2", "--coordinator=localhost:1"], "hosts count from 0"),
        (["--host=0/2", "--coordinator=localhost"], "host and port"),
    ],
)
def test_invalid_host_flags_exit_with_usage_error(flags, message, capsys):
    assert main([*TRAIN, *flags]) == 2 and message in capsys.readouterr().err


MEMORY_SCRIPT = """
import jax, numpy as np
from nbrf_jax import device
from nbrf_jax.training.fit import create_task
from nbrf_jax.training.gradient import prepare_run
images = np.random.default_rng(0).integers(0, 256, (48, 16, 16), "u1")
for config in (device.CPU, device.GPU):
    for count in (1, 2):
        options = {"variant": "NBRF-SI", "hidden": 8, "batch_size": 40, "device_config": config}
        task = create_task(images, np.arange(48) % 3, devices=jax.devices()[:count], **options)
        run = prepare_run(task)
        loop, progress = run.trainer.loop, run.progress
        loop.train(0, progress.state, progress.metrics, run.trainer.shuffle_indices(1), 1)
        print(list(loop._programs.values())[-1].memory_analysis().temp_size_in_bytes)
"""


def test_sharding_reduces_temporary_memory_per_device(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    sizes = list(map(int, run_command(sys.executable, "-c", MEMORY_SCRIPT).stdout.split()))
    assert sizes[1] < 0.7 * sizes[0] and sizes[3] < 0.7 * sizes[2], sizes
