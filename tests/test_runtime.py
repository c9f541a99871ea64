"""The CLI's process-wide settings, and the launchers' choice of interpreter."""

import importlib.util
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import ROOT

from nbrf_jax.cli import runtime

DAMAGED_CACHE_SCRIPT = """
import os, pathlib
from nbrf_jax.cli import runtime
runtime.configure_process()
import jax, numpy
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def square(x): return x * x

def run_and_check_cache_hit():
    jax.clear_caches()
    events.clear()
    assert float(jax.jit(square)(numpy.float32(3))) == 9
    return "/jax/compilation_cache/cache_hits" in events

assert not run_and_check_cache_hit() and run_and_check_cache_hit()
(entry,) = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("jit_square-*-cache")
entry.write_bytes(entry.read_bytes()[:-9])
assert not run_and_check_cache_hit()
"""


def test_xla_accepts_flags_and_recompiles_damaged_cache_entry():
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    result = subprocess.run(
        [sys.executable, "-c", DAMAGED_CACHE_SCRIPT], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


CUDA_GRAPH_FLAG = "--xla_gpu_enable_command_buffer=+CONVOLUTION"


@pytest.mark.parametrize(
    ("user_flags", "expected"),
    [
        ("", f"{CUDA_GRAPH_FLAG} --xla_gpu_deterministic_ops=true"),
        ("--xla_dump_to=x", f"{CUDA_GRAPH_FLAG} --xla_gpu_deterministic_ops=true --xla_dump_to=x"),
        (
            "--xla_gpu_deterministic_ops=false",
            f"{CUDA_GRAPH_FLAG} --xla_gpu_deterministic_ops=false",
        ),
        ("flags.txt", "flags.txt"),
    ],
)
def test_gpu_flags_merge_with_user_flags_idempotently(user_flags, expected):
    os.environ["XLA_FLAGS"] = user_flags
    os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
    for _ in range(2):
        runtime.configure_process()
    assert os.environ["XLA_FLAGS"] == expected
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_gpu_flags_are_probed_on_later_jax(monkeypatch, capsys):
    monkeypatch.setattr("jaxlib.version.__version_info__", (1, 0, 0))
    monkeypatch.setattr(runtime, "find_spec", lambda _: True)
    flags = {"--xla_gpu_deterministic_ops": "true", "--xla_gpu_deterministic_removed": "true"}
    monkeypatch.setattr(runtime, "GPU_FLAGS", flags)
    os.environ["XLA_FLAGS"] = ""
    runtime.configure_process()
    assert os.environ["XLA_FLAGS"] == "--xla_gpu_deterministic_ops=true"
    assert "removed=true, so GPU runs may not be reproducible" in capsys.readouterr().err


@pytest.fixture
def launcher(monkeypatch, tmp_path):
    """`bin/_launch.py` for a clone in `tmp_path`. It records subprocesses in `commands`."""
    (tmp_path / "bin").mkdir()
    for name in ("bin/_launch.py", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    spec = importlib.util.spec_from_file_location("_launch", tmp_path / "bin" / "_launch.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.VENV_PYTHON.parent.mkdir(parents=True)
    for path in (module.VENV_PYTHON, module.VENV_PYTHON.with_name("pip")):
        path.write_text("#!/bin/sh\n")
        path.chmod(0o755)
    module.commands = []
    module.run_installer = module.commands.append
    module.restart_script = lambda python: module.commands.append(["restart", python])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "version_info", max(sys.version_info, (3, 14)))
    monkeypatch.delenv("NBRF_PYTHON")
    os.environ["JAX_PLATFORMS"] = "cpu"
    return module


posix_only = pytest.mark.skipif(os.name != "posix", reason="the stub programs are shell scripts")
GPU_PROGRAMS = {"nvidia-smi": "echo 'GPU 0: NVIDIA H100'"}


@pytest.mark.skipif(sys.platform != "linux", reason="JAX has a CUDA build only for Linux")
@pytest.mark.parametrize(
    ("programs", "platforms", "has_cuda13", "expects_cuda"),
    [
        ({}, "", False, False),
        (GPU_PROGRAMS, "", False, True),
        (GPU_PROGRAMS, "", True, False),
        (GPU_PROGRAMS, "cpu", False, False),
        ({"nvidia-smi": "echo 'No GPU driver'; exit 9"}, "", False, False),
        ({"sbatch": "exit 1"}, "", False, True),
        ({}, "cuda", False, True),
    ],
)
def test_launcher_installs_cuda_build_if_gpu_is_available(
    launcher, tmp_path, programs, platforms, has_cuda13, expects_cuda
):
    for name, script in programs.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    if has_cuda13:
        (launcher.VENV / "lib/python3.14/site-packages/jax_cuda13_plugin").mkdir(parents=True)
    os.environ.update(PATH=str(tmp_path), JAX_PLATFORMS=platforms)
    launcher.enter_environment()
    install_command, restart_command = launcher.commands
    assert ("jax[cuda12]" in install_command) == expects_cuda
    assert ("jax[cuda13]" in install_command) == has_cuda13
    assert restart_command == ["restart", str(launcher.VENV_PYTHON)]


@posix_only
def test_launcher_installs_only_for_new_extra_or_changed_lock_file(launcher, monkeypatch):
    def count_installs(*extras):
        launcher.commands.clear()
        launcher.enter_environment(*extras)
        return len(launcher.commands)

    monkeypatch.setattr(sys, "prefix", str(launcher.VENV))
    extras_by_launch = [("test", "lint"), ("test",), (), ("onnx",), ("lint",)]
    assert [count_installs(*extras) for extras in extras_by_launch] == [1, 0, 0, 1, 0]
    original_lock = launcher.LOCK_FILE.read_text()
    for lock in ("jax==99", original_lock):
        launcher.LOCK_FILE.write_text(lock)
        assert [count_installs(), count_installs()] == [1, 0]


@posix_only
def test_launcher_uses_nbrf_python_without_installing(launcher, tmp_path, capsys):
    Path("shim").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    Path("shim").chmod(0o755)
    os.environ["NBRF_PYTHON"] = str(tmp_path / "shim")
    for _ in range(2):  # before and after the restart
        launcher.enter_environment("test")
        assert launcher.commands == [["restart", sys.executable]]
    os.environ["NBRF_PYTHON"] = "missing-python"
    with pytest.raises(SystemExit, match="2"):
        launcher.enter_environment()
    assert "NBRF_PYTHON must name a Python interpreter" in capsys.readouterr().err


def test_lock_file_pins_every_requirement_without_urls():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = [x for extra in extras.keys() - {"tfds"} for x in extras[extra]]
    lock = (ROOT / "constraints.txt").read_text()
    for requirement in project["dependencies"] + requirements:
        name = re.match(r"[\w-]+", requirement)[0]
        assert f"\n{name}==" in lock
    assert "://" not in lock
