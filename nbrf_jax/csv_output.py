"""Escaping and formatting of CSV output."""

import csv
import io
import re
from collections.abc import Sequence

UNKNOWN_LABEL = "unknown"


def format_class_label(name: str) -> str:
    """Return the label of the class `name`. A class named unknown becomes `class:unknown`."""
    is_ambiguous = re.fullmatch(rf"(class:)*\s*{UNKNOWN_LABEL}\s*", name, re.IGNORECASE)
    return f"class:{name}" if is_ambiguous else name


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = cell.lstrip()[:1] in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r")
    return f"'{cell}" if is_formula and not re.fullmatch(r"-\d+", cell) else cell


def format_csv_row(cells: Sequence[str]) -> str:
    """Return `cells` as one CSV row, without a line terminator."""
    buffer = io.StringIO()
    # The writer quotes a carriage return only if its line terminator contains one.
    csv.writer(buffer).writerow(cells)
    return buffer.getvalue().removesuffix("\r\n")
