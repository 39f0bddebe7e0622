"""Resolution of a source (a file, zip archive, directory or glob pattern) to files, and their decompression."""

import glob
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePath
from urllib.parse import unquote

from recbole_stgcan.errors import UserError

from .layouts import FILE_NAME_LAYOUTS, STANDALONE_FILE_PATTERN, Layout, LayoutFile

MAX_BYTES = 4 * 10**9
_IGNORED_FILE_PATTERN = re.compile(
    r"(readme|licen[cs]e)(?!.*\.(csv|tsv|parquet|json))|^thumbs\.db$|^desktop\.ini$"
    r"|\.(md|pdf|html|png|jpg|crc|lock)$|-journal$"
)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class SourceFile:
    """One file of a source.

    Attributes:
        path: The path on disk. For a member of a zip archive, it is the archive's path.
        name: The path relative to the source.
        is_zipped: Whether the file is a member of a zip archive.
        layout: The layout that the source's file names match, if any.
        layout_file: The file's specification in `layout`.
    """

    path: Path
    name: PurePath
    is_zipped: bool = False
    layout: Layout | None = None
    layout_file: LayoutFile | None = None

    @property
    def label(self) -> str:
        """The name of the file in messages."""
        return str(self.name if self.is_zipped else self.path)

    @property
    def partitions(self) -> dict[str, str]:
        """The Hive partition columns in the names of the parent directories, such as `date=2024-03-04`."""
        parents = [] if self.is_zipped else takewhile(lambda directory: "=" in directory, self.path.parts[-2::-1])
        pairs = (directory.split("=", 1) for directory in (*parents, *self.name.parts[:-1]) if "=" in directory)
        return {unquote(key): "" if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def is_source_present(source: Path) -> bool:
    """Return whether `source` exists, or is a glob pattern with at least one match."""
    return source.exists() or (glob.has_magic(str(source)) and any(glob.iglob(str(source), recursive=True)))  # noqa: PTH207


def list_source_files(source: Path, member: str | None = None) -> list[SourceFile]:
    """Return the files on disk that determine the content of `source`.

    Args:
        source: A file, a directory or a glob pattern.
        member: The name of the only file to select, if the source contains it.

    Raises:
        UserError: If `source` does not exist, contains no files, or contains several datasets.
    """
    if not is_source_present(source):
        raise UserError(f"There is no file or directory {source}. Check the path.")
    if source.is_file():
        return _add_venue_files(SourceFile(source, PurePath(source.name)))
    roots = [source]
    base_directory = source
    if not source.exists():
        roots = sorted(map(Path, glob.glob(str(source), recursive=True)))  # noqa: PTH207
        base_directory = next(parent for parent in source.parents if not glob.has_magic(str(parent)))
    # Unlike Path.rglob, glob.glob follows symbolic links to directories.
    entries = {root / name for root in roots for name in ("", *glob.glob("**", root_dir=root, recursive=True))}  # noqa: PTH207
    paths = sorted({path.resolve(): path for path in sorted(entries, reverse=True) if path.is_file()}.values())
    return _select_files(source, [SourceFile(path, path.relative_to(base_directory)) for path in paths], member)


def read_files(
    files: list[SourceFile], member: str | None, file_sizes: list[int]
) -> Iterator[tuple[SourceFile, bytes]]:
    """Read and decompress `files`, one at a time.

    Args:
        files: The files on disk.
        member: The name of the only file to select from a zip archive that contains it.
        file_sizes: The decompressed size in bytes of each file read so far. This function appends to it, because
            `MAX_BYTES` limits the total over all sources.

    Yields:
        Each file, or each selected member of a zip archive, and its decompressed content.

    Raises:
        UserError: If a file is unreadable, corrupt or a spreadsheet, or the total size exceeds `MAX_BYTES`.
    """
    for file in files:
        with translate_read_errors(file.path):
            _validate_size(file, sum(file_sizes) + file.path.stat().st_size)
            content = file.path.read_bytes()
            if not content.startswith(b"PK\x03\x04"):
                yield file, _decompress_gzip(file, content, file_sizes)
                continue
            archive = zipfile.ZipFile(io.BytesIO(content))
            entries = {PurePath(entry.filename): entry for entry in archive.infolist() if not entry.is_dir()}
            if PurePath("[Content_Types].xml") in entries or PurePath("mimetype") in entries:
                raise UserError(f"{file.path} is a spreadsheet. Save the sheet as CSV and pass that file.")
            selected = _select_files(file.path, [SourceFile(file.path, name, True) for name in sorted(entries)], member)
            _validate_size(file, sum(file_sizes) + sum(entries[inner_file.name].file_size for inner_file in selected))
            for inner_file in selected:
                yield inner_file, _decompress_gzip(inner_file, archive.read(entries[inner_file.name]), file_sizes)


def validate_total_size(files: list[SourceFile]) -> None:
    """Raise `UserError` if the total size of `files` on disk exceeds `MAX_BYTES`, without reading them."""
    with translate_read_errors(files[0].path):
        _validate_size(files[-1], sum(file.path.stat().st_size for file in files), len(files) > 1)


@contextmanager
def translate_read_errors(source: Path) -> Iterator[None]:
    """Convert the I/O and decompression errors of the block to a `UserError` that names `source`."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise UserError(f"{source} is truncated or corrupt ({error}). Download or export it again.") from error
    except RuntimeError as error:  # zipfile raises this for encryption and for unsupported compression methods
        raise UserError(f"Cannot extract {source} ({error}). Extract it manually and pass the table.") from error
    except OSError as error:
        raise UserError(f"Cannot read {source}: {error.strerror}. Check the path and its permissions.") from error


def _add_venue_files(file: SourceFile) -> list[SourceFile]:
    """Return `file` and, if it is a layout's visit file, the venue files with the same directory and stem."""
    for layout in FILE_NAME_LAYOUTS:
        first, *others = layout.files
        if (
            first.content_type == "visits"
            and others[0].content_type == "venues"
            and (stem := first.match_stem(file.path.name))
        ):
            venue_files = [
                SourceFile(path, PurePath(path.name))
                for path in sorted(file.path.parent.iterdir())
                if any(part.match_stem(path.name) == stem for part in others) and path.is_file()
            ]
            if layout_files := _match_layout(file.path, [file, *venue_files], layout):
                return layout_files
    return [file]


def _select_files(source: Path, files: list[SourceFile], member: str | None) -> list[SourceFile]:
    """Return `member` if it is present, else the files of the first matching layout, else all data files."""
    files = [file for file in files if not _is_ignored_file(file.name)]
    if members := [file for file in files if member and file.name.stem.lower() == PurePath(member).stem.lower()]:
        return members[:1]
    if not files:
        raise UserError(f"{source} contains no data files. Pass a table, or a directory of its partitions.")
    _validate_single_dataset(source, [file for file in files if STANDALONE_FILE_PATTERN.search(file.name.name)])
    return next(filter(None, (_match_layout(source, files, layout) for layout in FILE_NAME_LAYOUTS)), files)


def _is_ignored_file(name: PurePath) -> bool:
    is_hidden = any(component.startswith((".", "_")) and "=" not in component for component in name.parts)
    return is_hidden or bool(_IGNORED_FILE_PATTERN.search(name.name.lower()))


def _match_layout(source: Path, files: list[SourceFile], layout: Layout) -> list[SourceFile]:
    """Return the files to read under `layout`, or an empty list if a required file is missing."""
    matches = {part: [file for file in files if part.match_stem(file.name.name) is not None] for part in layout.files}
    if not all(matches[part] for part in layout.files if part.is_required):
        return []
    _validate_single_dataset(source, max(matches.values(), key=len))
    selected = [
        SourceFile(file.path, file.name, file.is_zipped, layout, part)
        for part in layout.files
        for file in matches[part]
        if part.content_type != "nothing"
    ]
    if layout.files[0].content_type == "visits":
        return selected
    # The layout is a split. An unmatched file that is named like its files would be omitted without notice.
    train_name = selected[0].name
    stem = layout.files[0].match_stem(train_name.name) or ""
    for file in files:
        name = file.name.name.casefold()
        is_similar = file.name.suffixes == train_name.suffixes and name.startswith(stem) and name.split(".")[0] != stem
        if is_similar and not any(file in part_files for part_files in matches.values()):
            raise UserError(
                f"{source} contains {file.name} beside a split ({train_name}). Move it, or pass each file as --source."
            )
    return sorted(selected, key=lambda file: file.name)


def _validate_single_dataset(source: Path, files: list[SourceFile]) -> None:
    if len(files) > 1:
        raise UserError(f"{source} contains several datasets ({files[0].name}, {files[1].name}). Pass only one.")


def _decompress_gzip(file: SourceFile, content: bytes, file_sizes: list[int]) -> bytes:
    """Return `content`, decompressed if it is in gzip format, and append its size to `file_sizes`."""
    if content.startswith(b"\x1f\x8b"):
        output = io.BytesIO()
        with gzip.open(io.BytesIO(content)) as stream:
            # The gzip format does not store the full size reliably, so the limit is checked after each block.
            while block := stream.read(1 << 20):
                _validate_size(file, sum(file_sizes) + output.tell() + len(block), bool(file_sizes))
                output.write(block)
        content = output.getvalue()
    file_sizes.append(len(content))
    return content


def _validate_size(file: SourceFile, size_bytes: int, includes_other_files: bool = False) -> None:
    if size_bytes > MAX_BYTES:
        subject = f"{file.label}, with the other files," if includes_other_files else file.label
        raise UserError(f"{subject} exceeds the limit of {MAX_BYTES / 1e9:g} GB unpacked. Pass one region or period.")
