"""Per-device settings for convolutions, the training loop and prediction."""

import math
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import jax

Convolution = Literal["matmul", "sharded_matmul", "xla"]
TARGET_SECONDS_PER_CALL = 1.0


@dataclass(frozen=True)
class DeviceConfig:
    """Performance settings. Every combination computes the same values, on any device.

    Attributes:
        convolution: `matmul` for the CPU kernels, `sharded_matmul` for the same with a shardable
            batch axis, or `xla` for XLA's convolution.
        steps_per_call: the maximum number of training steps in one jitted call.
        fixed_length_loop: whether that number is static, which saves a GPU one synchronization with
            the host per step.
        block_after_call: whether to wait for each call's result. On a CPU this costs nothing, and
            keeps the progress bar and Ctrl-C responsive.
        values_per_prediction: the number of input values in one prediction batch. On a CPU, the
            batch should fit in cache.
        max_resident_bytes: the maximum size of training data kept on the device. Larger sets are
            streamed from the host.
        vmapped_seed_count: the number of seeds that a sweep trains at once. One saturates a CPU.
    """

    convolution: Convolution
    steps_per_call: int
    fixed_length_loop: bool
    block_after_call: bool
    values_per_prediction: int
    max_resident_bytes: int
    vmapped_seed_count: int

    def choose_step_count(self, seconds_per_step: float) -> int:
        """Choose the number of steps in the next call, given the measured `seconds_per_step`.

        Longer calls amortize the allocation of scratch memory, which every call repeats.
        """
        if self.fixed_length_loop:
            return self.steps_per_call
        return min(max(1, int(TARGET_SECONDS_PER_CALL / seconds_per_step)), self.steps_per_call)

    def with_sharding(self, spans_hosts: bool) -> "DeviceConfig":
        """Adapt these settings to a batch sharded across devices, or hosts if `spans_hosts`."""
        return replace(
            self,
            convolution="xla" if self.convolution == "xla" else "sharded_matmul",
            # Hosts would diverge if each chose its step count from its own clock.
            fixed_length_loop=self.fixed_length_loop or spans_hosts,
        )


# On the CPU, the gradient of XLA's convolution is slow, and much slower inside a loop.
CPU = DeviceConfig(
    convolution="matmul",
    steps_per_call=256,
    fixed_length_loop=False,
    block_after_call=True,
    values_per_prediction=2**18,
    max_resident_bytes=2**28,
    vmapped_seed_count=1,
)
GPU = DeviceConfig(
    convolution="xla",
    steps_per_call=1024,
    fixed_length_loop=True,
    block_after_call=False,
    values_per_prediction=2**22,
    max_resident_bytes=2**31,
    vmapped_seed_count=10,
)


def is_cpu() -> bool:
    """Return whether JAX's default device is a CPU."""
    return jax.default_backend() == "cpu"


def use_full_precision() -> AbstractContextManager[object]:
    """Return a context in which matrix multiplications have full float32 precision.

    That is already the default on a CPU, where requesting it explicitly is slower.
    """
    return nullcontext() if is_cpu() else jax.default_matmul_precision("highest")


def get_memory_bytes() -> float:
    """Return the memory of JAX's default device, or infinity if the system does not report it."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if os.name != "posix":
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def get_default_device_config() -> DeviceConfig:
    """Return the settings for JAX's default device."""
    return CPU if is_cpu() else GPU
