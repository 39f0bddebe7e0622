"""Tables as plain text, CSV and Markdown. Each format escapes user-supplied text, so that it is never interpreted."""

import re
from typing import Any

import pandas as pd

_FORMULA_PREFIX = re.compile(r"\s*[=+@-]|[\t\r]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def format_text_table(table: pd.DataFrame) -> str:
    """Format a table as left-aligned columns: a header line, a separator line, and one line for each row."""
    columns = []  # tabulate is not used here, because it takes minutes for a million recommendations.
    for name, column in table.items():
        header, *cells = map(replace_control_characters, map(str, [name, *column.tolist()]))
        width = max(map(len, [header, *cells]))
        columns.append([cell.ljust(width) for cell in [header, "-" * width, *cells]])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def format_markdown_table(table: pd.DataFrame) -> str:
    """Format a table as GitHub-flavoured Markdown."""
    from tabulate import tabulate  # Slow to import, and not needed for recommendations.

    header, *rows = ([escape_markdown(str(cell)) for cell in row] for row in [table.columns, *table.to_numpy()])
    return tabulate(rows, header, "github", disable_numparse=True)


def format_csv_table(table: pd.DataFrame, has_header: bool = True) -> str:
    """Format a table as CSV, with an apostrophe before each string that a spreadsheet would evaluate as a formula."""

    def escape_formula(cell: Any) -> Any:
        return "'" + cell if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell

    text_columns = {name: table[name].map(escape_formula) for name in table.select_dtypes(exclude="number")}
    return table.assign(**text_columns).to_csv(index=False, header=has_header, lineterminator="\n")


def escape_markdown(text: str) -> str:
    """Escape the characters that Markdown would interpret as markup, HTML or a link."""
    return re.sub(r"([\\`*_|<>&$~]|\](?=[(\[]))", r"\\\1", replace_control_characters(text))


def replace_control_characters(text: str) -> str:
    """Replace line breaks and the control characters of terminal escape sequences with spaces."""
    return _CONTROL_CHARACTER.sub(" ", text)
