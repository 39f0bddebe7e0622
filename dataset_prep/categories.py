"""A venue's categories, and the label that stores them in one string: a plain name, or a JSON list of names.

The first name is the primary category, which is the only one that the models read.
"""

import ast
import csv
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .columns import normalize_column_name
from .conversion import NULL_MARKERS, convert_to_string, convert_to_strings, parse_labels

_LIST_COLUMN_PATTERN = re.compile(r"(?:categories|tags|types|labels|list)$")
_GETNEXT_NAME_PATTERN = re.compile(r"'name': (['\"])(.*?)\1\}")
# A separator inside parentheses, or the end of an HTML entity such as &amp;, is part of a name.
_SEPARATED_NAME_PATTERN = re.compile(r"(?:\([^()]*\)|&#?\w+;|[^;|])+")
# The names of Yelp and Foursquare that contain a comma. Their exports do not quote them.
_NAMES_WITH_COMMAS = (
    "Beer, Wine & Spirits",
    "Books, Mags, Music & Video",
    "Used, Vintage & Consignment",
    "Wills, Trusts, & Probates",
    "Cafe, Coffee, and Tea House",
    "Heating, Ventilating and Air Conditioning Contractor",
)
_COMMA_SEPARATED_NAME_PATTERN = re.compile(
    rf"(?:{'|'.join(_NAMES_WITH_COMMAS)}|\([^()]*\)|,(?= *(?:and|or|&) )|(?<=\d),(?=\d{{3}}\b)|[^,])+"
)


def format_category_label(names: Iterable[str]) -> str:
    """Return the label of `names`, without blanks, null markers and duplicates. It is empty if no name remains."""
    stripped_names = (re.sub(r"[\x00-\x1f]+", " ", name).strip() for name in names)
    distinct_names = [name for name in dict.fromkeys(stripped_names) if name and name not in NULL_MARKERS]
    if len(distinct_names) == 1 and _split_text(distinct_names[0], splits_commas=False) == distinct_names:
        return distinct_names[0]
    return json.dumps(distinct_names, ensure_ascii=False) if distinct_names else ""


@lru_cache(maxsize=1 << 16)
def parse_category_label(label: str | None) -> tuple[str, ...]:
    """Return the names in `label`, with the primary category first."""
    return tuple(_parse_list_literal(label) or [label]) if label else ()


def get_primary_category(label: str) -> str:
    """Return the first name in the non-empty `label`."""
    return parse_category_label(label)[0]


def convert_categories_to_strings(column: pd.Series) -> pa.ChunkedArray:
    """Convert a raw category column to strings. A list or an object becomes a JSON list of its names."""
    is_nested = isinstance(column.dtype, pd.ArrowDtype) and pa.types.is_nested(column.dtype.pyarrow_dtype)
    if not (is_nested or (column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed"))):
        return convert_to_strings(column, "category")
    strings = [
        json.dumps(_extract_names(cell)) if pd.api.types.is_list_like(cell) else convert_to_string(cell)
        for cell in column.tolist()
    ]
    return convert_to_strings(pd.Series(strings, dtype=object, name=column.name), "category")


def parse_categories(cells: pd.DataFrame, column_names: Mapping[str, str], is_journal: bool) -> pd.Categorical:
    """Return the category label of each row.

    Args:
        cells: The strings of the field `category` and, if the table has both, of `categories`, which follow it.
        column_names: The source's column name for each field.
        is_journal: Whether the table is a journal, whose values are already labels.
    """
    if is_journal:
        return parse_labels(cells["category"])
    labels = _parse_column(cells["category"], column_names["category"])
    if "categories" not in cells:
        return labels
    other_labels = _parse_column(cells["categories"], "categories")
    pairs = (pc.fill_null(pa.array(column).cast(pa.string()), "") for column in (labels, other_labels))
    joined = pc.binary_join_element_wise(*pairs, "\t").dictionary_encode()
    merged_labels = [
        format_category_label(name for label in pair.split("\t") for name in parse_category_label(label))
        for pair in joined.dictionary.to_pylist()
    ]
    return parse_labels(pd.Series(merged_labels, dtype=object)).take(joined.indices.to_numpy())


def _parse_column(column: pd.Series, column_name: str) -> pd.Categorical:
    texts = parse_labels(column)
    is_plural = bool(_LIST_COLUMN_PATTERN.search(normalize_column_name(column_name)))
    splits_commas = is_plural or _has_reordered_names(texts.categories)
    labels = [format_category_label(_split_text(text, splits_commas)) for text in texts.categories]
    return parse_labels(pd.Series(labels, dtype=object)).take(texts.codes, allow_fill=True)


def _has_reordered_names(texts: Iterable[str]) -> bool:
    """Return whether two names each start one comma-separated text and continue another, as only list items do."""
    lists = [names for text in texts if "," in text and text[0] not in "[{" and len(names := _split_commas(text)) > 1]
    return len({names[0] for names in lists} & {name for names in lists for name in names[1:]}) > 1


def _split_commas(text: str) -> list[str]:
    return [name.strip() for name in _COMMA_SEPARATED_NAME_PATTERN.findall(text)]


def _split_text(text: str, splits_commas: bool) -> list[str]:
    """Return the names in a list literal, or in a text that semicolons, vertical bars or commas separate."""
    if (names := _parse_list_literal(text)) is not None:
        return names
    is_bracketed = text[0] + text[-1] == "[]" and text.count("[") == 1 and (splits_commas or "," in text)
    if is_bracketed or text[0] + text[-1] == "{}":  # unquoted lists, as Spark and PostgreSQL write them
        with suppress(csv.Error):
            return next(csv.reader([text[1:-1]], skipinitialspace=True, escapechar="\\"), [])
    names = _SEPARATED_NAME_PATTERN.findall(text)
    return _split_commas(text) if splits_commas and len(names) == 1 else names


def _parse_list_literal(text: str) -> list[str] | None:
    """Return the names in a list or an object as JSON, Python, NumPy or GETNext writes it; None for other text."""
    if not text.startswith(("[", "{", "('", '("')):
        return None
    if text.startswith("[{'url': "):
        return [match[2] for match in _GETNEXT_NAME_PATTERN.finditer(text)]
    with suppress(ValueError, RecursionError):
        return _extract_names(json.loads(text))
    # NumPy prints no commas, and Python would concatenate the adjacent strings.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", text))
        return None if isinstance(value, set) else _extract_names(value)  # a set would lose the order
    return None


def _extract_names(value: object) -> list[str]:
    """Return the names in a list, or in an object with the keys `name`, `title`, or `primary` and `alternate`."""
    if isinstance(value, Mapping):
        for key in ("name", "title", "label"):
            if value.get(key):
                return _extract_names(value[key])
        keys = [key for key in ("primary", "main", "alternate") if not isinstance(value.get(key), bool | None)]
        return _extract_names([value[key] for key in keys] or value.get("id"))
    if isinstance(value, list | tuple | set | np.ndarray):
        items = sorted(value, key=str) if isinstance(value, set) else value
        items = sorted(items, key=lambda item: not (isinstance(item, Mapping) and item.get("primary") is True))
        return [name for item in items for name in _extract_names(item)]
    return [name] if (name := convert_to_string(value)) else []
