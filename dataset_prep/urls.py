"""Recognition of database URLs, and redaction of their passwords."""

import re
from urllib.parse import unquote

REDACTED = "***"

_POSTGRES_PATTERN = re.compile(r"(?i)postgres(?:ql)?(?:\+\w+)?://")
_SQLITE_PATTERN = re.compile(r"(?i)sqlite(?:\+\w+)?://")
# libpq decodes the names of parameters too, so each letter may be percent-encoded.
_PASSWORD_KEY = "".join(f"(?:{letter}|%{ord(letter):x})" for letter in "password")
_PASSWORD_PATTERNS = (
    re.compile(rf"(?i)(?P<prefix>{_PASSWORD_KEY}(?: ?= ?|%3d))(?P<password>'(?:\\.|[^'\\])*'|[^&\s]+)"),
    # The password may contain unescaped delimiters, so it extends to the last "@". `Path` reduces "//" to "/".
    re.compile(r"(?P<prefix>\w\w://?[^:/\s]*:)(?P<password>\S*|(?!\d+\b)[^@\n]*\S*)(?=@)"),
    re.compile(r"(?i)(?P<prefix>%3a%2f%2f(?:(?!%2f)\S)*?%3a)(?P<password>\S*)(?=%40)"),
)


def is_database_url(value: object) -> bool:
    """Return whether `value` is a string with the scheme of SQLite or PostgreSQL."""
    return is_postgres_url(value) or (isinstance(value, str) and bool(_SQLITE_PATTERN.match(value)))


def is_postgres_url(value: object) -> bool:
    """Return whether `value` is a string with the scheme `postgresql` or `postgres`."""
    return isinstance(value, str) and bool(_POSTGRES_PATTERN.match(value))


def redact_password(text_or_url: str, url: str = "") -> str:
    """Replace each password in a URL, or in a text that contains URLs, with `REDACTED`.

    Args:
        text_or_url: The text. Passwords in the userinfo and in `password=` parameters are found, even percent-encoded.
        url: The URL that a driver was given, if the text is that driver's error message. Its password is also replaced
            where it occurs alone, because libpq quotes the parts of a URL that it cannot parse.

    Returns:
        The text without passwords.
    """
    for pattern in _PASSWORD_PATTERNS:
        text_or_url = pattern.sub(rf"\g<prefix>{REDACTED}", text_or_url)
    passwords = {match["password"] for pattern in _PASSWORD_PATTERNS for match in pattern.finditer(url)}
    passwords |= {part for password in passwords for part in re.split(r"[@/?:,&=]", password)}
    for password in sorted({*passwords, *map(unquote, passwords)} - {""}, key=len, reverse=True):
        text_or_url = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", REDACTED, text_or_url)
    return text_or_url
