"""Compile every backbone's and variant's programs for an H100, on a machine with no GPU.

Each case trains briefly and predicts on the CPU, with the GPU's device settings. Every program
that it runs is also compiled for the H100. New registry entries are checked automatically.
"""

import argparse
import os
import sys
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from typing import Any

import numpy as np

from nbrf_jax.cli import runtime
from nbrf_jax.config.registry import BACKBONES, CUSTOM_BACKBONE, VARIANTS

# Inside a loop, the GPU's convolutions take minutes on a CPU. The variant cases cover the loop.
SHORT_TRAINING: dict[str, Any] = {"max_steps": 1, "batch_size": 96}


def get_cases() -> dict[str, Callable[[], None]]:
    """Return a case for every backbone, variant and other training mode, by name."""
    settings: dict[str, Any]
    cases: dict[str, Callable[[], None]] = {"default": partial(_fit_and_predict, **SHORT_TRAINING)}
    for name, backbone in BACKBONES.items():
        # A pretrained encoder is slow on the CPU, so it gets few images.
        settings = (
            {"example_count": 12} if backbone.pretrained else {"variant": "RF", **SHORT_TRAINING}
        )
        cases[f"backbone/{name}"] = partial(_fit_and_predict, backbone=name, **settings)
    for name, variant in VARIANTS.items():
        settings = SHORT_TRAINING | {"max_steps": 2} if variant.solver.is_iterative else {}
        cases[f"variant/{name}"] = partial(
            _fit_and_predict, variant=name, backbone="none", **settings
        )
    for name in ("convnet-deep", "lenet", "separable"):
        settings = {"variant": "NBRF2-TI", "backbone": name, **SHORT_TRAINING}
        cases[f"bfloat16/{name}"] = partial(_fit_and_predict, precision="bfloat16", **settings)
        cases[f"seeds/{name}"] = partial(_fit_seeds, **settings)
    cases["pruning"] = _fit_and_prune
    return cases


def _make_examples(example_count: int = 130) -> tuple[np.ndarray, np.ndarray]:
    images = np.random.default_rng(0).integers(0, 256, (example_count, 28, 28), np.uint8)
    return images, np.arange(example_count) % 3


def _fit_and_predict(example_count: int = 130, **settings: Any) -> None:
    from flax import linen as nn

    from nbrf_jax import fit

    if settings.get("backbone") == CUSTOM_BACKBONE:
        settings["backbone"] = nn.Conv(4, (3, 3), 2)
    images, labels = _make_examples(example_count)
    fit(images, labels, **settings).predict(images[:10])


def _fit_and_prune() -> None:
    from nbrf_jax import fit, prune

    images, labels = _make_examples()
    model = fit(images, labels, backbone="separable", **SHORT_TRAINING)
    prune(model, images, labels).predict(images[:10])


def _fit_seeds(**settings: Any) -> None:
    from nbrf_jax.training.fit import create_task
    from nbrf_jax.training.gradient import prepare_run, train_seeds

    train_seeds(
        [prepare_run(create_task(*_make_examples(), seed=seed, **settings)) for seed in range(2)]
    )


def main() -> None:
    """Exit with status 1 if any program does not compile."""
    parser = argparse.ArgumentParser(prog="check-gpu", description=__doc__)
    parser.add_argument("only", nargs="*", default=["*"], help="cases, such as 'backbone/*'")
    patterns = parser.parse_args().only
    cases = get_cases()
    selected_names = [name for name in cases if any(fnmatch(name, x) for x in patterns)]
    if not selected_names:
        parser.error(f"patterns must match one of {', '.join(cases)}, got {patterns}")
    os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
    runtime.configure_process(compilation_cache=False)
    # Import these before `jax.jit` is replaced, so that their functions are not instrumented.
    import flax.linen  # noqa: F401
    import jax
    import optax  # noqa: F401

    from scripts import h100_compiler

    errors: dict[str, str | None] = {}  # keyed by the program's StableHLO text
    function_names: dict[str, str] = {}  # the current case's function names, keyed likewise

    def compile_program(jitted: Any, *arguments: Any, **keywords: Any) -> None:
        lowered = h100_compiler.lower_for_h100(jitted, *arguments, **keywords)
        function_names[text := lowered.as_text()] = jitted.__name__.strip("_")
        if text not in errors:
            try:
                lowered.compile(h100_compiler.COMPILER_OPTIONS)
                errors[text] = None
            except jax.errors.JaxRuntimeError as error:
                errors[text] = str(error).splitlines()[0]

    jax.jit = h100_compiler.make_instrumented_jit(compile_program)
    jax.default_backend = lambda: "gpu"
    for name in selected_names:
        function_names.clear()
        cases[name]()
        assert function_names, f"{name} ran no jitted program"
        case_errors = [
            f"{function_names[text]}: {errors[text]}" for text in function_names if errors[text]
        ]
        report = "; ".join(case_errors) or ", ".join(dict.fromkeys(function_names.values()))
        print(f"{'FAILED' if case_errors else 'ok':6} {name:35} {report}", flush=True)
    failure_count = sum(map(bool, errors.values()))
    success_count = len(errors) - failure_count
    print(f"{success_count} of {len(errors)} programs compile on jax {jax.__version__}.")
    sys.exit(bool(failure_count))
