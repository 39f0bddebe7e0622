"""Several recommenders on one journal, in SQLite and in PostgreSQL: replication, deletion, forks and outages."""

import logging
import os
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pandas as pd
import psycopg
import pytest

import recbole_stgcan
from recbole_stgcan import Recommender, UserError
from recbole_stgcan.data.venues import Venue
from recbole_stgcan.dataset_prep.journal import VENUE_FIELDS, open_journal_copy, read_journal
from recbole_stgcan.errors import StorageError, UnavailableError
from recbole_stgcan.serving.state_loading import load_state
from recbole_stgcan.storage.journal_lock import SharedJournal, share_journal
from recbole_stgcan.storage.run import Run
from tests.postgres import PASSWORD
from tests.support import simulate_small_log

pytestmark = pytest.mark.slow

LOG = simulate_small_log().astype({"user_id": str, "venue_id": str}).sort_values("time")
BASE_VISITS = LOG[:1500]
LATER_VISITS = LOG[1500:]
KIOSK = {"venue": "kiosk", "latitude": 35.68, "longitude": 139.7, "name": "Kiosk", "public": True}
VISIT = {"user": "visitor", "venue": "1", "time": "2024-01-09T10:00Z"}


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    location = tmp_path / "live.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")
    with share_journal(location) as shared:
        yield shared


@pytest.fixture
def open_replica():
    """Return a function that opens a recommender on BASE_VISITS, which is closed after the test."""
    with ExitStack() as cleanup:
        yield lambda journal, source=BASE_VISITS: cleanup.enter_context(Recommender(source=source, journal=journal))


def wait_until(condition, timeout_s=20):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def assert_same_results(actual, expected):
    pd.testing.assert_frame_equal(actual.recommend(k=99), expected.recommend(k=99), rtol=1e-5)


def select_rows(journal, statement):
    with open_journal_copy(journal.location) as database:
        return database.execute(statement).fetchall()


def test_journal_has_column_for_each_venue_field():
    assert set(Venue._fields) <= set(VENUE_FIELDS)


def test_concurrent_writers_store_each_visit_once_and_converge(journal, open_replica):
    replicas = [open_replica(journal) for _ in range(3)]
    replicas[0].warm_up()
    replicas[1].add_places(KIOSK)
    batches = [LATER_VISITS[start : start + 10] for start in range(0, 300, 10)]

    def write_batches(replica, order):
        return sum(replica.observe(batch).added for batch in order)

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(write_batches, replicas, (batches, batches, batches[::-1]))) == 300
    assert select_rows(journal, "SELECT count(*) FROM visits") == [(300,)]
    expected = Recommender(source=LOG, places=[KIOSK])
    for replica in (*replicas, open_replica(journal)):
        replica.synchronize()
        assert_same_results(replica, expected)
    assert_same_results(Recommender(source=[BASE_VISITS, journal.location]), expected)


def test_write_is_validated_against_other_replicas_writes(journal, open_replica):
    first = open_replica(journal)
    second = open_replica(journal)
    first.observe(VISIT | {"venue": "new", "latitude": 35.6, "longitude": 139.7})
    assert second.observe(VISIT | {"user": "other", "venue": "new"}).added == 1  # valid only if the venue is known
    assert second.store.get_position("new") == (35.6, 139.7)
    assert first.forget("other") == 1
    assert second.observe(VISIT | {"user": "other"}).ignored == 1


def test_replica_with_newer_dataset_skips_visits_that_it_has(journal, open_replica):
    old = open_replica(journal)
    new = open_replica(journal, LOG[:1700])
    old.observe(LATER_VISITS)
    new.synchronize()
    assert_same_results(new, Recommender(source=LOG))


def test_deletion_removes_rows_and_reaches_lagging_replicas(journal, open_replica):
    writer, current, lagging = (open_replica(journal) for _ in range(3))
    for replica in (current, lagging):
        replica.warm_up()
    writer.observe(LATER_VISITS)
    writer.observe(VISIT | {"user": "3", "venue": "home", "latitude": 35.6, "longitude": 139.7})
    writer.add_places([{"venue": "home", "name": "Home of 3"}, {"venue": "2", "closed": True}])
    current.synchronize()
    writer.forget("3")
    assert select_rows(journal, """SELECT * FROM visits WHERE "user" = '3'""") == []
    assert select_rows(journal, "SELECT venue FROM places UNION SELECT venue FROM revisions") == [("2",)]
    new_visit = {"user": "3", "venue": "home", "time": int(time.time()) + 60, "latitude": 35.7, "longitude": 139.7}
    writer.observe(new_visit)
    expected = Recommender(source=LOG[LOG["user_id"] != "3"], places=[{"venue": "2", "closed": True}])
    expected.observe(new_visit)
    for replica in (writer, current, lagging, open_replica(journal)):
        replica.synchronize()
        assert replica.store.count_visits("3") == 1
        assert replica.store.get_venue("home") == expected.store.get_venue("home")
        assert_same_results(replica, expected)
    assert Recommender(source=[BASE_VISITS, journal.location]).store.count_visits("3") == 1


def test_changes_during_startup_are_applied(journal, open_replica, monkeypatch):
    writer = open_replica(journal)
    writer.observe(LATER_VISITS[:100])

    def write_and_load_state(*arguments):
        writer.observe(LATER_VISITS[100:])
        writer.forget("3")
        return load_state(*arguments)

    monkeypatch.setattr("recbole_stgcan.serving.recommender.load_state", write_and_load_state)
    assert_same_results(open_replica(journal), writer)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_worker_writes_and_leaves_parent_usable(journal, open_replica):
    parent = open_replica(journal)
    parent.warm_up()
    parent.start_following()
    parent.prepare_fork()
    if not (pid := os.fork()):
        exit_code = 1
        try:
            parent.start_following()
            parent.observe(VISIT)
            parent.close()
            exit_code = 0
        finally:
            os._exit(exit_code)
    assert os.waitpid(pid, 0)[1] == 0
    assert "visitor" not in parent.store
    parent.start_following()
    wait_until(lambda: "visitor" in parent.store)


def test_shared_sqlite_journal_refuses_other_server_and_forget(tmp_path, open_replica):
    path = tmp_path / "live.db"
    with share_journal(path) as journal:
        open_replica(journal).close()
        with pytest.raises(UserError, match="in use"):
            open_replica(path)
        with pytest.raises(UserError, match="in use"):
            recbole_stgcan.forget(journal=path, user="3")


def test_visit_hook_runs_once_before_visits_apply(tmp_path, open_replica):
    calls = []

    def record_call(visits):
        calls.append(([visit.user for visit in visits], "visitor" in writer.store, len(writer.recommend("1", k=1))))
        raise RuntimeError

    with share_journal(tmp_path / "live.db") as journal:
        writer, follower = open_replica(journal), open_replica(journal)
        writer.visit_hook = follower.visit_hook = record_call
        assert [writer.observe(VISIT).added, follower.observe(VISIT).added] == [1, 0]
    assert calls == [(["visitor"], False, 1)]
    assert "visitor" in writer.store


def test_forget_command_cleans_run_directory_of_running_and_stopped_replica(postgres_url, tmp_path):
    running, stopped = (
        recbole_stgcan.train(
            "CountNet",
            "log",
            source=BASE_VISITS,
            data_path=str(tmp_path / name),
            output=tmp_path / name / "run",
            epochs=0,
        ).folder
        for name in ("running", "stopped")
    )

    def has_user(run_directory):
        rows = (run_directory.parent / "log/log.inter").read_text().splitlines()
        return "3" in Run(run_directory).vocabulary.users or any(row.startswith("3\t") for row in rows)

    with Recommender(running, journal=postgres_url) as replica:
        replica.observe(VISIT | {"user": "3"})
        assert recbole_stgcan.forget(journal=postgres_url, user="3") == 1
        wait_until(lambda: "3" not in replica.store)
    assert [has_user(running), has_user(stopped)] == [False, True]
    Recommender(stopped, journal=postgres_url).close()
    assert not has_user(stopped)


def test_outage_fails_writes_only_and_replicas_reconnect(postgres_server, postgres_url, open_replica, caplog):
    caplog.set_level(logging.DEBUG)
    follower = open_replica(postgres_url)
    writer, idle = (open_replica(SharedJournal(postgres_url)) for _ in range(2))
    writer.observe(LATER_VISITS[:100])
    postgres_server.kill()
    for write in (lambda: writer.observe(VISIT), lambda: writer.add_places(KIOSK), lambda: writer.forget("3")):
        with pytest.raises(UnavailableError) as error:
            write()
        assert PASSWORD not in "".join(traceback.format_exception(error.value))
    assert len(writer.recommend("3")) == 10
    wait_until(lambda: not follower.get_journal_status().is_connected)
    postgres_server.start()
    assert idle.observe(LATER_VISITS) == (200, 100)  # its first statement finds the connection lost
    wait_until(lambda: follower.get_journal_status().is_connected)

    follower.synchronize()
    assert_same_results(follower, Recommender(source=LOG))
    assert "Cannot follow the journal" in caplog.text
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize("is_committed", [False, True])
def test_connection_loss_around_commit_applies_visit_once(is_committed, postgres_url, open_replica, monkeypatch):
    replica = open_replica(SharedJournal(postgres_url))
    commit = psycopg.Connection.commit

    def lose_connection(connection):
        if is_committed:
            commit(connection)
        connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    with monkeypatch.context() as patch:
        patch.setattr(psycopg.Connection, "commit", lose_connection)
        with pytest.raises(UnavailableError):
            replica.observe(VISIT)
    assert "visitor" not in replica.store
    assert replica.observe(VISIT) == ((0, 1) if is_committed else (1, 0))
    assert replica.store.count_visits("visitor") == len(read_journal(postgres_url)[0]) == 1


def test_database_restored_from_backup_is_refused(postgres_url, open_replica):
    replica = open_replica(SharedJournal(postgres_url))
    replica.observe(VISIT)
    with psycopg.connect(postgres_url) as connection:
        connection.execute("DELETE FROM stgcan.visits; UPDATE stgcan.head SET last_id = 0")
    with pytest.raises(StorageError, match="restored or replaced"):
        replica.observe(LATER_VISITS)


def test_database_without_journal_is_not_modified_by_readers(postgres_url):
    for open_journal in (read_journal, lambda url: recbole_stgcan.forget(journal=url, user="3"), read_journal):
        with pytest.raises(UserError, match="not a journal") as error:
            open_journal(postgres_url)
        assert PASSWORD not in str(error.value)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://stgcan:hunter2@127.0.0.1:{port}/postgres",
        "postgresql://stgcan@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://stgcan:%zzhunter2@127.0.0.1:{port}/postgres",
        "mysql://stgcan:hunter2@127.0.0.1:{port}/postgres",
    ],
)
def test_error_for_bad_url_omits_password(template, postgres_server, postgres_url):
    url = template.format(port=postgres_server.port)
    with pytest.raises(UserError) as error:
        Recommender(source=BASE_VISITS, journal=url)
    assert "hunter2" not in "".join(traceback.format_exception(error.value))
