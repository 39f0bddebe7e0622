"""Selection of parsed rows by period and region: `--since`, `--until` and `--bbox`."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd

from recbole_stgcan.errors import UserError

from .atomic import COORDINATE_COLUMNS
from .options import PrepareOptions
from .rows import ParsedRows
from .timezones import convert_times_to_utc, find_timezones, get_utc_offsets

_DAY_S = 86_400  # exceeds every UTC offset


def select_rows(parsed: ParsedRows, options: PrepareOptions) -> tuple[ParsedRows, list[dict[str, Any]]]:
    """Keep the rows in the period and the bounding box of `options`, and drop the listed venues outside the box.

    Args:
        parsed: The valid rows of the sources. Their positions already include those from venue tables.
        options: The selection, and the time zone of rows without a UTC offset.

    Returns:
        The selected rows, and the manifest's steps: "readable" and one for each option, or none without a selection.

    Raises:
        UserError: If no row is selected.
    """
    rows = parsed.rows
    if not (criteria := list(_list_criteria(options))):
        return parsed, []
    steps = [_summarize_step("readable", rows)]
    for name, value in criteria:
        if name == "bbox":
            is_selected = _is_in_box(rows, options.bbox or [])
        else:
            is_earlier = _is_before(rows, datetime.fromisoformat(value), options.timezone)
            is_selected = is_earlier if name == "until" else ~is_earlier
        if not is_selected.any():
            raise UserError(f"--{name}={value} selects none of {len(rows):,} rows. {_describe_extent(rows, name)}")
        rows = rows[is_selected]
        steps.append(_summarize_step(f"{name} {value}", rows))
    venues = parsed.venue_metadata
    if options.bbox and venues is not None:
        venues = venues[_is_in_box(venues, options.bbox) | venues["latitude"].isna()]
    return replace(parsed, rows=rows, venue_metadata=venues), steps


def format_selection_note(options: PrepareOptions) -> str | None:
    """Return the caveat that a dataset is a subset of its source, or None if `options` has no selection."""
    flags = " ".join(f"--{name}={value}" for name, value in _list_criteria(options))
    return f"The rows were selected with {flags}." if flags else None


def _list_criteria(options: PrepareOptions) -> Iterator[tuple[str, str]]:
    """Yield the name and the command-line value of each selection option that is set."""
    bbox = ",".join(f"{degrees:.15g}" for degrees in options.bbox or ())
    for name, value in (("since", options.since), ("until", options.until), ("bbox", bbox)):
        if value:
            yield name, value


def _is_in_box(table: pd.DataFrame, bbox: list[float]) -> np.ndarray:
    """Return a mask of the positions in `bbox`, edges included. If west exceeds east, it crosses the antimeridian."""
    west, south, east, north = bbox
    latitude, longitude = (table[axis].to_numpy(float) for axis in COORDINATE_COLUMNS)
    is_in_range = (np.logical_and if west <= east else np.logical_or)(longitude >= west, longitude <= east)
    if west == -180 or east == 180:  # both values denote the antimeridian
        is_in_range |= np.abs(longitude) == 180
    return is_in_range & (latitude >= south) & (latitude <= north)


def _is_before(rows: pd.DataFrame, bound: datetime, timezone: str | None) -> np.ndarray:
    """Return a mask of the rows before `bound`. A naive bound is compared with each row's local time."""
    is_bound_local = bound.tzinfo is None
    bound_s = (bound.replace(tzinfo=UTC) if is_bound_local else bound).timestamp()
    time_s = rows["timestamp"].to_numpy(copy=True)
    # A row needs conversion only if it has the other clock, and is close enough for its UTC offset to matter.
    needs_conversion = (rows["is_local"].to_numpy() != is_bound_local) & (np.abs(time_s - bound_s) < _DAY_S)
    nearby_rows = rows[needs_conversion]
    nearby_s = time_s[needs_conversion]
    timezones = timezone or find_timezones(nearby_rows["latitude"], nearby_rows["longitude"])
    if is_bound_local:
        offsets = nearby_rows["utc_offset"].to_numpy()
        offsets = np.where(np.isnan(offsets), get_utc_offsets(nearby_s, timezones), offsets)
        time_s[needs_conversion] += 60 * offsets.astype(np.int64)
    else:
        time_s[needs_conversion] = convert_times_to_utc(nearby_s, timezones)[0]
    return time_s < bound_s


def _describe_extent(rows: pd.DataFrame, option_name: str) -> str:
    if option_name == "bbox":
        corners = rows[["longitude", "latitude"]].agg(["min", "max"]).to_numpy().ravel()
        return f"Their extent is {','.join(f'{degrees:g}' for degrees in corners)} (WEST,SOUTH,EAST,NORTH)."
    first_date, last_date = rows["timestamp"].agg(["min", "max"]).to_numpy().astype("M8[s]").astype("M8[D]")
    return f"Their dates range from {first_date} to {last_date}."


def _summarize_step(step: str, rows: pd.DataFrame) -> dict[str, Any]:
    user_count, venue_count = (int(rows[name].nunique()) for name in ("user_id", "item_id"))
    return {"step": step, "checkins": len(rows), "users": user_count, "venues": venue_count}
