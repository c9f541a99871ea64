"""From a run configuration to a training task and a test set. Writes no results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from nbrf_jax.config.run_config import PruningConfig, RunConfig
from nbrf_jax.config.settings import FINE_TUNING_SETTINGS
from nbrf_jax.data.dataset import Dataset
from nbrf_jax.data.labels import normalize_text
from nbrf_jax.data.sources import get_default_ood_sources, read_dataset
from nbrf_jax.data.splits import split_stratified
from nbrf_jax.data.storage import take_rows
from nbrf_jax.errors import InputError, add_error_context
from nbrf_jax.evaluation.evaluate import Evaluation, evaluate_model
from nbrf_jax.evaluation.test_set import (
    TestSet,
    build_test_set,
    map_labels_to_classes,
    read_ood_sets,
    select_test_set,
)
from nbrf_jax.model.classes import check_classes
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.domains import Domains, load_domains
from nbrf_jax.model.feature_extractor import (
    EncodedExamples,
    FeatureExtractor,
    create_encoder,
    find_duplicate_groups,
)
from nbrf_jax.model.plan import Plan
from nbrf_jax.model.pruning import count_multiplications, get_widths
from nbrf_jax.training.observer import Observer
from nbrf_jax.training.planning import create_plan, inherit_checkpoint_settings
from nbrf_jax.training.pruning import create_pruned_plan, create_pruning_task
from nbrf_jax.training.task import Provenance, Task, TrainingOptions, create_domain_warm_start

DEFAULT_TEST_FRACTION = 0.2
_TEST_STREAM, _VALIDATION_STREAM = 2, 3  # random streams, combined with the run's seed
_TRAINING_METRICS = ("best_epoch", "compile_seconds", "train_seconds", "calibration_seconds")


@dataclass(frozen=True)
class TrainingJob:
    """A run's data and plan. Properties are computed lazily, so `plan` decodes few images.

    Attributes:
        config: the settings and data sources.
        checkpoint: the file to resume from and to save to.
        dataset_reader: `read_dataset`, or a cached version of it.
        validation_fraction: if set, this fraction of the training split replaces the test set.
        devices: the devices among which encoding and training steps are sharded.
    """

    config: RunConfig
    checkpoint: Path | None = None
    dataset_reader: Callable[..., Dataset] = read_dataset
    validation_fraction: float | None = None
    devices: tuple[Any, ...] = ()

    @cached_property
    def base_domains(self) -> Domains | None:
        """The existing model to which this run adds a domain."""
        path, name = self.config.add_to, self.config.domain_name
        domains = None if path is None else load_domains(path)
        if domains and name in domains:
            raise InputError(f"{path} already has a domain {name!r}; set another `domain`")
        return domains

    @cached_property
    def dataset(self) -> Dataset:
        """The data set, with labels in every split."""
        config = self.config
        dataset = self.dataset_reader(
            config.dataset, False, True, config.label_column, config.drop_columns or ()
        )
        if any(split.labels is None for split in dataset.splits):
            raise InputError(
                f"{config.dataset}: some images have no labels; add labels, or pass it as `foreign`"
            )
        return dataset

    @property
    def is_pooled(self) -> bool:
        """Whether the test set is drawn from all examples, rather than a predefined split."""
        return self.config.test_share is not None or len(self.dataset.splits) == 1

    @cached_property
    def _inputs_and_labels(self) -> tuple[ndarray, ndarray]:
        inputs, labels = self.dataset.merge_splits()
        assert labels is not None
        return inputs, labels

    @property
    def labels(self) -> ndarray:
        """The labels [count] of all splits, concatenated."""
        return self._inputs_and_labels[1]

    def split_rows(self, groups: ndarray | None = None) -> tuple[ndarray, ndarray]:
        """Split the data set.

        Args:
            groups: [count], near-duplicate group indices. A random split never divides a group.

        Returns:
            The training rows, and the test rows, which include all rows of unseen classes.
        """
        config, labels, all_rows = self.config, self.labels, np.arange(len(self.labels))
        groups = all_rows if groups is None else groups

        def split_randomly(rows: ndarray, fraction: float, stream: int) -> tuple[ndarray, ...]:
            rng = np.random.default_rng([config.seed, stream])
            return tuple(
                rows[x] for x in split_stratified(labels[rows], fraction, rng, groups[rows])
            )

        if self.is_pooled:
            test_fraction = config.test_share or DEFAULT_TEST_FRACTION
            train, test = split_randomly(all_rows, test_fraction, _TEST_STREAM)
        else:
            train, test = np.split(all_rows, [len(self.dataset.splits[0].inputs)])
        if self.validation_fraction:
            train, test = split_randomly(train, self.validation_fraction, _VALIDATION_STREAM)
        if not config.known:
            return train, test
        with add_error_context(config.dataset):
            is_known = _match_classes(config.known, labels[train], self.dataset.class_names)
        return train[is_known], np.union1d(test, train[~is_known])

    @cached_property
    def plan(self) -> Plan:
        """The resolved settings and preprocessing."""
        base_model = self.base_domains.first if self.base_domains else None
        train_rows, _ = self.split_rows()
        config = inherit_checkpoint_settings(self.config, self.checkpoint)
        inputs = take_rows(self._inputs_and_labels[0], train_rows)
        with add_error_context(self.config.dataset):
            check_classes(np.unique(self.labels[train_rows]), self.dataset.class_names)
            feature_names = self.dataset.feature_names
            return create_plan(config, inputs, feature_names, base_model, bool(self.devices))

    @property
    def resolved_config(self) -> RunConfig:
        """`config` with every default filled in from the plan."""
        return self.config.with_overrides(self.plan.settings.get_training_settings())

    def load_data(self, observer: Observer | None = None) -> tuple[Task, TestSet]:
        """Decode and split all data, so that an invalid test set fails before training.

        Args:
            observer: receives the reading and training progress.
        """
        config, plan, observer = self.config, self.plan, observer or Observer()
        extractor = FeatureExtractor(plan.preprocessing, create_encoder(plan)).distribute(
            self.devices
        )
        with add_error_context(config.dataset):
            examples = extractor.read(self._inputs_and_labels[0], observer.on_reading)
        ood_sets = self._read_ood_sets(extractor, observer)
        groups = find_duplicate_groups(plan, extractor, examples)
        train_rows, test_rows = self.split_rows(groups)
        is_duplicate = np.isin(groups[test_rows], groups[train_rows])
        is_duplicate |= np.isin(examples.fingerprints[test_rows], examples.fingerprints[train_rows])
        task = Task(
            plan,
            extractor,
            examples.take(train_rows),
            self.labels[train_rows],
            groups[train_rows],
            self.dataset.class_names,
            noise=self._read_outliers(extractor, ood_sets, observer),
            warm_start=create_domain_warm_start(
                self.base_domains.first if self.base_domains else None
            ),
            options=TrainingOptions(observer, self.checkpoint, self.devices),
            provenance=Provenance(
                self.is_pooled, config.domain_name, examples.fingerprints[test_rows[is_duplicate]]
            ),
        )
        test_rows = test_rows[~is_duplicate]
        labels = self.labels[test_rows]
        classes = np.where(np.isin(labels, task.classes), np.searchsorted(task.classes, labels), -1)
        test_start = (
            None if self.is_pooled or self.validation_fraction else self.dataset.test_start_index
        )
        with add_error_context(config.dataset):
            test_set = build_test_set(
                examples, test_rows, classes, ood_sets, int(is_duplicate.sum()), test_start
            )
        redundant_count = len(groups) - len(np.unique(groups))
        observer.on_duplicates(redundant_count, len(train_rows), len(test_set.labels))
        return task, test_set

    def evaluate(self, model: Model, test_set: TestSet) -> Evaluation:
        """Evaluate `model` on `test_set`, and add the run's metadata to the metrics."""
        evaluation = evaluate_model(model, test_set)
        metadata = {"dataset": self.config.dataset, "seed": self.config.seed}
        metadata |= {name: model.training[name] for name in _TRAINING_METRICS}
        if self.base_domains:
            shared_count = sum(array.size for array in model.shared_params.values())
            metadata["own_parameters"] = evaluation.metrics["parameters"] - shared_count
        return replace(evaluation, metrics=metadata | evaluation.metrics)

    def _read_ood_sets(
        self, extractor: FeatureExtractor, observer: Observer
    ) -> dict[str, EncodedExamples]:
        config = self.config
        sources = (
            get_default_ood_sources(config.dataset) if config.foreign is None else config.foreign
        )
        return read_ood_sets(extractor, sources, observer, self.dataset_reader)

    def _read_outliers(
        self, extractor: FeatureExtractor, ood_sets: dict[str, EncodedExamples], observer: Observer
    ) -> EncodedExamples | None:
        """The training split of `config.outliers`, without the examples in any OOD test set."""
        if (source := self.config.outliers) is None:
            return None
        dataset = read_dataset(source, needs_labels=False)
        with add_error_context(source):
            inputs = extractor.preprocessing.align_dataset(dataset).splits[0].inputs
            outliers = extractor.read(inputs, observer.on_reading)
            is_tested = np.zeros(len(outliers.rows), bool)
            for examples in ood_sets.values():
                is_tested |= np.isin(outliers.fingerprints, examples.fingerprints)
            if is_tested.all():
                raise InputError(
                    f"all {len(is_tested):,} examples in `outliers` are also scored as foreign "
                    "(OOD) test data; train on different outliers"
                )
        return outliers.take(np.flatnonzero(~is_tested))


@dataclass(frozen=True)
class PruningJob(TrainingJob):
    """A run that prunes a model, and fine-tunes it on the model's original training examples."""

    config: PruningConfig

    @cached_property
    def original_model(self) -> Model:
        """The model to prune."""
        domains = load_domains(str(self.config.pruned_from))
        if len(domains) > 1:
            raise InputError(
                f"the domains {', '.join(domains)} share their filters, so they cannot be pruned; "
                "prune the first domain's run, and add the others to the result with `add_to`"
            )
        return domains.first

    @cached_property
    def plan(self) -> Plan:
        """The pruned architecture. Validates the model and the fraction without reading data."""
        settings = {name: getattr(self.config, name) for name in FINE_TUNING_SETTINGS}
        return create_pruned_plan(self.original_model, self.config.share, settings)

    def load_data(self, observer: Observer | None = None) -> tuple[Task, TestSet]:
        """Like `TrainingJob.load_data`, but the split is the one stored in the original model."""
        model, observer = self.original_model, observer or Observer()
        ood_sets = self._read_ood_sets(model.stage, observer)
        outliers = self._read_outliers(model.stage, ood_sets, observer)
        dataset = self.dataset
        with add_error_context(self.config.dataset):
            examples = model.stage.read(self._inputs_and_labels[0], observer.on_reading)
            classes = map_labels_to_classes(model, dataset, self.labels)
            if not model.pooled:
                classes[len(dataset.splits[0].inputs) :] = -1
            options = TrainingOptions(observer, self.checkpoint)
            task = create_pruning_task(model, self.plan, examples, classes, outliers, options)
            if len(task.labels) == len(classes):
                raise InputError(
                    f"the model was trained on all {len(classes):,} images, so none can test the "
                    "result; add test images, or call nbrf_jax.prune"
                )
            return task, select_test_set(model, dataset, ood_sets, observer)

    def evaluate(self, model: Model, test_set: TestSet) -> Evaluation:
        """Like `TrainingJob.evaluate`, adding sizes and the metrics of the `original` model."""
        evaluation = super().evaluate(model, test_set)
        original_metrics = evaluate_model(self.original_model, test_set).metrics
        original_metrics |= _measure_size(self.original_model)
        metrics = evaluation.metrics | _measure_size(model) | {"original": original_metrics}
        return replace(evaluation, metrics=metrics)


def _measure_size(model: Model) -> dict[str, Any]:
    return {
        "widths": get_widths(model.weights),
        "multiplications": count_multiplications(model.weights, model.stage.input_shape),
    }


def _match_classes(
    requested: tuple[str, ...], labels: ndarray, class_names: dict[Any, str]
) -> ndarray:
    """Whether each of `labels` [count] is `requested`, by class name or by label value."""
    unique_labels = np.unique(labels).tolist()
    labels_by_name = {str(label): label for label in unique_labels}
    labels_by_name |= {class_names[x]: x for x in unique_labels if x in class_names}
    selected = []
    for text in map(normalize_text, requested):
        matches = {x for name, x in labels_by_name.items() if name.casefold() == text.casefold()}
        if text not in labels_by_name and len(matches) != 1:
            choices = ", ".join(class_names.get(x, str(x)) for x in unique_labels[:20])
            raise InputError(f"there is no class {text!r}; choose `known` from {choices}")
        selected.append(labels_by_name[text] if text in labels_by_name else matches.pop())
    return np.isin(labels, selected)
