"""Detection of a text table's delimiter and header from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from .columns import count_known_columns
from .layouts import FILE_NAME_LAYOUTS, HEADERLESS_LAYOUTS, Layout

_DELIMITERS = "\t,;|"
_REQUIRED_FIELD_COUNT = 3  # every visit table has a user, a venue and a time
# A time or a coordinate, which is never a column name.
_DATA_VALUE_PATTERN = re.compile(r".*\d:\d\d.*|\d{9,19}(?:\.\d*)?|-?\d+[.,]\d+|\d+[-/.]\d\d?[-/.]\d+")


@dataclass(frozen=True)
class CsvDialect:
    """The format of a delimited file.

    Attributes:
        delimiter: The field separator.
        header: The column names; empty strings if the file has no header and matches no layout.
        skip_line_count: The number of title and header lines before the data.
        layout: The layout that supplied `header`, if it was detected by column count.
        allows_quotes: Whether a double quote encloses a value, instead of being an ordinary character.
    """

    delimiter: str
    header: list[str]
    skip_line_count: int
    layout: Layout | None = None
    allows_quotes: bool = True


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the fields of one line, or an empty list if it is malformed."""
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter), [])
    return []


def detect_dialect(lines: list[str], overrides: Mapping[str, str], file_name: str) -> CsvDialect:
    """Detect the dialect of a delimited file.

    The header is the line with the most known column names. If there is no such line, it is the first line that is
    not a title, unless that line contains data.

    Args:
        lines: The first lines of the file.
        overrides: The column name or number that `--column` assigns to each field.
        file_name: The name of the file, which may identify a layout.
    """

    def score_header(dialect: CsvDialect) -> int:
        # A name in `overrides` may also occur as a value in a data row.
        return count_known_columns(dialect.header, {} if _is_data_row(dialect.header) else overrides)

    best = max(
        (CsvDialect(delimiter, split_line(lines[0], delimiter), 1) for delimiter in _DELIMITERS), key=score_header
    )
    if score_header(best) > _REQUIRED_FIELD_COUNT:  # the fast path, because a source may have hundreds of files
        return best
    rows_by_delimiter = {delimiter: [split_line(line, delimiter) for line in lines] for delimiter in _DELIMITERS}
    candidates = (
        CsvDialect(delimiter, row, line_number)
        for delimiter, rows in rows_by_delimiter.items()
        for line_number, row in enumerate(rows, 1)
        if len(row) > 1
    )
    best = max(candidates, key=score_header, default=best)
    if score_header(best) >= _REQUIRED_FIELD_COUNT:
        return best
    widths = {delimiter: _find_modal_width(rows) for delimiter, rows in rows_by_delimiter.items()}
    # A comma has half the weight, because it may be a decimal mark.
    delimiter = max(widths, key=lambda candidate: (widths[candidate] - 1) / (2 if candidate == "," else 1))
    rows = rows_by_delimiter[delimiter]
    width = widths[delimiter]
    start = next((index for index, row in enumerate(rows) if not _is_title_row(row, width)), 0)
    # A venue row may have no value that is recognizable as data, but a numbered column implies a missing header.
    has_numbered_columns = overrides.get("place", "").isdecimal() and (
        not count_known_columns(rows[start], overrides) or any(map(str.isdecimal, rows[start]))
    )
    if not (_is_data_row(rows[start]) or has_numbered_columns):
        return CsvDialect(delimiter, rows[start], start + 1)
    for file in (file for layout in FILE_NAME_LAYOUTS for file in layout.files):
        if len(file.header) == width and file.match_stem(file_name) is not None:
            allows_quotes = delimiter != "\t" or lines[start].startswith('"')
            return CsvDialect(delimiter, list(file.header), start, allows_quotes=allows_quotes)
    for layout in HEADERLESS_LAYOUTS:
        if len(layout.header) == width and any(_matches_header(row, layout.header) for row in rows[start:]):
            return CsvDialect(delimiter, list(layout.header), start, layout)
    return CsvDialect(delimiter, [""] * max(width, len(rows[start])), start)


def _is_title_row(row: list[str], width: int) -> bool:
    value_count = sum(map(bool, row))
    is_sparse_data = len(row) >= width and value_count >= _REQUIRED_FIELD_COUNT and _is_data_row(row)
    return value_count <= width / 2 and not is_sparse_data


def _is_data_row(row: list[str]) -> bool:
    return any(_DATA_VALUE_PATTERN.fullmatch(cell.strip()[:60]) for cell in row)


def _find_modal_width(rows: list[list[str]]) -> int:
    """Return the most frequent field count of `rows`, excluding trailing empty fields and preferring counts over 1."""
    counts = Counter(
        max(number for number, cell in enumerate(row, 1) if cell.strip()) for row in rows if "".join(row).strip()
    )
    return max(counts, key=lambda width: (counts[width] if width > 1 else 0, width), default=0)


def _matches_header(row: list[str], header: tuple[str, ...]) -> bool:
    """Return whether `row` has a time and coordinates in the columns where `header` names them."""
    values = dict(zip(header, row, strict=False))
    patterns = {"UTC time": r"\d:\d\d", "latitude": r"\d[.,]\d", "longitude": r"\d[.,]\d"}
    return all(re.search(pattern, values.get(name, "")) for name, pattern in patterns.items())
