"""Downloads of the named datasets, from a test server on the loopback address."""

import hashlib
import io
import json
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from recbole_stgcan.cli.main import main
from recbole_stgcan.dataset_prep import catalog
from recbole_stgcan.dataset_prep.atomic import read_atomic_files
from recbole_stgcan.errors import UserError


def format_tsmc_file(venue):
    line = "7\t{}\tc1\tCafé\t35.7\t139.7\t540\tTue Apr 03 18:{:02}:09 +0000 2012\n"
    return "".join(line.format(venue, minute) for minute in range(12)).encode("latin-1")


@pytest.fixture
def archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zip_file:
        for part in ("NYC", "TKY", "readme"):
            zip_file.writestr(f"dataset_tsmc2014/dataset_TSMC2014_{part}.txt", format_tsmc_file(part))
    return buffer.getvalue()


@pytest.fixture
def server(archive, monkeypatch):
    """Redirect the named datasets to `server.paths`. The path "unreachable" uses a port that is not listening."""
    state = SimpleNamespace(paths=[], requested=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requested.append(self.path)
            self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("Content-Length", str(len(archive)))
            self.end_headers()
            self.wfile.write({"/truncated": archive[:200], "/corrupt": archive[::-1]}.get(self.path, archive))

        def log_message(self, *_):
            pass

    load_real_properties = catalog.load_dataset_properties
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server, socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))

        def load_test_properties(name):
            ports = [
                closed_socket.getsockname()[1] if path == "unreachable" else http_server.server_port
                for path in state.paths
            ]
            urls = [f"http://127.0.0.1:{port}/{path}" for port, path in zip(ports, state.paths, strict=True)]
            overrides = {"urls": urls, "sha256": hashlib.sha256(archive).hexdigest()}
            return {"download": load_real_properties(name)["download"] | overrides} if name else {}

        monkeypatch.setattr(catalog, "load_dataset_properties", load_test_properties)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield state
        http_server.shutdown()


def test_download_falls_back_to_next_url_and_is_cached(server, update_dataset):
    server.paths = ["unreachable", "truncated", "corrupt", "valid"]
    files = read_atomic_files(update_dataset(name="tky"))
    assert files.inter.iloc[0].tolist() == ["7", "TKY", 1333476009, 540]
    assert (len(files.inter), files.item.category[0]) == (12, "Café")
    assert (files.manifest["note"], files.manifest["simulated"]) == (None, False)
    assert read_atomic_files(update_dataset(name="nyc")).gps.item_id[0] == "NYC"
    update_dataset(name="tky", keep_duplicates=True)
    assert server.requested == ["/truncated", "/corrupt", "/valid"]


def test_failed_download_reports_each_url_and_leaves_no_file(server, tmp_path, update_dataset):
    server.paths = ["unreachable", "absent", "truncated", "corrupt"]
    with pytest.raises(UserError) as error_info:
        update_dataset(name="tky")
    for part in (
        "/unreachable: no response",
        "/absent: HTTP status 404",
        "/truncated: the response was truncated",
        "/corrupt: the file's",
    ):
        assert part in str(error_info.value)
    assert "--dataset=tky --source=dataset_tsmc2014.zip" in str(error_info.value)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"] == []


def test_corrupt_cached_file_is_downloaded_again(server, update_dataset, write_file):
    server.paths = ["valid"]
    write_file("damaged", "data/.downloads/dataset_tsmc2014.zip")
    assert len(read_atomic_files(update_dataset(name="tky")).inter) == 12
    assert server.requested == ["/valid"]


def test_unpublished_source_gets_note(server, archive, write_file, update_dataset):
    def get_note(source):
        return read_atomic_files(update_dataset(source, name="tky")).manifest["note"]

    assert get_note(write_file(archive, "manual_download.zip")) is None
    assert "subset.txt, which is not the published file" in get_note(write_file(format_tsmc_file("v"), "subset.txt"))
    assert "not the published file" in get_note(None)
    assert server.requested == []


@pytest.mark.slow
def test_tky_command_downloads_verifies_converts_and_trains(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    server.paths = ["unreachable", "truncated", "corrupt", "valid"]
    main(["--model=STGCAN", "--dataset=tky", "--epochs=1"])
    (result,) = (json.loads(path.read_text()) for path in tmp_path.glob("runs/*/result.json"))
    assert server.requested == ["/truncated", "/corrupt", "/valid"]
    assert (result["queries"], result["dataset_note"]) == ({"train": 9, "valid": 1, "test": 1}, None)
    assert "STGCAN on tky" in capsys.readouterr().out
