"""Authorization of requests by bearer token, `Host` header and browser headers."""

import hmac
import re
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.types import Scope

PROBE_PATHS = frozenset({"/health", "/ready"})
READ_PATHS = frozenset({"/recommendations", "/similar", "/metrics"})
_LOOPBACK_HOST = re.compile(rb"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class Tokens:
    """The bearer tokens that the server accepts.

    Attributes:
        full_token: Authorizes every route. If None, the `Host` header must name the loopback interface instead.
        read_token: Authorizes `READ_PATHS` only.
    """

    full_token: str | None = None
    read_token: str | None = None

    def authorize_request(self, scope: Scope) -> None:
        """Raise `HTTPException` with status 401 or 403 unless the request `scope` is allowed."""
        headers = dict(scope["headers"])
        # Browsers add these headers to cross-site requests, and scripts cannot remove them.
        if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
            raise HTTPException(403, "Requests from web pages are rejected. Call this API from your backend.")
        if not self.full_token:
            if not _LOOPBACK_HOST.fullmatch(headers.get(b"host", b"")):  # prevents DNS rebinding
                raise HTTPException(403, "The Host header must be 127.0.0.1 or localhost unless STGCAN_TOKEN is set.")
            return
        authorization = headers.get(b"authorization", b"")
        if scope["path"] in PROBE_PATHS or _matches_token(authorization, self.full_token):
            return
        if not (self.read_token and _matches_token(authorization, self.read_token)):
            raise HTTPException(401, "Send the header 'Authorization: Bearer' with the server's STGCAN_TOKEN.")
        if scope["path"] not in READ_PATHS:
            raise HTTPException(403, f"STGCAN_READ_TOKEN authorizes only {', '.join(sorted(READ_PATHS))}.")


def _matches_token(authorization: bytes, token: str) -> bool:
    scheme, _, credentials = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(credentials.strip(), token.encode())
