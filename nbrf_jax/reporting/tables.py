"""The tables of run reports and sweep reports, as formatted text. Loads without JAX."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from nbrf_jax.errors import escape_control_characters
from nbrf_jax.evaluation.results import Estimate, ResultRow, average_by_seed, estimate_mean
from nbrf_jax.evaluation.study import MetricGetter, Study, get_step_count
from nbrf_jax.model.thresholds import format_score

MAX_TABLE_ROWS = 200
MAX_NAME_LENGTH = 40
RISK_LEVELS = (0.01, 0.02, 0.05, 0.1)

_MethodColumn = Callable[[str], Estimate | None]  # from a method name to its cell
_RunsBySeed = dict[int, ResultRow]


class Table(NamedTuple):
    """Column titles, and rows whose first cell is the row title."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def truncate_text(text: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Escape control characters in `text`, and elide its middle if it exceeds `max_length`."""
    half = max_length // 2
    return escape_control_characters(
        text if len(text) <= max_length else f"{text[: half - 1]}…{text[-half:]}"
    )


def build_summary_table(metrics: Mapping[str, Any], counts: ndarray) -> Table:
    """Summarise an evaluation's `metrics` and its confusion `counts` [classes, classes + 1]."""
    total, accepted = metrics["images"], int(counts[:, :-1].sum())
    threshold = format_score(metrics["threshold"])
    rows = [
        ("Accuracy without rejection", _format_ratio(round(metrics["accuracy"] * total), total)),
        (f"Rejected as unknown, at threshold {threshold}", _format_ratio(total - accepted, total)),
        ("Error rate among accepted", _format_ratio(accepted - int(counts.trace()), accepted)),
    ]
    for name, ood_metrics in metrics["foreign"].items():
        title, count = f"OOD set {truncate_text(name)}", ood_metrics["images"]
        rejected = _format_ratio(round(ood_metrics["rejected"] * count), count)
        rows += [
            (f"{title}: rejected", rejected),
            (f"{title}: AUROC", f"{ood_metrics['auroc']:.1%}"),
        ]
    return Table((f"{metrics['variant']} on {total:,} known test images", ""), rows)


def build_class_table(counts: ndarray, class_names: Sequence[str]) -> Table:
    """Tabulate precision and recall by class, lowest recall first.

    Args:
        counts: [classes, classes + 1], the confusion matrix.
        class_names: [classes].
    """
    correct, support, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)[:-1]
    recall = np.where(support, correct / np.maximum(support, 1), np.inf)
    rows = []
    for index in np.argsort(recall, kind="stable")[:MAX_TABLE_ROWS].tolist():
        errors = np.where(np.arange(len(class_names)) == index, 0, counts[index, :-1])
        top_error = f"{truncate_text(class_names[int(errors.argmax())])} ({errors.max():,})"
        rows.append(
            (
                truncate_text(class_names[index]),
                f"{support[index]:,}",
                _format_percentage(correct[index], predicted[index]),
                _format_percentage(correct[index], support[index]),
                _format_percentage(counts[index, -1], support[index]),
                top_error if errors.any() else "",
            )
        )
    header = ("class", "test images", "precision", "recall", "rejected", "most confused with")
    return Table(header, rows)


def build_confusion_table(counts: ndarray, class_names: Sequence[str]) -> Table:
    """List the misclassifications between pairs of classes, most frequent first.

    Args:
        counts: [classes, classes + 1], the confusion matrix.
        class_names: [classes].
    """
    cells = [(row, column) for row, column in np.argwhere(counts[:, :-1]).tolist() if row != column]
    cells.sort(key=lambda cell: -counts[cell])
    rows = [
        (*(truncate_text(class_names[index]) for index in cell), f"{counts[cell]:,}")
        for cell in cells[:MAX_TABLE_ROWS]
    ]
    return Table(("true class", "predicted class", "images"), rows)


def build_coverage_table(coverage: ndarray, risk: ndarray) -> Table:
    """Tabulate the highest `coverage` [points] whose `risk` [points] is within each risk level."""
    cells = [f"{coverage[risk <= level].max(initial=0):.1%}" for level in RISK_LEVELS]
    return Table(("maximum risk", *(f"{x:.0%}" for x in RISK_LEVELS)), [("coverage", *cells)])


def build_accuracy_table(study: Study) -> Table:
    """Tabulate each method of `study` by accuracy, without and with rejections as errors."""
    columns = {
        f"{dataset}{suffix}": partial(study.estimate_percentage, dataset=dataset, key=key)
        for key, suffix in (("accuracy", ""), ("accuracy_with_rejection", ", with rejection"))
        for dataset in study.datasets
    }
    return _build_method_table(study, columns, 2)


def build_ood_table(study: Study, metric_key: str, digits: int) -> Table:
    """Tabulate an OOD metric for each (training set, OOD set) pair, and its mean over the pairs.

    Args:
        study: the results.
        metric_key: such as `auroc`.
        digits: the number of decimal places of the percentages.
    """
    columns: dict[str, _MethodColumn] = {
        f"{dataset} → {test_set}": partial(
            study.estimate_ood_percentage, dataset=dataset, test_set=test_set, key=metric_key
        )
        for dataset, test_set in study.list_ood_pairs()
    }
    if len(columns) > 1:
        columns["mean"] = lambda x: estimate_mean(
            [*study.average_ood_pairs(x, metric_key).values()]
        )
    return _build_method_table(study, columns, digits)


def build_cost_table(study: Study, get_seconds: MetricGetter) -> Table:
    """Tabulate each method of `study` by parameter count, step count and `get_seconds(row)`."""

    def average_parameter_count(method: str) -> Estimate:
        return Estimate(fmean(row["metrics"]["parameters"] for row in study.get_runs(method)), None)

    getters: dict[str, MetricGetter] = {"steps": get_step_count, "seconds": get_seconds}
    columns: dict[str, _MethodColumn] = {
        f"{title}, {dataset}": partial(study.estimate_metric, dataset=dataset, get_metric=getter)
        for title, getter in getters.items()
        for dataset in study.datasets
    }
    return _build_method_table(study, {"parameters": average_parameter_count, **columns}, 0)


def _get_unseen_metrics(row: ResultRow) -> ResultRow:
    return row["metrics"]["foreign"].get("unseen", {})


_CLASS_SPLIT_METRICS: dict[str, MetricGetter] = {
    "accuracy": lambda row: row["metrics"]["accuracy"],
    "AUROC, test images": lambda row: _get_unseen_metrics(row).get("test_only", {}).get("auroc"),
    "AUROC, all images": lambda row: _get_unseen_metrics(row).get("auroc"),
}


def build_class_split_table(study: Study) -> Table:
    """Tabulate each split of `study` into known and unseen classes, and the mean over the splits.

    The table has no rows if no run sets `known`.
    """
    groups: dict[tuple[str, str], dict[str, _RunsBySeed]] = {}
    for dataset in study.datasets:
        for method in study.methods:
            for run in study.get_runs(method, dataset):
                if known_classes := run["cell"].get("known"):
                    splits = groups.setdefault((study.get_method_name(run, "known"), dataset), {})
                    splits.setdefault(" ".join(known_classes), {})[run["seed"]] = run
    rows = []
    for titles, splits in groups.items():
        rows += [(*titles, name, *_average_splits([runs])) for name, runs in splits.items()]
        if len(splits) > 1:
            means = _average_splits(list(splits.values()))
            rows.append((*titles, f"mean of {len(splits)} splits", *means))
    return Table(("", "data set", "known classes", *_CLASS_SPLIT_METRICS, "seeds"), rows)


def _average_splits(splits: Sequence[_RunsBySeed]) -> Iterator[str]:
    """Average over splits for each complete seed first, so that the interval is over seeds only."""
    for get_metric in _CLASS_SPLIT_METRICS.values():
        values = [{seed: get_metric(run) for seed, run in runs.items()} for runs in splits]
        estimate = estimate_mean([100 * mean for mean in average_by_seed(values).values()])
        yield estimate.format(2) if estimate else ""
    yield str(len(set.intersection(*map(set, splits))))


def _build_method_table(study: Study, columns: Mapping[str, _MethodColumn], digits: int) -> Table:
    """One row per method, ending in its seed count. Empty columns are dropped."""
    cells = {title: list(map(column, study.methods)) for title, column in columns.items()}
    cells = {title: column for title, column in cells.items() if any(column)}
    rows = [
        (method, *(x.format(digits) if x else "" for x in values), study.format_seed_count(method))
        for method, *values in zip(study.methods, *cells.values(), strict=True)
    ]
    return Table(("", *cells, "seeds"), rows)


def _format_percentage(count: int, total: int) -> str:
    return f"{count / total:.1%}" if total else "n/a"


def _format_ratio(count: int, total: int) -> str:
    return f"{_format_percentage(count, total)} ({count:,} of {total:,})"
