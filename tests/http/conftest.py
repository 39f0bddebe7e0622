import pytest

from recbole_stgcan import Recommender
from tests.http.support import create_client
from tests.support import simulate_small_log


@pytest.fixture(scope="session")
def visit_log():
    return simulate_small_log().astype({"user_id": str, "venue_id": str})


@pytest.fixture
def recommender(visit_log, tmp_path):
    with Recommender(source=visit_log, journal=tmp_path / "live.db") as recommender:
        yield recommender


@pytest.fixture
def client(recommender):
    return create_client(recommender)


@pytest.fixture(scope="session")
def shared_recommender(visit_log, tmp_path_factory):
    """For tests that store nothing."""
    with Recommender(source=visit_log, journal=tmp_path_factory.mktemp("journal") / "live.db") as recommender:
        yield recommender


@pytest.fixture(scope="session")
def shared_client(shared_recommender):
    return create_client(shared_recommender)
