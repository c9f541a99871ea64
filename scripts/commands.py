"""Run the project's commands in subprocesses, and measure their time and memory."""

import json
import os
import subprocess
import sys
import time
from typing import Any, NamedTuple

from scripts import ROOT


class CommandResult(NamedTuple):
    output: str
    seconds: float
    line_seconds: list[float]  # elapsed time at which each line of `output` was read
    peak_megabytes: int


def run_command(name: str, *arguments: object) -> CommandResult:
    """Run the launcher `name` in `bin` with `arguments`, and exit if it fails."""
    command = [sys.executable, str(ROOT / "bin" / name), *map(str, arguments)]
    print(f"bin/{name}", *arguments, file=sys.stderr, flush=True)
    output, line_seconds, start = "", [], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        for line in process.stdout or ():
            output += line
            line_seconds.append(time.perf_counter() - start)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{output}\nerror: bin/{name} failed")
    peak_megabytes = usage.ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)
    seconds = round(time.perf_counter() - start, 2)
    return CommandResult(output, seconds, line_seconds, peak_megabytes)


def run_python(code: str) -> bytes:
    """Run `code` in a subprocess and return its stdout, so that the caller holds no GPU memory."""
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)


def query_machine_metadata() -> dict[str, Any]:
    """Return `get_machine_metadata()` from a subprocess, without initialising JAX in this one."""
    imports = "import json; from nbrf_jax.benchmarks.timing import get_machine_metadata"
    return json.loads(run_python(f"{imports}; print(json.dumps(get_machine_metadata()))"))
