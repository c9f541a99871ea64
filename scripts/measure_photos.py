"""NBRF-K on photo datasets: the open-set benchmark, its ablations, and incremental learning.

Each dataset is a directory of class directories. The benchmark splits it three times: two thirds
of the classes are known, 30% of their images are the test set, and the other classes are OOD.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy import ndarray
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from nbrf_jax import Model
from nbrf_jax.benchmarks.timing import get_machine_metadata
from nbrf_jax.config.run_config import merge_settings, read_settings
from nbrf_jax.data.dataset import Dataset
from nbrf_jax.data.sources import read_dataset
from nbrf_jax.data.splits import split_stratified
from nbrf_jax.evaluation.metrics import compute_auroc
from nbrf_jax.evaluation.results import ResultRow, read_results, record_result
from nbrf_jax.evaluation.test_set import UNSEEN, TestSet
from nbrf_jax.heads import kernel
from nbrf_jax.text_tables import format_table
from nbrf_jax.training.fit import create_task, train_model
from nbrf_jax.training.task import Task
from nbrf_jax.workflows.clustering import DEFAULT_RESOLUTION, UNCLUSTERED, cluster_embeddings
from nbrf_jax.workflows.job import TrainingJob

SEED_COUNT, INNER_SEED_COUNT, FOLD_COUNT, TEST_FRACTION = 3, 9, 4, 0.3
RESOLUTIONS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.6)
# (settings, maximum training images per class) of each benchmark configuration.
CONFIGURATIONS: dict[str, tuple[dict[str, Any], int | None]] = {
    "default": ({}, None),
    "photos-best": (read_settings("photos-best"), None),
    "photos-fast": (read_settings("photos-fast"), None),
    "noise": ({"noise_ratio": 1.0}, None),
    "20": ({}, 20),
    "5": ({}, 5),
}
Metrics = dict[str, float]


def measure_photos(
    results_directory: Path, pattern: str, directories: list[Path], small_sources: list[str]
) -> None:
    """Run and record the benchmark runs that have no row yet.

    Args:
        results_directory: The directory of `photos.jsonl`.
        pattern: A glob that selects row names.
        directories: The photo datasets.
        small_sources: Datasets on which to compare backbones, with 60 images per class.
    """
    path = results_directory / "photos.jsonl"

    def record_run(
        name: str, source: str, settings: dict[str, Any], seed: int, **limits: int | None
    ) -> None:
        if not fnmatch(name, pattern) or name in read_results(path):
            return
        dataset = _split_dataset(read_dataset(source), seed, **limits)
        job = TrainingJob(
            merge_settings({**settings, "foreign": []}), dataset_reader=lambda *_: dataset
        )
        task, test_set = job.load_data()
        model = train_model(task)
        row: ResultRow = {
            "metrics": job.evaluate(model, test_set).metrics | {"dataset": Path(source).stem}
        }
        if not settings:
            row["detectors"] = dict(_evaluate_baselines(model, task, test_set))
        record_result(path, name, row | {"machine": get_machine_metadata()})
        print(name, f"{row['metrics']['accuracy']:.2%}", flush=True)

    for key, directory, seed in product(CONFIGURATIONS, directories, range(SEED_COUNT)):
        settings, limit = CONFIGURATIONS[key]
        name = f"{key}/{directory.name}/{seed}"
        record_run(name, str(directory), settings, seed, max_train_per_class=limit)
    for source, backbone in product(small_sources, ("dinov2-small", "convnet")):
        name = f"backbone/{Path(source).stem}/{backbone}"
        record_run(name, source, {"backbone": backbone}, 0, max_per_class=60)


def _sample_training_mask(labels: ndarray, rng: np.random.Generator) -> ndarray:
    """Mask [count] of one benchmark split's training images, for class indices [count]."""
    class_count = labels.max() + 1
    known_classes = rng.permutation(class_count)[: round(2 * class_count / 3)]
    return np.isin(labels, known_classes) & (rng.random(len(labels)) >= TEST_FRACTION)


def _split_dataset(
    dataset: Dataset,
    seed: int,
    max_train_per_class: int | None = None,
    max_per_class: int | None = None,
) -> Dataset:
    examples, rng = dataset.merge_splits(), np.random.default_rng(seed)
    assert examples.labels is not None
    labels = np.unique(examples.labels, return_inverse=True)[1]
    is_training = _sample_training_mask(labels, rng)

    def subsample_classes(indices: ndarray, max_count: int | None) -> ndarray:
        shuffled = rng.permutation(indices)
        subsets = [shuffled[labels[shuffled] == label][:max_count] for label in np.unique(labels)]
        return np.sort(np.concatenate(subsets))

    indices = subsample_classes(np.arange(len(labels)), max_per_class)
    train_indices = subsample_classes(indices[is_training[indices]], max_train_per_class)
    return Dataset(examples.take(train_indices), examples.take(indices[~is_training[indices]]))


def _score_nearest_neighbor(features: ndarray, labels: ndarray, queries: ndarray) -> ndarray:
    similarities = queries @ features.T
    return np.stack([similarities[:, labels == label].max(1) for label in np.unique(labels)], 1)


def _score_mahalanobis(features: ndarray, labels: ndarray, queries: ndarray) -> ndarray:
    means = np.stack([features[labels == label].mean(0) for label in np.unique(labels)])
    residuals = features - means[labels]
    shrinkage = ledoit_wolf_shrinkage(residuals, assume_centered=True)
    _, singular_values, axes = np.linalg.svd(residuals, full_matrices=False)
    ridge = shrinkage * np.square(residuals).mean()
    weights = 1 - ridge / (ridge + (1 - shrinkage) * singular_values**2 / len(features))
    offsets = (queries - mean for mean in means)
    return np.stack([np.square(x @ axes.T) @ weights - np.square(x).sum(1) for x in offsets], 1)


def _score_max_logit(features: ndarray, labels: ndarray, queries: ndarray) -> ndarray:
    classifier = LogisticRegression(alpha=0.01, max_iter=300).fit(features, labels)
    return classifier.decision_function(queries)


# The keys are stored in results/photos.jsonl. Each function returns scores [queries, classes].
BASELINES = {
    "nearest image": _score_nearest_neighbor,
    "Mahalanobis": _score_mahalanobis,
    "logistic regression's max-logit": _score_max_logit,
}


def _evaluate_baselines(
    model: Model, task: Task, test_set: TestSet
) -> Iterator[tuple[str, ResultRow]]:
    """Evaluate each baseline on the class token, and on NBRF-K's weighted multi-layer features."""
    splits = (task.examples, test_set.known, test_set.ood_sets[UNSEEN])
    embedders = {"class token": model.stage.encoder.pool_features, "views": model.compute_embedding}
    for feature_name, embed in embedders.items():
        features, known, ood = (normalize(embed(x.inputs).astype(float)) for x in splits)
        for name, compute_scores in BASELINES.items():
            scores = compute_scores(features, task.indices, np.concatenate([known, ood]))
            known_scores, ood_scores = np.split(scores, [len(known)])
            accuracy = float(np.mean(known_scores.argmax(1) == test_set.labels))
            area = compute_auroc(known_scores.max(1), ood_scores.max(1))
            yield f"{name}, {feature_name}", {"accuracy": accuracy, "auroc": area}


def _fit_kernel(features: ndarray, labels: ndarray, **options: Any) -> Any:
    return kernel.fit(jax.random.key(0), features, labels, labels.max() + 1, **options)[0]


def _fit_with_label_noise(features: ndarray, labels: ndarray) -> Any:
    rng, class_count = np.random.default_rng(len(labels)), labels.max() + 1
    shifts = rng.integers(1, class_count, len(labels)) * (rng.random(len(labels)) < 0.05)
    return _fit_kernel(features, (labels + shifts) % class_count)


def _fit_incrementally(features: ndarray, labels: ndarray) -> Any:
    is_new = labels == (last_class := labels.max())
    params = _fit_kernel(features[~is_new], labels[~is_new])
    new_examples = (features[is_new], labels[is_new], last_class + 1, np.arange(last_class))
    return kernel.add(jax.random.key(0), params, *new_examples)[0]


# (slice of the encoder's pooled outputs, fitting function) of each ablation.
KERNEL_ABLATIONS: dict[str, tuple[slice, Callable[[ndarray, ndarray], Any]]] = {
    "default": (slice(None), _fit_kernel),
    "final class token only": (slice(-1, None), _fit_kernel),
    "one noise row per image": (slice(None), partial(_fit_kernel, noise_ratio=1)),
    "5% label noise": (slice(None), _fit_with_label_noise),
    "compressed to 64 rows": (slice(None), partial(_fit_kernel, max_rows=64)),
    "one class added later": (slice(None), _fit_incrementally),
}


def _generate_inner_folds(labels: ndarray) -> Iterator[tuple[ndarray, ndarray, ndarray]]:
    """Yield (train, validation, OOD) masks within the benchmark's training images."""
    for seed in range(SEED_COUNT):
        is_training = _sample_training_mask(labels, np.random.default_rng(seed))
        rng = np.random.default_rng(seed + 10)
        classes = rng.permutation(np.unique(labels[is_training]))
        folds = rng.permutation(len(labels)) % FOLD_COUNT
        for fold, ood_classes in enumerate(np.array_split(classes, min(FOLD_COUNT, len(classes)))):
            is_ood = is_training & np.isin(labels, ood_classes)
            is_known = is_training & ~is_ood
            yield is_known & (folds != fold), is_known & (folds == fold), is_ood


def measure_kernel_ablations(directories: list[Path]) -> str:
    """Tabulate accuracy and AUROC by cross-validation on the training images of `directories`."""
    results = defaultdict(list)
    for directory in directories:
        paths = sorted(directory.glob("*/*.jpg"))
        labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
        all_features = create_task(paths, labels).examples.inputs
        for name, (selection, fit_kernel) in KERNEL_ABLATIONS.items():
            features, fold_metrics = all_features[:, selection], []
            for is_train, is_validation, is_ood in _generate_inner_folds(labels):
                classes, class_indices = np.unique(labels[is_train], return_inverse=True)
                params = fit_kernel(features[is_train], class_indices)
                scores = np.asarray(jax.jit(kernel.score)(params, features))
                accuracy = (classes[scores.argmax(1)] == labels)[is_validation].mean()
                area = compute_auroc(scores[is_validation].max(1), scores[is_ood].max(1))
                fold_metrics.append((accuracy, area))
            results[name].append(100 * np.mean(fold_metrics, 0))
    rows = [
        (name, *("{:.1f} / {:.1f}".format(*pair) for pair in (*pairs, np.mean(pairs, 0))))
        for name, pairs in results.items()
    ]
    return format_table(("accuracy / AUROC, %", *(x.name for x in directories), "mean"), rows)


def _train_subset(task: Task, indices: ndarray) -> Model:
    examples = task.examples.take(indices)
    return train_model(
        Task(task.plan, task.stage, examples, task.labels[indices], task.groups[indices])
    )


def _evaluate_added_class(
    task: Task, model: Model, splits: list[ndarray], new_class: str, ood_class: str
) -> Metrics:
    """Compare `model.add` of `new_class` with retraining, while `ood_class` stays unseen."""
    labels, inputs = task.labels, task.examples.inputs
    train_indices, test_indices = (indices[labels[indices] != ood_class] for indices in splits)
    new_indices = train_indices[labels[train_indices] == new_class]
    start_time = time.process_time()
    models = {"added": model.add(task.examples.get_raw_values(new_indices), labels[new_indices])}
    metrics = {"CPU seconds to add": time.process_time() - start_time}
    models["retrained"] = _train_subset(task, train_indices)
    for name, updated in models.items():
        known, ood = (
            updated.predict_encoded(inputs[x]) for x in (test_indices, labels == ood_class)
        )
        metrics[f"accuracy, {name}"] = 100 * np.mean(known.best_class == labels[test_indices])
        metrics[f"AUROC, {name}"] = 100 * compute_auroc(known.score, ood.score)
    return metrics


def _evaluate_clustering(task: Task, model: Model, indices: ndarray, resolution: float) -> Metrics:
    """Cluster the rejected images among `indices`, which include images of known classes."""
    inputs, labels = task.examples.inputs[indices], task.indices[indices]
    is_rejected = model.predict_encoded(inputs).unknown
    is_ood = ~np.isin(task.labels[indices], model.classes)
    clusters = cluster_embeddings(model.compute_embedding(inputs[is_rejected]), resolution)
    is_clustered, cluster_count = clusters != UNCLUSTERED, clusters.max() + 1
    # An unclustered image is a singleton cluster, except in the purity.
    clusters = np.where(is_clustered, clusters, cluster_count + np.arange(len(clusters)))
    counts = np.zeros((clusters.max() + 1, len(task.classes)))
    np.add.at(counts, (clusters, labels[is_rejected]), 1)
    overlaps = counts[clusters, labels[is_rejected]]
    precision = np.mean((overlaps / counts.sum(1)[clusters])[is_ood[is_rejected]])
    recall = np.mean((overlaps / counts.sum(0)[labels[is_rejected]])[is_ood[is_rejected]])
    counts = counts[:cluster_count]
    return {
        "OOD rejected": 100 * is_rejected[is_ood].mean(),
        "clustered": 100 * is_clustered.mean(),
        "clusters": cluster_count,
        "purity": 100 * counts.max(1).sum() / max(counts.sum(), 1),
        "OOD classes with a cluster": len(np.intersect1d(counts.argmax(1), labels[is_ood])),
        # A mixed cluster costs more manual work than a split class, so precision weighs more.
        "B-cubed F0.5": 100 * 1.25 * precision * recall / (0.25 * precision + recall),
    }


def measure_incremental(directories: list[Path], is_inner: bool) -> str:
    """Tabulate the quality of `add` and of the clustering, with two unseen classes per dataset.

    Args:
        directories: The photo datasets.
        is_inner: Compare clustering resolutions instead, without those classes or any test image.
    """
    columns = defaultdict(list)
    for directory in directories:
        task = create_task(*read_dataset(str(directory)).merge_splits())
        labels, class_order = task.labels, np.random.default_rng(0).permutation(task.classes)
        for seed in range(INNER_SEED_COUNT if is_inner else SEED_COUNT):
            rng, unseen, pool = np.random.default_rng(seed), class_order[:2], np.arange(len(labels))
            if is_inner:
                pool = split_stratified(
                    labels, TEST_FRACTION, np.random.default_rng(seed), task.groups
                )[0]
                pool = pool[~np.isin(labels[pool], unseen)]
                unseen = rng.permutation(class_order[2:])[: min(seed % 3 + 1, len(class_order) - 4)]
            splits = [
                pool[x]
                for x in split_stratified(labels[pool], TEST_FRACTION, rng, task.groups[pool])
            ]
            model = _train_subset(task, splits[0][~np.isin(labels[splits[0]], unseen)])
            indices = np.union1d(splits[1], pool[np.isin(labels[pool], unseen)])
            evaluate_clustering = partial(_evaluate_clustering, task, model, indices)
            if is_inner:
                for resolution in RESOLUTIONS:
                    columns[f"resolution {resolution}"].append(evaluate_clustering(resolution))
            else:
                metrics = _evaluate_added_class(task, model, splits, *np.roll(unseen, seed))
                columns[directory.name].append(metrics | evaluate_clustering(DEFAULT_RESOLUTION))
    all_trials = [trial for trials in columns.values() for trial in trials]
    if not is_inner:
        columns["mean"] = all_trials
    rows = [
        (key, *(f"{np.mean([trial[key] for trial in trials]):.2f}" for trials in columns.values()))
        for key in all_trials[0]
    ]
    return format_table(("", *columns), rows)
