"""The journal: replay, retraining, dataset fingerprints, venue updates and format migration."""

import logging
import shutil
import sqlite3
import threading
import time
from contextlib import closing

import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan import Recommender, UserError
from recbole_stgcan.dataset_prep import journal as journal_format
from recbole_stgcan.dataset_prep import journal_database
from recbole_stgcan.dataset_prep.simulate import simulate_city
from tests.support import ROOT, simulate_small_log

LOG = simulate_small_log().astype({"user_id": str, "venue_id": str}).sort_values("time")
BASE_VISITS = LOG[:1500]
LATER_VISITS = LOG[1500:]
KIOSK = {"venue": "kiosk", "latitude": 35.68, "longitude": 139.7, "name": "Kiosk", "public": True}


@pytest.fixture
def journal(tmp_path):
    """Return the path of a journal on BASE_VISITS that contains KIOSK and LATER_VISITS."""
    with Recommender(source=BASE_VISITS, journal=tmp_path / "live.db") as recommender:
        recommender.add_places(KIOSK)
        assert recommender.observe(LATER_VISITS[::-1][["user_id", "venue_id", "time"]]) == (300, 0)
        assert recommender.observe(LOG[1400:1600]) == (0, 200)
    return tmp_path / "live.db"


def assert_matches_full_log(recommender):
    expected = Recommender(source=LOG, places=[KIOSK]).recommend(k=99)
    pd.testing.assert_frame_equal(recommender.recommend(k=99), expected, rtol=1e-5)


@pytest.mark.slow
def test_restart_replays_journal(journal):
    with Recommender(source=BASE_VISITS, journal=journal) as restarted:
        assert_matches_full_log(restarted)
        assert restarted.observe(LATER_VISITS) == (0, 300)


@pytest.mark.slow
def test_journal_as_source_ignores_column_mapping_of_log(journal):
    renamed = BASE_VISITS.rename(columns={"user_id": "who"}).assign(
        time=BASE_VISITS["time"].dt.tz_convert("Asia/Tokyo").dt.strftime("%FT%TZ")
    )
    with Recommender(source=BASE_VISITS, journal=journal):  # A journal is readable while a writer has it open.
        assert_matches_full_log(Recommender(source=[renamed, journal], column="user=who", clock="local"))


@pytest.mark.slow
def test_retrained_run_replays_journal_without_duplicates(journal, tmp_path):
    options = {"data_path": str(tmp_path), "output": tmp_path / "run", "epochs": 0}
    run = recbole_stgcan.train("CountNet", "mine", source=[BASE_VISITS, journal], **options)
    with Recommender(run.folder, journal=journal) as retrained:
        assert_matches_full_log(retrained)
        assert len(retrained.store.snapshot.checkins) == len(run.load_dataset().checkins)


def test_journal_rejects_other_dataset_and_second_writer(journal):
    with pytest.raises(UserError, match=r"belongs to other data \(1,\d+ visits from"):
        Recommender(source=simulate_city(users=40, venues=40, checkins=1500, seed=2), journal=journal)
    with Recommender(source=BASE_VISITS[500:], journal=journal), pytest.raises(UserError, match="in use"):
        Recommender(source=BASE_VISITS, journal=journal)


def test_non_journal_file_is_rejected_and_unmodified(tmp_path):
    (tmp_path / "log.csv").write_text(BASE_VISITS.to_csv())
    with closing(sqlite3.connect(tmp_path / "app.db")) as database:
        database.execute("CREATE TABLE visits (id)")
    for path in (tmp_path / "log.csv", tmp_path / "app.db"):
        content = path.read_bytes()
        with pytest.raises(UserError, match=r"not a (journal|database)"):
            Recommender(source=BASE_VISITS, journal=path)
        assert path.read_bytes() == content


def test_source_column_mapping_does_not_remap_standard_keys(tmp_path):
    log = BASE_VISITS[["venue_id", "user_id", "time", "longitude", "latitude"]]
    log.to_csv(tmp_path / "bare.csv", header=False, index=False)
    column_numbers = {
        field: str(index) for index, field in enumerate(["venue", "user", "time", "longitude", "latitude"], 1)
    }
    swapped = log.rename(columns={"latitude": "longitude", "longitude": "latitude"})
    visit = {"user": "new", "venue": "kiosk", "time": 1717408800000, "latitude": 12.5, "longitude": 77.5}
    for source, column in (
        (tmp_path / "bare.csv", column_numbers),
        (swapped, ["latitude=longitude", "longitude=latitude"]),
    ):
        recommender = Recommender(source=source, column=column)
        recommender.observe([visit])
        assert "new" in recommender.store
        assert recommender.store.get_position("kiosk") == (12.5, 77.5)


def test_add_places_uses_source_column_mapping():
    recommender = Recommender(source=BASE_VISITS.rename(columns={"category": "kind"}), column="category=kind")
    recommender.add_places(KIOSK | {"kind": "Home"})
    assert recommender.store.get_venue("kiosk").category == "Home"


def test_float_formatted_id_is_same_user_in_every_batch():
    recommender = Recommender(source=BASE_VISITS)
    visit = {"user": "800.0", "venue": "1", "time": "2024-01-01T10:00Z"}
    assert [recommender.observe(batch).added for batch in ([visit, visit | {"user": "abc"}], [visit])] == [2, 0]
    assert recommender.forget("800.0") == 1
    with pytest.raises(UserError, match="unreadable time"):
        recommender.observe([visit | {"time": 10**400}])


@pytest.mark.slow
def test_venue_name_update_does_not_store_position(tmp_path):
    with Recommender(source=BASE_VISITS, journal=tmp_path / "live.db") as recommender:
        recommender.add_places([{"venue": venue, "name": "Named"} for venue in "12"])
    moved = [{"venue": "1", "latitude": 35.68, "longitude": 139.7}]
    log = BASE_VISITS[BASE_VISITS["venue_id"] != "2"]
    with Recommender(source=log, places=moved, allow_policy_overrides=True, journal=tmp_path / "live.db") as restarted:
        assert restarted.store.get_position("1") == (35.68, 139.7)
        assert restarted.store.get_venue("1").name == "Named"
        assert "2" not in set(restarted.recommend(k=99)["venue"])
        assert restarted.store.get_venue("2") is None
        restarted.observe(BASE_VISITS[BASE_VISITS["venue_id"] == "2"][:1])
        assert list(restarted.recommend("1", candidates="2")["name"]) == ["Named"]


@pytest.mark.parametrize("is_zero_bytes", [False, True])
def test_new_journal_logs_absolute_path_and_reopened_journal_logs_replay_count(
    is_zero_bytes, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "recbole_stgcan")
    if is_zero_bytes:
        (tmp_path / "live.db").touch()
    with Recommender(source=BASE_VISITS, journal="live.db") as recommender:
        recommender.observe(LATER_VISITS[:7])
    assert f"Created a new journal at {tmp_path / 'live.db'}" in caplog.text
    caplog.clear()
    Recommender(source=BASE_VISITS, journal="live.db").close()
    assert "Replayed 7 visits" in caplog.text
    assert "Created" not in caplog.text


def test_read_journal_times_out_on_locked_file(journal, monkeypatch):
    monkeypatch.setattr(journal_database, "BUSY_TIMEOUT_S", 0.05)
    with closing(sqlite3.connect(journal, check_same_thread=False)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        # If the timeout is ignored, the read succeeds after this rollback, so the test fails instead of hanging.
        timer = threading.Timer(5, connection.rollback)
        timer.start()
        try:
            with pytest.raises(UserError, match=r"locked\. The timeout is 0\.05 s"):
                journal_format.read_journal(journal)
        finally:
            timer.cancel()


@pytest.mark.parametrize("category", ["Home (private)", None])
def test_earlier_visit_does_not_change_known_venue(category, tmp_path):
    path = tmp_path / "live.db"
    home = {"venue": "home", "latitude": 35.68, "longitude": 139.7, "category": category}
    conflicting = {"venue": "home", "latitude": 40.7, "longitude": -74.0, "category": "Other"}
    with Recommender(source=BASE_VISITS, journal=path) as recommender:
        recommender.observe([home | {"user": user, "time": "2024-01-09T10:00Z"} for user in "abc"])
        expected = recommender.store.get_venue("home")
        # These outnumber the first three, and fall within the training period, whose rows vote on a description.
        recommender.observe([conflicting | {"user": user, "time": BASE_VISITS["time"].min()} for user in "defgh"])
        assert recommender.store.get_venue("home") == expected
    assert (expected.latitude, expected.category) == (35.68, category or "unknown")
    with Recommender(source=BASE_VISITS, journal=path) as restarted:
        assert restarted.store.get_venue("home") == expected
    assert Recommender(source=[BASE_VISITS, path]).store.get_venue("home") == expected


def test_visit_does_not_set_category_of_venue_from_add_places():
    recommender = Recommender(source=BASE_VISITS)
    recommender.add_places(KIOSK)
    expected = recommender.store.get_venue("kiosk")
    visit = {"user": "a", "venue": "kiosk", "time": "2024-01-09T10:00Z", "latitude": 1.5, "longitude": 2.5}
    recommender.observe(visit | {"category": "Other"})
    assert recommender.store.get_venue("kiosk") == expected


@pytest.mark.parametrize("is_closed_in_table", [True, False])
@pytest.mark.parametrize("base", ["source", "run"])
@pytest.mark.slow
def test_later_of_venue_table_and_journal_wins(base, is_closed_in_table, tmp_path, request):
    base_options = (
        {"source": BASE_VISITS} if base == "source" else {"run": request.getfixturevalue("trained_run")("Habit").folder}
    )
    table = [{"venue": "1", "closed": is_closed_in_table}]
    update = [{"venue": "1", "closed": not is_closed_in_table}]

    def restart_and_update(places, later_update=None):
        """Return whether the venue is closed at startup."""
        with Recommender(**base_options, places=places, journal=tmp_path / "live.db") as recommender:
            is_closed = recommender.store.get_venue("1").closed
            if later_update:
                recommender.add_places(later_update)
        return is_closed

    restart_and_update(None, update)
    assert restart_and_update(table) == is_closed_in_table
    assert restart_and_update(table, update) == is_closed_in_table
    assert restart_and_update(table) != is_closed_in_table
    assert restart_and_update(update) != is_closed_in_table
    assert restart_and_update(table) == is_closed_in_table


@pytest.mark.slow
def test_later_of_venue_table_and_journal_wins_in_retraining(tmp_path):
    path = tmp_path / "live.db"

    def retrain_and_open(name):
        options = {"places": [{"venue": "1", "closed": True}], "data_path": str(tmp_path), "output": tmp_path / name}
        return Recommender(
            recbole_stgcan.train("Habit", "log", source=[BASE_VISITS, path], **options).folder, journal=path
        )

    with Recommender(source=BASE_VISITS, journal=path) as recommender:
        recommender.add_places({"venue": "1", "closed": False})
    with retrain_and_open("first") as recommender:
        assert recommender.store.get_venue("1").closed
        recommender.add_places({"venue": "1", "closed": False})
    with retrain_and_open("second") as recommender:
        assert not recommender.store.get_venue("1").closed


@pytest.mark.parametrize(
    ("method", "arguments", "option"),
    [
        ("recommend", {}, {"min_venue_checkins": 5}),
        ("recommend", {}, {"column": "user=user_id"}),
        ("recommend", {"time": "now"}, {"timezone": "Asia/Tokyo"}),
        ("recommend", {"history": LATER_VISITS}, {"merge_within_minutes": 5}),
        ("observe", {"visits": LATER_VISITS}, {"min_user_checkins": 5}),
        ("observe", {"visits": LATER_VISITS}, {"encoding": "cp1252"}),
        ("add_places", {"places": KIOSK}, {"timezone": "Asia/Tokyo"}),
        ("add_places", {"places": KIOSK}, {"keep_duplicates": True}),
    ],
)
def test_option_with_no_effect_is_rejected(method, arguments, option):
    with pytest.raises(UserError, match=f"--{next(iter(option))} has no effect"):
        getattr(Recommender(source=BASE_VISITS), method)(**arguments, **option)


def test_format_1_journal_migration_preserves_rows_and_deletions(tmp_path):
    path = shutil.copyfile(ROOT / "tests/released/format_4/live.db", tmp_path / "live.db")
    source = simulate_city(users=15, venues=20, checkins=600, seed=7).astype({"user_id": str, "venue_id": str})
    with closing(sqlite3.connect(path)) as connection, connection:
        # A visit that arrived after its user's deletion, and a new venue that a later row with an earlier time moved.
        connection.executemany(
            "INSERT INTO visits VALUES (?, 'moved', ?, 540, ?, 139.7, ?)",
            [("4", 1_700_000_900, 35.1, "Bar"), ("5", 1_700_000_000, 35.2, None)],
        )
        expected_visits = {row[:3] for row in connection.execute("SELECT * FROM visits")}
        expected_venues = connection.execute("SELECT * FROM places").fetchall()
    content = path.read_bytes()
    retrained = Recommender(source=[source, path])
    assert path.read_bytes() == content
    with Recommender(source=source, journal=path) as migrated:
        for recommender in (retrained, migrated):
            assert recommender.store.count_visits("4") == 1
            assert recommender.store.get_venue("moved").latitude == 35.2
            assert recommender.store.get_venue("moved").category == "Bar"
        pd.testing.assert_frame_equal(migrated.recommend(), retrained.recommend(), rtol=1e-5)
        deleted_visits = source[source["user_id"] == "4"]
        assert migrated.observe(deleted_visits).ignored == len(deleted_visits)
        assert migrated.observe({"user": "4", "venue": "1", "time": int(time.time()) + 60}).added == 1
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (2,)
        assert {row[:3] for row in connection.execute("SELECT * FROM visits")} > expected_visits
        assert [row[:7] for row in connection.execute("SELECT * FROM places")] == expected_venues
