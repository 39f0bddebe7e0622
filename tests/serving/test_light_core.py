"""Serving CountNet imports none of torch, RecBole and Ray, although they are installed."""

import json

import pytest

import recbole_stgcan
from tests.support import run_python, simulate_small_log

pytestmark = pytest.mark.slow

# The arguments are `source` or `run`, and its path. The last line of output lists the training libraries imported.
SCRIPT = """
import json, signal, socket, sys, time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import recbole_stgcan
from recbole_stgcan.cli.main import main

name, path = sys.argv[1:]
option = f"--{name}={path}"
visit = {"user": "new", "venue": "new", "time": "2020-01-01T12:00Z", "latitude": 35.7, "longitude": 139.7}

recbole_stgcan.prepare(dataset="python", source="log.csv", data_path="prepared")
main(["prepare", "--dataset=cli", "--source=log.csv", "--data_path=prepared"])
assert len(recbole_stgcan.recommend(**{name: path}, user="1", explain=True)["explanation"]) == 10
main(["recommend", option, "--user=1", "--explain"])
with recbole_stgcan.Recommender(**{name: path}, journal="live.db") as recommender:
    assert recommender.observe([visit, visit | {"user": "other"}]).added == 2
    assert len(recommender.recommend("new", explain=True)) == 10
    assert recommender.forget("2") > 0
main(["forget", "--journal=live.db", "--user=other", *([option] if name == "run" else [])])


def request_recommendations(port, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    try:
        while time.monotonic() < deadline:
            try:
                connection = HTTPConnection("127.0.0.1", port, timeout=timeout_s)
                connection.request("GET", "/recommendations?user=new&explain=true")
                return json.load(connection.getresponse())
            except ConnectionRefusedError:
                time.sleep(0.05)
    finally:
        signal.raise_signal(signal.SIGINT)


with socket.create_server(("127.0.0.1", 0)) as listener:
    port = listener.getsockname()[1]
with ThreadPoolExecutor(1) as executor:
    response = executor.submit(request_recommendations, port)
    try:
        main(["serve", option, "--journal=live.db", f"--port={port}"])
    except SystemExit as error:
        assert error.code == 130, error.code
assert [row["user"] for row in response.result()] == ["new"] * 10
print(json.dumps(sorted({"torch", "recbole", "ray"} & sys.modules.keys())))
"""


@pytest.mark.parametrize("is_tuned", [False, True], ids=["pretrained", "tuned"])
def test_countnet_serving_imports_no_training_library(is_tuned, tmp_path):
    source = tmp_path / "log.csv"
    simulate_small_log().to_csv(source, index=False)
    if is_tuned:  # `forget` modifies the run and its dataset directory, so the shared run cannot be used
        data_path = str(tmp_path / "dataset")
        recbole_stgcan.train("CountNet", "log", source=source, data_path=data_path, epochs=1, output=tmp_path / "run")
    arguments = ("run", "run") if is_tuned else ("source", source)
    stdout = run_python("-c", SCRIPT, *arguments, cwd=tmp_path)
    assert json.loads(stdout.splitlines()[-1]) == []
