"""Cross-compile jitted functions for an H100 with XLA, on a machine that has no GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

# XLA's `GpuTargetConfigProto`, for the H100 SXM.
TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  driver_version: "12.9.0" runtime_version: "12.9.0"
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84825604096 memory_bandwidth: 3352320000000
}
"""
# Autotuning and Triton GEMMs would time candidate kernels on the device.
COMPILER_OPTIONS: dict[str, Any] = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}


@functools.cache
def _get_sharding() -> jax.sharding.Sharding:
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=TARGET_CONFIG, topology="1x1x1"
    )
    mesh = jax.sharding.Mesh(np.array(topology.devices), ("gpu",))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())


def lower_for_h100(jitted: Any, *arguments: Any, **keywords: Any) -> jax.stages.Lowered:
    """Lower `jitted(*arguments, **keywords)`. Compile the result with `COMPILER_OPTIONS`."""

    def to_abstract_array(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf
        abstract_value = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(
            abstract_value.shape,
            abstract_value.dtype,
            weak_type=abstract_value.weak_type,
            sharding=_get_sharding(),
        )

    arguments, keywords = jax.tree.map(to_abstract_array, (arguments, keywords))
    return jitted.trace(*arguments, **keywords).lower(lowering_platforms=("cuda",))


def make_instrumented_jit(callback: Callable[..., None]) -> Callable[..., Any]:
    """Return a replacement for `jax.jit` that reports every top-level call or lowering.

    Args:
        callback: Called first, with the jitted function and the call's arguments.
    """
    original_jit = jax.jit

    def instrumented_jit(function: Any = None, **options: Any) -> Any:
        if function is None:
            return functools.partial(instrumented_jit, **options)
        jitted = original_jit(function, **options)

        def intercept(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            leaves = jax.tree.leaves((arguments, keywords))
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                callback(jitted, *arguments, **keywords)
            return method(*arguments, **keywords)

        wrapper: Any = functools.wraps(function)(
            lambda *args, **kwargs: intercept(jitted, *args, **kwargs)
        )
        wrapper.lower = functools.partial(intercept, jitted.lower)
        return wrapper

    return instrumented_jit
