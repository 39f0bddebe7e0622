"""Builds the pipeline's filters from a request. No error or notice reveals an ineligible venue."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from recbole_stgcan.data.queries import REQUEST_VENUE, QueryBatch
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.errors import UserError, format_suggestion
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.ranking.filters import Filters
from recbole_stgcan.ranking.pipeline import Pipeline
from recbole_stgcan.serving.id_parsing import parse_ids
from recbole_stgcan.serving.request import RankingOptions, RecommendationRequest

_category_examples = WeakKeyDictionary[VenueTable, dict[str, int]]()  # spares requests a scan of the catalog


def build_filters(
    pipeline: Pipeline, queries: QueryBatch, request: RecommendationRequest, allow_policy_overrides: bool
) -> tuple[Filters, list[str]]:
    """Resolve the ids and category names of a request.

    Args:
        pipeline: The pipeline on the current data.
        queries: The request's queries.
        request: The request's options.
        allow_policy_overrides: Whether ineligible candidates are ranked. Otherwise they are treated as unknown ids.

    Returns:
        The filters, and the candidate ids that are unknown.

    Raises:
        UserError: If a category is unknown, or no candidate is known.
    """
    ids = pipeline.eligibility.snapshot.venue_table.ids
    candidates = None
    unknown_ids = []
    if request.candidates is not None:
        candidate_ids = parse_ids("candidates", request.candidates, ids)
        candidates = ids.get_indices(candidate_ids)
        if not allow_policy_overrides:
            candidates *= _compute_visibility(pipeline, queries, candidates)
        unknown_ids = [venue for venue, index in zip(candidate_ids, candidates, strict=True) if not index]
        candidates = candidates[candidates > 0]
        if unknown_ids and not len(candidates):
            raise UserError(f"None of the candidates, such as {unknown_ids[0]}, is a known venue. Check the ids.")
    filters = replace(
        build_venue_filters(pipeline.eligibility, pipeline.get_catalog_times(queries), request),
        new_only=request.new_only or request.within_days is not None,
        elsewhere=request.elsewhere,
        candidates=candidates,
        overrides_policy=allow_policy_overrides and candidates is not None,
        origin=None if request.latitude is None else ids.get_index(REQUEST_VENUE),
    )
    return filters, unknown_ids


def build_venue_filters(eligibility: Eligibility, as_of_s: np.ndarray, options: RankingOptions) -> Filters:
    """Return the filters that do not depend on a user.

    Args:
        eligibility: The eligibility on the current data.
        as_of_s: [Q] the times as of which the queries read it.
        options: The request's options.

    Raises:
        UserError: If a category is unknown.
    """
    ids = eligibility.snapshot.venue_table.ids
    categories = None
    if options.category is not None:
        categories = _parse_categories(eligibility, as_of_s, "category", options.category)
    excluded_categories = frozenset[str]()
    if options.exclude_category is not None and parse_ids("exclude_category", options.exclude_category, ()):
        excluded_categories = _parse_categories(eligibility, as_of_s, "exclude_category", options.exclude_category)
    return Filters(
        radius_km=options.radius_km,
        categories=categories,
        excluded=None if options.exclude is None else ids.get_indices(parse_ids("exclude", options.exclude, ids)),
        excluded_categories=excluded_categories,
        max_per_category=options.max_per_category,
    )


def _compute_visibility(pipeline: Pipeline, queries: QueryBatch, venues: np.ndarray) -> np.ndarray:
    """Return whether each venue would be eligible for at least one query if it were not closed."""
    eligibility = pipeline.eligibility
    is_visible = np.zeros(len(venues), bool)
    for last_row, as_of_s in zip(queries.last_row, pipeline.get_catalog_times(queries), strict=True):
        if not len(hidden := venues[~is_visible]):
            break
        is_visited = eligibility.snapshot.checkins.has_visited(last_row, hidden)
        is_visible[~is_visible] = is_visited | eligibility.is_globally_eligible(hidden, as_of_s)
    return is_visible


def _parse_categories(eligibility: Eligibility, as_of_s: np.ndarray, option: str, value: Any) -> frozenset[str]:
    """Validate category names. A suggestion names only the categories of venues that are eligible for everyone."""
    venue_table = eligibility.snapshot.venue_table
    for venue_by_name in _list_category_examples(venue_table):
        is_single_name = isinstance(value, str) and _has_example(venue_table, venue_by_name, value)  # may have a comma
        names = [value] if is_single_name else parse_ids(option, value, ())
        unknown_names = [name for name in names or [""] if not _has_example(venue_table, venue_by_name, name)]
        if not unknown_names:
            return frozenset(names)
    if not venue_by_name:
        raise UserError(f"The data has no categories. Leave out --{option}.")
    is_globally_eligible = eligibility.is_globally_eligible(slice(None), as_of_s.min(), as_of_s.max())
    hint = format_suggestion(unknown_names[0], venue_table.list_category_names(is_globally_eligible))
    raise UserError(f"No venue has the category {unknown_names[0]}.{hint}")


def _list_category_examples(venue_table: VenueTable) -> Iterator[dict[str, int]]:
    """Yield a venue for each case-folded category name: first from the last scan, if any, and then from a new one."""
    if venue_table in _category_examples:
        yield _category_examples[venue_table]
    groups, group_indices = venue_table.group_by_categories(slice(None))
    venues = np.zeros(len(groups), int)
    venues[group_indices] = np.arange(len(group_indices))
    examples = {name.casefold(): venue for names, venue in zip(groups, venues.tolist(), strict=True) for name in names}
    _category_examples[venue_table] = examples
    yield examples


def _has_example(venue_table: VenueTable, venue_by_name: dict[str, int], name: str) -> bool:
    """Return whether the example venue of the category `name` exists and still has that category."""
    return name.casefold() in map(str.casefold, venue_table.get_category_names(venue_by_name.get(name.casefold(), 0)))
