"""Reuse, rebuilding and crash recovery of a dataset directory."""

import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from recbole_stgcan.dataset_prep.atomic import read_atomic_files
from recbole_stgcan.errors import UserError

NO_FILTER = {"min_user_checkins": 1, "min_venue_checkins": 1}
SCRIPT_PREFIX = """
import logging, os, pathlib, signal, sys
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.prepare import open_prepared_dataset
logging.basicConfig(level=logging.INFO)
def update_dataset(source=None, **options):
    source = source and pathlib.Path(source)
    with open_prepared_dataset("mine", pathlib.Path(sys.argv[1]), source, PrepareOptions(**options), None):
        pass
"""


@pytest.fixture
def directory(update_dataset, visits, write_file):
    return update_dataset(write_file(visits), **NO_FILTER)


@pytest.fixture
def start_process(tmp_path):
    def start_process(code, **environment):
        command = [sys.executable, "-c", SCRIPT_PREFIX + code, tmp_path / "data"]
        root = Path(__file__).parents[2]
        return subprocess.Popen(command, cwd=root, env=os.environ | environment, stderr=subprocess.PIPE, text=True)

    return start_process


def count_visits(directory):
    return len(read_atomic_files(directory).inter)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_unchanged_dataset_is_reused_without_logging(directory, update_dataset, visits, write_file, caplog):
    caplog.set_level(logging.INFO)
    update_dataset()
    update_dataset(min_user_checkins=1, keep_duplicates=False)
    update_dataset(write_file(visits), **NO_FILTER)
    assert not caplog.text
    update_dataset(min_user_checkins=2)
    assert "users with at least 2" in caplog.text


@pytest.mark.slow
def test_reuse_imports_neither_pandas_nor_pyarrow(directory, start_process):
    process = start_process("update_dataset(); sys.exit('pandas' in sys.modules or 'pyarrow' in sys.modules)")
    assert (process.communicate()[1], process.returncode) == ("", 0)


def test_changed_source_triggers_rebuild(directory, update_dataset, visits, write_file):
    write_file(visits[:9])
    assert count_visits(update_dataset()) == 9
    assert count_visits(update_dataset(visits[:8], **NO_FILTER)) == 8
    assert count_visits(update_dataset(visits[:7], **NO_FILTER)) == 7


def test_moved_source_is_tracked_at_new_path(directory, update_dataset, tmp_path, visits, write_file):
    update_dataset((tmp_path / "log.csv").rename(tmp_path / "moved.csv"), **NO_FILTER)
    write_file(visits[:9], "moved.csv")
    assert count_visits(update_dataset()) == 9


def test_dataset_without_source_is_reused_but_not_rebuilt(directory, update_dataset, tmp_path):
    (tmp_path / "log.csv").unlink()
    assert count_visits(update_dataset()) == 30
    with pytest.raises(UserError, match=r"other options.*log.csv.*--source"):
        update_dataset(min_user_checkins=2)


def test_failed_rebuild_preserves_files(directory, update_dataset, write_file):
    original_files = read_files(directory)
    with pytest.raises(UserError):
        update_dataset(write_file("nonsense", "bad.csv"))
    assert read_files(directory) == original_files


@pytest.mark.parametrize(
    ("suffix", "column", "expected"), [("tkg", "relation_id", "likes"), ("gps", "latitude", 35.25)]
)
def test_edited_file_is_used_and_blocks_rebuild(suffix, column, expected, directory, update_dataset, tmp_path):
    path = directory / f"mine.{suffix}"
    path.write_text(path.read_text().replace("35.5\t", "35.25\t").replace("visit", "likes"))
    original_files = read_files(directory)
    files = read_atomic_files(update_dataset(tmp_path / "log.csv", **NO_FILTER))
    assert getattr(files, suffix)[column][0] == expected
    with pytest.raises(UserError, match=f"edits made to mine.{suffix}"):
        update_dataset(min_user_checkins=2)
    assert read_files(directory) == original_files
    path.unlink()
    assert count_visits(update_dataset(min_user_checkins=2)) == 30


def test_rebuild_keeps_user_files_and_deletes_stale_files(directory, update_dataset, visits):
    (directory / "notes.txt").write_text("keep")
    update_dataset(visits.drop(columns="category"), **NO_FILTER)
    assert set(read_files(directory)) == {"manifest.json", "mine.inter", "mine.gps", "mine.tkg", "notes.txt"}


def test_unmanaged_directory_is_used_and_never_replaced(directory, update_dataset, visits):
    expected = read_atomic_files(directory)
    for name in ("manifest.json", "mine.tkg"):
        (directory / name).unlink()
    inter = pd.read_csv(directory / "mine.inter", sep="\t").drop(columns="utc_offset:float")
    inter[::-1].astype({"timestamp:float": float}).to_csv(directory / "mine.inter", sep="\t", index=False)
    original_files = read_files(directory)
    files = read_atomic_files(update_dataset())
    assert files.manifest == {}
    pd.testing.assert_frame_equal(files.inter, expected.inter)
    pd.testing.assert_frame_equal(files.tkg, expected.tkg)
    with pytest.raises(UserError, match="never replaced"):
        update_dataset(visits, **NO_FILTER)
    assert read_files(directory) == original_files


@pytest.mark.parametrize(
    ("name", "corrupt_text", "expected_message"),
    [
        ("manifest.json", lambda text: text[:50], "manifest.json is damaged"),
        ("manifest.json", lambda text: json.dumps({"format_version": 99}), "newer"),
        ("mine.inter", lambda text: text[: text.rindex("u2")], "lost rows"),
        ("mine.inter", lambda text: text[:-12], "mine.inter is damaged"),
        ("mine.tkg", lambda text: "", "no column head_id"),
        ("mine.tkg", lambda text: text + "u0\tvisit\tv0\t\n", "no timestamp in row 31"),
        ("mine.gps", lambda text: text.replace("v1", "v9"), "no position for venue v1"),
        ("mine.gps", lambda text: text + "v1\t1\t1\n", "more than one position"),
        ("mine.gps", lambda text: text.replace("35.5\t", "135.5\t"), "out of range"),
    ],
)
def test_corrupt_directory_is_rejected(name, corrupt_text, expected_message, directory):
    (directory / name).write_text(corrupt_text((directory / name).read_text()))
    with pytest.raises(UserError, match=expected_message):
        read_atomic_files(directory)


@pytest.mark.parametrize("rename_count", [0, 1])
@pytest.mark.slow
def test_killed_rebuild_preserves_old_dataset(rename_count, directory, update_dataset, start_process):
    original_files = read_files(directory)
    process = start_process(f"""
real_rename = pathlib.Path.rename
counter = iter(range(9))
def rename_or_kill(*arguments):
    if next(counter) == {rename_count}:
        os.kill(os.getpid(), signal.SIGKILL)
    return real_rename(*arguments)
pathlib.Path.rename = rename_or_kill
update_dataset(min_venue_checkins=4)
""")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert read_files(update_dataset()) == original_files
    assert count_visits(update_dataset(min_venue_checkins=4)) < 30
    assert {path.name for path in directory.parent.iterdir() if path.is_dir()} == {"mine"}


@pytest.mark.slow
def test_concurrent_processes_build_once_in_any_timezone_and_locale(
    start_process, visits, write_file, tmp_path, convert_source
):
    source = write_file(visits.assign(time=visits.time.dt.tz_convert("Asia/Tokyo").dt.strftime("%d %b %Y %H:%M:%S")))
    code = f"update_dataset({str(source)!r}, **{NO_FILTER})"
    processes = [start_process(code, TZ="America/Denver", LC_ALL="C", PYTHONUTF8="0") for _ in range(2)]
    logs = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert logs.count("Preparing mine") == 1
    assert convert_source(visits).items() <= read_files(tmp_path / "data" / "mine").items()


@pytest.mark.slow
def test_recbole_loads_atomic_files(visits, update_dataset):
    from recbole.data.dataset import KnowledgeBasedDataset
    from recbole.utils import FeatureSource

    special_labels = {"v0": '"quoted', "v1": "tab\tbed", "v2": "two\nlines", "v3": "a:b c", "v4": "東京"}
    names = visits.venue_id.map(special_labels)
    directory = update_dataset(visits.assign(venue_id=names, category=names), **NO_FILTER)
    # RecBole's own file loader, without the configuration and remapping around it.
    dataset = KnowledgeBasedDataset.__new__(KnowledgeBasedDataset)
    dataset.config = {"field_separator": "\t", "encoding": "utf-8", "seq_separator": " "}
    dataset.config |= {"load_col": None, "unload_col": None}
    dataset.logger = logging.getLogger()
    dataset.field2source = {}
    dataset.field2type = {}
    dataset.field2seqlen = {}
    dataset.field2bucketnum = {}
    files = read_atomic_files(directory)
    for suffix in ("inter", "item", "gps", "tkg", "kg", "link"):
        actual = dataset._load_feat(directory / f"mine.{suffix}", FeatureSource.INTERACTION)
        assert actual.to_dict("list") == getattr(files, suffix).to_dict("list")
