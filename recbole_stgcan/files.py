"""File utilities: packaged defaults, YAML input, atomic writes and hashes."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from recbole_stgcan.errors import StorageError, UserError


def get_properties_directory() -> Path:
    """Return the `properties/` directory, which is inside the package in a wheel and next to it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "properties" if (package / "properties").is_dir() else package.parent / "properties"


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the YAML file `path`. An empty file gives an empty mapping.

    Raises:
        UserError: The file is unreadable, is not valid YAML, or does not contain a mapping.
    """
    try:
        with path.open("rb") as stream:  # errors from a stream do not quote the line, which may contain a password
            content = yaml.safe_load(stream)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must contain a mapping of `key: value` lines, got {type(content).__name__}.")
    return content or {}


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Replace the file `path` atomically. If the block raises, `path` is unchanged.

    Yields:
        A temporary path in the same directory, which is renamed to `path` when the block succeeds.

    Raises:
        StorageError: The block or the rename raised `OSError`.
    """
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    with translate_write_errors(path):
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Translate an `OSError` in the block into a `StorageError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. Check the path and its disk.") from error


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, or raise `StorageError`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically as UTF-8, or raise `StorageError`."""
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically as JSON, or raise `StorageError`."""
    write_bytes(path, encode_json(content))


def encode_json(content: Any) -> bytes:
    """Return `content` as indented UTF-8 JSON with a trailing newline."""
    return (json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode()


def hash_json(content: Any) -> str:
    """Return the SHA-256 hex digest of `content` as JSON. Datasets and runs store it, so the encoding is fixed."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
