"""Import rules: public APIs only, lazy imports, and no global side effects."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT


def test_source_imports_no_private_jax_module_and_no_pickle():
    paths = list((ROOT / "nbrf_jax").rglob("*.py"))
    assert len(paths) > 100
    pattern = re.compile(r"^\s*(from|import) .*\b(_src|pickle)\b", re.MULTILINE)
    assert [path for path in paths if pattern.search(path.read_text("utf-8"))] == []


def run_python(code):
    # This process has imported the library, so its environment may hold that import's changes.
    names = ("PATH", "HOME", "SYSTEMROOT", "PYTHONPATH", "LD_LIBRARY_PATH", "XDG_CACHE_HOME")
    environment = {name: os.environ[name] for name in names if name in os.environ}
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("nbrf_jax.cli.main", {"jax", "numpy", "rich"}),
        (
            "nbrf_jax.heads",
            {"flax", "scipy.special", "optax", "matplotlib", "safetensors", "pooch", "sklearn"},
        ),
    ],
)
def test_import_does_not_load_heavy_libraries(module, forbidden):
    loaded = set(run_python(f"import sys, {module}; print(*sys.modules)").split())
    assert module in loaded and not loaded & forbidden


IMPORT_ALL = """
import importlib, logging, os, pkgutil, warnings
import chex, flax.linen, jax, matplotlib.figure, numpy, optax, pandas, PIL.Image, scipy.special
import onnxruntime, sklearn
def print_state():
    settings = jax.config.values, numpy.geterr(), numpy.get_printoptions()
    limits = PIL.Image.MAX_IMAGE_PIXELS, matplotlib.rcParams.copy(), warnings.showwarning
    print(repr(repr((sorted(os.environ.items()), settings, limits, logging.root.handlers))))
print_state()
import nbrf_jax
from nbrf_jax import *
for module in pkgutil.walk_packages(nbrf_jax.__path__, "nbrf_jax."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print_state()
"""


def test_import_changes_no_global_setting():
    pytest.importorskip("onnxruntime")
    before, after = run_python(IMPORT_ALL).splitlines()
    assert before == after
