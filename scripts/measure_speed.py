"""CPU timings: the benchmarks, whole commands, and scaling with the size of the data."""

import json
import shlex
import sys
import tempfile
import time
from fnmatch import fnmatch
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median

from nbrf_jax.data.sources import read_dataset
from nbrf_jax.evaluation.results import ResultRow, record_result
from nbrf_jax.text_tables import format_table
from scripts import commands
from scripts.measure_quality import read_metrics, run_task

SEPARABLE_ABLATIONS = {
    "separable": "none",
    "separable-stochastic-pool": "stochastic pooling",
    "separable-learned-pool": "learned pooling",
    "separable-ordinary-conv": "standard convolutions",
    "separable-flatten": "flattening",
    "separable-no-norm": "no batch norm",
}
_TEXTBOOK_STEP = "step --variant NBRF2-SF NBRF-TI --textbook --rounds 3"
_SEPARABLE_STEP = "step --hidden 24 --batch 96 --variant CNN-FF"
BENCHMARKS = {
    "step": "step --peer --rounds 5",
    "predict": "predict --peer --batch 1 10 100 1000",
    "heads": "heads --rounds 5",
    "pi": "step --variant NBRF-PI --backbone convnet convnet-deep",
    "photos": "photos --config default photos-fast --peer --count 24 --rounds 3",
    "shapes/batch": f"{_TEXTBOOK_STEP} --batch 32 100 512",
    "shapes/colour": f"{_TEXTBOOK_STEP} --shape 64 64 3 --hidden 100",
    "shapes/odd": f"{_TEXTBOOK_STEP} --shape 37 23 1 --batch 61",
    "shapes/classes": f"{_TEXTBOOK_STEP} --classes 100 --hidden 32",
    "separable": f"{_SEPARABLE_STEP} NBRF2-SF NBRF-TI --backbone separable --peer",
    "separable/colour": f"{_SEPARABLE_STEP} --backbone separable --shape 64 64 3 --peer",
    "separable/odd": f"{_SEPARABLE_STEP} --backbone separable --shape 37 23 1 --batch 61 --peer",
    "separable-predict": "predict --hidden 24 --variant CNN-FF --backbone separable --peer",
    "parts": f"{_SEPARABLE_STEP} --backbone {' '.join(SEPARABLE_ABLATIONS)} --rounds 5",
}


def measure_speed(results_directory: Path, pattern: str) -> None:
    """Record the timings whose names match `pattern` in `results_directory`/speed-cpu.jsonl."""
    path, machine = results_directory / "speed-cpu.jsonl", commands.query_machine_metadata()
    if (device := machine["device"]) != "cpu":
        sys.exit(f"error: speed requires a CPU, got {device}; set JAX_PLATFORMS=cpu, or use gpu")
    for name, command in BENCHMARKS.items():
        if fnmatch(name, pattern):
            arguments = [x for x in command.split() if x != "--peer" or find_spec("torch")]
            plot = ["--plot", path.with_name("speed-cpu-heads.png")] if name == "heads" else []
            result = json.loads(commands.run_command("bench", *arguments, *plot, "--json").output)
            record_result(path, name, {"command": shlex.join(["bin/bench", *arguments]), **result})
    if fnmatch("commands", pattern):
        with tempfile.TemporaryDirectory() as directory:
            record_result(path, "commands", {"machine": machine, **_time_commands(Path(directory))})
    if fnmatch("tests", pattern):
        tests = commands.run_command("test")
        summary = tests.output.splitlines()[-1]
        record_result(
            path, "tests", {"machine": machine, "seconds": tests.seconds, "summary": summary}
        )


def _time_commands(directory: Path) -> ResultRow:
    """Time start-up, training on the sample with a warm compilation cache, and one full epoch."""

    def find_line_times(result: commands.CommandResult, text: str) -> list[float]:
        lines = zip(result.output.splitlines(), result.line_seconds, strict=True)
        return [seconds for line, seconds in lines if line.startswith("epoch") and text in line]

    help_seconds = median(commands.run_command("train", "--help").seconds for _ in range(5))
    trainings = {}
    for variant in ("NBRF2-SF", "NBRF-PI"):
        commands.run_command(
            "train", "--variant", variant, "--out", directory / f"{variant}-warmup"
        )
        result = commands.run_command("train", "--variant", variant, "--out", directory / variant)
        trainings[variant] = {
            "first_step_seconds": round(find_line_times(result, "")[0], 2),
            "seconds": result.seconds,
            "metrics": read_metrics(directory / variant),
        }
    epoch = run_task("time_epoch_stages", dataset := str(directory / "random.npz"))
    flags = ("--variant=NBRF2-SF", "--epochs=4", "--patience=3")
    result = commands.run_command(
        "train", *flags, "--dataset", dataset, "--out", directory / "epochs"
    )
    end_times = find_line_times(result, "validation loss")
    epoch["seconds"] = round(median(end - start for start, end in pairwise(end_times)), 2)
    return {"help_seconds": help_seconds, "train": trainings, "epoch": epoch}


def measure_scaling(results_directory: Path) -> None:
    """Record time and peak memory at two data sizes in `results_directory`/scale.jsonl."""
    machine = commands.query_machine_metadata()

    def record_command(name: str, *arguments: str, **extra: float) -> None:
        result = commands.run_command(name.split("/")[0], *arguments)
        row = {"seconds": result.seconds, "peak_megabytes": result.peak_megabytes, **extra}
        record_result(results_directory / "scale.jsonl", name, {"machine": machine, **row})
        print(name, row)

    with tempfile.TemporaryDirectory() as directory:
        for count in (60_000, 600_000):
            dataset, model = f"{directory}/{count}.npz", f"{directory}/run-{count}"
            run_task("write_digit_arrays", dataset, count)
            record_command(f"train/{count}", "--dataset", dataset, "--epochs=1", "--out", model)
        for count in (10_000, 100_000):
            seconds = run_task("time_png_decoding", images := f"{directory}/png-{count}", count)
            record_command(f"predict/{count}", model, images, decoding_seconds=seconds)


def measure_listing(file_counts: tuple[int, ...] = (30_000, 100_000, 300_000)) -> str:
    """Tabulate the CPU seconds to list datasets of `file_counts` empty files, in two layouts."""
    import pandas  # noqa: F401  # exclude the import from the timings

    def time_listing(directory: str, file_count: int) -> str:
        start_time = time.process_time()
        assert len(read_dataset(directory).merge_splits().inputs) == file_count
        return f"{time.process_time() - start_time:.1f}"

    rows = []
    for count in file_counts:
        with tempfile.TemporaryDirectory() as directory:
            for index in range(count):
                path = Path(directory, f"part{index % 100}", f"{index}.jpg")
                path.parent.mkdir(exist_ok=True)
                path.touch()
            directory_seconds = time_listing(directory, count)
            labels = "".join(f"{index},class{index % 7}\n" for index in range(count))
            Path(directory, "labels.csv").write_text(f"id,label\n{labels}")
            rows.append((f"{count:,}", directory_seconds, time_listing(directory, count)))
    return format_table(("files", "class directories, s", "annotation table, s"), rows)
