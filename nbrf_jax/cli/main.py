"""The `nbrf` entry point: dispatch to a command, and map errors to exit statuses."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from nbrf_jax import __version__
from nbrf_jax.cli.console import print_error, report_stdout_failure
from nbrf_jax.errors import InputError

EXIT_USAGE_ERROR = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141
COMMANDS = {
    "train": "Train a model, and report its accuracy and out-of-distribution (OOD) detection.",
    "evaluate": "Evaluate a model on a test set and on out-of-distribution (OOD) sets.",
    "predict": "Predict each input's class, or reject it as unknown.",
    "audit": "List label errors, duplicates, train-test leaks, outliers and unreadable files.",
    "add": "Add new classes or more examples to an NBRF-K model.",
    "prune": "Prune the filters of a separable model, to reduce its size and latency.",
    "info": "Print a model's classes, settings, calibration and metrics.",
    "export": "Export a model to ONNX or StableHLO.",
    "sweep": "Train and evaluate every run of a grid, and record the results as JSON Lines.",
    "report": "Render a sweep's figures and tables, as images and an HTML page.",
    "tune": "Search for the hyperparameters that do best on a validation split.",
    "bench": "Benchmark the heads, the training step or prediction on this machine.",
}


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def make_parser() -> argparse.ArgumentParser:
    """Build the parser of `nbrf` and its commands."""
    parser = _ArgumentParser(
        prog="nbrf", description="Open-set image classification: a class, or unknown."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, text in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        import_module(f"nbrf_jax.cli.{name}").add_arguments(subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        arguments: the command and its flags. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status. A usage, input or I/O error gives 2 and one line on stderr.
    """
    try:
        with report_stdout_failure():
            options = vars(make_parser().parse_args(arguments))
            import_module(f"nbrf_jax.cli.{options.pop('command')}").run(**options)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        return EXIT_BROKEN_PIPE
    except (InputError, OSError) as error:
        print_error(error)
        return EXIT_USAGE_ERROR
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print_error("out of memory; lower `batch_size` or `hidden`, or use fewer or smaller images")
        return EXIT_USAGE_ERROR
    except KeyboardInterrupt as interrupt:
        print("\ninterrupted", *interrupt.args, sep="; ", file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0
