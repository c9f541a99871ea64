"""`report.html` and `predictions.csv`: a model's results on one test set."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from nbrf_jax.csv_output import UNKNOWN_LABEL, format_class_label
from nbrf_jax.evaluation.evaluate import Evaluation
from nbrf_jax.evaluation.metrics import compute_risk_coverage
from nbrf_jax.evaluation.test_set import UNSEEN, TestSet
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.feature_extractor import EncodedExamples
from nbrf_jax.model.inference import RawPrediction
from nbrf_jax.model.thresholds import format_score, to_membership
from nbrf_jax.reporting import tables
from nbrf_jax.reporting.html import Card, Tile, check_replaceable, load_thumbnails, write_page
from nbrf_jax.reporting.manifest import format_example_names, write_csv
from nbrf_jax.reporting.neighbors import NeighborIndex

REPORT_FILE, PREDICTIONS_FILE = "report.html", "predictions.csv"
PREDICTION_COLUMNS = ("path", "label", "best_class", "score", "margin", "true_class", "foreign_set")
MAX_KNOWN_CARDS, MAX_OOD_CARDS, NEIGHBOR_COUNT = 12, 6, 3


class _ScoredSet(NamedTuple):
    """The known test examples or one OOD set, with the model's predictions."""

    ood_name: str  # empty for the known examples
    source: str  # the prefix of `source[row]`
    examples: EncodedExamples
    predictions: RawPrediction


class _Gallery(NamedTuple):
    total_count: int  # of the examples that qualify, of which `cards` shows the most extreme
    cards: list[Card]


def write_run_report(
    path: Path,
    model: Model,
    test_set: TestSet,
    evaluation: Evaluation,
    neighbor_index: NeighborIndex | None,
    description: str,
) -> dict[str, bytes]:
    """Write the HTML report. Its size is bounded, and only the images that it shows are decoded.

    Args:
        path: the output file.
        model: the evaluated model.
        test_set: the examples that it was evaluated on.
        evaluation: the result, whose metrics must include `dataset`.
        neighbor_index: if given, each image is shown with its nearest training images.
        description: lines that describe the data and the training plan.

    Returns:
        The report's PNG figures by name: `confusion`, `scores` and `risk_coverage`.
    """
    from nbrf_jax.reporting import figures

    counts, known = evaluation.confusion_matrix, evaluation.known_predictions
    is_correct, is_accepted = known.class_index == test_set.labels, ~model.is_rejected(known)
    coverage, risk = compute_risk_coverage(known.margin, is_correct)
    operating_point = (float(is_accepted.mean()), evaluation.metrics["error_among_accepted"])
    ood_logits = {name: ood.logit for name, ood in evaluation.ood_predictions.items()}
    plots = {
        "confusion": figures.plot_confusion_matrix(counts, model.class_names),
        "scores": figures.plot_score_histograms(known.logit, ood_logits, model.cutoff),
        "risk_coverage": figures.plot_risk_coverage(
            coverage, risk, operating_point if is_accepted.any() else None
        ),
    }
    pngs = {name: figures.render_png(figure) for name, figure in plots.items()}
    write_page(
        path,
        "run_report.html",
        title=f"Report on {Path(evaluation.metrics['dataset']).name}",
        description=description.splitlines(),
        metrics=evaluation.metrics,
        class_count=len(counts),
        neighbor_index=neighbor_index,
        galleries=_build_galleries(model, test_set, evaluation, neighbor_index),
        pngs=pngs,
        summary_table=tables.build_summary_table(evaluation.metrics, counts),
        coverage_table=tables.build_coverage_table(coverage, risk),
        class_table=tables.build_class_table(counts, model.class_names),
        confusion_table=tables.build_confusion_table(counts, model.class_names),
    )
    return pngs


def write_predictions(path: Path, model: Model, test_set: TestSet, evaluation: Evaluation) -> None:
    """Write a CSV row for each known test example, and then for each OOD example.

    Args:
        path: the output file.
        model: the evaluated model.
        test_set: the examples that it was evaluated on.
        evaluation: the result, whose metrics must include `dataset`.
    """
    class_names, threshold = model.class_names, model.threshold

    def generate_rows() -> Iterator[tuple[object, ...]]:
        yield PREDICTION_COLUMNS
        for ood_name, source, examples, predictions in _list_scored_sets(test_set, evaluation):
            columns = zip(
                format_example_names(source, examples.source, examples.rows),
                model.is_rejected(predictions).tolist(),
                [class_names[index] for index in predictions.class_index.tolist()],
                [format_score(x, threshold) for x in to_membership(predictions.logit).tolist()],
                predictions.margin,
                strict=True,
            )
            for row, (name, is_rejected, best_class, score, margin) in enumerate(columns):
                label = UNKNOWN_LABEL if is_rejected else format_class_label(best_class)
                true_class = "" if ood_name else class_names[test_set.labels[row]]
                yield name, label, best_class, score, margin, true_class, ood_name

    write_csv(path, generate_rows())


def resolve_predictions_path(report_path: Path) -> Path:
    """Return the path of the predictions file that accompanies `report_path`.

    Raises:
        InputError: if either path holds a file that is not from an earlier report.
    """
    check_replaceable(report_path)
    prefix = "" if report_path.name == REPORT_FILE else f"{report_path.stem}-"
    path = report_path.with_name(prefix + PREDICTIONS_FILE)
    check_replaceable(path, ",".join(PREDICTION_COLUMNS))
    return path


def _list_scored_sets(test_set: TestSet, evaluation: Evaluation) -> list[_ScoredSet]:
    """The known examples, followed by each OOD set."""
    dataset, predictions = evaluation.metrics["dataset"], evaluation.ood_predictions
    return [_ScoredSet("", dataset, test_set.known, evaluation.known_predictions)] + [
        _ScoredSet(name, dataset if name == UNSEEN else name, examples, predictions[name])
        for name, examples in test_set.ood_sets.items()
    ]


def _build_galleries(
    model: Model, test_set: TestSet, evaluation: Evaluation, neighbor_index: NeighborIndex | None
) -> dict[str, _Gallery]:
    """The misclassified known, rejected known and accepted OOD examples."""
    known, *ood_sets = _list_scored_sets(test_set, evaluation)
    sources = {scored.source: scored.examples.source for scored in (known, *ood_sets)}
    class_names = model.class_names

    def build_tile(scored: _ScoredSet, row: int) -> Tile:
        ood_name, source, examples, predictions = scored
        score = format_score(float(to_membership(predictions.logit[row])), model.threshold)
        caption = [
            f"OOD: {ood_name}" if ood_name else f"true: {class_names[test_set.labels[row]]}",
            f"best: {class_names[predictions.class_index[row]]}",
            f"score: {score}",
        ]
        (name,) = format_example_names(source, examples.source, examples.rows[row : row + 1])
        return Tile(name, caption)

    def build_gallery(max_count: int, *candidates: tuple[_ScoredSet, ndarray, ndarray]) -> _Gallery:
        """From each set's mask and sort keys [count], show the masked rows with the lowest keys."""
        entries = [
            (keys[row], scored, row)
            for scored, mask, keys in candidates
            for row in np.flatnonzero(mask)[np.argsort(keys[mask], kind="stable")[:max_count]]
        ]
        entries = sorted(entries, key=lambda entry: entry[0])[:max_count]
        cards = [[build_tile(scored, row)] for _, scored, row in entries]
        if neighbor_index and entries:
            inputs = np.stack([scored.examples.inputs[row] for _, scored, row in entries])
            paths, labels = neighbor_index.manifest
            nearest = neighbor_index.find_nearest(model, inputs, NEIGHBOR_COUNT)
            for card, rows in zip(cards, nearest, strict=True):
                card += [Tile(paths[row], [labels[row]]) for row in rows]
        total_count = sum(int(mask.sum()) for _, mask, _ in candidates)
        return _Gallery(total_count, load_thumbnails(cards, model.preprocessing, sources))

    is_rejected = model.is_rejected(known.predictions)
    is_error = (known.predictions.class_index != test_set.labels) & ~is_rejected
    accepted_ood = [(x, ~model.is_rejected(x.predictions), -x.predictions.logit) for x in ood_sets]
    return {
        "errors": build_gallery(MAX_KNOWN_CARDS, (known, is_error, -known.predictions.margin)),
        "rejected": build_gallery(MAX_KNOWN_CARDS, (known, is_rejected, known.predictions.logit)),
        "accepted_ood": build_gallery(MAX_OOD_CARDS, *accepted_ood),
    }
