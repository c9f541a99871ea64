"""Configuration shared by all tests and doctests."""

import atexit
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec

# OpenBLAS threads only busy-wait when test workers share the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

from nbrf_jax.cli import runtime

# Most of the suite's time is compilation, and the tests are too small to gain from optimization.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# All workers and their subprocesses share one compilation cache. Its keys include XLA_FLAGS, so
# use the same flags as the CLI.
runtime.add_gpu_flags()
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="nbrf-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

os.environ.update(NO_GCE_CHECK="true", HF_HUB_OFFLINE="1")
# Launchers in bin/ then run in this interpreter, and never create a .venv.
os.environ["NBRF_PYTHON"] = sys.executable
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")

# The extra `test` omits these packages on Python 3.15. On 3.14 their absence is an error.
OPTIONAL_PACKAGE_PATHS = {
    "onnxruntime": ["tests/test_onnx.py", "nbrf_jax/model/onnx_*.py"],
    "tensorflow_datasets": ["tests/test_tfds.py"],
}
collect_ignore_glob = [
    pattern
    for package, patterns in OPTIONAL_PACKAGE_PATHS.items()
    if sys.version_info >= (3, 15) and find_spec(package) is None
    for pattern in patterns
]


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Give each test its own working directory and caches, and restore environment variables."""
    original_environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    os.environ.update(XDG_CACHE_HOME=str(tmp_path / "cache"), NBRF_DATA_DIR=str(tmp_path / "data"))
    yield
    os.environ.clear()
    os.environ.update(original_environment)
