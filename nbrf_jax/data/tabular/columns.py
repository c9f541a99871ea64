"""Classification of table columns by their names and by their cells, and number parsing.

A `cells` parameter is one column: a pandas Series of stripped strings, indexed by line number.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbrf_jax.data.labels import MISSING_VALUES, normalize_text, parse_labels
from nbrf_jax.data.messages import format_names
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from pandas import Series

# Each name pattern must match the entire result of `normalize_name`.
_CODE_SUFFIX = r"( (name|id|idx|index|code|number|no))?"
LABEL_PATTERN = re.compile(
    rf"((class|true|target) )?(labels?|class|classname|target|category|digit){_CODE_SUFFIX}"
)
LIKELY_LABEL_PATTERN = re.compile(
    r"(.* )?(y|label|class|classes|target|category|species|breed|variety|cultivar|genus|taxon|type"
    r"|kind|genre|activity|gesture|emotion|diagnosis|dx|disease|defect|outcome|letter|character"
    rf"|ground truth){_CODE_SUFFIX}"
)
ONE_HOT_PATTERN = re.compile(r"(label|class|target|category|species) .+")
IDENTIFIER_PATTERN = re.compile(
    r"(.* )?(id|uid|uuid)|id .*|(image|img|file)(id| ?name| ?path)?|path|url|unnamed \d+"
)
ROW_NUMBER_PATTERN = re.compile(
    r"|unnamed \d+|index|idx|row|n|(.* )?(no|nr|num|number)|sample|specimen|record"
)
COMMENT_PATTERN = re.compile(r"(.* )?(notes?|comments?|remarks?|description|date|time|timestamp)")
PIXEL_PATTERN = re.compile(r"(pixel|pix|px) ?\d+( \d+)?|\d+x\d+")

MAX_CLASS_CODE_COUNT = 20
MAX_SAMPLED_CELLS = 1000
MAX_FLOAT32 = 3.4e38
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}


def _compile_number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    integer = rf"\d+|[1-9]\d{{0,2}}([{thousands_mark} '\u2019]\d{{3}})+"
    mantissa = rf"({integer})([{decimal_mark}]\d*)?|[{decimal_mark}]\d+"
    return re.compile(rf"[-+]?({mantissa})([eE][-+]?\d+)?", re.ASCII)


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_NUMBER_LIST_PATTERN = re.compile(r"\[?\s*([-+.\deE]+[\s,]+){8,}+[-+.\deE]*\s*\]?", re.ASCII)
_FRACTION_PATTERN = re.compile(r"[.,]\d*[1-9]\d*$|\d[eE]-")
_QUANTITY_PATTERN = re.compile(r"[^\w\s]{0,2} ?\d[\d.,]* ?\D{0,6}")


def normalize_name(name: str) -> str:
    """Convert the column `name` to lower-case words separated by single spaces.

    >>> normalize_name("SpecimenID"), normalize_name(" class_name ")
    ('specimen id', 'class name')
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def matches_name(name: str, *patterns: re.Pattern[str]) -> bool:
    """Return whether the normalised column `name` matches any of `patterns`."""
    normalized = normalize_name(name)
    return any(pattern.fullmatch(normalized) for pattern in patterns)


def filter_names(pattern: re.Pattern[str], names: Iterable[str]) -> list[str]:
    """Return the column `names` whose normalised form matches `pattern`."""
    return [name for name in names if pattern.fullmatch(normalize_name(name))]


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Rename empty and repeated column `names` as pandas does.

    >>> deduplicate_names(["", "a", "a"])
    ['Unnamed: 0', 'a', 'a.1']
    """
    counts: Counter[str] = Counter()
    unique_names = []
    for index, name in enumerate(names):
        name = normalize_text(name) or f"Unnamed: {index}"
        while counts[name]:
            counts[name] += 1
            name = f"{name}.{counts[name] - 1}"
        counts[name] = 1
        unique_names.append(name)
    return unique_names


def find_column_indices(
    requested_names: Iterable[str], names: Sequence[str], allow_numbers: bool = False
) -> list[int]:
    """Look up columns by name, ignoring case and whitespace unless they distinguish two columns.

    Args:
        requested_names: The columns to find.
        names: The table's columns.
        allow_numbers: Whether a 1-based column number is accepted, unless it is a column's name.

    >>> find_column_indices(["mass", "Length"], ["id", "length ", "MASS"])
    [2, 1]
    """

    def fold_name(name: str) -> str:
        return "".join(unicodedata.normalize("NFKC", name).casefold().split())

    requested_names = list(requested_names)
    exact = {str(index + 1): index for index in range(len(names))} if allow_numbers else {}
    exact |= {name: index for index, name in enumerate(names)}
    # A column that matches one requested name exactly cannot match another approximately.
    reserved = {exact.get(name) for name in requested_names}
    folded = {fold_name(name): index for index, name in enumerate(names) if index not in reserved}
    indices = [exact.get(name, folded.get(fold_name(name), -1)) for name in requested_names]
    if missing := [name for name, index in zip(requested_names, indices, strict=True) if index < 0]:
        raise InputError(
            f"there is no column {format_names(missing)}; the columns are {format_names(names, 12)}"
        )
    return indices


def resolve_columns(selection: str | Sequence[str], names: Sequence[str]) -> list[str]:
    """Resolve the value of `label_column` or `drop_columns` to column names.

    Args:
        selection: One or more strings of comma-separated names or 1-based column numbers.
        names: The table's columns.
    """
    items = [selection] if isinstance(selection, str) else selection
    requested = [
        x.strip() for item in items for x in ([item] if item in names else item.split(","))
    ]
    return [names[index] for index in find_column_indices(requested, names, allow_numbers=True)]


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return cell.isdecimal() or bool(_list_decimal_marks(cell))


def is_number_list(cell: str) -> bool:
    """Return whether `cell` lists the values of an entire example, as in FER2013."""
    return bool(_NUMBER_LIST_PATTERN.fullmatch(cell))


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that most `cells` require, or None if all are ambiguous.

    >>> [infer_decimal_mark(["1,234", cell]) for cell in ("2.5", "2,5", "2")]
    ['.', ',', None]
    """
    candidates = (_list_decimal_marks(cell) for cell in cells if not cell.isdecimal())
    votes = [marks[0] for marks in candidates if len(marks) == 1]
    return max(".,", key=votes.count) if votes else None


def parse_number(cell: str, decimal_mark: str | None) -> float:
    """Parse a number or a boolean.

    Args:
        cell: The text, which may have thousands separators.
        decimal_mark: The table's decimal mark, or None if it is unknown.

    Raises:
        InputError: With a message that continues the phrase "line 3 has".
    """
    if cell.lower() in BOOLEAN_VALUES:
        return BOOLEAN_VALUES[cell.lower()]
    marks = _list_decimal_marks(cell)
    if not marks:
        raise InputError(f"{cell!r} instead of a number" if cell else "no value")
    if decimal_mark is None and "," in cell and len(marks) > 1:
        raise InputError(f"{cell!r}, whose comma may mark thousands or decimals,")
    if decimal_mark is not None and decimal_mark not in marks:
        raise InputError(f"{cell!r}, though the table's decimal mark is {decimal_mark!r},")
    digits = re.sub(rf"[^-+\deE{decimal_mark or marks[0]}]", "", _normalize_number(cell))
    number = float(digits.replace(",", "."))
    if abs(number) > MAX_FLOAT32:
        raise InputError(f"{cell!r}, which is over the limit of {MAX_FLOAT32:.1e},")
    return number


def is_text_column(cells: "Series") -> bool:
    """Return whether most non-missing `cells` are not numbers."""
    sample = _sample_cells(cells)
    return 2 * sum(map(is_number, sample)) < len(sample)


def is_continuous_column(cells: "Series") -> bool:
    """Return whether the non-missing `cells` are numbers, and not all integers."""
    sample = _sample_cells(cells)
    return any(map(_FRACTION_PATTERN.search, sample)) and all(map(is_number, sample))


def is_quantity_column(cells: "Series") -> bool:
    """Return whether most `cells` are numbers with a unit, such as 12%, $5 or 3.5 cm."""
    sample = _sample_cells(cells)
    return 2 * sum(bool(_QUANTITY_PATTERN.fullmatch(cell)) for cell in sample) > len(sample)


def is_small_integer_column(cells: "Series") -> bool:
    """Return whether the non-missing `cells` are integers in [0, `MAX_CLASS_CODE_COUNT`)."""
    return all(
        len(cell) < 3 and cell.isdecimal() and int(cell) < MAX_CLASS_CODE_COUNT
        for cell in _sample_cells(cells)
    )


def is_class_code_column(cells: "Series") -> bool:
    """Return whether `cells` repeat a few consecutive integers that start at 0 or 1."""
    if not 1 < cells.nunique() <= MAX_CLASS_CODE_COUNT or not has_repeated_values(cells):
        return False
    return is_counting_sequence(np.unique(parse_labels(cells.unique())))


def is_counting_sequence(values: np.ndarray) -> bool:
    """Return whether `values` [count] are consecutive integers that start at 0 or 1."""
    return values.dtype.kind == "i" and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def has_repeated_values(cells: "Series") -> bool:
    """Return whether each value occurs in `cells` at least twice on average, as classes do."""
    return bool(2 * cells.nunique() <= len(cells))


def are_equivalent_columns(first: "Series", second: "Series") -> bool:
    """Return whether `first` and `second` partition the rows equally, like a name and its code."""
    count = first.nunique()
    if not count == second.nunique() < len(first):
        return False
    return count == len(set(zip(first, second, strict=True)))


def _normalize_number(cell: str) -> str:
    """Replace full-width digits, no-break spaces and the Unicode minus sign, but not 10²."""
    if cell.isascii() or any(x.isdigit() and not x.isdecimal() for x in cell):
        return cell.strip()
    return unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip()


def _list_decimal_marks(cell: str) -> list[str]:
    """The decimal marks under which `cell` is a number: both for 12 or 1,234, but one for 2.5."""
    cell = _normalize_number(cell)
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell)]


def _sample_cells(cells: "Series") -> list[str]:
    present = cells[~cells.isin(MISSING_VALUES)]
    return list(present.iloc[:: 1 + len(present) // MAX_SAMPLED_CELLS])
