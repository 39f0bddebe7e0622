"""Fixtures that run a real PostgreSQL server on loopback, in a temporary directory."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

PASSWORD = "secret-Pa55word"
UNPRIVILEGED_USER = "nobody"  # PostgreSQL refuses to run as root


class PostgresServer:
    """A PostgreSQL cluster in `directory` that requires a password and keeps its port across restarts."""

    def __init__(self, binary_directory, directory):
        self._binary_directory = binary_directory
        self._directory = directory
        self._user = UNPRIVILEGED_USER if os.geteuid() == 0 else None
        self._database_numbers = itertools.count()
        self._is_running = False
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        (directory / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(directory, self._user)
            shutil.chown(directory / "password", self._user)
        self._run_program(
            "initdb", "--username=stgcan", "--pwfile=password", "--auth=password", "--no-sync", "--no-locale", "-EUTF8"
        )
        # A killed server loses no write without fsync, since the operating system keeps running.
        (directory / "data/postgresql.auto.conf").write_text(
            f"port = {self.port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\n"
            "fsync = off\nshared_buffers = 16MB\n"
        )

    def start(self):
        """Start the server unless it is running, and wait until it accepts connections."""
        if not self._is_running:
            self._run_program("pg_ctl", "start", "--wait", "--log=server.log")
            self._is_running = True

    def kill(self):
        """Abort every server process without a checkpoint, so that the next start runs crash recovery."""
        if self._is_running:
            self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")
            self._is_running = False

    def create_database(self):
        """Create an empty database, and return its URL, which contains `PASSWORD`."""
        import psycopg

        server_url = f"postgresql://stgcan:{PASSWORD}@127.0.0.1:{self.port}"
        name = f"test_{next(self._database_numbers)}"
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server_url}/{name}"

    def _run_program(self, name, *arguments):
        command = [self._binary_directory / name, "--pgdata=data", *arguments]
        result = subprocess.run(command, cwd=self._directory, user=self._user, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def find_binary_directory():
    """Return the directory of PostgreSQL's server programs, or None if they are not installed."""
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    path = debian_paths[-1] if debian_paths else shutil.which("initdb")
    return Path(path).resolve().parent if path else None


@pytest.fixture(scope="session")
def postgres_server():
    """Yield the session's running `PostgresServer`."""
    binary_directory = find_binary_directory()
    if not binary_directory:
        reason = "PostgreSQL is not installed: run `apt-get install postgresql`."
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    # pytest's own temporary directories are accessible to their owner only.
    with tempfile.TemporaryDirectory(prefix="postgres-") as directory:
        server = PostgresServer(binary_directory, Path(directory))
        server.start()
        yield server
        server.kill()


@pytest.fixture
def postgres_url(postgres_server):
    """Return the URL of an empty database."""
    postgres_server.start()
    return postgres_server.create_database()
