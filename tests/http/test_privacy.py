"""Authorization, policy overrides, and the absence of personal data from logs and telemetry."""

import asyncio
import logging
from unittest.mock import MagicMock

import pandas as pd
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from opentelemetry import trace

from recbole_stgcan import UserError, serve
from recbole_stgcan.api.serve import read_tokens
from recbole_stgcan.http.auth import Tokens
from tests.http.support import BASE_URL, create_async_client, create_backend, create_client

POSITION = {"latitude": 35.5, "longitude": 139.5}
LOOSE_POLICY = {"min_visitors": 1, "builtin_privacy_rules": False}


def get_concurrently(recommender, queries):
    """Send GET /recommendations requests in the same event loop iteration, so that they can share a batch."""

    async def send_requests():
        async with create_async_client(create_backend(recommender)) as client:
            return await asyncio.gather(*(client.get("/recommendations", params=query) for query in queries))

    return asyncio.run(send_requests())


@pytest.mark.parametrize(
    ("overrides", "expected_status"),
    [
        ({"min_visitors": 1}, 403),
        ({"builtin_privacy_rules": False}, 403),
        ({"min_visitors": 4}, 200),
        ({"builtin_privacy_rules": True}, 200),
        ({"private_categories": "x"}, 200),
    ],
    ids=str,
)
def test_request_may_only_tighten_policy(overrides, expected_status, shared_client, shared_recommender):
    responses = [
        shared_client.get("/recommendations", params=POSITION | overrides),
        shared_client.post("/recommendations", json={"user": "1"} | overrides),
        *get_concurrently(shared_recommender, [{"user": user} | overrides for user in "123"]),
    ]
    assert [response.status_code for response in responses] == [expected_status] * 5


def test_home_is_listed_only_if_overrides_are_allowed(client, recommender):
    recommender.observe({"user": "ada", "venue": "home", "time": 1.6e9, "category": "Home (private)"} | POSITION)
    home_response = client.get("/recommendations", params={"user": "1", "candidates": "home"})
    unknown_response = client.get("/recommendations", params={"user": "1", "candidates": "nowhere"})
    assert home_response.status_code == unknown_response.status_code
    assert home_response.text == unknown_response.text.replace("nowhere", "home")
    recommender.runner.allow_policy_overrides = True
    rows = client.get("/recommendations", params={"user": "1", "k": 1000} | LOOSE_POLICY).json()
    assert "home" in [row["venue"] for row in rows]


@pytest.mark.parametrize(("options", "expected"), [({}, False), ({"allow_policy_overrides": "true"}, True)])
def test_serve_forwards_token_and_allow_policy_overrides(options, expected, visit_log, tmp_path, monkeypatch):
    def create_supervisor(load_recommender, endpoint, worker_count):
        with load_recommender() as recommender:
            actual.append((recommender.runner.allow_policy_overrides, endpoint.tokens, worker_count))
        return MagicMock()

    actual = []
    monkeypatch.setattr("recbole_stgcan.http.server.Supervisor", create_supervisor)
    monkeypatch.setenv("STGCAN_READ_TOKEN", "reader")
    monkeypatch.setenv("STGCAN_TOKEN", "secret")
    serve(source=visit_log, journal=tmp_path / "live.db", port=0, **options)
    assert actual == [(expected, Tokens("secret", "reader"), 1)]


def test_concurrent_requests_are_batched_by_options(shared_client, shared_recommender, monkeypatch):
    queries = [{"user": user, "k": k, "time": "2024-01-01T09:00"} for k in (2, 3) for user in "123"]
    expected = [shared_client.get("/recommendations", params=query).json() for query in queries]
    runner = shared_recommender.runner
    monkeypatch.setattr(runner, "stream_results", spy := MagicMock(wraps=runner.stream_results))
    actual = [response.json() for response in get_concurrently(shared_recommender, queries)]
    for actual_rows, expected_rows in zip(actual, expected, strict=True):
        pd.testing.assert_frame_equal(pd.DataFrame(actual_rows), pd.DataFrame(expected_rows), atol=1e-4)
    assert spy.call_count == 2


def test_non_loopback_host_requires_token(monkeypatch):
    monkeypatch.setenv("STGCAN_TOKEN", " ")
    assert read_tokens("127.0.0.1") == (None, None)
    with pytest.raises(UserError, match="STGCAN_TOKEN"):
        read_tokens("0.0.0.0")
    monkeypatch.setenv("STGCAN_TOKEN", "secret")
    assert read_tokens("0.0.0.0") == ("secret", None)


@pytest.mark.parametrize("full_token", ["", "reader"])
def test_read_token_requires_different_full_token(full_token, monkeypatch):
    monkeypatch.setenv("STGCAN_TOKEN", full_token)
    monkeypatch.setenv("STGCAN_READ_TOKEN", "reader")
    with pytest.raises(UserError, match="STGCAN_READ_TOKEN"):
        read_tokens("127.0.0.1")


@pytest.mark.parametrize(
    ("header", "expected_read_status", "expected_write_status"),
    [("", 401, 401), ("Bearer other", 401, 401), ("Bearer reader", 200, 403), ("Bearer secret", 200, 400)],
)
def test_token_determines_allowed_routes(header, expected_read_status, expected_write_status, shared_recommender):
    client = create_client(shared_recommender, Tokens("secret", "reader"))
    client.headers.update({"authorization": header, "host": "replica.example"})
    venue = shared_recommender.recommend("1", new_only=True)["venue"][0]
    probes = [client.get("/health"), client.get("/ready")]
    reads = [client.get(url) for url in ("/recommendations?user=1", f"/similar?venue={venue}", "/metrics")]
    reads.append(client.post("/recommendations", json={"user": "1"}))
    writes = [client.post("/visits", json=[{}]), client.post("/places", json=[{}]), client.delete("/users")]
    assert {response.status_code for response in probes} == {200}
    assert {response.status_code for response in reads} == {expected_read_status}
    assert {response.status_code for response in writes} == {expected_write_status}


def test_log_contains_no_id_or_position(shared_client, shared_recommender, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "recbole_stgcan")
    shared_client.get("/recommendations", params={"user": "1,ada", "candidates": "1,flat"})
    shared_client.post("/visits", json=[{"user": "ada", "venue": "flat", "time": "soon", "lat": 35.123, "lon": 139.1}])
    monkeypatch.setattr(shared_recommender.runner, "stream_results", MagicMock(side_effect=KeyError("ada")))
    response = shared_client.get("/recommendations?user=ada")
    assert response.status_code == 500
    assert "KeyError" in shared_client.post("/recommendations", json={"user": "ada"}).json()["error"]
    assert "KeyError" in caplog.text
    messages = [record.getMessage() for record in caplog.records if not record.name.startswith("httpx")]
    assert [secret for secret in ("ada", "flat", "35.123") if secret in f"{messages}{response.text}"] == []


def test_telemetry_contains_no_id_or_position(shared_recommender, monkeypatch):
    tracer = MagicMock(wraps=trace.NoOpTracer())
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: MagicMock(**{"get_tracer.return_value": tracer}))
    query = {"user": "ada"} | POSITION
    TestClient(FastAPI(), BASE_URL).get("/recommendations", params=query)
    assert "user=ada" in str(tracer.mock_calls)  # the provider does record the spans of a default application
    tracer.reset_mock()
    client = create_client(shared_recommender)
    assert client.get("/recommendations", params=query).status_code == 200
    assert tracer.mock_calls == []
