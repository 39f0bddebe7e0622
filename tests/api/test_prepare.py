"""The `prepare` function."""

import pytest

import recbole_stgcan
from recbole_stgcan import UserError
from tests.support import run_python, simulate_small_log

# Removes the training packages from the import system, as if they were not installed.
SCRIPT = """
import sys
from importlib.machinery import PathFinder

class CoreOnlyFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ("torch", "recbole", "ray") else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = CoreOnlyFinder
import recbole_stgcan

print(recbole_stgcan.prepare("mine", source="log.csv").as_posix())
try:
    recbole_stgcan.prepare("mine", timezon="UTC")
except recbole_stgcan.UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_prepare_works_without_torch_recbole_and_ray(tmp_path):
    simulate_small_log().to_csv(tmp_path / "log.csv", index=False)
    lines = run_python("-c", SCRIPT, cwd=tmp_path).splitlines()
    assert lines[-2:] == ["dataset/mine", "prepare has no setting --timezon. Did you mean timezone?"]
    assert (tmp_path / "dataset/mine/mine.inter").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name a dataset"),
        ({"dataset": "demo", "output": "x"}, "no --output"),
        ({"dataset": "demo", "data_path": 3}, "--data_path"),
    ],
)
def test_prepare_rejects_invalid_options(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        recbole_stgcan.prepare(**options)
