"""Server processes on loopback, and a client for them."""

import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common import ROOT


class HttpClient:
    """A persistent connection to a local server, with less overhead than httpx."""

    def __init__(self, port: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)

    def send_request(self, url: str, body: object = None, method: str | None = None) -> Any:
        """Send a request, by default GET or with a `body` POST, and return the response body.

        Raises:
            http.client.HTTPException: The status is not 200. The argument is the status.
        """
        content = None if body is None else json.dumps(body).encode()
        method = method or ("POST" if content else "GET")
        self.connection.request(method, url, content, {"Content-Type": "application/json"})
        response = self.connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise http.client.HTTPException(response.status, content)
        return content


@dataclass
class ServerProcess:
    """A running `serve` command."""

    process: subprocess.Popen
    log_path: Path
    port: int = 0

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        """Wait until the server's log matches `pattern`, and return the match."""
        while not (match := re.search(pattern, log := self.log_path.read_text())):
            if self.process.poll() is not None:
                raise RuntimeError(f"The server exited with status {self.process.returncode}: {log}")
            time.sleep(0.01)
        return match


@contextmanager
def start_server(*argv: str, checkout: Path = ROOT) -> Iterator[ServerProcess]:
    """Run `serve` of `checkout` on a free port, and kill it on exit. Its workers then exit by themselves."""
    command = [sys.executable, "-E", str(checkout / "run.py"), "serve", *argv, "--port=0"]
    with TemporaryDirectory() as directory:
        log_path = Path(directory) / "server.log"
        with log_path.open("w") as log_file, subprocess.Popen(command, stderr=log_file) as process:
            try:
                server = ServerProcess(process, log_path)
                server.port = int(server.wait_for_log(r"http://127\.0\.0\.1:(\d+)\s")[1])
                yield server
            finally:
                process.kill()
