"""Size limits of an HTTP request."""

from starlette.exceptions import HTTPException

MAX_BODY_BYTES = 2_000_000
MAX_QUERY_STRING_BYTES = 60_000
MAX_BATCH_ROWS = 10_000
MAX_USERS = 100
MAX_K = 1000
MAX_SCORED_PAIRS = 200_000  # users × candidates
MAX_EXPLAINED_ROWS = 1000  # users × k
MAX_HEAD_BYTES = 1 << 20  # the request line and the headers
BODY_TIMEOUT_S = 60
# For each worker. A request is pending from its headers to its response.
MAX_PENDING_READS = 512
MAX_PENDING_WRITES = 128
RETRY_AFTER_S = 1

LIMITS_DESCRIPTION = (
    f"A body may have {MAX_BODY_BYTES:,} bytes, a query string {MAX_QUERY_STRING_BYTES:,} bytes, and a batch "
    f"{MAX_BATCH_ROWS:,} rows. A request may name {MAX_USERS} users, with `offset` + `k` up to {MAX_K:,}. "
    f"Users × candidates may be at most {MAX_SCORED_PAIRS:,}, and with `explain`, users × venues at most "
    f"{MAX_EXPLAINED_ROWS:,}."
)


def enforce_limit(subject: str, count: int, max_count: int, unit: str, status_code: int = 400) -> None:
    """Raise `HTTPException` with `status_code` if `count`, the size of `subject` in `unit`, exceeds `max_count`."""
    if count > max_count:
        raise HTTPException(status_code, f"{subject} has {count:,} {unit}, which exceeds the limit of {max_count:,}.")
