"""A dataset's manifest.json, which records its source, options and cleaning steps, and the upgrade of old formats."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from recbole_stgcan.errors import UserError

from .catalog import DatasetKind, get_dataset_kind

FORMAT_VERSION = 4
MANIFEST_FILE = "manifest.json"
_REQUIRED_KEYS = {
    "simulated", "note", "source", "origin", "given_options", "options", "kind", "steps", "remarks", "files",
}  # fmt: skip


class Manifest(TypedDict, total=False):
    """The metadata of a dataset. It is empty for atomic files that this package did not write.

    A dataset that is converted in memory has no `origin`, `source`, `has_venue_table` or `files`.

    Attributes:
        format_version: The version of the directory format.
        simulated: Whether the visits are simulated.
        note: A caveat to show with every result, if any.
        given_options: The options that the user set explicitly.
        options: The options that were applied, including defaults.
        kind: The dataset kind, which selects the defaults.
        steps: The name of each cleaning step, and the numbers of visits, users and venues after it.
        dropped_rows: The number of unparsable source rows, by cause.
        repeats: The number of duplicate visits that were kept.
        has_attribute_conflicts: Whether the default training period resolved conflicting venue attributes.
        remarks: Notes on how the source was read.
        warnings: The warnings of the readers.
        tombstones: The serialized `Tombstones` of deleted users.
        superseded_revisions: The keys of the journal revisions that a venue table overrode.
        origin: The kind, the paths or database URLs (without passwords) and the file signatures of the source.
        source: The SHA-256 hash of the source's content.
        has_venue_table: Whether `--places` was given.
        files: The SHA-256 hash of each atomic file, by file name.
    """

    format_version: int
    simulated: bool
    note: str | None
    given_options: dict[str, Any]
    options: dict[str, Any]
    kind: DatasetKind
    steps: list[dict[str, Any]]
    dropped_rows: dict[str, int]
    repeats: int
    has_attribute_conflicts: bool
    remarks: list[str]
    warnings: list[str]
    tombstones: dict[str, Any]
    superseded_revisions: list[str]
    origin: dict[str, Any]
    source: str
    has_venue_table: bool
    files: dict[str, str]


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest in `directory`, upgraded to the current format. It is empty if the file does not exist.

    Raises:
        UserError: If the file is invalid, or has a newer format.
    """
    path = directory / MANIFEST_FILE
    if not path.is_file():
        return {}
    corruption_error = UserError(
        f"{path} is damaged, or was written by another program. Move {directory} and prepare the dataset again."
    )
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{directory} has format {manifest['format_version']}, newer than the supported {FORMAT_VERSION}. "
                "Upgrade recbole-stgcan, or prepare the dataset under another name."
            )
        _upgrade_manifest(manifest, directory)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise corruption_error from error
    if not _REQUIRED_KEYS.issubset(manifest):
        raise corruption_error
    return cast(Manifest, manifest)


def _upgrade_manifest(manifest: dict[str, Any], directory: Path) -> None:
    """Upgrade `manifest` in place, one format version at a time."""
    if manifest["format_version"] == 1:
        # Format 1 had other defaults. They become explicit options, so that the upgrade triggers no rebuild.
        options = manifest["options"] | {"merge_within_minutes": 0}
        inter_path = directory / f"{directory.name}.inter"
        columns = read_column_names(inter_path) if manifest.pop("has_split") and inter_path.is_file() else []
        manifest.update(
            format_version=2, kind=get_dataset_kind(directory.name, columns), options=options, given_options=options
        )
    if manifest["format_version"] == 2:  # it had one source and no venue table
        if "path" in (origin := manifest["origin"]):
            origin = {"kind": origin["kind"], "sources": [origin["path"]], "places": [], "stamps": origin["stamps"]}
        manifest.update(format_version=3, origin=origin)
    if manifest["format_version"] == 3:
        # Tombstones need a new version: a reader of format 3 would discard them in a rebuild, restoring deleted users.
        manifest.update(format_version=4, has_venue_table=bool(manifest["origin"].get("places")), tombstones={})


def read_column_names(path: Path) -> list[str]:
    """Return the column names in the header of the atomic file `path`, without their `:type` suffixes."""
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        return [field.strip().split(":")[0] for field in stream.readline().split("\t")]


def get_dropped_row_counts(manifest: Mapping[str, Any]) -> dict[str, int]:
    """Return the number of unparsable source rows, by cause. The manifest of an old dataset or run has only a total."""
    steps = manifest.get("steps")
    total = steps[0]["checkins"] - steps[1]["checkins"] if steps else 0
    return manifest.get("dropped_rows", {"unreadable": total} if total > 0 else {})


def format_duplicates_note(duplicate_count: int) -> str | None:
    """Return the warning that `duplicate_count` duplicate visits were kept, or None if it is 0."""
    if not duplicate_count:
        return None
    return (
        f"{duplicate_count:,} check-ins repeat a user, venue and second, and are kept. "
        "Such targets are trivial to predict; --keep_duplicates=false drops them."
    )


def format_manifest(manifest: Manifest) -> str:
    """Return the table of cleaning steps, followed by the notes on how the source was read."""
    from tabulate import tabulate  # slow to import, and a reused dataset does not need it

    rows = [[step[key] for key in ("step", "checkins", "users", "venues")] for step in manifest["steps"]]
    return "\n".join([tabulate(rows, ["rows", "check-ins", "users", "venues"], intfmt=","), *manifest["remarks"]])
