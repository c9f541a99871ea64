"""Run a command from a clone, in the clone's `.venv`, which is created on first use.

Set `NBRF_PYTHON` to an interpreter that has the dependencies to use it instead. Nothing is
installed then.
"""

from __future__ import annotations  # so that an older Python reaches the version check

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
LOCK_FILE = ROOT / "constraints.txt"
PIP_INSTALL = ["-m", "pip", "install", "-q", "--disable-pip-version-check"]
LIBRARY_TESTS_PATTERN = r"site-packages.*[/\\]tests?[/\\]"  # never imported, and slow to compile
SCHEDULER_COMMANDS = ("sbatch", "qsub", "bsub")  # of Slurm, PBS and Grid Engine, and LSF


def exit_with_error(message: str) -> NoReturn:
    """Print `message` to stderr, and exit with status 2."""
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def read_requirements(extras: set[str]) -> list[str]:
    """Return the project's dependencies and those of `extras`, from pyproject.toml."""
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    optional = project["optional-dependencies"]
    return project["dependencies"] + [line for extra in sorted(extras) for line in optional[extra]]


def should_use_cuda() -> bool:
    """Whether this machine has an NVIDIA GPU or is in a cluster. `JAX_PLATFORMS` overrides both."""
    if sys.platform != "linux":  # JAX has a CUDA build only for Linux
        return False
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return bool({"cuda", "gpu"} & set(platforms.split(",")))
    # A login node has no GPU, and compute nodes often cannot reach a package index.
    if any(map(shutil.which, SCHEDULER_COMMANDS)):
        return True
    if not shutil.which("nvidia-smi"):
        return False
    result = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False)
    return result.returncode == 0 and b"GPU" in result.stdout


def has_gpu_plugin() -> bool:
    """Whether the running interpreter has a JAX GPU plugin."""
    return find_spec("jax_plugins") is not None


def run_installer(command: list[str]) -> None:
    """Run `command`, which is `python -m pip` or `python -m venv`, and exit if it fails."""
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        exit_with_error(f"{command[2]} failed; fix the error above and retry")


def prepare_venv(*extras: str) -> None:
    """Install the locked dependencies and `extras` into `.venv`, unless they are installed."""
    # The stamp lists the installed requirements, after a digest of the lock file.
    stamp_path = VENV / ".installed"
    lock_digest = hashlib.sha256(LOCK_FILE.read_bytes()).hexdigest()

    def read_installed() -> set[str]:
        is_valid = stamp_path.exists() and VENV_PYTHON.exists()
        lines = stamp_path.read_text("utf-8").splitlines() if is_valid else []
        return set(lines[1:]) if lines[:1] == [lock_digest] else set()

    if sys.version_info < (3, 14):
        exit_with_error(f"nbrf_jax needs Python 3.14 or later, got {sys.version.split()[0]}")
    # A CUDA plugin must match jaxlib's version, so it is upgraded with it.
    cuda_extras = {x for x in ("cuda12", "cuda13") if any(VENV.glob(f"lib/*/*/jax_{x}_plugin"))}
    if not cuda_extras and should_use_cuda():
        cuda_extras = {"cuda12"}
    requirements = read_requirements({*extras, *cuda_extras})
    if read_installed() >= set(requirements):
        return
    with (ROOT / ".venv.lock").open("w") as mutex_file:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(mutex_file, fcntl.LOCK_EX)
        if (installed := read_installed()) >= set(requirements):  # by a concurrent launcher
            return
        print(f"Installing the dependencies into {VENV}, once.", file=sys.stderr, flush=True)
        if cuda_extras:
            print("They include JAX's CUDA build; JAX_PLATFORMS=cpu omits it.", file=sys.stderr)
        if not VENV_PYTHON.exists() or not any(VENV_PYTHON.parent.glob("pip*")):
            run_installer([sys.executable, "-m", "venv", str(VENV)])
        python = str(VENV_PYTHON)
        run_installer([python, *PIP_INSTALL, "--no-compile", "-c", str(LOCK_FILE), *requirements])
        # pip would compile bytecode on one core. Some packages hold files that do not compile.
        compile_command = [python, "-Wignore", "-m", "compileall", "-qq", "-j0"]
        subprocess.run([*compile_command, "-x", LIBRARY_TESTS_PATTERN, str(VENV)], check=False)
        stamp_path.write_text("\n".join([lock_digest, *installed.union(requirements)]), "utf-8")


def restart_script(python: str) -> None:
    """Replace this process with one that runs the same script in the interpreter `python`."""
    command = [python, *sys.argv]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(python, command)


def enter_environment(*extras: str) -> None:
    """Return only in `NBRF_PYTHON`, or in `.venv` with `extras`. May restart the script."""
    sys.path.insert(0, str(ROOT))
    python = os.environ.get("NBRF_PYTHON")
    if not python:
        prepare_venv(*extras)
        if Path(sys.prefix).resolve() != VENV.resolve():
            restart_script(str(VENV_PYTHON))
    elif python != sys.executable:
        if not shutil.which(python):
            exit_with_error(f"NBRF_PYTHON must name a Python interpreter, got {python!r}")
        # A bare name or a shim never equals sys.executable, and would restart forever.
        query = [python, "-c", "import sys; print(sys.executable)"]
        os.environ["NBRF_PYTHON"] = subprocess.check_output(query, text=True).strip()
        restart_script(os.environ["NBRF_PYTHON"])


def add_gpu_compiler() -> None:
    """Add XLA's GPU compiler to `sys.path`. It cannot run programs, so it is installed apart."""
    if has_gpu_plugin():
        return
    from importlib import metadata

    version = metadata.version("jaxlib")
    directory = VENV / f"gpu-compiler-{version}-{sys.implementation.cache_tag}"
    if not (directory / ".ready").exists():
        print(f"Installing XLA's GPU compiler into {directory}, once.", file=sys.stderr, flush=True)
        wheels = [f"jax-cuda12-{component}=={version}" for component in ("plugin", "pjrt")]
        options = ["--no-deps", "--upgrade", "-c", str(LOCK_FILE), "--target", str(directory)]
        run_installer([sys.executable, *PIP_INSTALL, *options, *wheels, "nvidia-cuda-nvcc-cu12"])
        (directory / ".ready").touch()
    sys.path.append(str(directory))


def run_command(name: str, *extras: str) -> None:
    """Run `nbrf NAME` with this script's arguments. `--help` installs nothing."""
    if {"-h", "--help"} & set(sys.argv):
        sys.path.insert(0, str(ROOT))
    else:
        enter_environment(*extras)
    from nbrf_jax.cli.main import main

    sys.exit(main([name, *sys.argv[1:]]))
