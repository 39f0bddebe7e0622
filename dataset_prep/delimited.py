"""Decoding and parsing of delimited text into a table of strings, indexed by line number."""

import codecs
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recbole_stgcan.errors import UserError

from .archives import SourceFile
from .dialect import CsvDialect, detect_dialect, split_line
from .layouts import Layout
from .options import PrepareOptions

_STRING_DTYPE = pd.ArrowDtype(pa.string())
SAMPLE_BYTES = 1 << 18  # the prefix of a file from which its dialect or schema is detected
_SAMPLE_LINES = 100


@dataclass
class RawFrame:
    """A table under the column names of its file, before its columns are mapped to fields.

    Attributes:
        cells: The unparsed values, indexed by line or row number, from 1.
        notes: Notes on how the file was read.
        has_extra_fields: A mask of the rows with more fields than the header, whose values have shifted.
        is_unterminated: Whether the file ends without a line break, as a truncated file does.
        index_unit: What the index of `cells` counts: "line" or "row".
        layout: The layout that supplied the column names of a file without a header.
        is_journal: Whether the file is a journal.
    """

    cells: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    has_extra_fields: np.ndarray | bool = False
    is_unterminated: bool = False
    index_unit: str = "line"
    layout: Layout | None = None
    is_journal: bool = False


def read_delimited(file: SourceFile, content: bytes, options: PrepareOptions) -> RawFrame:
    """Detect the dialect of a delimited file and parse it.

    Args:
        file: The file, whose name may identify a layout.
        content: Its content, in UTF-8.
        options: The read options. The names in `options.column` help to locate the header.

    Returns:
        The rows below the header, as strings.

    Raises:
        UserError: If the file is empty, binary or truncated, or has an unclosed quote.
    """
    sample = content[:SAMPLE_BYTES].splitlines(keepends=True)[:_SAMPLE_LINES]
    if not any(line.strip() for line in sample):
        raise UserError(f"{file.label} is empty. Pass a table with at least one row.")
    if b"\0" in sample[0]:
        raise _build_decoding_error(file.label, options.encoding)
    lines = [line.decode(errors="ignore") for line in sample]  # the last line may end inside a character
    dialect = detect_dialect(lines, options.column or {}, file.name.name)
    body = pa.py_buffer(content)[sum(map(len, sample[: dialect.skip_line_count])) :]
    if not body.size:
        return RawFrame(pd.DataFrame(columns=dialect.header, dtype=_STRING_DTYPE))
    has_quotes = dialect.allows_quotes and b'"' in content
    return _parse_csv(file.label, body, dialect, has_quotes, is_unterminated=not content.endswith((b"\n", b"\r")))


def transcode_to_utf8(label: str, content: bytes, encoding: str | None) -> tuple[bytes, str]:
    """Convert text to UTF-8 without a byte order mark.

    Args:
        label: The name of the file in messages.
        content: The encoded text.
        encoding: Its encoding. None selects UTF-16 if there is such a byte order mark, else UTF-8, else Windows-1252.

    Returns:
        The UTF-8 content and the name of the original encoding.

    Raises:
        UserError: If `content` is not valid in any of those encodings.
    """
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for candidate in [encoding] if encoding else ["utf-16" if is_utf16 else "utf-8", "cp1252"]:
        with suppress(UnicodeError):
            # ASCII is valid UTF-8, and skipping the conversion avoids two copies of the file.
            is_utf8 = candidate == "utf-8" and content.isascii()
            return content if is_utf8 else content.decode(candidate).encode().removeprefix(codecs.BOM_UTF8), candidate
    raise _build_decoding_error(label, encoding)


def build_truncation_error(label: str, line_number: int) -> UserError:
    """Return the error for the file `label`, which ends inside line `line_number`."""
    return UserError(
        f"{label} appears truncated: it ends inside line {line_number}. Download it again, or delete that line."
    )


def _build_decoding_error(label: str, encoding: str | None) -> UserError:
    return UserError(
        f"{label} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. "
        "Pass a CSV, TSV or Parquet file, or set --encoding, such as --encoding=shift_jis."
    )


def _parse_csv(label: str, body: pa.Buffer, dialect: CsvDialect, has_quotes: bool, is_unterminated: bool) -> RawFrame:
    column_count = len(dialect.header)
    names = [str(index) for index in range(column_count)]
    ragged_rows: dict[int, list[str]] = {}  # by row index, the fields of each row whose width is not `column_count`

    def collect_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        ragged_rows[row.number - 1] = split_line(row.text, dialect.delimiter) or [row.text]
        return "skip"

    # A row must fit in one block. Smaller blocks need less memory, but a quoted value may be very long.
    block_bytes = 1 << 24 if has_quotes else 1 << 21
    try:
        cells = pyarrow.csv.read_csv(
            body,
            # With threads, Arrow does not pass the row number to `invalid_row_handler`.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=block_bytes),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.allows_quotes and '"',
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=collect_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        ).to_pandas(types_mapper=pd.ArrowDtype)
    except pa.ArrowInvalid as error:
        raise UserError(
            f"Cannot parse {label} as a table ({str(error)[:100]}). Check for an unclosed quote."
        ) from error
    has_extra_fields = np.zeros(len(cells) + len(ragged_rows), bool)
    if ragged_rows:  # spreadsheets add and drop empty fields at the end of a row
        has_extra_fields[list(ragged_rows)] = [any(map(str.strip, row[column_count:])) for row in ragged_rows.values()]
        resized_rows = [(row + [""] * column_count)[:column_count] for row in ragged_rows.values()]
        cells.index = np.delete(np.arange(len(has_extra_fields)), list(ragged_rows))
        cells = pd.concat([cells, pd.DataFrame(resized_rows, list(ragged_rows), names, _STRING_DTYPE)]).sort_index()
    cells.index += dialect.skip_line_count + 1
    if has_quotes:
        cells.index = _compute_line_numbers(label, cells, dialect.delimiter)
    last_row = ragged_rows.get(len(cells) - 1, names)
    is_footnote = len(last_row) == 1 and " " in last_row[0]
    if is_unterminated and len(last_row) < column_count and not is_footnote:
        raise build_truncation_error(label, cells.index[-1])
    cells.columns = dialect.header
    return RawFrame(cells, has_extra_fields=has_extra_fields, is_unterminated=is_unterminated, layout=dialect.layout)


def _compute_line_numbers(label: str, cells: pd.DataFrame, delimiter: str) -> pd.Index:
    """Return each row's line number when quoted values span lines, and reject a quote that encloses whole rows."""
    columns = [pa.array(cells[name]) for name in cells]
    break_counts = [pc.count_substring(column, "\n").to_numpy() for column in columns]
    row_break_counts = np.sum(break_counts, axis=0)
    line_numbers = cells.index + (np.cumsum(row_break_counts) - row_break_counts)
    for column, counts in zip(columns, break_counts, strict=True):
        multiline_rows = np.flatnonzero(counts)
        encloses_rows = pc.count_substring(column.take(multiline_rows), delimiter).to_numpy() >= len(columns) - 1
        if encloses_rows.any():
            raise UserError(
                f"{label} has an unclosed quote on line {line_numbers[multiline_rows[encloses_rows][0]]}, which "
                "encloses the following rows. Close or remove it."
            )
    return line_numbers
