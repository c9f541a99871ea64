"""`nbrf prune`."""

from __future__ import annotations

import argparse
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbrf_jax.cli import flags, runtime
from nbrf_jax.cli.console import join_lines, print_lines
from nbrf_jax.config.run_config import PruningConfig, merge_settings, read_toml
from nbrf_jax.config.settings import FINE_TUNING_SETTINGS
from nbrf_jax.errors import InputError
from nbrf_jax.files import MODEL_FILE, resolve_model_path
from nbrf_jax.text_tables import format_table

if TYPE_CHECKING:
    from nbrf_jax.workflows.job import PruningJob

PRUNING_SETTINGS = ("pruned_from", "share")
# The data settings that a run directory records and a model file does not.
DATA_SETTINGS = ("foreign", "outliers", "label_column", "drop_columns")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    parser.add_argument("model", type=Path, help=flags.MODEL_HELP)
    parser.add_argument("--dataset", required=True, help="the model's training dataset")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new directory")
    parser.add_argument("--resume", action="store_true", help="continue from the checkpoint there")
    setting_fields = {field.name: field for field in fields(PruningConfig)}
    flags.add_setting_flag(parser, setting_fields["share"])
    data_group = parser.add_argument_group("data (default: as in the model's run)")
    for name in DATA_SETTINGS:
        flags.add_setting_flag(data_group, setting_fields[name])
    fine_tuning_group = parser.add_argument_group("fine-tuning")
    for name, help_text in FINE_TUNING_SETTINGS.items():
        flags.add_setting_flag(fine_tuning_group, setting_fields[name], help_text)


def run(model: Path, out: Path, resume: bool, **options: Any) -> None:
    """Prune and fine-tune a model. Flags override the resumed or the original run's settings."""
    runtime.configure_process()
    from nbrf_jax.workflows.run_directory import CHECKPOINT_FILE, lock_run_directory

    model_path = resolve_model_path(model.expanduser()).resolve()
    overrides = {"pruned_from": str(model_path)} | options
    saved = _read_resumed_settings(out, overrides) if resume else _read_data_settings(model_path)
    settings = saved | overrides
    pruning_settings = {name: settings.pop(name) for name in settings.keys() & PRUNING_SETTINGS}
    config = PruningConfig().with_overrides(pruning_settings | merge_settings(settings).to_dict())
    from nbrf_jax.cli.progress import ProgressReporter
    from nbrf_jax.cli.summaries import print_metrics, print_sample_note
    from nbrf_jax.workflows.job import PruningJob
    from nbrf_jax.workflows.run import run_training

    job = PruningJob(config, out / CHECKPOINT_FILE)
    print(summary := _describe_job(job, config), flush=True)
    try:
        with lock_run_directory(out, config, resume), ProgressReporter() as reporter:
            metrics = run_training(job, out, reporter, summary)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("continue with the same command and --resume") from None
    print_metrics(metrics)
    before, after = _format_metrics(metrics["original"]), _format_metrics(metrics)
    rows = [(title, before[title], after[title]) for title in before]
    print("\n" + format_table(("", "before", "after"), rows))
    print_lines("", f"The model, metrics and plots are in {out}; open report.html there")
    print_sample_note(config.dataset)


def _read_data_settings(model_path: Path) -> dict[str, Any]:
    """Read `DATA_SETTINGS` from the original run, if the model is in its run directory."""
    from nbrf_jax.workflows.run_directory import CONFIG_FILE

    config_path = model_path.with_name(CONFIG_FILE)
    if model_path.name != MODEL_FILE or not config_path.is_file():
        return {}
    _, saved = read_toml(config_path)
    return {name: saved[name] for name in DATA_SETTINGS if name in saved}


def _read_resumed_settings(run_directory: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    from nbrf_jax.workflows.run_directory import find_resumable_config

    _, saved = read_toml(find_resumable_config(run_directory))
    for name in PRUNING_SETTINGS:
        if name in overrides and saved.get(name) != overrides[name]:
            raise InputError(
                f"the run in {run_directory} does not prune this model by this fraction: its "
                f"{name} is {saved.get(name)}, got {overrides[name]}; choose another --out, "
                "without --resume"
            )
    return saved


def _describe_job(job: PruningJob, config: PruningConfig) -> str:
    from nbrf_jax.cli.summaries import describe_exclusions, describe_plan, describe_source
    from nbrf_jax.model.pruning import get_widths

    after = " ".join(map(str, job.plan.widths or ()))  # raises if the model cannot be pruned
    before = " ".join(map(str, get_widths(job.original_model.weights)))
    lines = [
        *describe_source(config.dataset, job.dataset),
        *describe_exclusions(job.dataset),
        describe_plan(job.plan),
        f"Pruning: the layers of {config.pruned_from} go from {before} filters to {after}",
    ]
    return join_lines(lines)


def _format_metrics(metrics: dict[str, Any]) -> dict[str, str]:
    return {
        "filters per layer": " ".join(map(str, metrics["widths"])),
        "parameters": f"{metrics['parameters']:,}",
        "multiplications per image": f"{metrics['multiplications']:,}",
        "accuracy": f"{metrics['accuracy']:.2%}",
        "known images rejected": f"{metrics['known_rejected']:.2%}",
        **{f"AUROC {name}": f"{x['auroc']:.2%}" for name, x in metrics["foreign"].items()},
    }
