"""The conversion pipeline, from sources to a dataset's tables and manifest, on disk or in memory."""

import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from recbole_stgcan.files import hash_file, write_json
from recbole_stgcan.progress import show_status

from .atomic import AtomicFiles
from .catalog import get_dataset_kind, resolve_options
from .clean import clean_rows
from .inputs import Source, format_source_name
from .manifest import FORMAT_VERSION, MANIFEST_FILE, Manifest, format_duplicates_note
from .options import PrepareOptions
from .provenance import Provenance
from .selection import format_selection_note, select_rows
from .simulate import simulate_city
from .source_rows import SourceRows, read_source_rows
from .tombstones import Tombstones
from .writer import build_atomic_tables, write_atomic_file

logger = logging.getLogger(__name__)


def write_dataset(
    name: str, provenance: Provenance, options: PrepareOptions, output_directory: Path, tombstones: Tombstones
) -> Manifest:
    """Convert a dataset's sources, and write its atomic files and its manifest.

    Args:
        name: The name of the dataset.
        provenance: The sources. A named dataset without any is downloaded or simulated.
        options: The read and cleaning options that the user set.
        output_directory: An empty directory in the data path.
        tombstones: The deletions to apply.

    Returns:
        The manifest.

    Raises:
        UserError: If a source cannot be downloaded or read, or no visit remains.
    """
    sources = provenance.sources or [_fetch_named_source(name, provenance, output_directory.parent)]
    # Computed before reading, so that a source that changes during the read triggers a rebuild next time.
    source_entries = Manifest(origin=provenance.manifest_entry, source=provenance.sha256)
    read_options = options
    if provenance.is_published:  # its format is known, and must not be recorded as an option that the user set
        encoding = provenance.properties["download"].get("encoding")
        read_options = options.model_copy(update={"encoding": encoding, "clock": "utc"})
    source_rows = read_source_rows(
        sources, provenance.venue_sources, read_options, tombstones, provenance.archive_member
    )
    tables, manifest = _convert_rows(name, sources, source_rows, options, _format_substitute_note(name, provenance))
    manifest |= source_entries | Manifest(has_venue_table=bool(provenance.venue_sources), files={})
    for suffix, table in tables.items():
        path = output_directory / f"{name}.{suffix}"
        with show_status(f"writing {path.name}"):
            write_atomic_file(path, table)
            manifest["files"][path.name] = hash_file(path)
    for warning in filter(None, [source_rows.parsed.note, format_duplicates_note(manifest["repeats"])]):
        logger.warning("%s", warning)
    write_json(output_directory / MANIFEST_FILE, manifest)
    return manifest


def convert_in_memory(
    sources: Sequence[Source],
    venue_sources: Sequence[Source],
    options: PrepareOptions,
    tombstones: Tombstones | None = None,
) -> AtomicFiles:
    """Convert a visit log without writing files. Its `split` and `trajectory` columns are ignored.

    Args:
        sources: The sources of visits.
        venue_sources: The sources of venue tables.
        options: The read and cleaning options that the user set.
        tombstones: The deletions to apply.

    Returns:
        The tables and their manifest.

    Raises:
        UserError: If a source cannot be read, or no visit remains.
    """
    read_options = options.model_copy(update={"column": (options.column or {}) | {"split": "", "trajectory": ""}})
    source_rows = read_source_rows(sources, venue_sources, read_options, tombstones or Tombstones())
    tables, manifest = _convert_rows("", sources, source_rows, options)
    # The static knowledge graph is omitted: only RecBole's knowledge-aware models use it, and they require training.
    return AtomicFiles(dict(manifest), **{key: table for key, table in tables.items() if key not in ("kg", "link")})


@show_status("cleaning the visits")
def _convert_rows(
    name: str, sources: Sequence[Source], source_rows: SourceRows, options: PrepareOptions, note: str | None = None
) -> tuple[dict[str, pd.DataFrame], Manifest]:
    """Clean the rows, and return the atomic tables by suffix and their manifest. `name` is empty for an unnamed log."""
    parsed = source_rows.parsed
    kind = get_dataset_kind(name, parsed.rows.columns)
    resolved_options = resolve_options(options, kind, name)
    selected, selection_steps = select_rows(parsed, resolved_options)
    cleaned = clean_rows(selected, resolved_options, is_log=kind == "log")
    if selection_steps:  # the "readable" step of `clean_rows` counts only the selected rows
        cleaned.steps[1:2] = selection_steps
    is_simulated = any(isinstance(source, pd.DataFrame) and source.attrs.get("simulated") for source in sources)
    if is_simulated:
        note = f"{name or 'The log'} is simulated data: its metrics say nothing about real check-ins."
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        simulated=is_simulated,
        note=" ".join(filter(None, [note, parsed.note, format_selection_note(options)])) or None,
        given_options=options.get_stored_values(),
        options=resolved_options.get_stored_values(),
        kind=kind,
        steps=cleaned.steps,
        dropped_rows=dict(parsed.dropped_counts),
        repeats=cleaned.duplicate_count,
        has_attribute_conflicts=cleaned.has_attribute_conflicts,
        remarks=cleaned.notes,
        warnings=parsed.warnings,
        tombstones=source_rows.tombstones.to_json(),
        superseded_revisions=source_rows.superseded_revisions,
    )
    venues = cleaned.venues
    if "listed" in venues:
        venues = venues.assign(listed=venues["listed"].mask(venues["item_id"].isin(source_rows.unlisted_venues), 0))
    return build_atomic_tables(cleaned.visits, venues), manifest


def _fetch_named_source(name: str, provenance: Provenance, data_path: Path) -> Source:
    if provenance.kind == "simulate":
        return simulate_city(**provenance.properties["simulate"])
    from .download import download_dataset  # pooch and requests are slow to import

    return download_dataset(name, provenance.properties["download"], data_path / ".downloads")


def _format_substitute_note(name: str, provenance: Provenance) -> str | None:
    """Return a caveat if a dataset has the name of a published one but another source."""
    if "download" not in provenance.properties or provenance.is_published:
        return None
    labels = ", ".join(map(format_source_name, provenance.sources))
    return (
        f"This {name} was built from {labels}, which is not the published file "
        f"({provenance.properties['download']['file']}): its metrics may not be comparable with published ones."
    )
