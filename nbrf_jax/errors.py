"""Errors caused by user input, and utilities for reporting them."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """Invalid settings, data or files.

    The message writes a Python parameter in backticks, and the CLI prints it as the flag.
    """


class DivergedError(InputError):
    """The training loss diverged."""


@contextmanager
def add_error_context(subject: object) -> Iterator[None]:
    """Prefix any `InputError` from the block with `subject`, such as a path or a dataset name."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{subject}: {error}") from error


def run_and_capture_error[Result](
    function: Callable[..., Result], *arguments: Any
) -> Result | Exception:
    """Return `function(*arguments)`, or the exception that it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        # The frames' local variables would keep the failed call's device arrays alive.
        traceback.clear_frames(error.__traceback__)
        return error


def escape_control_characters(text: str) -> str:
    """Replace each non-printable character of `text` with "?", to prevent terminal injection."""
    return "".join(character if character.isprintable() else "?" for character in text)
