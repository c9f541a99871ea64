"""Load model files, which contain one model per domain. Domains share their pointwise filters."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from nbrf_jax.errors import InputError
from nbrf_jax.files import resolve_model_path
from nbrf_jax.model.calibration import MAX_ABS_LOGIT
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.migrations import migrate_model
from nbrf_jax.model.serialization import (
    MODEL_FORMAT,
    FileContents,
    open_file,
    select_by_prefix,
    write_file,
)
from nbrf_jax.model.thresholds import to_membership


class DomainPrediction(NamedTuple):
    """The most likely domain, and its model's prediction. Each field is [count]."""

    domain: ndarray  # a name, even where `unknown` is true
    best_class: ndarray
    score: ndarray
    unknown: ndarray  # true only where every domain rejects the image


class Domains(Mapping[str, Model]):
    """Models by domain name. Each but the first must come from `fit(shares=...)`."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        if not models or not all(isinstance(name, str) and name for name in models):
            raise InputError(
                f"`models` must map at least 1 non-empty name to a model, got keys {list(models)}"
            )
        self._models = {name: replace(model, domain=name) for name, model in models.items()}
        self.first, *others = self._models.values()
        for model in others:
            expected, actual = self.first.shared_params, model.shared_params
            is_equal = actual.keys() == expected.keys() and all(
                np.array_equal(actual[name], expected[name]) for name in expected
            )
            if not expected or not is_equal or model.preprocessing != self.first.preprocessing:
                raise InputError(
                    f"{model.domain} does not share the filters of {self.first.domain}; train it "
                    "with `shares` set to that model"
                )

    def __getitem__(self, name: str) -> Model:
        return self._models[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def select_model(self, name: str | None) -> Model:
        """Return the model of domain `name`, which may be None if there is only one domain."""
        if name is None and len(self) == 1:
            return self.first
        if name is None or name not in self:
            problem = "several domains" if name is None else f"no domain {name!r}"
            raise InputError(f"this model has {problem}; set `domain` to one of {', '.join(self)}")
        return self[name]

    def predict(self, images: ArrayLike, invert: bool = False) -> DomainPrediction:
        """Like `Model.predict`, in the domain whose threshold each image exceeds the most."""
        return self.predict_encoded(self.first.stage(images, invert))

    def predict_encoded(self, inputs: ndarray) -> DomainPrediction:
        """Like `predict`, for `inputs` [count, *input_shape]."""
        # Under a vmap over domains, adding one could change the last bits of the others' scores.
        results = [(model, model.predict_raw(inputs)) for model in self.values()]
        labels = [model.classes[raw.class_index] for model, raw in results]
        logits = np.array([raw.logit for _, raw in results])
        cutoffs = np.array([[model.cutoff] for model in self.values()])
        domain_indices = (logits - cutoffs.clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)).argmax(0)
        selection = domain_indices, np.arange(len(inputs))
        has_mixed_dtypes = len({array.dtype.kind for array in labels}) > 1
        return DomainPrediction(
            np.array(list(self))[domain_indices],
            np.array(labels, object if has_mixed_dtypes else None)[selection],
            to_membership(logits[selection]),
            np.array([model.is_rejected(raw) for model, raw in results])[selection],
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the safetensors file `path` atomically, storing the shared filters once."""
        (header, tree), *others = (model.to_stored() for model in self.values())
        for _, other_tree in others:
            weights = other_tree["weights"]
            backbone = weights.params["backbone"] | dict.fromkeys(self.first.shared_params)
            other_tree["weights"] = weights._replace(params=weights.params | {"backbone": backbone})
        header["later_domains"] = [other_header for other_header, _ in others]
        tree["later_domains"] = [other_tree for _, other_tree in others]
        write_file(Path(path).expanduser(), MODEL_FORMAT, header, tree)


def split_domains(header: dict[str, Any], arrays: dict[str, ndarray]) -> list[FileContents]:
    """Split a model file's `header` and `arrays` by domain, migrated to the current format."""
    shared = {key: array for key, array in arrays.items() if key.startswith("weights/")}
    domains = [(header, arrays)] + [
        (domain_header, shared | select_by_prefix(f"later_domains/{index}", arrays))
        for index, domain_header in enumerate(header.get("later_domains", ()))
    ]
    return [migrate_model(header["version"], *domain) for domain in domains]


def load_domains(
    path: str | PathLike[str], weights: str | PathLike[str] | None = None, backbone: Any = None
) -> Domains:
    """Load every domain of a model file. The arguments are those of `load`."""
    with open_file(resolve_model_path(Path(path).expanduser()), MODEL_FORMAT) as contents:
        models = [Model.from_stored(*x, weights, backbone) for x in split_domains(*contents)]
        return Domains({model.domain: model for model in models})


def load(
    path: str | PathLike[str],
    weights: str | PathLike[str] | None = None,
    domain: str | None = None,
    backbone: Any = None,
) -> Model:
    """Load a model that this or any earlier release saved.

    Args:
        path: a model file or a run directory.
        weights: the directory of a pretrained encoder's files, if they have moved.
        domain: the domain to load, if the file has several.
        backbone: the Linen module that was passed to `fit`, if any.
    """
    return load_domains(path, weights, backbone).select_model(domain)
