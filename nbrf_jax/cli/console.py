"""Output to stdout and stderr, with control characters escaped."""

import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from nbrf_jax.cli.flags import SETTING_FIELDS, format_flag
from nbrf_jax.csv_output import escape_formula, format_csv_row
from nbrf_jax.errors import InputError, escape_control_characters

# The Python parameters that have a flag of the same name.
_FLAG_PARAMETERS = {*SETTING_FIELDS, "config", "devices", "dtype", "max_foreign", "out", "resume"}


def join_lines(lines: Sequence[str]) -> str:
    """Join `lines` with newlines, after escaping the control characters in each."""
    return "\n".join(map(escape_control_characters, lines))


def print_lines(*lines: str, file: TextIO | None = None) -> None:
    """Print `lines`, which may contain user data, to `file` (default: stdout), and flush it."""
    print(join_lines(lines), file=file, flush=True)


def print_error(message: object) -> None:
    """Print `message` as one line on stderr, with `label_column` and the like shown as flags."""

    def replace_parameter(match: re.Match[str]) -> str:
        return format_flag(match[1]) if match[1] in _FLAG_PARAMETERS else match[0]

    text = re.sub(r"`(\w+)`", replace_parameter, str(message))
    print_lines(f"error: {' '.join(text.splitlines())}", file=sys.stderr)


def configure_csv_stdout() -> None:
    """Make stdout buffered UTF-8 without newline translation, whatever the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            encoding="utf-8", errors="backslashreplace", newline="", write_through=False
        )


def print_csv_rows(rows: Sequence[Sequence[str]]) -> None:
    """Print and flush `rows`, escaping formulas, and on a terminal control characters too."""
    is_terminal = sys.stdout.isatty()
    for row in rows:
        line = format_csv_row([escape_formula(cell) for cell in row])
        print(escape_control_characters(line) if is_terminal else line)
    sys.stdout.flush()


@contextmanager
def report_stdout_failure() -> Iterator[None]:
    """Flush stdout after the block, so that a failed or short write raises an error."""
    # Unbuffered stdout (`python -u`) silently drops the remainder of a short write.
    if isinstance(getattr(sys.stdout, "buffer", None), io.FileIO):
        descriptor, encoding = sys.stdout.fileno(), sys.stdout.encoding
        sys.stdout = os.fdopen(descriptor, "w", buffering=1, encoding=encoding, closefd=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError as error:
            # Otherwise the interpreter's own flush at exit fails again, and changes the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(error, BrokenPipeError):
                raise
            raise InputError(f"the output is truncated ({error.strerror})") from error
