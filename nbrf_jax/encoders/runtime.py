"""Hardware-dependent encoder settings: precision, attention kernel, batch size and threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax

from nbrf_jax.data.images import count_cores
from nbrf_jax.device import is_cpu
from nbrf_jax.encoders.vit import FusedAttention
from nbrf_jax.errors import InputError

PRECISION_VARIABLE = "NBRF_ENCODER_PRECISION"
MIN_BFLOAT16_WIDTH = 128  # below this, casting the operands costs as much as the products save
MAX_THREAD_COUNT = 16  # XLA's intra-op threads use any further cores
GPU_TOKENS_PER_BATCH = 64 * 257  # 64 images of 224x224 pixels
MAX_CUDNN_HEAD_SIZE = 128
CPU_INFO_PATH = Path("/proc/cpuinfo")


def choose_precision(width: int) -> str:
    """Return the operand dtype of matrix products, "float32" or "bfloat16".

    The environment variable `PRECISION_VARIABLE` overrides the choice.

    Args:
        width: The encoder's embedding dimension.
    """
    if not (precision := os.environ.get(PRECISION_VARIABLE)):
        return "bfloat16" if width >= MIN_BFLOAT16_WIDTH and _supports_bfloat16() else "float32"
    if precision not in ("float32", "bfloat16"):
        raise InputError(f"{PRECISION_VARIABLE} must be float32 or bfloat16, got {precision!r}")
    return precision


def _get_compute_capability() -> float | None:
    """Return the default device's CUDA compute capability, or None if it is not an NVIDIA GPU."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return float(capability) if capability.replace(".", "", 1).isdecimal() else None


def _supports_bfloat16() -> bool:
    if not is_cpu():
        capability = _get_compute_capability()
        return capability is None or capability >= 8
    if not CPU_INFO_PATH.is_file():
        return False
    with CPU_INFO_PATH.open() as lines:
        flags = next((line for line in lines if line.startswith("flags")), "")
    return "avx512_bf16" in flags.split()


def choose_attention(precision: str, head_size: int) -> FusedAttention:
    """Return the attention kernel for the default device: cuDNN wherever it supports the operands.

    Args:
        precision: The result of `choose_precision`.
        head_size: The dimension of one attention head.
    """
    if is_cpu() or precision != "bfloat16":
        return None
    is_supported = head_size % 8 == 0 and head_size <= MAX_CUDNN_HEAD_SIZE
    return "cudnn" if is_supported and (_get_compute_capability() or 0) >= 8 else "xla"


def choose_batch_size(token_count: int) -> int:
    """Return the number of images in every encoder call, for images of `token_count` tokens.

    A fixed size makes an image's features bitwise independent of the rest of its batch.
    """
    return 1 if is_cpu() else max(1, GPU_TOKENS_PER_BATCH // token_count)


def choose_thread_count(device_count: int = 1) -> int:
    """Return the number of threads that each decode, transfer and encode one batch at a time.

    A CPU gets one thread per core, so that cores never synchronise. Each of `device_count` GPUs
    gets several, so that one thread's decoding and transfer overlap another's computation.
    """
    core_count = min(count_cores(), MAX_THREAD_COUNT)
    return max(core_count, device_count) if is_cpu() else max(core_count // 2, 3 * device_count)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    prefetch_count: int,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order, from a thread pool.

    Args:
        function: A thread-safe function.
        items: Its inputs, which are consumed lazily.
        thread_count: Number of worker threads.
        prefetch_count: Maximum number of items submitted ahead of the consumer.

    >>> list(map_in_threads(abs, range(-2, 2), 2, 4))
    [2, 1, 0, 1]
    """
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
