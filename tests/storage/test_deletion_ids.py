"""The parsing of the ids to delete. An id that contains a comma must never delete other users."""

import pytest

import recbole_stgcan
from recbole_stgcan import Recommender, Run, UserError
from recbole_stgcan.files import hash_json, write_json
from tests.storage.support import (
    SIMULATED_LOG,
    create_visit,
    train_run,
)


def test_forget_command_splits_list_and_reports_unknown_ids(tmp_path):
    path = tmp_path / "live.db"
    with Recommender(source=SIMULATED_LOG, journal=path) as recommender:
        recommender.observe([create_visit(user, -600) for user in ("a", "b", "c", "a,b")])
    assert recbole_stgcan.forget(journal=path, user="a,b") == 1
    with pytest.raises(UserError, match="User a,b is not in the journal"):
        recbole_stgcan.forget(journal=path, user="a,b")
    assert recbole_stgcan.forget(journal=path, user="b,a") == 2
    with pytest.raises(UserError, match=r"User x, y is not in the journal .* Removed 1 visits"):
        recbole_stgcan.forget(journal=path, user="x,c,y")


@pytest.mark.slow
def test_repeated_forget_of_id_with_comma_deletes_no_other_user_from_run(tmp_path):
    run = train_run("Habit", tmp_path, SIMULATED_LOG.replace({"user_id": {"3": "1,2"}}))
    recbole_stgcan.forget(run.folder, user="1,2")
    with pytest.raises(UserError, match="User 1,2 is not in the run"):
        recbole_stgcan.forget(run.folder, user="1,2")
    recbole_stgcan.forget(run.folder, user="4,5")
    assert set(SIMULATED_LOG["user_id"]) - set(Run(run.folder).vocabulary.users.list_ids()) == {"3", "4", "5"}


@pytest.mark.slow
def test_comma_list_is_rejected_after_deletion_without_tombstone(tmp_path, monkeypatch):
    run = train_run("Habit", tmp_path, SIMULATED_LOG.replace({"user_id": {"3": "1,2"}}))
    recbole_stgcan.forget(run.folder, user="1,2")
    manifest = Run(run.folder).manifest | {"format_version": 4}
    del manifest["manifest"]["tombstones"], manifest["has_unrecorded_deletions"]
    write_json(run.folder / "run.json", manifest | {"own_sha256": hash_json(manifest)})
    recbole_stgcan.forget(run.folder, user='["4", "5"]')  # upgrades the run
    with pytest.raises(UserError, match="--user=1,2 is ambiguous"):
        recbole_stgcan.forget(run.folder, user="1,2")


def test_recommender_never_splits_id_to_forget():
    recommender = Recommender(source=SIMULATED_LOG.replace({"user_id": {"3": "1,2"}}))
    assert recommender.forget("1,2") > 0
    assert recommender.forget("1,2") == 0
    assert {"1", "2"} <= set(recommender.store.list_users())


@pytest.mark.parametrize("user", ["a\tb", "a,\t\nb", "800.0"])
def test_id_is_normalized_identically_on_every_path(user):
    recommender = Recommender(source=SIMULATED_LOG)
    visit = create_visit(user, -600)
    recommender.observe(visit)
    assert len(recommender.recommend(user, k=1)) == 1
    assert recommender.forget(user) == 1
    assert recommender.observe(visit).ignored == 1
