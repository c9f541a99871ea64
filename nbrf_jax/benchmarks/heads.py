"""Time one forward and backward pass of the per-class heads, vectorised and in loops."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nbrf_jax import heads
from nbrf_jax.benchmarks.timing import (
    BenchmarkCase,
    make_blocking_case,
    measure_seconds,
    time_benchmarks,
)
from nbrf_jax.errors import InputError
from nbrf_jax.evaluation.results import ResultRow
from nbrf_jax.model.network import MAX_PARAMETER_COUNT


class HeadsSize(NamedTuple):
    """A problem size. The field names are keys of the result rows."""

    classes: int
    hidden: int
    batch: int


PAPER_SIZE = HeadsSize(10, 500, 100)
DEFAULT_SIZES = (
    HeadsSize(10, 500, 1),
    PAPER_SIZE,
    HeadsSize(10, 500, 1000),
    HeadsSize(100, 500, 100),
    HeadsSize(10, 32, 100),
    HeadsSize(100, 32, 1),
    HeadsSize(100, 32, 100),
    HeadsSize(100, 32, 1000),
    HeadsSize(1000, 32, 100),
)


def _apply_with_vmap(params: heads.Params, features: Array) -> Array:
    return jax.vmap(heads.field, (0, None), 1)(params, features)


def _apply_with_scan(params: heads.Params, features: Array) -> Array:
    return lax.map(lambda head_params: heads.field(head_params, features), params).swapaxes(0, 1)


def _apply_with_loop(params: list[heads.Params], features: Array) -> Array:
    return jnp.stack([heads.field(head_params, features) for head_params in params], axis=1)


def _unstack_params(params: heads.Params) -> list[heads.Params]:
    """Give each head separate arrays, so that a loop neither slices them nor stacks gradients."""
    stacked = jax.device_get(params)
    class_count = len(stacked["hidden_bias"])
    return jax.device_put(
        [{name: array[i].copy() for name, array in stacked.items()} for i in range(class_count)]
    )


class Implementation(NamedTuple):
    """A way to apply the heads, with the parameter layout that is fastest for it."""

    apply: Callable[[Any, Array], Array]
    convert_params: Callable[[heads.Params], Any] = lambda params: params
    use_jit: bool = True


IMPLEMENTATIONS = {
    "vmapped": Implementation(heads.apply),
    "plain vmap": Implementation(_apply_with_vmap),
    "scan": Implementation(_apply_with_scan),
    "jitted loop": Implementation(_apply_with_loop, _unstack_params),
    "eager loop": Implementation(_apply_with_loop, _unstack_params, use_jit=False),
}


def make_size_grid(
    classes: Sequence[int] | None, hidden: Sequence[int] | None, batch: Sequence[int] | None
) -> Sequence[HeadsSize]:
    """Return the Cartesian product of the arguments, or `DEFAULT_SIZES` if all are None.

    An argument that is None takes its value from `PAPER_SIZE`.
    """
    if not (classes or hidden or batch):
        return DEFAULT_SIZES
    grid = itertools.product(
        classes or [PAPER_SIZE.classes], hidden or [PAPER_SIZE.hidden], batch or [PAPER_SIZE.batch]
    )
    return list(itertools.starmap(HeadsSize, grid))


def compute_gradients(
    implementation: Implementation, params: Any, features: Array, labels: Array
) -> Any:
    """Return the loss's gradients with respect to `params` and `features`: the timed computation.

    Args:
        implementation: The way to apply the heads.
        params: The result of `implementation.convert_params`.
        features: [batch, features].
        labels: int32 [batch].
    """

    def compute_loss(params: Any, features: Array) -> Array:
        return heads.loss(implementation.apply(params, features), labels)

    return jax.grad(compute_loss, (0, 1))(params, features)


def benchmark_heads(
    sizes: Sequence[HeadsSize], feature_count: int, round_count: int
) -> Iterator[ResultRow]:
    """Yield one result row per size, with a timing for each of `IMPLEMENTATIONS`.

    Args:
        sizes: The problem sizes.
        feature_count: Number of inputs of each head.
        round_count: Number of timing samples.
    """
    for size in sizes:
        element_count = size.classes * size.hidden * max(feature_count, size.batch)
        if element_count > MAX_PARAMETER_COUNT:
            raise InputError(
                f"classes * hidden * max(features, batch) must be at most {MAX_PARAMETER_COUNT:,}, "
                f"got {element_count:,} for {size}"
            )
    for size in sizes:
        params_key, features_key, labels_key = jax.random.split(jax.random.key(0), 3)
        params = jax.jit(heads.init, static_argnums=(1, 2, 3))(
            params_key, size.classes, feature_count, size.hidden
        )
        features = jax.random.normal(features_key, (size.batch, feature_count))
        labels = jax.random.randint(labels_key, (size.batch,), heads.NOISE, size.classes)
        cases = {
            name: _make_case(implementation, params, features, labels)
            for name, implementation in IMPLEMENTATIONS.items()
        }
        timings = time_benchmarks(cases, round_count)
        fastest = min(timings, key=lambda name: timings[name]["ms"])
        yield {**size._asdict(), "features": feature_count, "fastest": fastest, "timings": timings}


def _make_case(
    implementation: Implementation, params: heads.Params, features: Array, labels: Array
) -> BenchmarkCase:
    arguments = (implementation.convert_params(params), features, labels)
    if not implementation.use_jit:
        return make_blocking_case(partial(compute_gradients, implementation, *arguments))

    # Donate the previous gradients as output buffers, because training also reuses its memory. New
    # buffers would add page faults to every call, mostly for the large stacked arrays.
    @partial(jax.jit, donate_argnums=0, keep_unused=True)
    def overwrite_gradients(_: Any, *arguments: Any) -> Any:
        return compute_gradients(implementation, *arguments)

    gradients = jax.device_put(arguments[:2], may_alias=False)
    compile_seconds = measure_seconds(
        lambda: overwrite_gradients.lower(gradients, *arguments).compile()
    )

    def run_step() -> Any:
        nonlocal gradients
        gradients = overwrite_gradients(gradients, *arguments)
        return gradients[1]

    return make_blocking_case(run_step, compile_seconds)
