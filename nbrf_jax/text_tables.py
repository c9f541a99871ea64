"""Plain-text tables that are also valid Markdown."""

from collections.abc import Sequence
from typing import Any

from nbrf_jax.errors import escape_control_characters


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Format a pipe table, with the first column aligned left and the others right.

    Args:
        header: the column titles.
        rows: the cells of each row, one per column. They are converted with `str`.

    Returns:
        The table, without a trailing newline.
    """
    cells = [[escape_control_characters(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
