"""Training runs on MNIST, Fashion-MNIST and KMNIST, for results/quality.jsonl and pruning.jsonl."""

import json
import shlex
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from typing import Any

from nbrf_jax.evaluation.results import read_results, record_result
from scripts import ROOT, commands

DATASETS = ("mnist", "fashion_mnist", "kmnist")
# Known classes of the five standard open-set splits.
CLASS_SPLITS = ("245983", "326940", "583246", "378405", "634982")
RUNS_DIRECTORY = Path("runs/quality")  # relative to ROOT, where the commands run
BASE_DOMAIN_RUN = "domains/alone/fashion_mnist"
# (run name, config, parent run) of each added domain. The last run holds all three domains.
DOMAIN_RUNS = (
    ("domains/added/mnist", "dcnn-nbrf", BASE_DOMAIN_RUN),
    ("domains/added/kmnist", "dcnn-nbrf", "domains/added/mnist"),
    ("domains/longer/kmnist", "dcnn-domain", "domains/added/mnist"),
)
# The keys are row names in results/quality.jsonl.
ABLATIONS = {
    "nothing changed": "",
    "no noise": "--noise-ratio 0",
    "no strokes": "--patterns turned jigsaw retoned blobs shapes",
    "drawn patterns only": "--patterns strokes blobs shapes",
    "rearranged patterns only": "--patterns turned jigsaw retoned",
    "no augmentation": "--augment 0",
    "constant rate of 0.001": "--schedule constant --learning-rate 0.001",
    "the paper's backbone": "--backbone lenet",
    "NBRF-TI, trained the same way": (
        "--variant NBRF-TI --hidden 64 --batch-size 96 --learning-rate 0.008 --schedule cycle "
        "--weight-decay 0.1 --augment 0.5 --validation-share 0 --noise-ratio 0.25 --keep 0.95"
    ),
}


def run_task(function_name: str, *arguments: object) -> Any:
    """Call a function of `subprocess_tasks` with literal `arguments`, in a child process."""
    imports = f"import json; from scripts.subprocess_tasks import {function_name} as task"
    return json.loads(commands.run_python(f"{imports}; print(json.dumps(task(*{arguments!r})))"))


def read_metrics(run_directory: Path) -> dict[str, Any]:
    """Read `metrics.json` from `run_directory`, which may be relative to the repository."""
    return json.loads((ROOT / run_directory / "metrics.json").read_text("utf-8"))


def _get_resume_flags(run_directory: Path) -> list[str]:
    return ["--resume"] if (ROOT / run_directory / "config.toml").exists() else []


def _list_runs() -> Iterator[tuple[str, str, str, bool]]:
    """Yield each run's name, dataset and flags, and whether to evaluate the baseline detectors."""
    convnet = "--backbone convnet"
    for seed in range(5):
        yield f"paper/{seed}", "mnist", f"--config paper_mnist --seed {seed}", False
        yield f"fast/{seed}", "mnist", f"--config fast --seed {seed}", False
    for dataset in DATASETS:
        yield f"pi/{dataset}/0", dataset, "--seed 0", False
        for seed in range(2):
            yield f"convnet/pi/{dataset}/{seed}", dataset, f"{convnet} --seed {seed}", seed == 0
        yield f"dcnn/{dataset}", dataset, "--config dcnn --test-share 0.4", False
        yield f"domains/alone/{dataset}", dataset, "--config dcnn-nbrf", False
    yield "convnet/cost", "mnist", convnet, False
    for dataset, split in product(DATASETS[:2], CLASS_SPLITS):
        name, flags = f"unseen/{dataset}/{split}", f"--known {' '.join(split)}"
        yield name, dataset, flags, dataset != "mnist"
        yield f"convnet/{name}", dataset, f"{convnet} {flags}", dataset == "mnist"
    base_flags = f"{convnet} --epochs 3 --known {' '.join(CLASS_SPLITS[4])}"
    for ablation, flags in ABLATIONS.items():
        yield f"ablation/{ablation}", "fashion_mnist", f"{base_flags} {flags}", False
    for name, config, parent in DOMAIN_RUNS:
        flags = f"--config {config} --add-to {RUNS_DIRECTORY / parent}"
        yield name, name.split("/")[-1], flags, False


def measure_quality(results_directory: Path, pattern: str, notmnist_path: Path | None) -> None:
    """Train and record the runs that have no row yet.

    Args:
        results_directory: The directory of `quality.jsonl`.
        pattern: A glob that selects row names.
        notmnist_path: An .npz file of notMNIST, as an additional OOD set.
    """
    path, machine = results_directory / "quality.jsonl", commands.query_machine_metadata()
    for name, dataset, flags, has_baselines in _list_runs():
        if not fnmatch(name, pattern) or name in read_results(path):
            continue
        directory = ROOT / RUNS_DIRECTORY / name
        ood_sources = [str(x) for x in (*DATASETS, notmnist_path) if x not in (dataset, None)]
        ood_flags = [] if "unseen/" in name else ["--foreign", *ood_sources]
        arguments = ["--dataset", dataset, *shlex.split(flags)]
        resume_flags = _get_resume_flags(directory)
        training = commands.run_command(
            "train", *arguments, *ood_flags, "--out", directory, *resume_flags
        )
        metrics = read_metrics(directory) | {"dataset": dataset}
        if has_baselines:
            evaluation = commands.run_command(
                "evaluate", directory, "--dataset", dataset, *ood_flags, "--compare", "--json"
            )
            metrics["comparison"] = json.loads(evaluation.output)["comparison"]
        if name == "ablation/nothing changed":
            scores = run_task("evaluate_score_terms", str(directory), dataset, ood_sources)
            metrics["shorter_scores"] = scores
        if "--add-to" in flags and dataset == "kmnist":
            base_directory = str(RUNS_DIRECTORY / BASE_DOMAIN_RUN)
            metrics["mixed"] = run_task("evaluate_domain_routing", str(directory), base_directory)
        row = {key: metrics[key] for key in ("variant", "dataset", "seed")} | {
            "command": shlex.join(["bin/train", *arguments]),
            "machine": machine,
            "metrics": metrics,
            # A resumed command covers only part of the run.
            "seconds": None if resume_flags else training.seconds,
            "peak_megabytes": training.peak_megabytes,
        }
        record_result(path, name, row)


def measure_pruning(results_directory: Path, pattern: str) -> None:
    """Train and prune separable models, and time both. Completed runs are only timed again.

    Args:
        results_directory: The directory of `pruning.jsonl`.
        pattern: A glob that selects row names of the form CONFIG/SEED.
    """
    dataset = "fashion_mnist"
    for seed, config in product(range(3), ("dcnn", "dcnn-nbrf")):
        if not fnmatch(name := f"{config}/{seed}", pattern):
            continue
        directories = {stage: f"runs/pruning/{name}/{stage}" for stage in ("original", "pruned")}
        stage_commands = {
            "original": f"train --config {config} --seed {seed} --foreign mnist kmnist",
            "pruned": f"prune {directories['original']}",
        }
        command_lines = []
        for stage, directory in directories.items():
            command = f"{stage_commands[stage]} --dataset {dataset} --out {directory}"
            if not (ROOT / directory / "metrics.json").exists():
                commands.run_command(*command.split(), *_get_resume_flags(Path(directory)))
            command_lines.append(f"bin/{command}")
        row = {
            "commands": command_lines,
            "machine": commands.query_machine_metadata(),
            "metrics": read_metrics(Path(directories["pruned"])),
            "predict": run_task("time_predictions", dataset, directories),
        }
        record_result(results_directory / "pruning.jsonl", name, row)


def draw_example(output_path: Path) -> None:
    """Train on the packaged digits, and save a figure of predictions to `output_path`."""
    with tempfile.TemporaryDirectory() as directory:
        commands.run_command("train", "--config", "fast", "--dataset", "sample", "--out", directory)
        run_task("draw_example_predictions", directory, str(output_path))
