"""Cleaning of parsed rows into the visits and venues of a dataset. No result depends on the order of the rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from recbole_stgcan.errors import UserError

from .atomic import COORDINATE_COLUMNS, FLAG_COLUMNS, compute_temporal_cutoffs
from .options import ResolvedOptions
from .rows import ParsedRows
from .stays import find_stays
from .timezones import Timezones, convert_times_to_utc, find_timezones, get_utc_offsets
from .validation import describe_least_active_hours

_TIMESTAMP_BITS = 33  # enough for Unix seconds up to the year 2242


@dataclass
class CleaningResult:
    """The result of cleaning.

    Attributes:
        visits: The visits, with the columns of the .inter file.
        venues: `item_id`, `latitude` and `longitude`; `category` and the columns of .place if there are any.
        steps: The number of visits, users and venues after each step.
        notes: Notes on how the source was read and cleaned.
        duplicate_count: The number of duplicate rows that were kept.
        has_attribute_conflicts: Whether the default training period resolved conflicting venue attributes.
    """

    visits: pd.DataFrame
    venues: pd.DataFrame
    steps: list[dict[str, Any]]
    notes: list[str]
    duplicate_count: int
    has_attribute_conflicts: bool


def clean_rows(parsed: ParsedRows, options: ResolvedOptions, is_log: bool) -> CleaningResult:
    """Resolve each venue's attributes, drop duplicates, merge stays and apply the frequency filters.

    Args:
        parsed: The valid rows of the sources.
        options: The cleaning options.
        is_log: Whether the dataset's kind is "log". If so, only the training period of the temporal split resolves
            conflicting venue attributes.

    Returns:
        The visits, sorted by user and time, their venues, and a report of the steps.

    Raises:
        UserError: If a frequency filter removes every row.
    """
    steps = [
        {"step": "read", "checkins": parsed.rows_read, "users": None, "venues": None},
        _summarize_step("readable", parsed.rows),
    ]
    venues, position_conflict_count, category_conflict_count = _resolve_venue_attributes(parsed.rows)
    # These columns stay with the rows, to be resolved again once the rows, and so the split, are final.
    deferred_columns = list(venues) if is_log and (position_conflict_count or category_conflict_count) else []
    rows = convert_rows_to_utc(parsed.rows, venues, options.timezone)
    rows = _sort_visits(rows.assign(**{name: parsed.rows[name].array for name in deferred_columns}))
    if not options.keep_duplicates:
        rows = rows[~_find_duplicates(rows)]
        steps.append(_summarize_step("without exact repeats", rows))
    if options.merge_within_minutes > 0:
        rows = _merge_stays(rows, options.merge_within_minutes)
        steps.append(_summarize_step(f"stays merged within {options.merge_within_minutes:g} minutes", rows))
    duplicate_count = int(_find_duplicates(rows).sum()) if options.keep_duplicates else 0
    rows = _apply_frequency_filters(rows, options, steps)
    if deferred_columns:
        venues = _resolve_from_training_period(rows).combine_first(venues).sort_index()[deferred_columns]
    visits = fill_utc_offsets(rows.drop(columns=deferred_columns), venues, options.timezone)
    venues = venues.set_axis(rows["item_id"].cat.categories.rename("item_id"))[_count_by_code(rows["item_id"]) > 0]
    notes = list(parsed.notes)
    if position_conflict_count:
        notes.append(f"Venues with several positions, assigned their most frequent one: {position_conflict_count:,}.")
    notes.append(describe_least_active_hours(visits))
    return CleaningResult(
        visits, _add_venue_metadata(venues, parsed), steps, notes, duplicate_count, bool(deferred_columns)
    )


def find_earliest_attributes(rows: pd.DataFrame, venue_codes: pd.Series) -> pd.DataFrame:
    """Return each venue's position and category from the earliest row that has them, indexed by `venue_codes`."""
    attributes = rows.filter(["timestamp", *COORDINATE_COLUMNS, "category"])
    ordered = attributes.assign(venue=venue_codes).sort_values(list(attributes))
    return ordered.groupby("venue").first().drop(columns="timestamp")


def convert_rows_to_utc(rows: pd.DataFrame, venues: pd.DataFrame, timezone: str | None) -> pd.DataFrame:
    """Convert the local timestamps of `rows` to UTC.

    Args:
        rows: Parsed rows.
        venues: The position of each venue, indexed by venue code.
        timezone: The time zone of all rows, or None to use the zone at each venue's position.

    Returns:
        The rows without their venue attributes. Each converted row has its `utc_offset` set.
    """
    is_local = rows["is_local"].to_numpy()
    rows = rows.filter(["user_id", "item_id", "timestamp", "utc_offset", "split", "trajectory"])
    timestamps = rows["timestamp"].to_numpy(copy=True)
    offsets = rows["utc_offset"].to_numpy(copy=True)
    timezones = timezone or _find_row_timezones(rows, is_local, venues)
    timestamps[is_local], offsets[is_local] = convert_times_to_utc(timestamps[is_local], timezones)
    return rows.assign(timestamp=timestamps, utc_offset=offsets)


def fill_utc_offsets(rows: pd.DataFrame, venues: pd.DataFrame, timezone: str | None) -> pd.DataFrame:
    """Fill in each missing `utc_offset`. This is the last step, so that dropped venues need no time zone lookup.

    Args:
        rows: Rows with UTC timestamps.
        venues: The position of each venue, indexed by venue code.
        timezone: The time zone of all rows, or None to use the zone at each venue's position.

    Returns:
        The rows, with integer offsets in minutes and a new range index.
    """
    offsets = rows["utc_offset"].to_numpy(copy=True)
    is_missing = np.isnan(offsets)
    timezones = timezone or _find_row_timezones(rows, is_missing, venues)
    offsets[is_missing] = get_utc_offsets(rows["timestamp"].to_numpy()[is_missing], timezones)
    return rows.assign(utc_offset=offsets.astype(np.int64)).reset_index(drop=True)


def compute_tie_break_hashes(user_ids: np.ndarray, venue_ids: np.ndarray, time_s: np.ndarray) -> np.ndarray:
    """Return the uint64 hashes that order a user's visits within one second.

    Ordering them by venue id instead would create a pattern that a model could learn.
    """
    visits = pd.DataFrame({"user": user_ids, "venue": venue_ids, "time": time_s})
    return pd.util.hash_pandas_object(visits, index=False).to_numpy()


def _add_venue_metadata(venues: pd.DataFrame, parsed: ParsedRows) -> pd.DataFrame:
    """Add names, flags and unvisited venues to `venues`, indexed by id. A venue that was filtered out is not added."""
    rows = parsed.rows
    metadata = parsed.venue_metadata
    visited_count = len(venues)
    if "name" in rows:
        names = rows[["timestamp", "name", "item_id"]].dropna().sort_values(["timestamp", "name"])
        venues["name"] = names.drop_duplicates("item_id").astype(object).set_index("item_id")["name"]
    elif metadata is None:
        return venues.reset_index()
    if metadata is not None:
        visited_ids = rows["item_id"].cat.categories[_count_by_code(rows["item_id"]) > 0]
        is_new = ~metadata.index.isin(visited_ids) & metadata["latitude"].notna()
        metadata = metadata[metadata.index.isin(venues.index) | is_new].dropna(axis="columns", how="all")
        combined = pd.concat([venues.astype(object), metadata.assign(listed=True).astype(object)])
        venues = combined.groupby(level=0).last().astype(dict.fromkeys(COORDINATE_COLUMNS, float))
    if "public" in venues:
        venues = venues.assign(private=venues["public"].eq(False))
    flags = {flag: venues[flag].eq(True).astype(np.int8) if flag in venues else np.int8(0) for flag in FLAG_COLUMNS}
    venues = venues.assign(name=venues.get("name"), **flags).reset_index(names="item_id")
    has_metadata = (
        len(venues) > visited_count
        or venues.filter(["name", "opening_hours"]).notna().any(axis=None)
        or venues[["public", "private", "closed"]].any(axis=None)
    )
    return venues if has_metadata else venues.drop(columns=["name", *FLAG_COLUMNS])


def _resolve_venue_attributes(rows: pd.DataFrame) -> tuple[pd.DataFrame, int, int]:
    """Return the attributes by venue code, and the numbers of venues with conflicting positions and categories."""
    venues, position_conflict_count = _compute_mode_by_venue(rows, COORDINATE_COLUMNS)
    if "category" not in rows or rows["category"].isna().all():
        return venues, position_conflict_count, 0
    categories, category_conflict_count = _compute_mode_by_venue(rows, ["category"])
    return venues.assign(category=categories["category"]), position_conflict_count, category_conflict_count


def _resolve_from_training_period(rows: pd.DataFrame) -> pd.DataFrame:
    """Resolve venue attributes from the training rows of the temporal split, so that no later row changes a query."""
    training_rows = rows[rows["timestamp"] < compute_temporal_cutoffs(rows["timestamp"].to_numpy())[0]]
    earliest = find_earliest_attributes(rows, rows["item_id"].cat.codes)
    return _resolve_venue_attributes(training_rows)[0].combine_first(earliest) if len(training_rows) else earliest


def _compute_mode_by_venue(rows: pd.DataFrame, columns: list[str]) -> tuple[pd.DataFrame, int]:
    """Return the most frequent value of `columns` by venue code, and the number of venues with several values.

    A tie goes to the median of the tied values, which is a central position among scattered GPS fixes.
    """
    values = rows[columns].assign(venue=rows["item_id"].cat.codes).dropna()
    venue_codes = values["venue"].to_numpy()
    venue_count = len(rows["item_id"].cat.categories)
    # Grouping is slow and most venues have one value, so only venues that differ from a reference row are grouped.
    reference_rows = np.full(venue_count, -1)
    reference_rows[venue_codes] = np.arange(len(venue_codes))
    has_conflict = np.zeros(venue_count, bool)
    for name in columns:
        column = (values[name].cat.codes if values[name].dtype == "category" else values[name]).to_numpy()
        has_conflict[venue_codes[column != column[reference_rows[venue_codes]]]] = True
    counts = values[has_conflict[venue_codes]].groupby(["venue", *columns]).size().reset_index(name="count")
    modes = counts[counts["count"] == counts.groupby("venue")["count"].transform("max")]
    ties = modes.groupby("venue")["count"]
    median_modes = modes.loc[ties.cumcount() == (ties.transform("size") - 1) // 2, values.columns]
    resolved = pd.concat([values.iloc[reference_rows[(reference_rows >= 0) & ~has_conflict]], median_modes])
    return resolved.set_index("venue").reindex(range(venue_count)), int(has_conflict.sum())


def _find_row_timezones(rows: pd.DataFrame, mask: np.ndarray, venues: pd.DataFrame) -> Timezones:
    """Return the time zone of each row in `mask`, with one lookup for each venue."""
    inverse, venue_codes = pd.factorize(rows["item_id"].cat.codes.to_numpy()[mask])
    return find_timezones(*venues[COORDINATE_COLUMNS].to_numpy()[venue_codes].T).take(inverse)


def _sort_visits(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort `rows` by user, timestamp and tie-break hash."""
    keys = (rows["user_id"].cat.codes.to_numpy(np.int64) << _TIMESTAMP_BITS) + rows["timestamp"].to_numpy()
    order = np.argsort(keys)
    equals_next = np.diff(keys[order]) == 0
    is_tied = np.r_[equals_next, False] | np.r_[False, equals_next]
    ties = rows.iloc[order[is_tied]].reset_index(drop=True)
    hashes = compute_tie_break_hashes(*(ties[name].to_numpy() for name in ("user_id", "item_id", "timestamp")))
    # The remaining columns determine which of two duplicates comes first, and so which one is kept.
    ties = ties.assign(key=keys[order[is_tied]], hash=hashes).sort_values(["key", "hash", *rows.columns])
    order[is_tied] = order[is_tied][ties.index]
    return rows.take(order).reset_index(drop=True)


def _find_duplicates(sorted_rows: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows with the same user, venue and timestamp as the previous row."""
    columns = (sorted_rows["user_id"].cat.codes, sorted_rows["item_id"].cat.codes, sorted_rows["timestamp"])
    return np.r_[False, np.all([np.diff(column) == 0 for column in columns], axis=0)]


def _merge_stays(sorted_rows: pd.DataFrame, within_minutes: float) -> pd.DataFrame:
    """Keep the first row of each stay. `stay_seconds` lets a visit that is appended later be merged into it."""
    user_codes, venue_codes = (sorted_rows[name].cat.codes.to_numpy() for name in ("user_id", "item_id"))
    time_s = sorted_rows["timestamp"].to_numpy()
    start_rows, end_s = find_stays(user_codes, venue_codes, time_s, time_s, within_minutes)
    if len(start_rows) == len(sorted_rows):
        return sorted_rows
    return sorted_rows.take(start_rows).assign(stay_seconds=end_s - time_s[start_rows])


def _apply_frequency_filters(rows: pd.DataFrame, options: ResolvedOptions, steps: list[dict[str, Any]]) -> pd.DataFrame:
    """Drop rare venues and then rare users, repeatedly if `iterate_filter` is set, and append the steps to `steps`."""
    filters = [
        (entity, column, min_count)
        for entity, column, min_count in (
            ("venue", "item_id", options.min_venue_checkins),
            ("user", "user_id", options.min_user_checkins),
        )
        if min_count > 1
    ]
    for entity, column, min_count in filters:
        rows = _filter_by_frequency(rows, entity, column, min_count)
        steps.append(_summarize_step(f"{entity}s with at least {min_count}", rows))
    if options.iterate_filter and filters:
        previous_count = None
        while len(rows) != previous_count:
            previous_count = len(rows)
            for entity, column, min_count in filters:
                rows = _filter_by_frequency(rows, entity, column, min_count)
        steps.append(_summarize_step("filter repeated until nothing changes", rows))
    return rows


def _filter_by_frequency(rows: pd.DataFrame, entity: str, column: str, min_count: int) -> pd.DataFrame:
    counts = _count_by_code(rows[column])
    if counts.max() < min_count:
        raise UserError(
            f"The frequency filter removes every row: no {entity} has {min_count} check-ins (the maximum is "
            f"{counts.max()}). Lower --min_{entity}_checkins{' or --min_venue_checkins' if entity == 'user' else ''}."
        )
    return rows[counts[rows[column].cat.codes] >= min_count]


def _count_by_code(ids: pd.Series) -> np.ndarray:
    return np.bincount(ids.cat.codes, minlength=len(ids.cat.categories))


def _summarize_step(step: str, rows: pd.DataFrame) -> dict[str, Any]:
    user_count, venue_count = (int(np.count_nonzero(_count_by_code(rows[name]))) for name in ("user_id", "item_id"))
    return {"step": step, "checkins": len(rows), "users": user_count, "venues": venue_count}
