"""`nbrf evaluate`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbrf_jax.cli import flags, runtime
from nbrf_jax.cli.console import print_lines
from nbrf_jax.config.run_config import RunConfig
from nbrf_jax.errors import InputError, add_error_context
from nbrf_jax.files import resolve_model_path

if TYPE_CHECKING:
    from nbrf_jax.data.dataset import Dataset
    from nbrf_jax.model.classifier import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    flags.add_model_flags(parser)
    parser.add_argument("--dataset", required=True, help=flags.get_setting_help("dataset"))
    flags.add_setting_flag(parser, flags.SETTING_FIELDS["foreign"])
    flags.add_column_flags(parser)
    flags.add_threshold_flags(parser).add_argument(
        "--max-foreign",
        type=float,
        metavar="SHARE",
        help="calibrate the threshold to this acceptance rate on the OOD sets",
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML report")
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="save the model with the new threshold"
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also evaluate baseline OOD detectors, on a CNN-FF trained with the same settings",
    )
    flags.add_json_flag(parser)


def run(
    model: Path,
    weights: Path | None,
    domain: str | None,
    dataset: str,
    max_foreign: float | None,
    report: Path | None,
    save: Path | None,
    compare: bool,
    as_json: bool,
    label_column: str | None,
    drop_columns: Sequence[str],
    foreign: Sequence[str] | None = None,
    **threshold_options: Any,
) -> None:
    """Print a model's test metrics. With `as_json`, all other output goes to stderr."""
    if save is not None and save.exists():
        raise InputError(f"{save} exists; pass a new path to --save")
    runtime.configure_process()
    from nbrf_jax.cli.progress import ProgressReporter
    from nbrf_jax.cli.summaries import print_metrics, print_sample_note
    from nbrf_jax.data.sources import get_default_ood_sources, read_dataset, resolve_source
    from nbrf_jax.evaluation.evaluate import evaluate_model
    from nbrf_jax.evaluation.test_set import find_test_candidates, read_ood_sets, select_test_set
    from nbrf_jax.model.domains import Domains, load_domains

    if report is not None:
        from nbrf_jax.reporting.neighbors import load_neighbor_index
        from nbrf_jax.reporting.run_report import (
            resolve_predictions_path,
            write_predictions,
            write_run_report,
        )

        resolve_predictions_path(report)  # raises before any work if either file cannot be replaced
    domains, source = load_domains(model, weights), resolve_source(dataset)
    default_domain = RunConfig(dataset=source).domain_name
    classifier = domains.select_model(
        domain or (default_domain if default_domain in domains else None)
    )
    classifier = flags.ThresholdOverrides(**threshold_options).apply_to(classifier)

    def read_data(test_only: bool) -> Dataset:
        raw_data = read_dataset(source, test_only, True, label_column, tuple(drop_columns))
        with add_error_context(dataset):
            return classifier.preprocessing.align_dataset(raw_data)

    data = read_data(test_only=not (classifier.pooled or compare))
    with add_error_context(dataset):
        has_unseen_classes = (find_test_candidates(classifier, data)[1] < 0).any()
    if (has_unseen_classes or report) and data.train is None:
        with suppress(InputError):  # the dataset may consist of a test split only
            data = read_data(test_only=False)
    with redirect_stdout(sys.stderr if as_json else sys.stdout), ProgressReporter() as reporter:
        print(summary := _describe_test_data(source, data, classifier), flush=True)
        ood_sources = get_default_ood_sources(source) if foreign is None else foreign
        ood_examples = read_ood_sets(classifier.stage, ood_sources, reporter)
        with add_error_context(dataset):
            test_set = select_test_set(classifier, data, ood_examples, reporter)
        if max_foreign is not None:
            if not test_set.ood_sets:
                raise InputError("--max-foreign needs at least 1 OOD set, got 0; pass --foreign")
            ood_inputs = [examples.inputs for examples in test_set.ood_sets.values()]
            classifier = classifier.calibrate_on_outliers(max_foreign, ood_inputs)
            print("The threshold is calibrated on the OOD sets, so their rejection rate is biased.")
    evaluation = evaluate_model(classifier, test_set)
    metrics = {"dataset": source, **evaluation.metrics}
    if save is not None:
        Domains({**domains, classifier.domain: classifier}).save(save)
    if report is not None:
        neighbors = load_neighbor_index(model, classifier, source, data)
        evaluation = replace(evaluation, metrics=metrics)
        write_run_report(report, classifier, test_set, evaluation, neighbors, summary)
        write_predictions(
            csv_path := resolve_predictions_path(report), classifier, test_set, evaluation
        )
        print_lines(f"Wrote the report to {report}, and predictions to {csv_path}", file=sys.stderr)
    if compare:
        from nbrf_jax.evaluation.baselines import evaluate_baselines

        baseline_path = _get_baseline_path(model, list(domains).index(classifier.domain))
        with redirect_stdout(sys.stderr), ProgressReporter() as reporter:
            metrics["comparison"] = evaluate_baselines(
                classifier, data, test_set, baseline_path, reporter
            )
    if as_json:
        print(json.dumps(metrics, indent=2))
    else:
        print_metrics(metrics)
        print_sample_note(source)


def _get_baseline_path(model_path: Path, domain_index: int) -> Path:
    path = resolve_model_path(model_path)
    suffix = f"-{domain_index + 1}" if domain_index else ""
    return path.with_stem(f"{path.stem}-cnn-ff{suffix}")


def _describe_test_data(source: str, dataset: Dataset, model: Model) -> str:
    import numpy as np

    from nbrf_jax.cli.summaries import describe_dataset
    from nbrf_jax.evaluation.test_set import find_test_candidates

    row_indices, class_indices = find_test_candidates(model, dataset)
    unlabeled_count = sum(len(split.inputs) for split in dataset.splits if split.labels is None)
    labels = np.concatenate([split.labels for split in dataset.splits if split.labels is not None])
    labels = labels[row_indices - unlabeled_count]
    sizes = f"{len(labels):,}"
    if dataset.test:
        splits = {"training": dataset.train, "test": dataset.test}
        sizes = " and ".join(f"{len(x.inputs):,} {name}" for name, x in splits.items() if x)
    split_text = f"{sizes} examples; any that the model was trained on are excluded"
    is_known = class_indices >= 0
    return describe_dataset(source, dataset, labels[is_known], labels[~is_known], split_text)
