"""The provenance of a dataset: where its rows come from, and the hashes that detect a change in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from recbole_stgcan.files import hash_file, hash_json

from .archives import list_source_files, translate_read_errors
from .database import DatabaseSource, find_database
from .inputs import Source

if TYPE_CHECKING:
    from .frame_hash import HashVariant


@dataclass
class Provenance:
    """The inputs from which a dataset is built.

    Attributes:
        kind: How the visits are obtained.
        properties: The YAML properties of a named dataset; empty for any other dataset.
        sources: The sources of visits; empty if `kind` is "download" or "simulate".
        venue_sources: The sources of venue tables.
    """

    kind: Literal["file", "database", "frame", "download", "simulate"]
    properties: dict[str, Any]
    sources: Sequence[Source] = ()
    venue_sources: Sequence[Source] = ()

    @property
    def archive_member(self) -> str | None:
        """The name of the file to select from the published archive, if there is one."""
        return self.properties.get("download", {}).get("member")

    @property
    def has_database(self) -> bool:
        """Whether any source is a database, whose changes no file signature reveals."""
        return find_database([*self.sources, *self.venue_sources]) is not None

    @cached_property
    def manifest_entry(self) -> dict[str, Any]:
        """The manifest's `origin` entry. A later run skips hashing if its file sizes and times are unchanged."""
        all_sources = [*self.sources, *self.venue_sources]
        if not all_sources or not all(isinstance(source, Path | DatabaseSource) for source in all_sources):
            return {"kind": "frame" if all_sources else self.kind}
        file_signatures = {}
        for index, path in enumerate(all_sources):
            if not isinstance(path, Path):
                continue
            with translate_read_errors(path):
                for file in list_source_files(path, self.archive_member):
                    stat = file.path.stat()
                    file_signatures[f"{index or ''}{file.name}"] = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        locations = [str(source.absolute() if isinstance(source, Path) else source) for source in all_sources]
        return {
            "kind": self.kind,
            "sources": locations[: len(self.sources)],
            "places": locations[len(self.sources) :],
            "stamps": file_signatures,
        }

    @cached_property
    def sha256(self) -> str:
        """The content hash of all inputs. Manifests store it, so changing its definition rebuilds every dataset."""
        return _combine_hashes([self._visits_hash, *map(self._hash_source, self.venue_sources)])

    @property
    def is_published(self) -> bool:
        """Whether the visits come from the published file of a named dataset."""
        return self._visits_hash == self.properties.get("download", {}).get("sha256")

    def matches_hash(self, stored_hash: str) -> bool:
        """Return whether `stored_hash` is `sha256`, or a hash that the same DataFrames could have had in pandas 2."""
        all_sources = [*self.sources, *self.venue_sources]
        frames = [source for source in all_sources if not isinstance(source, Path | DatabaseSource)]
        if stored_hash == self.sha256 or not frames:
            return stored_hash == self.sha256
        from .frame_hash import list_hash_variants

        return any(
            stored_hash
            == _combine_hashes(
                [self._hash_visits(variant), *(self._hash_source(s, variant) for s in self.venue_sources)]
            )
            for variant in list_hash_variants(frames)
        )

    @cached_property
    def _visits_hash(self) -> str:
        return self._hash_visits(None)

    def _hash_visits(self, variant: HashVariant | None) -> str:
        if self.kind == "download":
            return self.properties["download"]["sha256"]
        if self.kind == "simulate":
            return hash_json(self.properties["simulate"])
        return _combine_hashes([self._hash_source(source, variant) for source in self.sources])

    def _hash_source(self, source: Source, variant: HashVariant | None = None) -> str:
        if isinstance(source, DatabaseSource):
            from .source import read_database  # imports pandas
            from .sql import hash_database

            is_venue_source = any(source is venue_source for venue_source in self.venue_sources)
            return hash_database(source, read_database(source, "places_query" if is_venue_source else "query"))
        if not isinstance(source, Path):
            from .frame_hash import hash_frame  # imports pandas, which reusing a dataset of files does not need

            return hash_frame(source, variant)
        with translate_read_errors(source):
            files = list_source_files(source, self.archive_member)
            partitions = [str(file.partitions) for file in files if file.partitions]
            return _combine_hashes([hash_file(file.path) for file in files] + partitions)


def _combine_hashes(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else hash_json(hashes)
