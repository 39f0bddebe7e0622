"""The `serve` job."""

import logging
import os
import socket
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from recbole_stgcan.config.values import validate_option
from recbole_stgcan.errors import UserError

logger = logging.getLogger(__name__)

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
MAX_WORKERS = 256


def serve(
    run: str | Path | None = None,
    *,
    journal: str | Path = "live.db",
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
    allow_policy_overrides: bool = False,
    **options: Any,
) -> None:
    """Serve recommendations and accept visits over HTTP until the process receives SIGTERM or SIGINT.

    SIGHUP loads the run or the source again, and switches to it without failing a request.

    Args:
        run: The directory of the finished run to serve, or a symbolic link to it.
        journal: The SQLite file that stores the visits and venues that the server receives, or the postgresql:// URL
            of a database that several servers share. A relative path is resolved against the working directory.
        host: The address to listen on. Any address other than loopback requires a secret in the environment variable
            STGCAN_TOKEN.
        port: The TCP port to listen on; 0 selects a free port.
        workers: The number of processes that serve requests. They share the port, the journal and most of their memory.
        allow_policy_overrides: Whether a request may loosen the eligibility policy and rank ineligible candidates.
            This lets a client list private venues.
        **options: Further arguments of `Recommender`, such as `source`.

    Raises:
        UserError: An option is invalid, the token is missing, or the address cannot be bound.
    """
    port = validate_option("port", port, Annotated[int, Field(ge=0, le=65535)])
    options["allow_policy_overrides"] = validate_option("allow_policy_overrides", allow_policy_overrides, bool)
    workers = validate_option("workers", workers, Annotated[int, Field(ge=1, le=MAX_WORKERS)])
    if workers > 1:
        options.setdefault("threads", max((os.process_cpu_count() or 1) // workers, 1))
    tokens = read_tokens(host)
    if not journal:
        raise UserError(
            "--journal must be a file path or a postgresql:// URL: the server stores every acknowledged write in it."
        )
    # asyncio sets TCP_NODELAY only if the protocol is explicit. Without it, small responses wait for a delayed ACK.
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP) as listener:
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
            listener.bind((host, port))  # before loading the data, to fail early
        except OSError as error:
            raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}. Use another --port.") from error

        from recbole_stgcan.http.auth import Tokens
        from recbole_stgcan.http.server import Supervisor
        from recbole_stgcan.http.workers import Endpoint
        from recbole_stgcan.serving.recommender import Recommender
        from recbole_stgcan.storage.journal_lock import share_journal

        with share_journal(journal) as shared_journal:

            def load_recommender() -> Recommender:
                # A link is resolved for each load, so that a deletion never rewrites a run that is not being served.
                return Recommender(run and Path(run).resolve(), journal=shared_journal, **options)

            logger.info("The journal is %s", shared_journal)
            Supervisor(load_recommender, Endpoint(listener, Tokens(*tokens)), workers).run()


def read_tokens(host: str) -> tuple[str | None, str | None]:
    """Return the environment variables STGCAN_TOKEN and STGCAN_READ_TOKEN, with None for one that is unset or blank.

    Raises:
        UserError: STGCAN_TOKEN is missing although `host` is not a loopback address or there is a read token; or the
            two tokens are equal.
    """
    token, read_token = (os.environ.get(name, "").strip() or None for name in ("STGCAN_TOKEN", "STGCAN_READ_TOKEN"))
    if not token and host not in LOOPBACK_HOSTS:
        raise UserError(f"--host={host} is reachable from other machines. Set STGCAN_TOKEN to a long secret first.")
    if read_token and token in (None, read_token):
        raise UserError("STGCAN_READ_TOKEN restricts nothing unless STGCAN_TOKEN is set to a different secret.")
    return token, read_token
