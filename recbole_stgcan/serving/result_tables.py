"""Converts recommendation results to the DataFrames of the Python API."""

import logging
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.internals import create_dataframe_from_blocks

from recbole_stgcan.serving.results import RecommendationResult

logger = logging.getLogger(__name__)

MAX_LOGGED_IDS = 20
STRING_DTYPE = pd.StringDtype("pyarrow", np.nan)


def build_tables(results: Iterable[RecommendationResult]) -> Iterator[pd.DataFrame]:
    """Yield a table for each of a request's `results` that served a user, and log skipped users and candidates."""
    skipped_users: dict[str, str] = {}
    for chunk_index, result in enumerate(results):
        skipped_users |= result.skipped_users
        if result.unknown_candidates and chunk_index == 0:
            logger.warning("Skipped unknown candidates: %s.", _format_ids(result.unknown_candidates))
        if result.columns:
            table = build_table(result.columns)
            table.attrs = {"skipped_visits": result.skipped_visit_count, "left_out": list(skipped_users)}
            yield table
    if skipped_users:
        first_reason = next(iter(skipped_users.values()))
        logger.warning("Skipped %d user(s): %s. %s", len(skipped_users), _format_ids(skipped_users), first_reason)


def build_table(columns: dict[str, Any]) -> pd.DataFrame:
    """Return the same table as `pd.DataFrame(columns, copy=False)`, whose type inference takes twice as long.

    Args:
        columns: Numeric arrays, or object arrays of strings and None. A list is left to pandas.
    """
    if any(isinstance(column, list) for column in columns.values()):
        return pd.DataFrame(columns, copy=False)
    names, placements = _get_column_layout(tuple(columns))
    blocks = list(zip(map(_convert_to_block, columns.values()), placements, strict=True))
    # A view, since the name of an index is mutable.
    return create_dataframe_from_blocks(blocks, pd.RangeIndex.from_range(range(len(columns["rank"]))), names.view())


def concatenate_results(chunks: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Return a request's `chunks` as one table, with the `attrs` of the last one, which are cumulative."""
    tables = list(chunks)
    if len(tables) == 1:
        return tables[0]
    table = pd.concat(tables, ignore_index=True)
    table.attrs = tables[-1].attrs
    return table


@cache
def _get_column_layout(names: tuple[str, ...]) -> tuple[pd.Index, list[np.ndarray]]:
    return pd.Index(names), list(np.arange(len(names))[:, None])


def _convert_to_block(column: np.ndarray) -> Any:
    if column.dtype != object or all(value is None for value in column):
        return column[None]
    return pd.arrays.ArrowStringArray(pa.array(column, pa.large_string()), dtype=STRING_DTYPE)


def _format_ids(ids: Collection[str]) -> str:
    return ", ".join(islice(ids, MAX_LOGGED_IDS)) + (", ..." if len(ids) > MAX_LOGGED_IDS else "")
