"""Generate the docs' tables from results/, between `<!-- table NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

from nbrf_jax.benchmarks import tables
from nbrf_jax.evaluation.results import ResultRow, describe_hardware, read_results
from nbrf_jax.evaluation.study import Study, read_step_benchmark
from nbrf_jax.reporting.study_report import write_study_report
from nbrf_jax.text_tables import format_table
from scripts import RESULTS, ROOT, quality_tables
from scripts.quality_tables import format_percent, select_rows

NOT_MEASURED = "Not measured."
_TABLE_PATTERN = re.compile(r"(<!-- table (\S+) -->\n).*?(<!-- end -->)", re.S)


def render_tables(text: str) -> str:
    """Return the Markdown `text` with every marked table regenerated."""
    return _TABLE_PATTERN.sub(lambda match: f"{match[1]}{TABLES[match[2]]()}\n{match[3]}", text)


def update_pages() -> None:
    """Regenerate the study's report, and the tables in the README and the manual."""
    study = Study(select_rows("paper/rows.jsonl"))
    write_study_report(
        study, RESULTS / "paper" / "report", read_step_benchmark(RESULTS / "speed-cpu.jsonl")
    )
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        page.write_text(render_tables(page.read_text("utf-8")), "utf-8")


def _read_speed_rows(device: str = "cpu") -> dict[str, ResultRow]:
    return read_results(RESULTS / f"speed-{device}.jsonl")


def _format_benchmark(row: ResultRow) -> str:
    return f"```sh\n{row['command']}\n```\n\n{tables.format_benchmark_report(row)}"


def _format_cpu_benchmark(name: str) -> str:
    row = _read_speed_rows().get(name)
    return _format_benchmark(row) if row else NOT_MEASURED


def _format_speed_headline() -> str:
    results, rows = _read_speed_rows(), []
    titles = {
        "step": "training step of the paper's variants",
        "predict": "prediction with the paper's network",
        "photos": "prediction from photos, default model",
    }
    for name in filter(results.__contains__, titles):
        speedups = []
        for case in results[name]["rows"]:
            peer_times = {key: timing["ms"] for key, timing in case["timings"].items()}
            milliseconds = peer_times.pop("nbrf_jax")
            if peer_times and case.get("config", "default") == "default":
                speedups.append(min(peer_times.values()) / milliseconds)
        if speedups:
            rows.append(
                (titles[name], f"{geometric_mean(speedups):.2f}x", describe_hardware(results[name]))
            )
    header = ("Workload", "Speed-up over the fastest peer", "Machine")
    return format_table(header, rows) if rows else NOT_MEASURED


def _format_commands() -> str:
    if not (result := _read_speed_rows().get("commands")):
        return NOT_MEASURED
    times = [("`bin/train --help`", result["help_seconds"])]
    for variant, run in result["train"].items():
        command, accuracy = f"`bin/train --variant {variant}`", run["metrics"]["accuracy"]
        times.append((f"{command}, to its first step", run["first_step_seconds"]))
        times.append((f"{command}, to the end ({accuracy:.1%} accuracy)", run["seconds"]))
    epoch = result["epoch"]
    compute_seconds = epoch["steps_seconds"] + epoch["validation_seconds"]
    times.append(("an epoch of NBRF2-SF on 60,000 images, with checkpoints", epoch["seconds"]))
    times.append(("its steps and validation, timed separately", compute_seconds))
    rows = [(title, f"{seconds:.2f}") for title, seconds in times]
    return format_table((f"On {describe_hardware(result)}", "seconds"), rows)


def _format_gpu_results() -> str:
    results = _read_speed_rows("gpu")
    sections = [_format_benchmark(row) for row in results.values() if "bench" in row]
    comparisons = [
        (
            f"`{row['command']}`" + (", random weights" if row.get("weights") == "random" else ""),
            format_percent([row["metrics"]["accuracy"]]),
            f"{row['changed_answers']} of {row['compared']:,}",
            f"{row['max_score_difference']:.4f}",
        )
        for row in results.values()
        if "compared" in row
    ]
    if comparisons:
        header = ("", "accuracy, %", "predictions that differ on the CPU", "max score difference")
        sections.append(format_table(header, comparisons))
    if "accuracies" in (study := results.get("study", {})):
        sections.append(
            f"{len(study['accuracies'])} seeds of NBRF2-SF on {study['dataset']} take "
            f"{study['seconds']:.0f} s together, with a mean accuracy of "
            f"{format_percent(study['accuracies'])}%."
        )
    return "\n\n".join(sections) or NOT_MEASURED


TABLES: dict[str, Callable[[], str]] = {
    **quality_tables.TABLES,
    **{
        f"speed-{name}": partial(_format_cpu_benchmark, name)
        for name in ("step", "predict", "heads", "photos")
    },
    "speed-headline": _format_speed_headline,
    "speed-commands": _format_commands,
    "gpu": _format_gpu_results,
}
