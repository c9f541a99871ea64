"""The open-set classifier as a scikit-learn estimator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, make_dataclass, replace
from os import PathLike
from typing import Any, Self

import numpy as np
from numpy import ndarray
from PIL import Image
from scipy.sparse import issparse

from nbrf_jax.batching import pad_rows
from nbrf_jax.config.settings import Config
from nbrf_jax.data.inputs import convert_inputs
from nbrf_jax.model.classifier import Model
from nbrf_jax.training.fit import fit

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "OpenSetClassifier requires scikit-learn; run pip install scikit-learn"
    ) from error

# Rounding depends on the batch size, and scikit-learn requires a row's prediction to be independent
# of the other rows. Feature matrices are therefore predicted in padded batches of this size.
PREDICTION_BATCH_SIZE = 80
# scikit-learn reads parameters from the signature of `__init__`, which must not validate them.
_ConfigParameters: Any = make_dataclass(
    "_ConfigParameters",
    [(field.name, field.type, field.default) for field in fields(Config)],
    kw_only=True,
    repr=False,
    eq=False,
)


@dataclass(kw_only=True, repr=False, eq=False)
class OpenSetClassifier(ClassifierMixin, BaseEstimator, _ConfigParameters):
    """A classifier of features or images that also detects out-of-distribution (OOD) samples.

    In every method, `X` is an array or DataFrame [samples, features], an array of images
    [samples, height, width(, channels)], or a sequence of paths or Pillow images.

    Args:
        random_state: If not None, it determines `seed`.
        **settings: Any field of `nbrf_jax.Config`, such as `keep`, `variant` or `backbone`.

    Attributes:
        classes_: The sorted labels [classes].
        model_: The fitted `nbrf_jax.Model`, which can be saved or exported.

    >>> features = np.random.default_rng(0).normal(np.eye(3, 8)[np.arange(90) % 3], 0.1)
    >>> classifier = OpenSetClassifier(keep=0.95).fit(features, ["a", "b", "c"] * 30)
    >>> classifier.predict(np.eye(8)[:2]).tolist()
    ['a', 'b']
    >>> classifier.predict_unknown(np.eye(8)[[1, 7]]).tolist()
    [False, True]
    """

    random_state: int | np.random.RandomState | None = None

    def fit(self, X: Any, y: Any, noise: Any = None) -> Self:
        """Train the classifier and calibrate its rejection threshold.

        Args:
            X: The training samples.
            y: Their labels [samples].
            noise: Outlier samples or a noise generator, as in `nbrf_jax.fit`.
        """
        for name in ("model_", "n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        X = list(X) if isinstance(X, Iterator) else X
        if _contains_images(X):
            X, y = _to_image_array(X), column_or_1d(y, warn=True)
        else:
            X, y = validate_data(self, X, y)
        if hasattr(self, "feature_names_in_"):  # so that a saved model selects columns by name
            import pandas

            X = pandas.DataFrame(X, columns=self.feature_names_in_)
        check_classification_targets(y)
        # Train on class indices: `fit` normalises labels, and metrics compare predictions with `y`.
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        settings = {field.name: getattr(self, field.name) for field in fields(Config)}
        if isinstance(self.random_state, int | np.integer):
            settings["seed"] = self.random_state
        elif self.random_state is not None:
            settings["seed"] = check_random_state(self.random_state).randint(2**31 - 1)
        model = fit(X, class_indices, noise=noise, **settings)
        self.model_ = replace(model, classes=np.array(self.classes_.tolist()))
        return self

    def predict(self, X: Any) -> ndarray:
        """Return the most probable label [samples] for `X`, even of rejected samples."""
        class_indices = self._apply_model(
            X, lambda model, inputs: model.predict_raw(inputs).class_index
        )
        return self.classes_[class_indices]

    def predict_unknown(self, X: Any) -> ndarray:
        """Return bool [samples]: whether each sample of `X` is rejected as unknown."""
        return self._apply_model(X, lambda model, inputs: model.predict_encoded(inputs).unknown)

    def score_samples(self, X: Any) -> ndarray:
        """Return scores [samples] in [0, 1] for `X`. Out-of-distribution samples score lower."""
        return self._apply_model(X, lambda model, inputs: model.predict_encoded(inputs).score)

    def predict_proba(self, X: Any) -> ndarray:
        """Return probabilities [samples, classes] for `X`, conditional on a known class.

        They are calibrated unless no sample was held out, as with the paper's fixed threshold.
        """
        logits = self._apply_model(X, Model.compute_logits)
        return replace(
            self.model_, temperature=self.model_.temperature or 1.0
        ).compute_probabilities(logits)

    def _apply_model(self, X: Any, function: Callable[[Model, ndarray], ndarray]) -> ndarray:
        """Preprocess and encode `X`, and return `function(model, inputs)` [samples, ...]."""
        check_is_fitted(self)
        model, stage = self.model_, self.model_.stage
        if not hasattr(self, "n_features_in_"):
            # Use the feature cache, because cross-validation predicts the same images repeatedly.
            images = _to_image_array(X)
            return function(model, stage.extract_cached(images))
        rows, batch_size = stage(validate_data(self, X, reset=False)), PREDICTION_BATCH_SIZE
        outputs = [
            function(model, pad_rows(rows[start : start + batch_size], batch_size))
            for start in range(0, len(rows), batch_size)
        ]
        return np.concatenate(outputs)[: len(rows)]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


def _contains_images(X: Any) -> bool:
    """Return whether the first sample is an image or a path, rather than a feature vector."""
    if issparse(X):
        return False
    if isinstance(X, list | tuple):
        first_sample: Any = X[:1]
    else:
        array = np.atleast_1d(X.iloc[:1] if hasattr(X, "iloc") else np.asarray(X))
        first_sample = array[:1] if array.ndim > 2 else array[:1].flat
    return any(isinstance(x, str | PathLike | Image.Image) or np.ndim(x) > 1 for x in first_sample)


def _to_image_array(X: Any) -> ndarray:
    """Return pixels or objects [samples]. A pipeline passes a column of paths as [samples, 1]."""
    is_column = isinstance(X, ndarray) and X.shape[1:] == (1,)
    return convert_inputs(X[:, 0] if is_column else X).values
