"""The cache logic of a dataset directory: reuse it if it is up to date, and rebuild it otherwise."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from recbole_stgcan.errors import UserError, format_suggestion
from recbole_stgcan.files import hash_json, write_json

from . import catalog
from .archives import is_source_present
from .database import DatabaseSource, find_database
from .directory import is_being_replaced, lock_directory, replace_directory
from .inputs import Records, Source, normalize_sources, resolve_sources
from .manifest import MANIFEST_FILE, format_manifest, read_manifest
from .options import QUERY_OPTIONS, PrepareOptions
from .provenance import Provenance
from .urls import REDACTED, is_database_url, redact_password

logger = logging.getLogger(__name__)


class _DatasetRequest(NamedTuple):
    """The caller's arguments. `provenance` is None if they include no source.

    `restored_provenances` caches the result of `_restore_provenance`, so that a stored query runs only once.
    """

    directory: Path
    provenance: Provenance | None
    venue_sources: list[Source]
    options: PrepareOptions
    properties: dict[str, Any]
    restored_provenances: dict[str, Provenance | None]


@contextmanager
def open_prepared_dataset(
    name: str,
    data_path: Path,
    source: Records | None,
    options: PrepareOptions,
    venue_source: Records | None,
    keep_lock: bool = True,
) -> Iterator[Path]:
    """Build a dataset directory, unless it is up to date.

    With a `source`, the arguments alone determine the result. Without one, the source and the options in the manifest
    are the defaults.

    Args:
        name: The name of the dataset.
        data_path: The parent of the dataset directory.
        source: The visits, if given.
        options: The read and cleaning options that the user set.
        venue_source: The venue tables, if given.
        keep_lock: Whether to prevent other processes from rebuilding the directory until the context exits.

    Yields:
        The dataset directory.

    Raises:
        UserError: If `name` or a source is invalid, or the directory must be rebuilt and cannot be.
    """
    if not re.fullmatch(r"\w[\w.+ -]{0,99}", name):
        raise UserError(
            f"{redact_password(name)!r} cannot name a dataset: expected 1 to 100 letters, digits, spaces or "
            "characters in '_.+-'. To read a file, pass --dataset=mine --source=PATH."
        )
    directory = data_path / name
    sources = normalize_sources(source)
    venue_sources = normalize_sources(venue_source)
    properties = catalog.load_dataset_properties(name)
    for path in (*sources, *venue_sources):
        if isinstance(path, Path) and not is_source_present(path):
            raise UserError(f"There is no file or directory {path}. Check the value of --source or --places.")
    provenance = None
    if sources:
        is_on_disk = all(isinstance(path, Path) for path in sources)
        provenance = Provenance(
            "file" if is_on_disk else "database" if find_database(sources) else "frame",
            properties,
            *resolve_sources(sources, venue_sources or None, options),
        )
    request = _DatasetRequest(directory, provenance, venue_sources, options, properties, {})
    with ExitStack() as stack:
        try:
            real_directory = directory.resolve()  # a symbolic link is rebuilt at its target
            if _may_need_rebuild(request) or ((keep_lock or provenance) and os.access(real_directory.parent, os.W_OK)):
                stack.enter_context(lock_directory(real_directory))
                if plan := _plan_rebuild(request):
                    _rebuild_dataset(name, real_directory, *plan)
                elif provenance and (manifest := read_manifest(directory))["origin"] != provenance.manifest_entry:
                    # The content is unchanged but its path or signature is new, so later calls must check that one.
                    write_json(directory / MANIFEST_FILE, manifest | {"origin": provenance.manifest_entry})
        except OSError as error:
            raise UserError(
                f"Cannot write {directory}: {error.strerror or error}. Pass another --data_path."
            ) from error
        yield directory


def _may_need_rebuild(request: _DatasetRequest) -> bool:
    """Check without the lock and without writing, so that an up-to-date dataset can be on a read-only file system."""
    try:
        return is_being_replaced(request.directory.resolve()) or _plan_rebuild(request) is not None
    except UserError:  # the directory looks invalid if another process started to replace it during the check
        if is_being_replaced(request.directory.resolve()):
            return True
        raise


def _rebuild_dataset(name: str, directory: Path, provenance: Provenance, options: PrepareOptions) -> None:
    from .build import write_dataset  # pandas is slow to import, and a reused dataset does not need it
    from .tombstones import Tombstones

    logger.info("Preparing %s in %s.", name, directory)
    old_manifest = read_manifest(directory)
    with replace_directory(directory, old_manifest) as staging_directory:
        manifest = write_dataset(name, provenance, options, staging_directory, Tombstones.from_manifest(old_manifest))
    logger.info("%s", format_manifest(manifest))


def _plan_rebuild(request: _DatasetRequest) -> tuple[Provenance, PrepareOptions] | None:
    """Return the sources and the options to build from, or None if the directory is up to date."""
    directory = request.directory
    options = request.options
    manifest = read_manifest(directory)
    if not manifest and directory.exists() and (directory.is_file() or any(directory.iterdir())):
        _validate_unmanaged_directory(request)
        return None
    if not manifest:
        return request.provenance or _get_catalog_provenance(request), options
    stored_entry = manifest["origin"]
    if not request.provenance:
        stored_options = dict(manifest["given_options"])
        if request.venue_sources and not find_database(request.venue_sources):  # they replace the stored venue tables
            stored_options.pop("places_query", None)
        columns = stored_options.get("column", {}) | (options.column or {})
        options = PrepareOptions.model_construct(
            **stored_options | options.get_explicit_values() | {"column": columns or None}
        )
    cache_key = hash_json([stored_entry, options.query, options.places_query])
    if not request.provenance and cache_key not in request.restored_provenances:
        request.restored_provenances[cache_key] = _restore_provenance(stored_entry, request, options)
    provenance = request.provenance or request.restored_provenances[cache_key]
    has_same_options = (
        catalog.resolve_options(options, manifest["kind"], directory.name).get_stored_values() == manifest["options"]
    )
    has_all_files = all((directory / name).is_file() for name in {*manifest["files"], f"{directory.name}.inter"})
    if provenance is None:
        if has_same_options and has_all_files and not request.venue_sources:
            return None
        cause = "was prepared with other options" if has_all_files else "is missing a file"
        labels = ", ".join(stored_entry.get("sources", []) + stored_entry.get("places", [])) or "a DataFrame"
        raise UserError(
            f"{directory} {cause}, and its source ({labels}) is unavailable. Pass --source=PATH to rebuild it."
        )
    # File signatures avoid hashing a stored source. An explicit source is always hashed.
    has_same_signatures = (
        not (request.provenance or provenance.has_database)
        and provenance.kind == "file"
        and provenance.manifest_entry == stored_entry
    )
    has_same_source = has_same_signatures or provenance.matches_hash(manifest["source"])
    return None if has_same_source and has_same_options and has_all_files else (provenance, options)


def _validate_unmanaged_directory(request: _DatasetRequest) -> None:
    """Raise `UserError` unless a directory without a manifest is a dataset that `request` uses unmodified."""
    directory = request.directory
    if not (directory / f"{directory.name}.inter").is_file():
        raise UserError(
            f"{directory} exists but is not a dataset (it has no {directory.name}.inter), and is never replaced. "
            "Move it, or pass another --dataset name or --data_path."
        )
    if request.provenance or request.venue_sources or request.options.get_explicit_values():
        raise UserError(
            f"{directory} has no {MANIFEST_FILE}, so it is used unmodified and never replaced. "
            "Omit --source, --places and the cleaning options, or pass another --dataset name."
        )


def _get_catalog_provenance(request: _DatasetRequest) -> Provenance:
    """Return the provenance of a named dataset, which is downloaded or simulated."""
    if "download" in request.properties or "simulate" in request.properties:
        sources = resolve_sources(None, request.venue_sources or None, request.options)
        return Provenance("download" if "download" in request.properties else "simulate", request.properties, *sources)
    directory = request.directory
    catalog_names = catalog.list_dataset_names()
    local_names = [path.parent.name for path in directory.parent.glob("[!.]*/*.inter")]
    raise UserError(
        f"There is no dataset {directory.name} in {directory.parent}."
        f"{format_suggestion(directory.name, catalog_names + local_names)} "
        f"Choose one of {', '.join(catalog_names)}, or pass a file with --source=PATH."
    )


def _restore_provenance(
    stored_entry: dict[str, Any], request: _DatasetRequest, options: PrepareOptions
) -> Provenance | None:
    """Return the provenance in a manifest's `origin`, or None if its source is no longer available."""
    kind = stored_entry["kind"]
    sources = [_restore_source(location) for location in stored_entry.get("sources", ())]
    venue_sources = [] if request.venue_sources else list(map(_restore_source, stored_entry.get("places", ())))
    paths = [source for source in sources + venue_sources if isinstance(source, Path)]
    # The properties of a named dataset have the key `download` or `simulate`.
    if not (kind in ("file", "database") or kind in request.properties) or not all(map(is_source_present, paths)):
        return None
    provenance = Provenance(
        kind,
        request.properties,
        *resolve_sources(sources or None, request.venue_sources or venue_sources or None, options),
    )
    if not provenance.has_database:
        return provenance
    if any(REDACTED in (getattr(options, name) or "") for name in QUERY_OPTIONS):
        cause = "Its stored query has a redacted password."
    else:
        try:
            provenance.sha256  # noqa: B018  # runs the queries
            return provenance
        except UserError as error:
            if request.venue_sources or request.options.query or request.options.places_query:
                raise
            cause = str(error)
    hint = " Passwords are not stored: set PGPASSWORD, or pass --source and --query." if "password" in cause else ""
    logger.warning("%s was not checked for changes in its database. %s%s", request.directory, cause, hint)
    return None


def _restore_source(location: str) -> Source:
    return DatabaseSource.from_url(location) if is_database_url(location) else Path(location)
