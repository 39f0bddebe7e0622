"""The private Ray APIs that starting Ray depends on. Check them, and trace Ray's connections, on every Ray upgrade."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_cluster_mode(is_enabled: bool) -> Iterator[None]:
    """Set Ray's multi-node mode within the block. With `is_enabled=False`, Ray uses the loopback address only.

    Ray reads `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER` once, at import, and RecBole may already have imported it.
    """
    from ray._private import ray_constants

    was_enabled = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = is_enabled
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled


def reset_token_cache() -> None:
    """Clear Ray's cached authentication token, whose file is deleted with the session's temporary directory."""
    from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()
