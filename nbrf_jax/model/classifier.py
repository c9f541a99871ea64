"""A trained model: prediction, thresholds and serialization."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy import ndarray

from nbrf_jax.batching import apply_in_batches
from nbrf_jax.config.registry import import_reference
from nbrf_jax.config.settings import DEFAULT_CONFIDENCE
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.errors import InputError
from nbrf_jax.heads.calibration import Cutoff
from nbrf_jax.model import inference
from nbrf_jax.model.calibration import MAX_ABS_LOGIT, Calibration, RejectionRule
from nbrf_jax.model.feature_extractor import FeatureExtractor, create_encoder
from nbrf_jax.model.incremental import ReadObserver, add_examples
from nbrf_jax.model.inference import Activations, Architecture, RawPrediction, StoredExamples
from nbrf_jax.model.plan import CustomBackbone, Plan
from nbrf_jax.model.serialization import (
    MODEL_FORMAT,
    decode_record,
    encode_record,
    select_by_prefix,
    write_file,
)
from nbrf_jax.model.thresholds import to_membership

DEFAULT_DOMAIN = "first"
_STORED_METADATA_KEYS = ("steps", "class_counts", "uncalibrated", "own_noise", "created", "release")
# These keys of the rejection rule are stored as arrays, because JSON has no infinity.
_RULE_ARRAY_KEYS = ("cutoff", "least_margin")


class Prediction(NamedTuple):
    """The result of `Model.predict`. Each field is [count]."""

    best_class: ndarray  # a label value, even where `unknown` is true
    score: ndarray  # of that class, from 0 to 1
    unknown: ndarray  # true where the score does not exceed the threshold


@dataclass(frozen=True, eq=False)
class Model:
    """An immutable open-set classifier, as returned by `nbrf_jax.fit` and `nbrf_jax.load`.

    Methods that take `images` accept raw examples. Methods that take `inputs` accept the output
    of `stage`, an array [count, *input_shape].
    """

    plan: Plan
    stage: FeatureExtractor = field(repr=False)
    network: Architecture = field(repr=False)
    weights: Any = field(repr=False)
    scorer_arrays: dict[str, Any] = field(repr=False)
    classes: ndarray  # [classes], the sorted label values
    explicit_class_names: tuple[str, ...] | None  # [classes], if the data named its classes
    calibration: Calibration = field(repr=False)
    training_fingerprints: ndarray = field(repr=False)  # of examples to exclude from test sets
    held_out_fingerprints: ndarray = field(repr=False)  # of calibration examples not trained on
    rejection_rule: RejectionRule
    temperature: float | None  # scales the logits to probabilities; None if uncalibrated
    pooled: bool = False  # whether the test set was sampled from all splits of the data set
    domain: str = DEFAULT_DOMAIN  # its name in a multi-domain file
    training: dict[str, Any] = field(default_factory=dict, repr=False)  # counts, times, history

    @property
    def preprocessing(self) -> Preprocessing:
        return self.plan.preprocessing

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.explicit_class_names or tuple(map(str, self.classes.tolist()))

    @property
    def shared_params(self) -> dict[str, Any]:
        """The backbone parameters that other domains can share, by name."""
        select = import_reference(self.plan.backbone.select_shared_params)
        return select(self.weights.params["backbone"]) if select else {}

    @property
    def stored_examples(self) -> StoredExamples | None:
        """The training examples that are part of the weights, if the network stores any."""
        return self.network.get_stored_examples(self.weights)

    @property
    def cutoff(self) -> float:
        """The threshold as a logit."""
        return self.rejection_rule.cutoff

    @property
    def threshold(self) -> float:
        """The score that an accepted prediction exceeds."""
        return round(float(to_membership(self.cutoff)), 14)

    @property
    def keep(self) -> float | None:
        """The target acceptance rate for in-distribution images, if it set the threshold."""
        return self.rejection_rule.keep

    @property
    def guarantee(self) -> Cutoff | None:
        """The guaranteed acceptance rate and its interval, if `keep` set the threshold."""
        rank = self.rejection_rule.rank
        return Cutoff(self.cutoff, rank, len(self.calibration.logit)) if rank else None

    def with_threshold(self, threshold: float) -> "Model":
        """Return a copy that rejects scores at or below `threshold`, which is from 0 to 1."""
        return self._replace_cutoff(RejectionRule.from_threshold(threshold))

    def with_keep(self, share: float) -> "Model":
        """Return a copy whose threshold accepts the fraction `share` of in-distribution images."""
        return self._replace_cutoff(RejectionRule.from_acceptance_rate(share, self.calibration))

    def with_max_error(self, max_error: float, confidence: float = DEFAULT_CONFIDENCE) -> "Model":
        """Return a copy that also rejects predictions with a small margin between two classes.

        Args:
            max_error: the bound on the error rate of accepted in-distribution predictions.
            confidence: the probability that the bound holds.
        """
        rule = self.rejection_rule.with_max_error(max_error, confidence, self.calibration)
        return replace(self, rejection_rule=rule)

    def with_max_foreign(self, share: float, foreign: Any) -> "Model":
        """Return a copy whose threshold is calibrated on out-of-distribution (OOD) images.

        Args:
            share: the maximum fraction of such images to accept.
            foreign: the OOD images, in any form that `predict` accepts.
        """
        return self.calibrate_on_outliers(share, [self.stage(foreign)])

    def calibrate_on_outliers(self, max_rate: float, input_sets: Iterable[ndarray]) -> "Model":
        """Like `with_max_foreign`, for `input_sets` that are each [count, *input_shape]."""
        logits = np.concatenate([self._run_network(inputs)[1] for inputs in input_sets])
        return self._replace_cutoff(RejectionRule.from_ood_rate(max_rate, logits))

    def _replace_cutoff(self, rule: RejectionRule) -> "Model":
        """Use the cutoff of `rule`, and keep the current error bound."""
        current = self.rejection_rule
        rule = rule.with_max_error(current.max_error, current.confidence, self.calibration)
        return replace(self, rejection_rule=rule)

    def predict(self, images: Any, invert: bool = False) -> Prediction:
        """Classify each image, or reject it as unknown.

        Args:
            images: anything that `nbrf_jax.fit` accepts, a directory, or one image.
            invert: negate the images, as for dark-on-light scans and a light-on-dark model.

        Returns:
            `best_class`, `score` and `unknown`, each [count].
        """
        return self.predict_encoded(self.stage(images, invert))

    def scores(self, images: Any, invert: bool = False) -> ndarray:
        """Return every class's score [count, classes], from 0 to 1. Arguments as in `predict`."""
        return to_membership(self.compute_logits(self.stage(images, invert)))

    def probabilities(self, images: Any, invert: bool = False) -> ndarray:
        """Return class probabilities [count, classes], given that each image is in-distribution.

        The arguments are those of `predict`.
        """
        return self.compute_probabilities(self.compute_logits(self.stage(images, invert)))

    def embed(self, images: Any, invert: bool = False) -> ndarray:
        """Return the features [count, size] that the heads read. Arguments as in `predict`."""
        return self.compute_embedding(self.stage(images, invert))

    def add(
        self,
        images: Any,
        labels: Any,
        class_names: Mapping[Any, str] | None = None,
        observer: ReadObserver | None = None,
    ) -> "Model":
        """Refit an NBRF-K model to its stored features and new examples.

        Args:
            images: in any form that `fit` accepts. Those already in the model are skipped.
            labels: [count], of existing classes, new classes or both.
            class_names: a name for each label value.
            observer: receives progress while the images are read.

        Returns:
            A new model, recalibrated to the same targets. Existing classes keep their labels.

        >>> from nbrf_jax import fit
        >>> features = np.random.default_rng(0).normal(np.eye(3, 8).repeat(30, 0), 0.1)
        >>> model = fit(features[:60], ["a"] * 30 + ["b"] * 30)
        >>> model.add(features[60:], ["c"] * 30).predict([np.eye(8)[2]]).best_class.tolist()
        ['c']
        """
        return add_examples(self, images, labels, class_names, observer).model

    def predict_encoded(self, inputs: ndarray) -> Prediction:
        """Like `predict`, for `inputs` [count, *input_shape]."""
        raw = self.predict_raw(inputs)
        labels = self.classes[raw.class_index]
        return Prediction(labels, to_membership(raw.logit), self.is_rejected(raw))

    def predict_raw(self, inputs: ndarray) -> RawPrediction:
        """Return the class indices, logits and margins of `inputs` [count, *input_shape]."""
        class_index, logit, margin = self._run_network(inputs)
        if not (is_finite := np.isfinite(logit)).all():
            raise InputError(
                f"example {is_finite.argmin()} overflows the network; scale it like the "
                "training data"
            )
        logit = self.rejection_rule.cap_logits(logit, margin.astype(np.float64))
        return RawPrediction(class_index, logit, margin)

    def is_rejected(self, prediction: RawPrediction) -> ndarray:
        """Return a mask [count] of the examples in `prediction` that are unknown."""
        return prediction.logit <= np.float64(self.cutoff)

    def compute_logits(self, inputs: ndarray) -> ndarray:
        """Return every class's logit [count, classes] for `inputs` [count, *input_shape]."""
        _, logit, margin, logits = self._run_network(inputs, return_logits=True)
        penalty = logit - self.rejection_rule.cap_logits(logit, margin.astype(np.float64))
        return logits - np.minimum(penalty, MAX_ABS_LOGIT)[:, None]

    def compute_probabilities(self, logits: ndarray) -> ndarray:
        """Apply the temperature-scaled softmax to `logits` [count, classes]."""
        if self.temperature is None:
            raise InputError("this model has no calibrated probabilities; train it with `keep` set")
        shifted = (logits - logits.max(1, keepdims=True)).astype(float)
        return inference.compute_softmax(shifted / self.temperature)

    def compute_embedding(self, inputs: ndarray) -> ndarray:
        """Like `embed`, for `inputs` [count, *input_shape]."""
        return inference.compute_features(self.network, self.weights, inputs)

    def compute_activations(self, inputs: ndarray) -> Activations:
        """Return each layer's output [count, ...] for `inputs` [count, *input_shape]."""
        function = partial(inference.compute_activations, self.network, self.weights)
        return apply_in_batches(function, self.network.values_per_prediction, inputs)

    def _run_network(self, inputs: ndarray, return_logits: bool = False) -> tuple[ndarray, ...]:
        network, arrays = self.network, (self.weights, self.scorer_arrays)
        predict = partial(inference.predict_batch, network, self.plan.scorer, return_logits, arrays)
        return apply_in_batches(predict, network.values_per_prediction, inputs)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to the safetensors file `path`, atomically."""
        write_file(Path(path).expanduser(), MODEL_FORMAT, *self.to_stored())

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the header and the pytree of arrays of the model's file."""
        rule = encode_record(self.rejection_rule)
        header = {
            "domain": self.domain,
            "pooled": self.pooled,
            "temperature": self.temperature,
            "decision": {key: x for key, x in rule.items() if key not in _RULE_ARRAY_KEYS},
            "plan": self.plan.to_stored(),
            "encoder": self.stage.encoder.to_stored(),
            "classes": self.classes.tolist(),
            "class_names": self.explicit_class_names,
            "training": {
                key: self.training[key] for key in _STORED_METADATA_KEYS if key in self.training
            },
        }
        tree = {
            "weights": self.weights,
            "scorer": self.scorer_arrays,
            **{key: np.float64(rule[key]) for key in _RULE_ARRAY_KEYS},
            "calibration": self.calibration,
            "training_fingerprints": self.training_fingerprints,
            "held_out_fingerprints": self.held_out_fingerprints,
        }
        return header, tree

    @classmethod
    def from_stored(
        cls,
        header: dict[str, Any],
        arrays: dict[str, ndarray],
        weights: str | PathLike[str] | None,
        backbone: Any,
    ) -> "Model":
        """Build a model from a file's `header` and `arrays`. Other arguments as in `load`."""
        plan, classes = Plan.from_stored(header["plan"]), np.array(header["classes"])
        encoder = create_encoder(plan, header["encoder"], str(weights) if weights else None)
        stage = FeatureExtractor(plan.preprocessing, encoder)
        custom_backbone = None if backbone is None else CustomBackbone(backbone)
        network = plan.create_network(stage.input_shape, len(classes), custom_backbone)
        rejection_rule, calibration = decode_calibration(header, arrays)
        return cls(
            plan,
            stage,
            network,
            jax.device_put(network.restore_weights(select_by_prefix("weights", arrays))),
            jax.device_put(select_by_prefix("scorer", arrays)),
            classes,
            header["class_names"] and tuple(header["class_names"]),
            calibration,
            arrays["training_fingerprints"],
            arrays["held_out_fingerprints"],
            rejection_rule,
            header["temperature"],
            header["pooled"],
            header["domain"],
            header["training"],
        )


def decode_calibration(
    header: dict[str, Any], arrays: dict[str, ndarray]
) -> tuple[RejectionRule, Calibration]:
    """Decode the rejection rule and calibration from a domain's `header` and `arrays`."""
    rule = header["decision"] | {key: float(arrays[key]) for key in _RULE_ARRAY_KEYS}
    calibration = select_by_prefix("calibration", arrays)
    return decode_record(RejectionRule, rule), decode_record(Calibration, calibration)
