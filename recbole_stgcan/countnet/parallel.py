"""Extracts the features of one small batch on several cores, such as the batch of a server's concurrent requests."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import numpy as np

from recbole_stgcan.candidates.extraction import FeatureBatch, apply_log_transform, extract_countnet_counts
from recbole_stgcan.features.query import QueryArrays
from recbole_stgcan.index.interaction_index import IndexView

MIN_QUERIES_PER_THREAD = 2  # waking a thread costs about half as much as one query
MAX_THREAD_COUNT = 4  # more threads would only contend for the GIL
_PER_QUERY_FIELDS = ("last_row", "has_time", "time_s", "week_s", "events_as_of_s", "catalog_as_of_s")


def extract_log_features(
    view: IndexView, queries: QueryArrays, max_history_length: int, thread_count: int = 1
) -> FeatureBatch:
    """Return the log-scaled result of `extract_countnet_counts`, which does not depend on `thread_count`."""

    def extract_part(part: QueryArrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        counts = extract_countnet_counts(view, part, max_history_length)
        return counts.venues, apply_log_transform(counts.features), apply_log_transform(counts.query_features)

    query_count = len(queries.last_row)
    part_count = min(thread_count, MAX_THREAD_COUNT, query_count // MIN_QUERIES_PER_THREAD)
    if part_count < 2:
        return FeatureBatch(*extract_part(queries))
    first_part, *other_parts = (
        queries._replace(**{name: getattr(queries, name)[start:stop] for name in _PER_QUERY_FIELDS})
        for start, stop in pairwise(query_count * index // part_count for index in range(part_count + 1))
    )
    other_results = _get_executor(os.getpid()).map(extract_part, other_parts)
    return FeatureBatch(*map(np.concatenate, zip(extract_part(first_part), *other_results, strict=True)))


@cache
def _get_executor(_process_id: int) -> ThreadPoolExecutor:
    """Return the thread pool of a process. A forked child needs its own, because it inherits no threads."""
    return ThreadPoolExecutor(MAX_THREAD_COUNT - 1, "features")
