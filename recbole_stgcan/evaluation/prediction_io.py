"""Exports queries as JSON Lines for an external method, and reads its predictions."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.config.split_options import format_split_options
from recbole_stgcan.data.interactions import InteractionTable, Split
from recbole_stgcan.data.units import format_local_times
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.errors import UserError
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet
from recbole_stgcan.evaluation.result import COVERAGE_K
from recbole_stgcan.files import write_atomically
from recbole_stgcan.ranking.pipeline import TargetRanks

type Record = dict[str, Any]

ERROR_KINDS = (
    "missing_queries",
    "repeated_queries",
    "unknown_queries",
    "repeated_venues",
    "unknown_venues",
    "not_offered",
)
ROWS_PER_CHUNK = 1 << 16


def compute_query_ids(evaluation_set: EvaluationSet, settings: Settings) -> list[str]:
    """Return an id for each query, hashed only from what it may read. Splits, protocols and time modes differ."""
    snapshot = evaluation_set.eligibility.snapshot
    last_visits = snapshot.checkins.take_rows(evaluation_set.queries.last_row)
    columns = snapshot.log.users.id_by_index[last_visits.user], snapshot.venue_table.ids.id_by_index[last_visits.venue]
    protocol = f"{settings.protocol}{format_split_options(settings.custom_split_options)}"
    key_counts = Counter[str]()
    query_ids = []
    for fields in zip(*columns, last_visits.time_s.tolist(), last_visits.position.tolist(), strict=True):
        key = "\n".join(map(str, fields))
        key_counts[key] += 1
        text = f"{protocol} {int(evaluation_set.split)} {settings.target_time} {key_counts[key]} {key}"
        query_ids.append(hashlib.sha256(text.encode()).hexdigest()[:16])
    return query_ids


def generate_query_records(evaluation_set: EvaluationSet, settings: Settings) -> Iterator[Record]:
    """Yield the lines of `queries.jsonl`."""
    snapshot = evaluation_set.eligibility.snapshot
    queries = evaluation_set.queries
    times = format_local_times(queries.time_s, queries.offset_min)
    for query_id, last_row, time in zip(
        compute_query_ids(evaluation_set, settings), queries.last_row, times, strict=True
    ):
        history = snapshot.checkins.take_rows(snapshot.checkins.get_history_slice(last_row))
        yield {
            "query": query_id,
            "user": snapshot.log.users.id_by_index[history.user[0]],
            **({"time": time} if settings.target_time else {}),
            "history": list(
                _generate_visits(snapshot.venue_table, history.take_rows(slice(-settings.MAX_ITEM_LIST_LENGTH, None)))
            ),
        }


def generate_venue_records(evaluation_set: EvaluationSet, settings: Settings) -> Iterator[Record]:
    """Yield the lines of `venues.jsonl`: the venues eligible for everyone at the first query, so no later data."""
    eligibility = evaluation_set.eligibility
    as_of_s = evaluation_set.queries.get_catalog_times(eligibility.snapshot.checkins, settings.target_time)
    is_eligible = eligibility.is_globally_eligible(slice(None), as_of_s.min()) & ~eligibility.is_blocked
    return _generate_records(eligibility.snapshot.venue_table.describe_venues(np.flatnonzero(is_eligible)))


def generate_training_records(evaluation_set: EvaluationSet) -> Iterator[Record]:
    """Yield the lines of `visits.jsonl`."""
    snapshot = evaluation_set.eligibility.snapshot
    rows = snapshot.checkins.select_split(Split.TRAIN)
    for start in range(0, len(rows), ROWS_PER_CHUNK):
        chunk = rows.take_rows(slice(start, start + ROWS_PER_CHUNK))
        for user, visit in zip(
            snapshot.log.users.id_by_index[chunk.user], _generate_visits(snapshot.venue_table, chunk), strict=True
        ):
            yield {"user": user, **visit}


def generate_prediction_records(
    evaluation_set: EvaluationSet, settings: Settings, top_venues: np.ndarray
) -> Iterator[Record]:
    """Yield the lines of `predictions.jsonl` for `top_venues` [Q, k], which are padded with 0."""
    venue_ids = evaluation_set.eligibility.snapshot.venue_table.ids.id_by_index
    for query_id, venues in zip(compute_query_ids(evaluation_set, settings), top_venues, strict=True):
        yield {"query": query_id, "venues": venue_ids[venues[venues > 0]].tolist()}


def write_json_lines(path: Path, records: Iterable[Record]) -> None:
    """Write `records` to `path` atomically."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as stream:
        stream.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read_prediction_ranks(
    path: Path, evaluation_set: EvaluationSet, settings: Settings
) -> tuple[TargetRanks, dict[str, int]]:
    """Rank the targets in an external method's lists.

    An unknown or repeated venue wastes its position. An ineligible venue is removed, as it is for every model.

    Args:
        path: The predictions file.
        evaluation_set: The exported queries.
        settings: The settings of the export.

    Returns:
        The ranks, and a count for each of `ERROR_KINDS`.

    Raises:
        UserError: If the file is missing or malformed, or contains none of the queries.
    """
    eligibility = evaluation_set.eligibility
    checkins = eligibility.snapshot.checkins
    last_row = evaluation_set.queries.last_row
    targets = evaluation_set.target_venues
    index_by_id = {query_id: index for index, query_id in enumerate(compute_query_ids(evaluation_set, settings))}
    as_of_s = evaluation_set.queries.get_catalog_times(checkins, settings.target_time)
    ranks = TargetRanks.create_misses(checkins.has_visited(last_row, targets), COVERAGE_K)
    error_counts = dict.fromkeys(ERROR_KINDS, 0)
    seen = set()
    for query_id, venue_ids in _read_predictions(path):
        if (index := index_by_id.get(query_id)) is None or index in seen:
            error_counts["unknown_queries" if index is None else "repeated_queries"] += 1
            continue
        seen.add(index)
        listed = eligibility.snapshot.venue_table.ids.get_indices(venue_ids)
        venues = np.where(pd.Index(listed).duplicated(), 0, listed)
        is_kept = (venues == 0) | eligibility.compute_mask(venues, last_row[index], as_of_s[index])
        error_counts["unknown_venues"] += int(np.sum(listed == 0))
        error_counts["repeated_venues"] += int(np.sum(listed != venues))
        error_counts["not_offered"] += int(np.sum(~is_kept))
        venues = venues[is_kept]
        ranks.top_venues[index, : len(venues)] = venues[:COVERAGE_K]
        for position in np.flatnonzero(venues == targets[index]):
            ranks.rank[index] = position + 1
            if ranks.novel_rank[index]:
                ranks.novel_rank[index] = position + 1 - checkins.has_visited(last_row[index], venues[:position]).sum()
    if not seen:
        raise UserError(
            f"No query in {path} is one of these queries. Pass the --dataset, --split, --protocol and --target_time "
            "of the export, and its split settings, such as --split_ratios."
        )
    return ranks, error_counts | {"missing_queries": len(evaluation_set) - len(seen)}


def _read_predictions(path: Path) -> Iterator[tuple[str, list[str]]]:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        for line_number, line in enumerate(stream, 1):
            try:
                if line.strip():
                    record = json.loads(line)
                    if not isinstance(venues := record["venues"] or [], list):
                        raise TypeError
                    yield str(record["query"]), [_convert_to_id(venue) for venue in venues]
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                schema = '{"query": ID, "venues": [best first]}'
                raise UserError(f"Line {line_number} of {path} is not UTF-8 JSON of the form {schema}.") from error


def _convert_to_id(value: object) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()


def _generate_visits(venues: VenueTable, rows: InteractionTable) -> Iterator[Record]:
    return _generate_records(
        {"time": format_local_times(rows.time_s, rows.offset_min), **venues.describe_venues(rows.venue)}
    )


def _generate_records(columns: dict[str, np.ndarray]) -> Iterator[Record]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return (dict(zip(columns, row, strict=True)) for row in rows)
