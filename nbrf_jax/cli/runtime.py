"""Process-wide settings. The CLI sets them, and importing the library never does."""

import atexit
import gc
import os
import subprocess
import sys
import warnings
from importlib.util import find_spec
from typing import Any

from nbrf_jax.errors import InputError
from nbrf_jax.files import get_private_cache_directory

MAX_CACHE_BYTES = 256 * 2**20
GPU_FLAGS = {
    # Without it XLA may launch each convolution separately, outside CUDA graphs.
    "--xla_gpu_enable_command_buffer": "+CONVOLUTION",
    # Without it the order of reductions varies between runs, and so does the trained model.
    "--xla_gpu_deterministic_ops": "true",
}
# XLA aborts the process on an unknown flag, so with a later JAX each flag is probed first.
LATEST_TESTED_JAX_VERSION = (0, 12)


def configure_process(compilation_cache: bool = True) -> None:
    """Set the environment variables that the user has not set. Call it before importing JAX.

    Args:
        compilation_cache: whether to enable JAX's persistent compilation cache.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # JAX would preallocate 75% of GPU memory, even to classify one image.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    add_gpu_flags()
    # Imports allocate many objects and no garbage, so collection only costs time, at exit too.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Pillow warns about malformed metadata, and about images well below this package's size limit.
    warnings.filterwarnings("ignore", module="PIL")
    if not compilation_cache:
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    elif "JAX_COMPILATION_CACHE_DIR" not in os.environ and (
        # The cache holds executable code, so other users must not be able to write to it.
        cache_directory := get_private_cache_directory("compiled")
    ):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_directory)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


def configure_devices(
    device_count: int | None = None,
    host: tuple[int, int] | None = None,
    coordinator: str | None = None,
) -> list[Any]:
    """Call `configure_process`, connect to any other hosts, and select the devices.

    Args:
        device_count: the number of devices per host.
        host: (index of this host, number of hosts), for a multi-host run.
        coordinator: the `address:port` on which host 0 listens.

    Returns:
        The devices of all hosts that shard each batch. Empty if neither `device_count` nor `host`
        is set.
    """
    configure_process()
    if device_count is None and host is None:
        return []
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(device_count or 1))
    import jax

    if host is not None:
        # By default JAX would probe for cluster services, and listen on every interface.
        jax.distributed.initialize(
            coordinator,
            num_processes=host[1],
            process_id=host[0],
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    if (device_count or 0) > jax.local_device_count():
        raise InputError(
            f"--devices must be at most the number of local devices, {jax.local_device_count()}, "
            f"got {device_count}"
        )
    host_indices = range(jax.process_count())
    return [device for index in host_indices for device in jax.local_devices(index)[:device_count]]


def add_gpu_flags() -> None:
    """Add `GPU_FLAGS` to `XLA_FLAGS`, except those that it already sets."""
    from jaxlib import version

    user_flags = os.environ.get("XLA_FLAGS", "").strip()
    if user_flags and not user_flags.startswith("-"):  # the path of a flag file
        return
    flags = [f"{name}={value}" for name, value in GPU_FLAGS.items() if name not in user_flags]
    if version.__version_info__[:2] > LATEST_TESTED_JAX_VERSION:
        flags = [flag for flag in flags if find_spec("jax_plugins") and _check_xla_flag(flag)]
    os.environ["XLA_FLAGS"] = " ".join([*flags, user_flags]).strip()


def _check_xla_flag(flag: str) -> bool:
    """Test in a subprocess whether XLA accepts `flag`, and print a warning if it does not."""
    probe = [sys.executable, "-P", "-c", "import jax; jax.devices()"]
    environment = os.environ | {"XLA_FLAGS": flag, "JAX_PLATFORMS": "cpu"}
    is_accepted = not subprocess.run(probe, env=environment, capture_output=True).returncode
    if not is_accepted:
        consequence = "may not be reproducible" if "deterministic" in flag else "may be slower"
        print(f"warning: this JAX rejects {flag}, so GPU runs {consequence}", file=sys.stderr)
    return is_accepted
