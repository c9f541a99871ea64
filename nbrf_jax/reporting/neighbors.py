"""Nearest-neighbour search among training examples, in a model's embedding space."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from nbrf_jax.batching import BATCH_SIZES
from nbrf_jax.data.dataset import Dataset
from nbrf_jax.errors import InputError
from nbrf_jax.evaluation.test_set import map_labels_to_classes
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.feature_extractor import EncodedExamples
from nbrf_jax.model.inference import find_nearest_indices
from nbrf_jax.reporting.manifest import (
    TrainingManifest,
    format_example_names,
    parse_row_index,
    read_manifest,
)

# Sample sizes for a model that stores no examples: of those in memory, and of those to decode.
MAX_EMBEDDED_COUNT, MAX_REREAD_COUNT = 2240, 1000


class NeighborIndex(NamedTuple):
    """Embedded training examples."""

    embeddings: ndarray  # [count, size]
    manifest: TrainingManifest  # of the same examples
    total_count: int  # the size of the training set, of which these may be a sample

    def find_nearest(self, model: Model, inputs: ndarray, neighbor_count: int) -> ndarray:
        """Find the indexed examples nearest to a small batch of inputs.

        Args:
            model: the model that the index was built with.
            inputs: [queries, *input_shape].
            neighbor_count: the number of neighbours for each query.

        Returns:
            Indices [queries, neighbor_count] into `manifest`, nearest first.
        """
        points, count = self.embeddings, len(inputs)
        if model.stored_examples:
            queries = _embed_inputs(model, inputs)
        else:
            # Pad to the batch size that indexing compiled, which is faster than compiling another.
            max_size = max(model.network.values_per_prediction // inputs[0].size, 1)
            batch_size = min(len(points), max(size for size in BATCH_SIZES if size <= max_size))
            padded_inputs = inputs[np.arange(max(batch_size, count)) % count]
            queries = _embed_inputs(model, padded_inputs)[:count]
            # Learned features differ in scale, so standardise them.
            mean, std = points.mean(0), points.std(0)
            std += 0.1 * np.median(std) + 1e-12
            points, queries = (points - mean) / std, (queries - mean) / std
        return find_nearest_indices(queries, points, neighbor_count)


def index_stored_examples(model: Model, paths: Sequence[str] | None) -> NeighborIndex:
    """Index the training examples in a model's weights.

    Args:
        model: a model that has `stored_examples`.
        paths: the name of each training row. If None, examples are named by their row.
    """
    stored, class_names = model.stored_examples, model.class_names
    assert stored is not None
    rows, classes = stored.training_indices.tolist(), stored.labels.tolist()
    manifest = TrainingManifest(
        [paths[row] if paths else f"training row {row}" for row in rows],
        [class_names[index] for index in classes],
    )
    embeddings = _embed_inputs(model, stored.inputs)
    return NeighborIndex(embeddings, manifest, len(paths or rows))


def build_neighbor_index(
    model: Model, examples: EncodedExamples, manifest: TrainingManifest
) -> NeighborIndex:
    """Index the training `examples` of a newly trained `model`, which `manifest` lists in order."""
    if model.stored_examples:
        return index_stored_examples(model, manifest.paths)
    rows = _sample_indices(len(manifest.paths), MAX_EMBEDDED_COUNT)
    embeddings = _embed_inputs(model, examples.inputs[rows])
    return NeighborIndex(embeddings, _select_rows(manifest, rows), len(manifest.paths))


def load_neighbor_index(
    model_path: Path, model: Model, source: str, dataset: Dataset
) -> NeighborIndex | None:
    """Index a saved model's training examples, from its manifest or else from a data set.

    Args:
        model_path: the model file or its run directory.
        model: the loaded model.
        source: the name or path of `dataset`.
        dataset: searched for training examples if the manifest is not usable.

    Returns:
        None if no training example is found.
    """
    manifest = read_manifest(model_path, model)
    lists_rows = manifest is not None and parse_row_index(source, manifest.paths[0]) is not None
    if lists_rows and dataset.train is None:
        return None  # without the training split, those row indices would select test images
    if manifest and model.stored_examples:
        return index_stored_examples(model, manifest.paths)
    if manifest and not lists_rows:
        rows = _sample_indices(len(manifest.paths), MAX_REREAD_COUNT)
        exists = [os.path.isfile(manifest.paths[row]) for row in rows]  # noqa: PTH113
        manifest = _select_rows(manifest, rows[exists])
        if index := _reread_examples(model, np.array(manifest.paths, object), manifest):
            return index
    if dataset.train is None or dataset.train.labels is None:
        return None
    inputs, class_names = dataset.train.inputs, model.class_names
    classes = map_labels_to_classes(model, dataset, dataset.train.labels)
    rows = np.flatnonzero(classes >= 0)
    rows = rows[_sample_indices(len(rows), MAX_REREAD_COUNT)]
    labels = [class_names[index] for index in classes[rows]]
    manifest = TrainingManifest(format_example_names(source, inputs, rows), labels)
    return _reread_examples(model, inputs[rows], manifest)


def _reread_examples(
    model: Model, inputs: ndarray, manifest: TrainingManifest
) -> NeighborIndex | None:
    """Index those of `inputs` [count, ...] whose fingerprints match the model's training set."""
    if not len(inputs):
        return None
    with suppress(InputError):  # neighbours are optional in a report
        examples = model.stage.read(inputs)
        rows = np.flatnonzero(np.isin(examples.fingerprints, model.training_fingerprints))
        if len(rows):
            total = sum(model.training.get("class_counts", ())) or len(model.training_fingerprints)
            embeddings = _embed_inputs(model, examples.inputs[rows])
            return NeighborIndex(embeddings, _select_rows(manifest, rows), total)
    return None


def _embed_inputs(model: Model, inputs: ndarray) -> ndarray:
    return model.network.compute_search_embedding(model.weights, inputs)


def _sample_indices(count: int, max_count: int) -> ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:max_count])


def _select_rows(manifest: TrainingManifest, rows: ndarray) -> TrainingManifest:
    return TrainingManifest(*([column[row] for row in rows.tolist()] for column in manifest))
