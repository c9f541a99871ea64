"""Parsing of CSV, TSV and JSON Lines files into cells, with pandas."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbrf_jax.data.tabular.columns import deduplicate_names
from nbrf_jax.data.tabular.header import find_header
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

JSON_SUFFIXES = (".jsonl", ".ndjson")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# In order of precedence. A comma that occurs with another separator is a decimal mark.
SEPARATORS = "\t;|, "
PADDING_CHARACTERS = " \t\r\n\xa0\x1a"
HEAD_LINE_COUNT = 100
CHARACTERS_PER_CHUNK = 2**21
MIN_ROWS_PER_CHUNK = 256  # pandas has a fixed cost for each column of each chunk
_EMPTY_FILE_MESSAGE = "found no rows of values; the file is empty"


class CellTable(NamedTuple):
    """The contents of a table as text."""

    frame: "DataFrame"  # indexed by 1-based line number; an empty cell is ""
    has_header: bool  # if false, the columns are named "1", "2" and so on


@dataclass(frozen=True)
class CsvFile:
    """A delimited text file whose dialect and header are known.

    Attributes:
        path: The file.
        encoding: The text encoding.
        separator: The field separator.
        names: The unique column names.
        overflow_column_count: The number of extra columns parsed to detect overlong rows.
        has_header: Whether `names` come from the file.
        first_data_line: The 1-based line number of the first example.
        units_line: The line number of a skipped row of units.
        head: The cells of the first examples, as strings indexed by line number.
        rows_per_chunk: The chunk size of `iterate_chunks`.
    """

    path: Path
    encoding: str
    separator: str
    names: list[str]
    overflow_column_count: int
    has_header: bool
    first_data_line: int
    units_line: int | None
    head: "DataFrame"
    rows_per_chunk: int

    def count_lines(self) -> int:
        """Return the number of lines, which is an upper bound on the number of examples."""
        with _open_text(self.path, self.encoding) as file:
            return sum(1 for _ in file)

    def iterate_chunks(
        self, text_columns: Sequence[str], decimal_mark: str = "."
    ) -> Iterator["DataFrame"]:
        """Yield the examples as DataFrames indexed by line number.

        Args:
            text_columns: The columns to keep as strings. pandas infers the dtype of the others.
            decimal_mark: "." or ",".
        """
        with _open_text(self.path, self.encoding) as file:
            for chunk in _read_csv(
                file,
                self.separator,
                [*self.names, *range(self.overflow_column_count)],
                dtype=dict.fromkeys(text_columns, object),
                decimal=decimal_mark,
                skiprows=self.first_data_line - 1,
                chunksize=self.rows_per_chunk,
            ):
                chunk.index += self.first_data_line
                if (is_overlong := chunk.iloc[:, len(self.names) :].notna().any(axis=1)).any():
                    raise _create_overlong_error(is_overlong.idxmax())
                yield chunk.iloc[:, : len(self.names)]


def inspect_csv(path: Path, expected_names: Sequence[str] = ()) -> CsvFile:
    """Detect the encoding, separator and header of a delimited text file.

    Args:
        path: The file.
        expected_names: Column names that identify the header if it resembles an example.
    """
    encoding = _detect_encoding(path)
    with _open_text(path, encoding) as file:
        lines = list(itertools.islice(file, HEAD_LINE_COUNT))
        file.seek(0)
        # A quoted cell can contain separators and line breaks.
        unquoted_lines = re.sub(r'"[^"]*"', "_", "".join(lines)).split("\n")
        separator = _detect_separator(unquoted_lines)
        # An upper bound on the cells in a row, plus at least one overflow column.
        parsed_count = max(line.count(separator) for line in [*lines, *unquoted_lines]) + 2
        frame = _read_csv(file, separator, range(parsed_count), dtype=object, nrows=HEAD_LINE_COUNT)
    frame = strip_cells(frame)
    frame.index += 1
    rows = {line: row for line, row in enumerate(frame.to_numpy().tolist(), 1) if any(row)}
    if not rows:
        raise InputError(_EMPTY_FILE_MESSAGE)
    header = find_header(rows, expected_names)
    if header.names:
        names = deduplicate_names(header.names[: header.column_count])
    else:
        names = [str(index + 1) for index in range(header.column_count)]
    head = frame.loc[[line for line in rows if line >= header.first_data_line]]
    if not len(head):
        raise InputError("the table has a header and no examples; add at least one row")
    line_length = max(*map(len, lines[-3:]), 64)
    return CsvFile(
        path=path,
        encoding=encoding,
        separator=separator,
        names=names,
        overflow_column_count=parsed_count - len(names),
        has_header=bool(header.names),
        first_data_line=header.first_data_line,
        units_line=header.units_line,
        head=head.iloc[:, : len(names)].set_axis(names, axis=1),
        rows_per_chunk=max(MIN_ROWS_PER_CHUNK, CHARACTERS_PER_CHUNK // line_length),
    )


def read_cells(path: Path) -> CellTable:
    """Read the delimited or JSON Lines file at `path`, without titles, empty rows or columns."""
    import pandas as pd

    if path.suffix.lower() in JSON_SUFFIXES:
        return CellTable(_read_json_lines(path), True)
    csv_file = inspect_csv(path)
    frame = strip_cells(pd.concat(csv_file.iterate_chunks(csv_file.names)))
    is_filled = frame != ""
    return CellTable(frame.loc[is_filled.any(axis=1), is_filled.any()], csv_file.has_header)


def strip_cells(frame: "DataFrame") -> "DataFrame":
    """Convert the cells of `frame` to strings without padding. NaN becomes the empty string."""
    import pandas as pd

    cells = frame.to_numpy(object, na_value="").ravel()
    stripped = np.array([str(cell).strip(PADDING_CHARACTERS) for cell in cells], object)
    return pd.DataFrame(stripped.reshape(frame.shape), frame.index, frame.columns, dtype=object)


def _detect_encoding(path: Path) -> str:
    from charset_normalizer import from_path

    # A one-character sample disables the plausibility scores, which can rank cp1252 above valid
    # UTF-8. The result is then the first encoding in which the entire file is valid.
    match = from_path(
        path,
        steps=1,
        chunk_size=1,
        threshold=float("inf"),
        cp_isolation=ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise InputError("not a readable table of UTF-8, UTF-16 or cp1252; save it as CSV UTF-8")
    return "utf-8-sig" if match.encoding == "utf_8" else match.encoding


def _detect_separator(unquoted_lines: list[str]) -> str:
    """Choose the separator that splits the most lines into the same number of cells."""
    # `csv.Sniffer` fails on title rows, and splits "1,5;2,5" at the decimal commas.
    lines = [line for line in unquoted_lines if line.strip(SEPARATORS + PADDING_CHARACTERS)]
    body = lines[len(lines) // 3 :]

    def count_consistent_lines(separator: str) -> int:
        return max(Counter(line.count(separator) for line in lines if separator in line).values())

    frequent = [x for x in SEPARATORS if 2 * sum(x in line.strip() for line in body) > len(body)]
    candidates = [separator for separator in frequent if separator != " "] or frequent
    return max(candidates, key=count_consistent_lines, default=",")


@contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Open a text file, and translate parser errors in the block to `InputError`."""
    from pandas.errors import ParserError

    try:
        with path.open(encoding=encoding) as file:
            yield file
    except ParserError as error:
        if match := re.search(r"fields in line (\d+)", str(error)):
            raise _create_overlong_error(int(match[1])) from error
        raise InputError(f"not a readable table ({error}); check its quotes") from error


def _read_csv(file: IO[str], separator: str, names: Sequence[Any], **options: Any) -> Any:
    import pandas as pd

    return pd.read_csv(
        file,
        sep=separator,
        header=None,
        names=names,
        index_col=False,
        skipinitialspace=True,
        skip_blank_lines=False,  # so that the row index determines the line number
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
        **options,
    )


def _create_overlong_error(line: int) -> InputError:
    return InputError(
        f"line {line} has more values than the table has columns; quote any value that contains "
        "the separator"
    )


def _read_json_lines(path: Path) -> "DataFrame":
    import pandas as pd

    def format_cell(value: Any) -> str:
        if isinstance(value, list) and len(value) == 1:
            return format_cell(value[0])
        return value if isinstance(value, str) else "" if value is None else json.dumps(value)

    rows = {}
    with _open_text(path, _detect_encoding(path)) as file:
        for line, text in enumerate(file, 1):
            try:
                if text.strip():
                    rows[line] = {key: format_cell(x) for key, x in json.loads(text).items()}
            except (ValueError, AttributeError, RecursionError) as error:
                raise InputError(f"line {line} is not one JSON object; correct it") from error
    if not rows:
        raise InputError(_EMPTY_FILE_MESSAGE)
    return strip_cells(pd.DataFrame(list(rows.values()), list(rows), dtype=object))
