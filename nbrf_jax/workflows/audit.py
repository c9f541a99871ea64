"""Data set audit: label errors, near-duplicates, leaks, outliers and unreadable files."""

from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy import ndarray

from nbrf_jax.config.registry import CLOSED_FORM_VARIANT, IDENTITY_BACKBONE
from nbrf_jax.config.settings import Config
from nbrf_jax.data import duplicates
from nbrf_jax.data.dataset import Dataset, Split
from nbrf_jax.data.image_directory.label_tables import LABEL_TABLE_SUFFIXES as TABLE_SUFFIXES
from nbrf_jax.data.inputs import convert_inputs
from nbrf_jax.data.labels import validate_labels
from nbrf_jax.data.sources import read_dataset
from nbrf_jax.encoders.base import find_unreadable
from nbrf_jax.errors import InputError
from nbrf_jax.evaluation import data_issues
from nbrf_jax.evaluation.data_issues import DataIssue
from nbrf_jax.heads import kernel
from nbrf_jax.model.classes import MAX_CLASS_COUNT
from nbrf_jax.model.feature_extractor import EncodedExamples, FeatureExtractor, create_encoder
from nbrf_jax.model.kernel_network import KernelNetwork
from nbrf_jax.model.plan import Plan
from nbrf_jax.reporting.html import Card, Tile, load_thumbnails, write_page
from nbrf_jax.reporting.manifest import format_example_names
from nbrf_jax.reporting.tables import Table
from nbrf_jax.training.observer import Observer
from nbrf_jax.training.planning import create_plan

FEATURE_SETTINGS = ("backbone", "weights", "image_size", "seed")
PROBE_SHAPE = (32, 32, 3)  # files are decoded to this shape to test whether they are readable
MAX_CARDS_PER_TYPE = 120
SECTION_TITLES = {
    "unreadable": "Unreadable files",
    "label": "Probable label errors",
    "leak": "Leaks between the splits",
    "outlier": "Outliers",
    "duplicate": "Near-duplicates",
}


class Finding(NamedTuple):
    """An example to review. A text field that does not apply is empty."""

    kind: str  # label, duplicate, leak, outlier or unreadable
    path: str  # a file, or `source[row]`
    label: str
    suggested: str  # a class that fits better, or the conflicting label of a near-duplicate
    other: str  # the path of the near-duplicate
    score: float  # the review priority, in [0, 1]
    row: int  # the index among all examples, with the training split first


class AuditResult(NamedTuple):
    """The findings, and the data needed to render them."""

    findings: list[Finding]
    plan: Plan | None  # None if no example is readable
    inputs: ndarray  # [count, ...], all examples before preprocessing
    read_errors: dict[int, str]  # by row


class _Features(NamedTuple):
    plan: Plan
    extractor: FeatureExtractor
    examples: EncodedExamples


def audit(
    images_or_source: Any,
    labels: Any = None,
    config: Config | None = None,
    *,
    label_column: str | None = None,
    drop_columns: Sequence[str] = (),
    observer: Observer | None = None,
    **settings: Any,
) -> list[Finding]:
    """Find label errors, near-duplicates, leaks, outliers and unreadable files, modifying nothing.

    Each example is scored by an NBRF-K head fitted without it and without its near-duplicates.

    Args:
        images_or_source: any input of `nbrf_jax.fit`, or a data set's name or path.
        labels: [count], unless the data set provides them. Without labels, none are checked.
        config: only `backbone`, `weights`, `image_size` and `seed` are used.
        label_column: the column of the data set's table that contains the labels.
        drop_columns: the columns of that table to ignore.
        observer: receives the reading progress.
        **settings: settings that override `config`.

    Returns:
        The findings, by decreasing score. A row of an array is named `images[row]`.

    >>> features = np.random.default_rng(0).normal(np.eye(3, 8)[np.arange(90) % 3], 0.1)
    >>> first = audit(features, ["b"] + (["a", "b", "c"] * 30)[1:])[0]
    >>> first.kind, first.row, first.label, first.suggested
    ('label', 0, 'b', 'a')
    """
    config = (config or Config()).with_overrides(settings)
    if labels is None and isinstance(images_or_source, str | PathLike):
        source = fspath(images_or_source)
        dataset = read_audit_dataset(source, label_column, drop_columns)
    else:
        source, inputs = "images", convert_inputs(images_or_source).values
        dataset = Dataset(
            Split(inputs, None if labels is None else validate_labels(labels, len(inputs)))
        )
    return audit_dataset(source, dataset, config, observer or Observer()).findings


def read_audit_dataset(
    source: str, label_column: str | None, drop_columns: Sequence[str]
) -> Dataset:
    """Read a labelled data set, or a flat directory of unlabelled images.

    Args:
        source: the data set's name or path.
        label_column: the column of its table that contains the labels.
        drop_columns: the columns of that table to ignore.
    """
    try:
        return read_dataset(source, False, True, label_column, tuple(drop_columns))
    except InputError:
        directory = Path(source).expanduser()
        if label_column or not directory.is_dir():
            raise
        entries = (path for path in directory.iterdir() if not path.name.startswith("."))
        if any(path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES for path in entries):
            raise
        return read_dataset(source, needs_labels=False)


def audit_dataset(source: str, dataset: Dataset, config: Config, observer: Observer) -> AuditResult:
    """Audit a data set that has been read.

    Args:
        source: the data set's name or path, which prefixes the names of array rows.
        dataset: its examples, with or without labels.
        config: only the `FEATURE_SETTINGS` are used.
        observer: receives the reading progress.
    """
    inputs, raw_labels = dataset.merge_splits()
    all_rows = np.arange(len(inputs))
    classes, labels = np.unique(
        [""] * len(inputs) if raw_labels is None else raw_labels, return_inverse=True
    )
    if len(classes) > MAX_CLASS_COUNT:
        raise InputError(
            f"labels must have at most {MAX_CLASS_COUNT:,} classes, got {len(classes):,}; check "
            "`label_column`"
        )
    features, read_errors = _extract_readable_features(inputs, config, observer)
    issues = [DataIssue("unreadable", row, 1) for row in read_errors]
    if features:
        rows = np.delete(all_rows, list(read_errors))
        test_start = int(np.searchsorted(rows, len(dataset.splits[0].inputs)))
        original_rows = [*rows.tolist(), -1]
        issues += [
            x._replace(row=original_rows[x.row], duplicate_row=original_rows[x.duplicate_row])
            for x in _find_issues(features, labels[rows], len(classes), test_start)
        ]
    issues.sort(key=lambda issue: (-issue.priority, issue.row))
    # The index -1, which means not applicable, selects the trailing empty string.
    class_names = [*(str(dataset.class_names.get(x, x)) for x in classes.tolist()), ""]
    paths = [*format_example_names(source, inputs, all_rows), ""]
    findings = [
        Finding(
            issue.issue_type,
            paths[issue.row],
            class_names[labels[issue.row]],
            class_names[issue.suggested_class],
            paths[issue.duplicate_row],
            round(data_issues.SEVERITY[issue.issue_type] * float(issue.certainty), 4),
            issue.row,
        )
        for issue in issues
    ]
    return AuditResult(findings, features.plan if features else None, inputs, read_errors)


def write_audit_report(
    path: Path, source: str, result: AuditResult, description: Sequence[str]
) -> None:
    """Write an HTML page with the highest-scoring findings of each type.

    Args:
        path: the output file.
        source: the data set's name or path.
        result: from `audit_dataset`.
        description: lines that describe how the data set was read.
    """
    sections, summary_rows = [], []
    for issue_type, title in SECTION_TITLES.items():
        findings = [finding for finding in result.findings if finding.kind == issue_type]
        section: dict[str, Any] = {"issue_type": issue_type, "title": title, "messages": []}
        displayed_findings = findings[:MAX_CARDS_PER_TYPE]
        if issue_type == "unreadable" or result.plan is None:
            section["messages"] = [
                result.read_errors[finding.row] for finding in displayed_findings
            ]
        else:
            cards, sources = list(map(_build_card, displayed_findings)), {source: result.inputs}
            section["cards"] = load_thumbnails(cards, result.plan.preprocessing, sources)
        sections.append(section | {"total_count": len(findings)})
        summary_rows.append((title, f"{len(findings):,}"))
    write_page(
        path,
        "audit_report.html",
        title=f"Audit of {Path(source).resolve().name}",
        summary_table=Table((f"Among {len(result.inputs):,} examples", "found"), summary_rows),
        description=description,
        sections=sections,
        max_shown=MAX_CARDS_PER_TYPE,
    )


def _build_card(finding: Finding) -> Card:
    def format_label(label: str) -> str:
        return f"labelled {label}" if label else "no label"

    caption = [format_label(finding.label), f"score {finding.score:.2f}"]
    if finding.other:
        duplicate = Tile(finding.other, [format_label(finding.suggested or finding.label)])
        return [Tile(finding.path, caption), duplicate]
    if finding.suggested:
        caption.insert(1, f"predicted {finding.suggested}")
    return [Tile(finding.path, caption)]


def _find_issues(
    features: _Features, labels: ndarray, class_count: int, test_start_index: int
) -> list[DataIssue]:
    plan, extractor, examples = features
    pairs = duplicates.find_pairs(*extractor.get_duplicate_signatures(examples))
    groups = data_issues.group_duplicate_pairs(pairs, len(labels))
    issues = list(data_issues.find_duplicate_issues(pairs, groups, labels, test_start_index))
    vectors = KernelNetwork(extractor.input_shape).flatten_pixels(examples.inputs)
    key = jax.random.key(plan.settings.seed)
    diagnostics = kernel.audit(key, vectors, labels, max(class_count, 2), groups)
    if class_count > 1:
        issues += data_issues.find_label_issues(diagnostics, groups, labels)
    return [*issues, *data_issues.find_outliers(diagnostics.predictive_std)]


def _extract_readable_features(
    inputs: ndarray, config: Config, observer: Observer
) -> tuple[_Features | None, dict[int, str]]:
    """The features of the readable examples, and the error message of each other row."""

    def extract_features(readable_inputs: ndarray) -> _Features:
        plan = _plan_fixed_features(config, readable_inputs)
        extractor = FeatureExtractor(plan.preprocessing, create_encoder(plan))
        return _Features(plan, extractor, extractor.read(readable_inputs, observer.on_reading))

    # Scan only after a failure, since a scan also decodes the files whose features are cached.
    try:
        return extract_features(inputs), {}
    except InputError:
        if not (read_errors := _find_unreadable_images(inputs) if inputs.dtype == object else {}):
            raise
    if len(read_errors) == len(inputs):
        return None, read_errors
    return extract_features(np.delete(inputs, list(read_errors))), read_errors


def _find_unreadable_images(images: ndarray) -> dict[int, str]:
    errors = find_unreadable(images, PROBE_SHAPE, True)
    return {index: str(error) for index, error in errors.items()}


def _plan_fixed_features(config: Config, inputs: ndarray) -> Plan:
    """Plan NBRF-K on the features that training would use, or on pixels if it would learn them."""
    config = Config(**{name: getattr(config, name) for name in FEATURE_SETTINGS})
    plan = create_plan(config, inputs)
    if not plan.variant.solver.trains_backbone:
        return plan
    if config.backbone and plan.backbone.module:
        raise InputError(
            f"an audit needs fixed features, got the trainable backbone {config.backbone!r}; unset "
            "`backbone`"
        )
    overrides = {"variant": CLOSED_FORM_VARIANT, "backbone": IDENTITY_BACKBONE}
    return create_plan(config.with_overrides(overrides), inputs)
