"""User deletion from the dataset directory that a run was trained on."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan import Recommender, UserError
from recbole_stgcan.dataset_prep.atomic import read_atomic_files
from tests.storage.support import (
    LOG,
    MARKERS,
    OTHER_VISITS,
    USER,
    USER_VISITS,
    append_visits,
    create_visit,
    find_markers,
    train_run,
)
from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("version", ["format_1", "format_2", "format_4"])
def test_forget_finds_released_dataset_from_another_working_directory(version, tmp_path):
    for name in ("dataset", "runs/Habit"):
        shutil.copytree(ROOT / "tests/released" / version / name, tmp_path / name)
    original = read_atomic_files(tmp_path / "dataset/town").inter
    with pytest.raises(UserError, match="nobody is not in the run"):
        recbole_stgcan.forget(tmp_path / "runs/Habit", user="nobody")
    recbole_stgcan.forget(tmp_path / "runs/Habit", user="1")
    expected = original[original["user_id"] != "1"]
    retrained = recbole_stgcan.train("Habit", "town", data_path=str(tmp_path / "dataset"), output=tmp_path / "new")
    assert read_atomic_files(tmp_path / "dataset/town").inter.to_numpy().tolist() == expected.to_numpy().tolist()
    assert "1" not in retrained.vocabulary.users


@pytest.mark.slow
def test_deleted_user_is_excluded_from_reused_and_rebuilt_dataset(tmp_path):
    run = train_run("Habit", tmp_path)
    recbole_stgcan.forget(run.folder, user=USER)
    expected_directory = recbole_stgcan.prepare("log", source=OTHER_VISITS, data_path=str(tmp_path / "expected"))
    for expected_path in expected_directory.glob("log.*"):
        assert (tmp_path / "dataset/log" / expected_path.name).read_bytes() == expected_path.read_bytes()
    train_run("Habit", tmp_path, name="reused")
    rebuilt = train_run("Habit", tmp_path, name="rebuilt", merge_within_minutes=5)
    assert find_markers(tmp_path) == []
    for run_directory in (run.folder, rebuilt.folder):
        assert Recommender(run_directory).observe(USER_VISITS).ignored == len(USER_VISITS)
    extended = train_run("Habit", tmp_path, append_visits(LOG, create_visit(USER, 60)), name="extended")
    assert Recommender(extended.folder).store.count_visits(USER) == 1


@pytest.mark.slow
def test_forget_updates_moved_dataset_and_not_unrelated_one(tmp_path, caplog):
    run = train_run("Habit", tmp_path)
    (tmp_path / "dataset").rename(tmp_path / "moved")
    unrelated_log = LOG.assign(time=LOG["time"] + pd.Timedelta(days=700))
    recbole_stgcan.prepare("log", source=unrelated_log, data_path=str(tmp_path / "dataset"))
    recbole_stgcan.forget(run.folder, user=USER)
    assert "repeat forget with --data_path" in caplog.text
    recbole_stgcan.forget(run.folder, user=USER, data_path=tmp_path / "moved")
    assert find_markers(tmp_path / "moved") == []
    assert find_markers(tmp_path / "dataset") == list(MARKERS)


@pytest.mark.slow
def test_forget_preserves_edits_to_dataset_files(tmp_path):
    run = train_run("Habit", tmp_path)
    path = tmp_path / "dataset/log/log.kg"
    path.write_text(path.read_text() + "\nvenue:2\tnear\tvenue:3\n")
    recbole_stgcan.forget(run.folder, user=USER)
    assert path.read_text().endswith("venue:2\tnear\tvenue:3\n")
    assert find_markers(tmp_path) == []
    with pytest.raises(UserError, match=r"edits made to log\.kg"):
        train_run("Habit", tmp_path, name="rebuilt", merge_within_minutes=5)


@pytest.mark.slow
def test_forget_reports_read_only_dataset(tmp_path, monkeypatch, caplog):
    run = train_run("Habit", tmp_path)
    make_directory = Path.mkdir

    def deny_dataset_writes(path, *arguments, **options):  # permission bits do not restrict root
        if path.is_relative_to(tmp_path / "dataset"):
            raise PermissionError(13, "Permission denied")
        make_directory(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", deny_dataset_writes)
        with pytest.raises(UserError, match=r"Cannot write .*log: Permission denied"):
            recbole_stgcan.forget(run.folder, user=USER)
        assert find_markers(run.folder) == []
        assert Recommender(run.folder).forget("2") > 0
        assert "dataset directory still contains a deleted user" in caplog.text
    recbole_stgcan.forget(run.folder, user=USER)
    assert find_markers(tmp_path) == []
