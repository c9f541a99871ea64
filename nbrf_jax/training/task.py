"""The inputs of a solver."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy import ndarray

from nbrf_jax.device import DeviceConfig
from nbrf_jax.errors import InputError
from nbrf_jax.model.calibration import RejectionRule
from nbrf_jax.model.classes import ClassNames, check_classes
from nbrf_jax.model.classifier import DEFAULT_DOMAIN, Model
from nbrf_jax.model.feature_extractor import EncodedExamples, FeatureExtractor
from nbrf_jax.model.plan import CustomBackbone, Plan
from nbrf_jax.training.observer import Observer


class SplitIndices(NamedTuple):
    """Disjoint indices [count] into a task's examples."""

    train: ndarray
    validation: ndarray
    calibration: ndarray


class WarmStart(NamedTuple):
    """What training inherits from an existing model."""

    params: dict[str, Any]  # replaces these top-level entries of the initial parameters
    batch_stats: dict[str, Any]  # likewise for the initial statistics
    identity: bytes  # hashed into the checkpoint, so that it resumes only from the same start
    frozen_params: tuple[str, ...] = ()  # names of backbone parameters that are not trained
    rejection_rule: RejectionRule | None = None  # its targets replace those of the settings


@dataclass(frozen=True)
class TrainingOptions:
    """Where training runs, and how it reports. `nbrf_jax.fit` describes the fields."""

    observer: Observer = field(default_factory=Observer)
    checkpoint: Path | None = None
    devices: Sequence[Any] = ()
    device_config: DeviceConfig | None = None


class Provenance(NamedTuple):
    """What the model records about its data set, for later evaluation."""

    pooled: bool = False
    domain: str = DEFAULT_DOMAIN
    # [count], of further examples to exclude from test sets, such as duplicates of training ones
    excluded_fingerprints: ndarray = np.zeros(0, "<u8")


@dataclass(frozen=True, eq=False)
class Task:
    """A plan and the examples to train it on."""

    plan: Plan
    stage: FeatureExtractor
    examples: EncodedExamples
    labels: ndarray  # [count], label values
    groups: ndarray  # [count], equal for duplicates
    class_names: ClassNames | None = None
    noise: Any = None  # a generator or `EncodedExamples` of outliers, replacing the variant's noise
    custom_backbone: CustomBackbone | None = None
    warm_start: WarmStart | None = None
    split: SplitIndices | None = None  # by default it is drawn from the seed
    options: TrainingOptions = field(default_factory=TrainingOptions)
    provenance: Provenance = field(default_factory=Provenance)

    def __post_init__(self) -> None:
        check_classes(self.classes, self.class_names)
        if self.noise is not None and not self.plan.variant.accepts_outliers:
            raise InputError(f"{self.plan.variant.name} takes no noise or outliers; use NBRF-PI")

    @property
    def generator(self) -> Any:
        """`noise` if it is a generator, otherwise None."""
        return self.noise if callable(self.noise) else None

    @property
    def outliers(self) -> EncodedExamples | None:
        """`noise` if it is a set of outliers, otherwise None."""
        return None if callable(self.noise) else self.noise

    @cached_property
    def classes(self) -> ndarray:
        """The sorted label values [classes]."""
        return np.unique(self.labels)

    @cached_property
    def indices(self) -> ndarray:
        """Each example's class index [count]."""
        return np.searchsorted(self.classes, self.labels)

    def create_network(self) -> Any:
        """Create the `Architecture` that the model will predict with."""
        input_shape = self.stage.input_shape
        return self.plan.create_network(input_shape, len(self.classes), self.custom_backbone)


def serialize_weights(model: Model) -> bytes:
    """Return the raw bytes of the weights of `model`, for `WarmStart.identity`."""
    return b"".join(np.asarray(array).tobytes() for array in jax.tree.leaves(model.weights))


def create_domain_warm_start(model: Model | None) -> WarmStart | None:
    """Start a new domain from the backbone of `model`, if any, and freeze its shared filters."""
    if model is None:
        return None
    # The other filters and statistics suit the shared filters. The input statistics are the new
    # domain's own.
    batch_stats = {name: x for name, x in model.weights.batch_stats.items() if name != "norm"}
    params = {"backbone": model.weights.params["backbone"]}
    return WarmStart(params, batch_stats, serialize_weights(model), tuple(model.shared_params))
