"""In-process clients, and helpers for tests of server processes."""

import time

import httpx
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from recbole_stgcan.http.app import create_app
from recbole_stgcan.http.auth import Tokens
from recbole_stgcan.http.backend import Backend
from recbole_stgcan.http.model import ServedModel

BASE_URL = "http://127.0.0.1:8000"


def create_backend(recommender):
    return Backend(ServedModel.from_recommender(recommender))


def create_client(recommender, tokens=None):
    return TestClient(create_app(create_backend(recommender), tokens or Tokens()), BASE_URL)


def create_async_client(backend):
    return httpx.AsyncClient(transport=httpx.ASGITransport(create_app(backend, Tokens())), base_url=BASE_URL)


def get_metrics(client):
    """Return the value of each sample of /metrics, keyed by its name followed by its label values."""
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, f"The condition is still false after {timeout_s} s."
        time.sleep(0.05)
