"""User deletion from journals, and its persistence across retries, restarts and retraining."""

import json
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import recbole_stgcan
from recbole_stgcan import Recommender, Run, UserError
from recbole_stgcan.cli.main import main
from recbole_stgcan.dataset_prep import tombstones
from recbole_stgcan.serving.results import UnknownUserError
from tests.storage.support import (
    HOME_VISITS,
    LOG,
    MARKERS,
    OTHER_VISITS,
    SIMULATED_LOG,
    USER,
    USER_VISITS,
    append_visits,
    compute_scores,
    create_visit,
    find_markers,
    read_files,
    train_run,
)


@pytest.mark.slow
def test_forget_removes_user_from_journal_file(tmp_path):
    with Recommender(source=SIMULATED_LOG, journal=tmp_path / "live.db") as recommender:
        for visit in LOG[:150].assign(time=LOG["time"] + pd.Timedelta(days=400)).to_dict("records"):
            recommender.observe(visit)
    assert find_markers(tmp_path) == list(MARKERS)
    main(["forget", f"--journal={tmp_path / 'live.db'}", f"--user={USER}"])
    assert find_markers(tmp_path) == []


@pytest.mark.slow
def test_journal_tombstone_applies_to_read_only_run(tmp_path, monkeypatch):
    log = append_visits(LOG, create_visit(USER, -600))
    run = train_run("Habit", tmp_path, log)
    with monkeypatch.context() as patch, Recommender(run.folder, journal=tmp_path / "live.db") as recommender:
        patch.setattr(os, "access", lambda *_: False)
        recommender.forget(USER)
    assert USER in Run(run.folder).vocabulary.users
    with Recommender(run.folder, journal=tmp_path / "live.db") as restarted:
        pd.testing.assert_series_equal(
            compute_scores(restarted), compute_scores(Recommender(source=OTHER_VISITS, model="Habit"))
        )


@pytest.mark.slow
def test_journal_tombstone_keeps_later_visits_in_run(tmp_path):
    later_visits = [create_visit(USER, 3600), create_visit(USER, 7200)]
    run = train_run("Habit", tmp_path, append_visits(LOG, *later_visits))
    with Recommender(source=LOG, journal=tmp_path / "live.db") as recommender:
        recommender.forget(USER)
    expected = Recommender(source=append_visits(OTHER_VISITS, *later_visits), model="Habit")
    with Recommender(run.folder, journal=tmp_path / "live.db") as restarted:
        assert restarted.store.dataset.checkins.position.tolist() == expected.store.dataset.checkins.position.tolist()
        assert restarted.store.get_venue("her-own-flat") is None


@pytest.mark.parametrize("has_journal", [False, True])
def test_retried_visits_are_ignored_and_counted(has_journal, tmp_path):
    with Recommender(source=LOG, journal=tmp_path / "live.db" if has_journal else None) as recommender:
        recommender.forget(USER)
        # The deleted home is unknown and has no position here, which is an error only for a visit that counts.
        counts = recommender.observe(pd.concat([USER_VISITS, OTHER_VISITS[:2]])[["user_id", "venue_id", "time"]])
        assert counts == (0, 2)
        assert counts._asdict() == {"added": 0, "already_held": 2, "ignored": len(USER_VISITS)}
        assert recommender.observe(create_visit(USER, -600)).ignored == 1  # made before the deletion, never stored
        assert USER not in recommender.store
        assert recommender.observe(create_visit(USER, 0))._asdict() == {"added": 1, "already_held": 0}


def test_request_history_ignores_deleted_visits():
    recommender = Recommender(source=LOG)
    recommender.forget(USER)
    with pytest.raises(UserError, match="dated before its user was deleted"):
        recommender.recommend(history=USER_VISITS)
    later_visit = create_visit(USER, 0)
    actual = recommender.recommend(history=append_visits(USER_VISITS, later_visit))
    pd.testing.assert_frame_equal(actual, recommender.recommend(history=[later_visit]))
    assert actual.attrs["skipped_visits"] == len(USER_VISITS)


def test_deleted_future_visit_does_not_block_earlier_new_visits(tmp_path):
    future_visit = create_visit(USER, 400 * 86_400)
    source = append_visits(LOG, future_visit)
    with Recommender(source=source, journal=tmp_path / "live.db") as recommender:
        recommender.forget(USER)
        assert recommender.observe(future_visit).ignored == 1
        assert recommender.observe(create_visit(USER, 60)).added == 1
    with Recommender(source=source, journal=tmp_path / "live.db") as restarted:
        assert restarted.store.count_visits(USER) == 1


def test_source_visits_after_deletion_count_for_known_and_unknown_ids(tmp_path, caplog):
    path = tmp_path / "live.db"
    with Recommender(source=LOG, journal=path) as recommender, pytest.raises(UserError, match="unknown is not in"):
        recommender.forget([USER, "unknown"])
    # In local time, which is 9 hours ahead of UTC, the visits of one hour ago appear to be in the future.
    source = append_visits(
        LOG, *(create_visit(user, offset_s) for user in (USER, "unknown") for offset_s in (-3600, 3600))
    )
    source["time"] = pd.to_datetime(source["time"], utc=True).dt.tz_convert("Asia/Tokyo").dt.tz_localize(None)
    with Recommender(source=source, journal=path) as restarted:
        for recommender in (restarted, Recommender(source=[source, path])):
            assert recommender.store.count_visits(USER) == recommender.store.count_visits("unknown") == 1
    assert f"Ignored {len(USER_VISITS) + 2} visits dated before" in caplog.text


def test_tombstone_reveals_no_visit_time(tmp_path):
    with Recommender(source=LOG, journal=tmp_path / "live.db") as recommender:
        started_s = int(time.time())
        recommender.forget(USER)
        (by_digest,) = recommender.store.tombstones.to_json().values()
    (((_, cutoff_s),),) = by_digest.values()
    assert started_s - 1 <= cutoff_s <= time.time()
    assert USER not in json.dumps(by_digest)


@pytest.mark.parametrize("is_home_in_source", [False, True])
@pytest.mark.parametrize("is_server_running", [False, True])
def test_forget_deletes_name_of_exclusive_venue_only(is_server_running, is_home_in_source, tmp_path):
    path = tmp_path / "live.db"
    shared_venue = create_visit(USER, 0)["venue_id"]
    kiosk = {"venue_id": "kiosk", "latitude": 35.6, "longitude": 139.6}
    source = LOG if is_home_in_source else OTHER_VISITS
    with Recommender(source=source, journal=path) as recommender:
        recommender.observe(append_visits(HOME_VISITS, create_visit(USER, -9000), create_visit(USER, -600) | kiosk))
        recommender.add_places([{"venue": "her-own-flat", "name": "Secret"}, {"venue": shared_venue, "name": "Shared"}])
        recommender.add_places(kiosk | {"name": "Kiosk", "public": True})
        if is_server_running:
            recommender.forget(USER)
            assert recommender.store.get_venue("her-own-flat") is None
    if not is_server_running:
        recbole_stgcan.forget(journal=path, user=USER)
    assert b"Secret" not in path.read_bytes()
    assert find_markers(tmp_path) == []
    with Recommender(source=source, journal=path) as restarted:
        assert [restarted.store.get_venue(venue).name for venue in (shared_venue, "kiosk")] == ["Shared", "Kiosk"]


@pytest.mark.slow
def test_forget_deletes_journal_venue_name_from_retrained_run(tmp_path):
    path = tmp_path / "live.db"
    with Recommender(source=LOG, journal=path) as recommender:
        recommender.add_places({"venue": "her-own-flat", "name": "Secret"})
    run = train_run("Habit", tmp_path, [LOG, path])
    assert b"Secret" in read_files(run.folder)
    recbole_stgcan.forget(run.folder, journal=path, user=USER)
    assert b"Secret" not in read_files(tmp_path)
    assert find_markers(tmp_path) == []


PROPERTY_USERS = [USER, "grace-hopper", "alan-turing"]
property_users = st.sampled_from(PROPERTY_USERS)
operations = st.one_of(
    st.tuples(st.just("visit"), property_users, st.sampled_from(["home", "shared", "known"])),
    st.tuples(st.just("delete"), property_users, st.sampled_from(["server", "command"])),
    st.tuples(st.sampled_from(["retry", "restart", "retrain"]), st.none(), st.none()),
)


def build_visit(user, venue_kind, time_s):
    venue = {
        "home": {"venue_id": f"home-of-{user}", "latitude": 35.61, "longitude": 139.61, "category": "Home"},
        "shared": {"venue_id": "shared", "latitude": 35.69, "longitude": 139.71, "category": "Kiosk"},
        "known": {},
    }[venue_kind]
    return SIMULATED_LOG.iloc[0].to_dict() | venue | {"user_id": user, "time": pd.Timestamp(time_s, unit="s", tz="UTC")}


@pytest.mark.slow
@settings(max_examples=6)
@given(st.lists(operations, min_size=5, max_size=10))
@example(
    [
        *[("visit", user, venue) for user in PROPERTY_USERS[:2] for venue in ("shared", "home")],
        ("retrain", None, None),
        ("delete", USER, "server"),
        ("retry", None, None),
        ("retrain", None, None),
        ("visit", USER, "known"),
        ("delete", "grace-hopper", "command"),
        ("retrain", None, None),
        ("retry", None, None),
    ]
)
def test_erasure_equals_log_without_deleted_visits(operation_sequence):
    """The model is the pretrained CountNet with no training epoch, so no trained weight depends on the log."""
    sent_visits = LOG.to_dict("records")
    expected_visits = list(sent_visits)
    now_s = int(LOG["time"].max().timestamp())
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        directory = Path(name)
        journal = directory / "live.db"
        patch.setattr(tombstones, "time", SimpleNamespace(time=lambda: now_s))
        run_directory = train_run("CountNet", directory, epochs=0).folder
        recommender = Recommender(run_directory, journal=journal)
        for operation, user, variant in operation_sequence:
            now_s += 3600
            if operation == "visit":
                sent_visits.append(build_visit(user, variant, now_s))
                expected_visits.append(sent_visits[-1])
                assert recommender.observe(sent_visits[-1]) == (1, 0)
            elif operation == "retry":
                counts = recommender.observe(sent_visits)
                assert counts == (0, len(expected_visits))
                assert counts.ignored == len(sent_visits) - len(expected_visits)
            elif variant == "server":
                with suppress(UnknownUserError):
                    recommender.forget(user)
            else:
                recommender.close()
                if operation == "delete" and any(visit["user_id"] == user for visit in expected_visits):
                    recbole_stgcan.forget(run_directory, journal=journal, user=user)
                elif operation == "retrain":
                    shutil.rmtree(run_directory)
                    train_run("CountNet", directory, [pd.DataFrame(sent_visits[: len(LOG)]), journal], epochs=0)
                recommender = Recommender(run_directory, journal=journal)
            if operation == "delete":
                expected_visits = [visit for visit in expected_visits if visit["user_id"] != user]
            content = read_files(directory)
            for absent_user in set(PROPERTY_USERS) - {visit["user_id"] for visit in expected_visits}:
                assert absent_user.encode() not in content
        with recommender:
            expected = Recommender(source=pd.DataFrame(expected_visits)).recommend(k=99)
            pd.testing.assert_frame_equal(recommender.recommend(k=99), expected, rtol=1e-4)
