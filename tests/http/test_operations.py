"""In-process tests of the probes, the metrics, the model version and admission control."""

import asyncio
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import pandas as pd
import pytest

from recbole_stgcan import Recommender
from recbole_stgcan.errors import UnavailableError
from recbole_stgcan.http import gateway, online_evaluation
from recbole_stgcan.http.backend import Backend
from recbole_stgcan.http.model import ServedModel
from tests.http.support import create_async_client, create_backend, create_client, get_metrics

VISIT = {"user": "1", "venue": "1", "time": "2024-01-01T10:00:00+09:00"}


def test_probes_respond_and_requests_wait_while_model_loads(shared_recommender):
    async def send_requests():
        backend = Backend(None)
        async with create_async_client(backend) as client:
            pending_request = asyncio.create_task(client.get("/recommendations?user=1"))
            assert (await client.get("/health")).status_code == 200
            response = await client.get("/ready")
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            await asyncio.sleep(0.03)
            assert not pending_request.done()
            backend.set_model(ServedModel.from_recommender(shared_recommender))
            assert (await pending_request).status_code == (await client.get("/ready")).status_code == 200

    asyncio.run(send_requests())


@pytest.mark.parametrize(("is_connected", "expected_status"), [(True, 503), (False, 200)])
def test_lagging_server_is_unready_unless_database_is_down(
    is_connected, expected_status, shared_client, shared_recommender, monkeypatch
):
    status = SimpleNamespace(lag_s=9.0, is_connected=is_connected, is_caught_up=False)
    monkeypatch.setattr(shared_recommender, "get_journal_status", lambda: status)
    assert shared_client.get("/ready").status_code == expected_status
    assert get_metrics(shared_client)["stgcan_journal_lag_seconds"] == 9


def test_metrics_count_responses_and_visits_without_ids(client):
    for url in ("/recommendations?user=1", "/recommendations?user=2", "/recommendations?user=ada", "/users/ada"):
        client.get(url)
    client.post("/visits", json=[VISIT, VISIT, VISIT | {"user": "ada"}])
    metrics = get_metrics(client)
    assert {name: count for name, count in metrics.items() if name.startswith("stgcan_requests_total")} == {
        "stgcan_requests_total /recommendations 200": 2,
        "stgcan_requests_total /recommendations 404": 1,
        "stgcan_requests_total other 404": 1,
        "stgcan_requests_total /visits 200": 1,
    }
    assert metrics["stgcan_request_duration_seconds_count /recommendations"] == 3
    assert metrics["stgcan_request_duration_seconds_sum /recommendations"] > 0
    assert metrics["stgcan_visits_total"] == 2
    assert "ada" not in client.get("/metrics").text


@pytest.mark.slow
def test_online_hits_match_queries_before_each_sampled_visit(visit_log, monkeypatch):
    monkeypatch.setattr(online_evaluation, "SAMPLING_INTERVAL", 2)
    log = visit_log.sort_values("time")
    client = create_client(Recommender(source=log[:-40]))
    reference = Recommender(source=log[:-40])
    hits = []
    for visit in log[-40:].assign(time=log["time"].map(pd.Timestamp.isoformat)).to_dict("records"):
        hits.append(visit["venue_id"] in set(reference.recommend(visit["user_id"], time=visit["time"])["venue"]))
        reference.observe(visit)
        for _ in range(2):  # the duplicate must not be evaluated
            client.post("/visits", json=[visit])
    metrics = get_metrics(client)
    assert 0 < sum(hits[::2]) < 20
    assert (metrics["stgcan_online_queries_total"], metrics["stgcan_online_hits_total"]) == (20, sum(hits[::2]))


def test_model_version_depends_on_base_dataset_but_not_on_writes(client, recommender, shared_client, visit_log):
    expected = shared_client.get("/health").headers["model-version"]
    assert client.post("/visits", json=[VISIT]).headers["model-version"] == expected
    assert client.get("/recommendations").headers["model-version"] == expected
    assert ServedModel.from_recommender(recommender).version == expected
    assert ServedModel.from_recommender(Recommender(source=visit_log[1:])).version != expected


def test_unavailable_database_gives_503(shared_client, shared_recommender, monkeypatch):
    monkeypatch.setattr(shared_recommender, "observe", MagicMock(side_effect=UnavailableError("Cannot connect.")))
    response = shared_client.post("/visits", json=[VISIT])
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


def test_requests_beyond_queue_limit_get_503(shared_recommender, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_PENDING_READS", 3)
    monkeypatch.setattr(gateway, "MAX_PENDING_WRITES", 2)
    release_event = threading.Event()
    monkeypatch.setattr(shared_recommender, "forget", lambda _: release_event.wait(60))

    async def send_requests():
        async with create_async_client(create_backend(shared_recommender)) as client:
            writes = [asyncio.create_task(client.delete("/users?user=1")) for _ in range(3)]
            rejected = await next(asyncio.as_completed(writes))
            assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
            reads = await asyncio.gather(*(client.get("/recommendations?user=1") for _ in range(4)))
            assert sorted(response.status_code for response in reads) == [200, 200, 200, 503]
            assert (await client.get("/health")).status_code == 200
            release_event.set()
            assert sorted(response.status_code for response in await asyncio.gather(*writes)) == [200, 200, 503]
            assert (await client.delete("/users?user=1")).status_code == 200

    try:
        asyncio.run(send_requests())
    finally:
        release_event.set()
