"""Normalization of the user and venue ids in a request, so that they match the ids that ingestion stores."""

import re
from collections.abc import Container
from typing import Any

from recbole_stgcan.config.values import convert_to_list, normalize_id, parse_option_text
from recbole_stgcan.errors import UserError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f]+")


def parse_ids(key: str, value: Any, known: Container[str]) -> list[str]:
    """Parse an option's value into distinct normalized ids, in their original order.

    Args:
        key: The option's name, for error messages.
        value: One id; a list, Series or array of ids; or a comma-separated string or YAML list.
        known: The stored ids. A string that is itself a stored id is never split.

    Raises:
        UserError: If `value` is nested, or contains a float too large to represent an integer exactly.
    """
    if isinstance(value, str) and _parse_id(key, value, known) not in known:
        value = parse_option_text(key, value) if value.startswith("[") else value.split(",")
    items = convert_to_list(value.tolist() if hasattr(value, "tolist") else value)
    return list(dict.fromkeys(filter(None, (_parse_id(key, item, known) for item in items))))


def _parse_id(key: str, value: Any, known: Container[str]) -> str:
    """Convert one value to text, and return its stored spelling if it has one."""
    if isinstance(value, float) and value.is_integer():
        if abs(value) >= 2**53:
            raise UserError(f"Bad value for --{key}: the float {value} may have been rounded. Pass ids as strings.")
        return normalize_id(str(value), known)
    if isinstance(value, list | dict | tuple | set):
        raise UserError(f"Bad value for --{key}: expected a flat list of ids, got a nested {type(value).__name__}.")
    if isinstance(value, bytes):
        from recbole_stgcan.dataset_prep.conversion import convert_to_string

        value = convert_to_string(value)
    # `parse_labels` applies the same replacement to every id that it reads.
    text = _CONTROL_CHARACTERS.sub(" ", str(value)).strip()
    stored_id = normalize_id(text, known)
    return stored_id if stored_id in known else text


def parse_ids_to_delete(value: Any, known: Container[str]) -> list[str]:
    """Parse the ids of users to delete. A string is always one id, since a wrong split would be irreversible."""
    return parse_ids("user", [value] if isinstance(value, str) else value, known)
