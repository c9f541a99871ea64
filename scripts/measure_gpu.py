"""`bin/measure gpu`: run all GPU measurements in priority order, under one timeout.

Each measurement runs the project's commands in subprocesses and is recorded as soon as it ends. A
failure is recorded too, and the later measurements still run. Nothing is downloaded.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from PIL import Image

from nbrf_jax.data.images import count_cores
from nbrf_jax.data.sources import read_dataset
from nbrf_jax.evaluation.results import ResultRow, read_results, record_result
from scripts import ROOT, commands
from scripts.random_weights import write_random_dinov2

TIMEOUT_SECONDS = 480
# Maximum difference between a score on the GPU and on the CPU. The encoder runs in bfloat16.
FLOAT32_TOLERANCE, BFLOAT16_TOLERANCE = 1e-3, 0.05
_TINY_TRAINING = "--max-steps 2 --hidden 4 --batch-size 20"
_TINY_NETWORK = "--classes 3 --hidden 4 --batch 5 --shape 16 16 1"


class Command(NamedTuple):
    """A command's arguments, and the smaller sizes that `--rehearse` appends to them."""

    arguments: str
    rehearsal_arguments: str = _TINY_TRAINING


TRAININGS = {
    "paper": Command("--variant NBRF2-SF"),
    "default": Command(""),
    "separable": Command("--config dcnn"),
    "photos": Command("--backbone dinov2-small --image-size 224", "--image-size 28"),
}
BENCHMARKS = {
    "step": Command("step --variant NBRF2-SF --peer", _TINY_NETWORK),
    "heads": Command("heads --classes 10", "--classes 3 --hidden 4 --batch 5"),
    "photos": Command("photos --count 1024 --peer", "--count 2"),
    "step/seeds": Command(
        "step --variant NBRF2-SF --seeds 10 --peer", f"{_TINY_NETWORK} --seeds 2"
    ),
    "predict": Command("predict --batch 1000 --peer", _TINY_NETWORK),
}


class MeasurementError(Exception):
    """A command failed, timed out, or gave a wrong result."""


@dataclass(frozen=True)
class Runner:
    """Runs commands in a temporary `directory` until the `deadline`, a `time.monotonic` value."""

    directory: Path
    deadline: float
    is_rehearsal: bool
    dataset: str  # digits to train on
    weights_arguments: tuple[str, ...]  # empty if the pretrained weights are in the hub's cache

    def run_command(self, *arguments: str, **environment: str) -> str:
        """Run `nbrf` with `arguments` and extra `environment` variables, and return its stdout."""
        python_path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        try:
            result = subprocess.run(
                [sys.executable, "-m", "nbrf_jax", *arguments],
                cwd=self.directory,
                env=os.environ | {"PYTHONPATH": python_path, **environment},
                capture_output=True,
                text=True,
                timeout=max(self.deadline - time.monotonic(), 0),
            )
        except subprocess.TimeoutExpired:
            raise MeasurementError(f"{arguments[0]} timed out") from None
        if result.returncode:
            print(result.stderr, file=sys.stderr)
            raise MeasurementError(f"{arguments[0]} exited with status {result.returncode}")
        return result.stdout

    def split_arguments(self, command: Command) -> list[str]:
        """Return the argument list of `command` for this run."""
        suffix = command.rehearsal_arguments if self.is_rehearsal else ""
        return shlex.split(f"{command.arguments} {suffix}")

    def train_and_compare(self, name: str) -> ResultRow:
        """Train on the default device, then predict with that model there and on the CPU."""
        is_photos, arguments = name == "photos", self.split_arguments(TRAININGS[name])
        dataset_arguments = ["photos", *self.weights_arguments] if is_photos else [self.dataset]
        run_directory = f"runs/{name}"
        self.run_command(
            "train", *arguments, "--dataset", *dataset_arguments, "--out", run_directory
        )
        predict = ("predict", run_directory, "test-photos" if is_photos else "test.npy", "--jsonl")
        predictions = [
            [json.loads(line) for line in self.run_command(*predict, **environment).splitlines()]
            for environment in ({}, {"JAX_PLATFORMS": "cpu"})
        ]
        tolerance = BFLOAT16_TOLERANCE if is_photos else FLOAT32_TOLERANCE
        return {
            "command": shlex.join(["bin/train", *arguments]),
            "metrics": json.loads((self.directory / run_directory / "metrics.json").read_text())
            | {"dataset": Path(dataset_arguments[0]).name},
            **compare_predictions(predictions[0], predictions[1], tolerance),
            **(self._get_weights_metadata() if is_photos else {}),
        }

    def run_benchmark(self, name: str) -> ResultRow:
        """Return the result of `bench`, with the peers if they are installed."""
        arguments = self.split_arguments(BENCHMARKS[name])
        arguments += ["--rounds", "1" if self.is_rehearsal else "5"]
        if not find_spec("torch"):
            print("PyTorch is not installed, so no peer is timed.", file=sys.stderr)
            arguments = [argument for argument in arguments if argument != "--peer"]
        weights = self.weights_arguments if name == "photos" else ()
        result = json.loads(self.run_command("bench", *arguments, *weights, "--json"))
        result |= self._get_weights_metadata() if name == "photos" else {}
        return {"command": shlex.join(["bin/bench", *arguments]), **result}

    def train_study_cell(self) -> ResultRow:
        """Train the seeds of one cell of the paper's study together."""
        seed_count, start = "2" if self.is_rehearsal else "10", time.perf_counter()
        sizes = "max_steps = 2\nhidden = 4\nbatch_size = 20" if self.is_rehearsal else ""
        (self.directory / "cell.toml").write_text(f'variant = "NBRF2-SF"\n{sizes}')
        options = ("--seeds", seed_count, "--together", seed_count, "--dataset", self.dataset)
        self.run_command("sweep", "cell.toml", *options, "--out", "cell")
        runs = list(read_results(self.directory / "cell").values())
        return {
            "dataset": Path(self.dataset).name,
            "seconds": round(time.perf_counter() - start, 1),
            "seeds_together": min(run["seeds_together"] for run in runs),
            "accuracies": [run["metrics"]["accuracy"] for run in runs],
            "steps": [run["metrics"]["steps"] for run in runs],
        }

    def _get_weights_metadata(self) -> ResultRow:
        return {"weights": "random" if self.weights_arguments else "pretrained"}


def compare_predictions(
    actual: list[ResultRow], expected: list[ResultRow], tolerance: float
) -> ResultRow:
    """Compare two outputs of `predict --jsonl`. Scores beyond `tolerance` add an "error" key."""
    pairs = list(zip(actual, expected, strict=True))
    differences = [abs(first["score"] - second["score"]) for first, second in pairs]
    row: ResultRow = {
        "compared": len(pairs),
        "changed_answers": sum(first["label"] != second["label"] for first, second in pairs),
        "max_score_difference": round(max(differences), 7),
        "mean_score_difference": round(mean(differences), 7),
    }
    if not all(difference <= tolerance for difference in differences):
        row["error"] = f"scores differ from the CPU's by more than {tolerance}"
    return row


def _prepare_runner(directory: Path, is_rehearsal: bool, dataset: str, deadline: float) -> Runner:
    """Write the inputs into `directory`: test digits, digits as JPEG files, and any weights."""
    from huggingface_hub import try_to_load_from_cache

    from nbrf_jax.config.registry import DINOV2_SMALL

    images, labels = read_dataset("sample").merge_splits()
    assert labels is not None
    indices = np.random.default_rng(0).permutation(np.flatnonzero(labels < 3))
    train_indices, test_indices = np.split(indices[: 80 if is_rehearsal else 400], [-20])
    np.save(directory / "test.npy", images[:: len(images) // (20 if is_rehearsal else 1000)])
    for name, subset in (("photos", train_indices), ("test-photos", test_indices)):
        for index in subset:
            path = directory / name / str(labels[index]) / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[index].squeeze()).resize((320, 240)).save(path)
    if is_rehearsal:
        dataset = str(directory / "digits.npz")
        crops, train_indices = images[:, 6:-6, 6:-6], indices[80:230]
        # Seeds train together only if they share their data, so the test split must be fixed.
        np.savez(
            dataset,
            images=crops[train_indices],
            labels=labels[train_indices],
            test_images=crops[test_indices],
            test_labels=labels[test_indices],
        )
        np.save(directory / "test.npy", crops[test_indices])
    cached_path = try_to_load_from_cache(
        DINOV2_SMALL.hub_name, "model.safetensors", revision=DINOV2_SMALL.revision
    )
    if isinstance(cached_path, str) and not is_rehearsal:
        return Runner(directory, deadline, is_rehearsal, dataset, ())
    print("The encoder has random weights, so its accuracy is not meaningful.", file=sys.stderr)
    write_random_dinov2(directory / "weights", is_tiny=is_rehearsal)
    weights_arguments = ("--weights", str(directory / "weights"))
    return Runner(directory, deadline, is_rehearsal, dataset, weights_arguments)


def run_gpu_measurements(
    results_directory: Path, pattern: str, is_rehearsal: bool, dataset: str
) -> list[str]:
    """Run the measurements whose names match `pattern`, and return the names of those that failed.

    Args:
        results_directory: The directory of `speed-gpu.jsonl`, or of `rehearsal.jsonl`.
        pattern: A glob, such as "step*".
        is_rehearsal: Whether this is a dry run: tiny sizes, any device and a longer timeout.
        dataset: A local data set of 28x28 digits, as for `train --dataset`.
    """
    deadline = time.monotonic() + TIMEOUT_SECONDS * (10 if is_rehearsal else 1)
    os.environ["HF_HUB_OFFLINE"] = "1"
    machine, failures = commands.query_machine_metadata(), []
    if machine["device"] == "cpu" and not is_rehearsal:
        sys.exit("error: JAX finds no GPU; add --rehearse to run the same code on a CPU")
    path = results_directory / ("rehearsal.jsonl" if is_rehearsal else "speed-gpu.jsonl")

    def run_measurement(name: str, function: Callable[[], ResultRow]) -> None:
        if not fnmatch(name, pattern):
            return
        start = time.perf_counter()
        try:
            row = function()
        except Exception as error:  # one failure must not cancel the remaining measurements
            row = {"error": f"{type(error).__name__}: {error}"}
        if "error" in row:
            failures.append(name)
        # A failure does not overwrite an earlier result.
        if row.keys() != {"error"} or name not in read_results(path):
            record_result(path, name, {"machine": machine, **row})
        seconds = time.perf_counter() - start
        print(f"{name}: {row.get('error', 'done')} ({seconds:.0f} s)", flush=True)

    with TemporaryDirectory() as directory:
        runner = _prepare_runner(Path(directory), is_rehearsal, dataset, deadline)
        # The trainings run concurrently: they mostly compile, and are not timed as benchmarks.
        with ThreadPoolExecutor(count_cores()) as pool:
            for name in TRAININGS:
                pool.submit(
                    run_measurement, f"train/{name}", partial(runner.train_and_compare, name)
                )
        for name in BENCHMARKS:
            run_measurement(name, partial(runner.run_benchmark, name))
        run_measurement("study", runner.train_study_cell)
    return failures
