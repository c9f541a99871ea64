"""Selection of test examples that are neither training examples nor their near-duplicates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from nbrf_jax.data.dataset import Dataset
from nbrf_jax.data.sources import read_dataset, read_ood_inputs
from nbrf_jax.errors import InputError, add_error_context
from nbrf_jax.model.classes import find_class_indices
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.feature_extractor import EncodedExamples, FeatureExtractor
from nbrf_jax.training.observer import Observer

# The name of the OOD set that holds the data set's classes that the model was not trained on.
UNSEEN = "unseen"


@dataclass(frozen=True)
class TestSet:
    """In-distribution and out-of-distribution (OOD) test examples, after feature extraction.

    Attributes:
        known: the in-distribution examples.
        labels: [known], indices into the model's classes.
        ood_sets: the OOD examples by set name, including `UNSEEN`.
        duplicate_count: test examples that were excluded as near-duplicates of training examples.
        unseen_test_mask: bool [unseen], which `UNSEEN` examples are in the data set's predefined
            test split. None if `known` is not taken from that split.
    """

    __test__ = False  # pytest would collect this class by its name

    known: EncodedExamples
    labels: ndarray
    ood_sets: dict[str, EncodedExamples]
    duplicate_count: int
    unseen_test_mask: ndarray | None = None


def map_labels_to_classes(model: Model, dataset: Dataset, labels: ndarray) -> ndarray:
    """Map `labels` [count] of `dataset` by name to class indices [count] of `model`, or to -1."""
    unique_labels, inverse = np.unique(labels, return_inverse=True)
    return find_class_indices(model, unique_labels, dataset.class_names)[inverse]


def find_test_candidates(model: Model, dataset: Dataset) -> tuple[ndarray, ndarray]:
    """Find the examples of `dataset` that are eligible for testing `model`.

    These are the test split and all examples of unseen classes, or every example if the model's
    test set was drawn from the pooled splits.

    Returns:
        Row indices [count] into the pooled splits, and the model's class index [count], or -1.
    """
    labels = [split.labels for split in dataset.splits]
    if labels[-1] is None:
        raise InputError("the test images have no labels; add labels, or pass the set as `foreign`")
    classes = [map_labels_to_classes(model, dataset, x) for x in labels if x is not None]
    is_candidate = [(x < 0) | model.pooled for x in classes[:-1]] + [np.ones(len(labels[-1]), bool)]
    rows = np.flatnonzero(np.concatenate(is_candidate))
    unlabelled_count = len(dataset.splits[0].inputs) if len(classes) < len(labels) else 0
    return unlabelled_count + rows, np.concatenate(classes)[rows]


def select_test_set(
    model: Model, dataset: Dataset, ood_sets: Mapping[str, EncodedExamples], observer: Observer
) -> TestSet:
    """Read the test candidates of a data set, excluding those that the model was trained on.

    Args:
        model: a trained model.
        dataset: labelled data.
        ood_sets: from `read_ood_sets`.
        observer: receives the reading progress.
    """
    rows, classes = find_test_candidates(model, dataset)
    pooled = dataset.merge_splits()
    examples = model.stage.read(pooled.take(rows).inputs, observer.on_reading)
    examples = examples._replace(source=pooled.inputs, rows=rows)
    is_new = ~np.isin(examples.fingerprints, model.training_fingerprints)
    duplicate_count = 0 if model.pooled or dataset.test is None else int((~is_new).sum())
    if not (classes >= 0).any():
        raise InputError(
            f"no test image belongs to the model's classes ({', '.join(model.class_names[:5])} "
            "...); give the training data set, and pass this one as `foreign`"
        )
    test_start = None if model.pooled else dataset.test_start_index
    return build_test_set(
        examples, np.flatnonzero(is_new), classes[is_new], ood_sets, duplicate_count, test_start
    )


def build_test_set(
    examples: EncodedExamples,
    rows: ndarray,
    classes: ndarray,
    ood_sets: Mapping[str, EncodedExamples],
    duplicate_count: int,
    test_start_index: int | None,
) -> TestSet:
    """Partition test examples into known and unseen classes.

    Args:
        examples: a superset of the test examples.
        rows: [count], indices into `examples`.
        classes: [count], the model's class index for each row, or -1.
        ood_sets: further OOD examples by set name.
        duplicate_count: the number of test examples already excluded as near-duplicates.
        test_start: the first row of the predefined test split in `examples.source`, if it is used.
    """
    is_known = classes >= 0
    if not is_known.any():
        raise InputError(
            "the test set must contain at least 1 image of a known class that is not a training "
            "image or a near-duplicate of one, got 0; add images, or draw a new split with "
            "`test_share`"
        )
    unseen_rows = rows[~is_known]
    unseen = {UNSEEN: examples.take(unseen_rows)} if len(unseen_rows) else {}
    test_mask = None if test_start_index is None else examples.rows[unseen_rows] >= test_start_index
    known = examples.take(rows[is_known])
    return TestSet(known, classes[is_known], {**unseen, **ood_sets}, duplicate_count, test_mask)


def read_ood_sets(
    extractor: FeatureExtractor,
    sources: Sequence[str],
    observer: Observer,
    dataset_reader: Callable[..., Dataset] = read_dataset,
) -> dict[str, EncodedExamples]:
    """Read OOD test sets, keyed by short unique names.

    Args:
        extractor: the model's feature extractor.
        sources: data set names or paths.
        observer: receives the reading progress.
        dataset_reader: `read_dataset`, or a cached version of it.
    """

    def read_matched(source: str, *options: bool) -> Dataset:
        dataset = dataset_reader(source, *options)
        with add_error_context(source):
            return extractor.preprocessing.align_dataset(dataset)

    ood_sets = {}
    for name, inputs in read_ood_inputs(sources, read_matched).items():
        with add_error_context(name):
            ood_sets[name] = extractor.read(inputs, observer.on_reading)
    return ood_sets
