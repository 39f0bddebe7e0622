"""Declarative descriptions of the file names and columns of public datasets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class LayoutFile(NamedTuple):
    """The specification of one file of a layout.

    Attributes:
        content_type: The content of the file: visits, venues, the visits of one split, or nothing that is read.
        suffix_pattern: A regular expression for the end of the file name, without `.gz`.
        header: The column names, if the file has no header line.
        is_required: Whether the layout matches only if this file is present.
    """

    content_type: Literal["visits", "venues", "train", "valid", "test", "nothing"]
    suffix_pattern: str
    header: tuple[str, ...] = ()
    is_required: bool = True

    def match_stem(self, file_name: str) -> str | None:
        """Return the case-folded part of `file_name` before the suffix, or None if the suffix does not match."""
        match = re.search(rf"{self.suffix_pattern}(?:\.gz)?$", file_name, re.IGNORECASE)
        return file_name[: match.start()].casefold() if match else None


@dataclass(frozen=True)
class Layout:
    """The format of a public dataset, which is detected by `files`, by `signature` or by the length of `header`.

    Attributes:
        name: The name of the layout in messages.
        files: The files that the dataset consists of.
        signature: Column names that together identify the layout.
        header: The column names of a file without a header line.
        columns: The column of each field, in the form of `--column`.
        default_clock: The default `--clock` if published copies differ. The distribution of hours may override it.
        allows_missing_positions: Whether rows without coordinates are exempt from `--max_dropped_share`.
        note: A caveat that is attached to every result on the dataset.
    """

    name: str
    files: tuple[LayoutFile, ...] = ()
    signature: tuple[str, ...] = ()
    header: tuple[str, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    default_clock: Literal["utc", "local"] | None = None
    allows_missing_positions: bool = False
    note: str = ""


_PROTOCOL_CAVEAT = "so the rows are read as one log, and its metrics are not comparable with published ones."

FILE_NAME_LAYOUTS = (
    Layout(
        "RecBole",
        (
            LayoutFile("visits", r"\.inter"),
            LayoutFile("venues", r"\.item", is_required=False),
            LayoutFile("venues", r"\.gps", is_required=False),
            LayoutFile("venues", r"\.place", is_required=False),
        ),
    ),
    Layout(
        "TIST2015",
        (
            LayoutFile("visits", r"_checkins\.txt", ("user", "venue", "UTC time", "UTC offset")),
            LayoutFile("venues", r"_pois\.txt", ("venue", "latitude", "longitude", "category", "country")),
        ),
    ),
    Layout(
        "Liu et al. 2017",
        (
            LayoutFile("visits", r"_checkins\.txt", ("user", "venue", "time")),
            LayoutFile("venues", r"_poi_coos\.txt", ("venue", "latitude", "longitude")),
        ),
        note=f"Its train, tune and test files contain visit counts without times, {_PROTOCOL_CAVEAT}",
    ),
    Layout(
        "LibCity",
        (LayoutFile("visits", r"\.dyna"), LayoutFile("venues", r"\.geo")),
        columns={"user": "entity_id", "venue": "location", "place": "geo_id", "point": "coordinates"},
        default_clock="utc",  # LibCity appends Z both to Foursquare's local times and to Gowalla's UTC times
    ),
    Layout(
        "STHGCN",
        (LayoutFile("visits", r"^sample\.csv"), LayoutFile("nothing", r"^train_sample\.csv")),
        note=f"Its held-out files contain only targets, {_PROTOCOL_CAVEAT}",
    ),
    Layout(
        "GETNext",
        (
            LayoutFile("train", r"(?:^|[_.-])train(?:_sample)?\.[a-z]+"),
            LayoutFile("valid", r"(?:^|[_.-])val(?:id|idation|idate)?(?:_sample(?:_with_traj)?)?\.[a-z]+"),
            LayoutFile("test", r"(?:^|[_.-])test(?:_sample(?:_with_traj)?)?\.[a-z]+"),
            LayoutFile("nothing", r"^graph_A\.csv", is_required=False),
            LayoutFile("nothing", r"^graph_X\.csv", is_required=False),
        ),
    ),
)
SIGNATURE_LAYOUTS = (
    Layout(
        "Massive-STEPS",
        signature=("trail_id", "venue_city_latitude"),
        columns={"split": "", "trajectory": "trail_id", "name": "name"},
        default_clock="utc",
        allows_missing_positions=True,
        note=f"Its split is random by trail and so is not chronological. It is ignored, {_PROTOCOL_CAVEAT}",
    ),
)
HEADERLESS_LAYOUTS = (
    Layout(
        "TSMC2014",
        header=("user", "venue", "category id", "category", "latitude", "longitude", "UTC offset", "UTC time"),
    ),
    Layout("SNAP", header=("user", "UTC time", "latitude", "longitude", "venue")),
)
# These files must not be concatenated, because the same id denotes a different user or venue in each.
STANDALONE_FILE_PATTERN = re.compile(r"^dataset_TSMC2014_", re.IGNORECASE)
