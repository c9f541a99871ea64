"""Open-set image classification with Noise Boosted Neural Receptive Fields.

The public names are imported on first access, so importing the package does not import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbrf_jax import heads
    from nbrf_jax.config.settings import Config
    from nbrf_jax.errors import InputError
    from nbrf_jax.estimator import OpenSetClassifier  # noqa: F401
    from nbrf_jax.model.classifier import Model
    from nbrf_jax.model.domains import Domains, load, load_domains
    from nbrf_jax.training.fit import fit
    from nbrf_jax.training.pruning import prune
    from nbrf_jax.workflows.audit import audit

__version__ = "0.3.0"
__all__ = [
    "Config",
    "Domains",
    "InputError",
    "Model",
    "audit",
    "fit",
    "heads",
    "load",
    "load_domains",
    "prune",
]

_MODULE_PATHS = {
    "Config": "nbrf_jax.config.settings",
    "Domains": "nbrf_jax.model.domains",
    "InputError": "nbrf_jax.errors",
    "Model": "nbrf_jax.model.classifier",
    "OpenSetClassifier": "nbrf_jax.estimator",  # not in __all__: scikit-learn is optional
    "audit": "nbrf_jax.workflows.audit",
    "fit": "nbrf_jax.training.fit",
    "load": "nbrf_jax.model.domains",
    "load_domains": "nbrf_jax.model.domains",
    "prune": "nbrf_jax.training.pruning",
}


def __getattr__(name: str) -> Any:
    if name == "heads":
        return import_module("nbrf_jax.heads")
    if name in _MODULE_PATHS:
        return getattr(import_module(_MODULE_PATHS[name]), name)
    raise AttributeError(f"module 'nbrf_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULE_PATHS})
