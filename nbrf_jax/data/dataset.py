"""`Dataset`, the result of every reader, and the rule that assigns a source's splits."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from nbrf_jax.data.labels import validate_labels
from nbrf_jax.data.messages import format_count
from nbrf_jax.data.storage import concatenate_chunks, iterate_chunks, take_rows
from nbrf_jax.errors import InputError


class Split(NamedTuple):
    """Examples before preprocessing."""

    inputs: ndarray  # [count, ...], or the paths [count] of image files
    labels: ndarray | None = None  # [count], the source's values rather than class indices

    def take(self, indices: ndarray) -> "Split":
        """Return the examples at `indices` [selected_count]."""
        labels = None if self.labels is None else self.labels[indices]
        return Split(take_rows(self.inputs, indices), labels)


@dataclass(frozen=True)
class Dataset:
    """The examples of a source, and how the source was interpreted.

    Attributes:
        train: The training examples, or all examples if the source defines no split.
        test: The test examples.
        class_names: The name of each label, if the source defines names.
        layout: A description of the source's format, for display only.
        label_column: The table column that provided the labels.
        feature_names: The columns of a feature table, in order.
        notes: One sentence for each type of content that was skipped or reinterpreted.
        is_tabular: Whether the inputs are the numeric cells of a table.
    """

    train: Split | None
    test: Split | None = None
    class_names: dict[Any, str] = field(default_factory=dict)
    layout: str = "arrays"
    label_column: str | None = None
    feature_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    is_tabular: bool = False

    @property
    def splits(self) -> list[Split]:
        """The splits that exist, with the training split first."""
        return [split for split in (self.train, self.test) if split is not None]

    @property
    def test_start_index(self) -> int | None:
        """The index of the first test example in `merge_splits()`, if there is a test split."""
        return None if self.test is None else sum(len(split.inputs) for split in self.splits[:-1])

    def merge_splits(self) -> Split:
        """Return the training examples followed by the test examples."""
        return _concatenate_splits(self.splits)


def select_test_split(split_names: Container[str]) -> str:
    """Return "test" if it is in `split_names`, and otherwise "validation"."""
    return "test" if "test" in split_names else "validation"


def build_dataset(metadata: Dataset, splits: Mapping[str, Split], needs_labels: bool) -> Dataset:
    """Validate a source's splits and assign them to `train` and `test`.

    Validation examples join the training split if there is a test split, and otherwise replace it.

    Args:
        metadata: A dataset that provides every field except `train` and `test`.
        splits: The examples under the keys "train", "validation" and "test", each optional.
        needs_labels: Whether to validate labels and to drop unlabelled evaluation splits.
    """
    splits = {name: splits[name] for name in ("train", "validation", "test") if name in splits}
    notes = list(metadata.notes)
    if needs_labels and any(split.labels is not None for split in splits.values()):
        for name in ("validation", "test"):
            if name in splits and splits[name].labels is None:
                examples = format_count(len(splits.pop(name).inputs), f"{name} example")
                notes.append(f"Left out {examples} with no label.")
    splits = {name: _validate_shapes(split, needs_labels) for name, split in splits.items()}
    _check_compatible_inputs(splits)
    test_name = select_test_split(splits)
    if "validation" in splits and len(splits) > 1:
        usage = "serve as the test set" if test_name == "validation" else "join the training ones"
        notes.append(f"The validation examples ({len(splits['validation'].inputs):,}) {usage}.")
    if needs_labels:
        splits = _validate_labels_jointly(splits)
    test = splits.pop(test_name, None)
    train = _concatenate_splits(list(splits.values())) if splits else None
    return replace(metadata, train=train, test=test, notes=tuple(notes))


def _concatenate_splits(splits: Sequence[Split]) -> Split:
    """The result has labels only if every split does."""
    if len(splits) == 1:
        return splits[0]
    labels = [split.labels for split in splits if split.labels is not None]
    arrays = [split.inputs for split in splits]
    dtype = np.result_type(*arrays)
    chunks = (
        array[chunk].astype(dtype)
        for array in arrays
        for chunk in iterate_chunks(len(array), array[:1].nbytes)
    )
    inputs = concatenate_chunks(chunks, sum(map(len, arrays)))
    return Split(inputs, np.concatenate(labels) if len(labels) == len(splits) else None)


def _validate_shapes(split: Split, needs_labels: bool) -> Split:
    inputs, labels = split
    if (inputs.ndim < 2 and inputs.dtype != object) or not inputs.size:
        raise InputError(f"expected images or rows of features, got shape {inputs.shape}")
    if labels is None:
        return split
    if labels.shape in ((len(inputs),), (len(inputs), 1)):
        return Split(inputs, labels.reshape(-1))
    return Split(inputs, validate_labels(labels, len(inputs)) if needs_labels else None)


def _check_compatible_inputs(splits: Mapping[str, Split]) -> None:
    if len({(inputs.shape[1:], inputs.dtype.kind == "f") for inputs, _ in splits.values()}) > 1:
        formats = [f"{name} {x.inputs.dtype} {x.inputs.shape[1:]}" for name, x in splits.items()]
        raise InputError(
            f"the splits differ in size or type ({', '.join(formats)}); save them with the same "
            "example shape and dtype"
        )


def _validate_labels_jointly(splits: dict[str, Split]) -> dict[str, Split]:
    """Validate all splits together, so that a class has the same spelling in each."""
    labels = {name: split.labels for name, split in splits.items() if split.labels is not None}
    if not labels:
        return splits
    if len({array.dtype.kind in "US" for array in labels.values()}) > 1:
        dtypes = ", ".join(f"{name} {array.dtype}" for name, array in labels.items())
        raise InputError(f"labels must be strings in every split or in none, got {dtypes}")
    ends = np.cumsum([len(array) for array in labels.values()])
    validated = validate_labels(np.concatenate(list(labels.values())), ends[-1])
    return splits | {
        name: Split(splits[name].inputs, array)
        for name, array in zip(labels, np.split(validated, ends[:-1]), strict=True)
    }
