"""One training run, from a job to a directory of results."""

import json
from pathlib import Path
from typing import Any

import jax

from nbrf_jax.files import MODEL_FILE, write_text_atomically
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.domains import Domains
from nbrf_jax.reporting.manifest import (
    TrainingManifest,
    format_example_names,
    write_csv,
    write_manifest,
)
from nbrf_jax.reporting.neighbors import build_neighbor_index
from nbrf_jax.reporting.run_report import (
    PREDICTIONS_FILE,
    REPORT_FILE,
    write_predictions,
    write_run_report,
)
from nbrf_jax.training import fit
from nbrf_jax.training.noise_samples import preview_noise
from nbrf_jax.training.observer import EpochRecord, Observer
from nbrf_jax.training.task import Task
from nbrf_jax.workflows.job import TrainingJob
from nbrf_jax.workflows.run_directory import CONFIG_FILE


def run_training(
    job: TrainingJob,
    run_directory: Path | None,
    observer: Observer | None = None,
    description: str = "",
) -> dict[str, Any]:
    """Train or resume a model, evaluate it, and write the results.

    Args:
        job: the data and settings.
        run_directory: None on a secondary host of a multi-host run, which writes nothing.
        observer: receives the reading and training progress.
        description: lines about the data and the plan, for the report.

    Returns:
        The contents of `metrics.json`, or an empty dictionary on a secondary host.
    """
    task, test_set = job.load_data(observer)
    model = fit.train_model(task)
    # Disconnect now, since evaluation can outlast the other hosts' shutdown timeout.
    jax.distributed.shutdown()
    if run_directory is None:
        return {}
    Domains({**(job.base_domains or {}), model.domain: model}).save(run_directory / MODEL_FILE)
    write_text_atomically(run_directory / CONFIG_FILE, job.resolved_config.to_toml())
    write_csv(run_directory / "history.csv", [EpochRecord._fields, *model.training["history"]])
    paths = format_example_names(job.config.dataset, task.examples.source, task.examples.rows)
    class_names = model.class_names
    manifest = TrainingManifest(paths, [class_names[index] for index in task.indices])
    write_manifest(run_directory, manifest)
    evaluation = job.evaluate(model, test_set)
    write_text_atomically(
        run_directory / "metrics.json", json.dumps(evaluation.metrics, indent=2) + "\n"
    )
    write_predictions(run_directory / PREDICTIONS_FILE, model, test_set, evaluation)
    neighbor_index = build_neighbor_index(model, task.examples, manifest)
    report_pngs = write_run_report(
        run_directory / REPORT_FILE, model, test_set, evaluation, neighbor_index, description
    )
    _save_figures(run_directory, model, task, report_pngs)
    return evaluation.metrics


def _save_figures(
    run_directory: Path, model: Model, task: Task, report_pngs: dict[str, bytes]
) -> None:
    from nbrf_jax.reporting import figures

    plots: dict[str, Any] = {name: report_pngs[name] for name in ("confusion", "scores")}
    if model.plan.variant.solver.is_iterative:
        history, best_epoch = model.training["history"], model.training["best_epoch"]
        plots["curves"] = figures.plot_learning_curves(history, best_epoch)
        if task.outliers is None and (samples := preview_noise(model, task.examples)):
            plots["noise"] = figures.plot_samples(samples)
        if model.plan.backbone.has_feature_maps:
            images = task.examples.inputs[:1]
            maps = jax.device_get(task.create_network().compute_feature_maps(model.weights, images))
            plots["feature_maps"] = figures.plot_feature_maps(images[0], maps)
    for name, figure in plots.items():
        figures.save_figure(figure, run_directory / f"{name}.png")
