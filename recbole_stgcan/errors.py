"""Exceptions for invalid input, and helpers that format their messages."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Invalid input or settings. The message names the cause and how to correct it."""


class StorageError(UserError):
    """A write failed, for example because the disk is full."""


class UnavailableError(StorageError):
    """The journal's database cannot be reached. The write may have been committed, and it is safe to repeat."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest of `valid_names` to `name`, or "" if none is similar."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(name.lower(), names_by_lowercase)
    # Anagrams rank first, because transposed letters are the most likely typo.
    matches.sort(key=lambda match: sorted(match) != sorted(name.lower()))
    return f" Did you mean {names_by_lowercase[matches[0]]}?" if matches else ""


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Translate allocation failures and size overflows in the block into `UserError`.

    NumPy and torch report these with generic exception types, so they are recognized by their messages.
    """
    try:
        yield
    except (MemoryError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        if not isinstance(error, MemoryError | OverflowError) and not re.search(
            "allocate|out of memory|(?i:overflow)|too (big|large)|Maximum allowed", str(error)
        ):
            raise
        raise UserError(
            f"These settings need more memory than there is available ({type(error).__name__}). Reduce "
            "--embedding_size, --MAX_ITEM_LIST_LENGTH or --train_batch_size."
        ) from error


def describe_error(error: BaseException) -> str:
    """Return the message of `error`, prefixed with its type unless it is a `UserError`."""
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
