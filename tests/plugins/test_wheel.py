"""The built wheel, installed outside the checkout together with a plug-in package."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.plugins import example_models
from tests.support import ROOT, run_python, simulate_small_log

PLUGIN_PYPROJECT = """
[project]
name = "example-plugin"
version = "1"
entry-points."recbole_stgcan.models" = {LastVenue = "example_models:LastVenueModel"}
"""
# The commands share one process, because importing torch takes longer than either.
REPORT_AND_CHECK_SCRIPT = """
from recbole_stgcan.cli.main import main
main(["report", "--run=out"])
main(["check", "--model=lastvenue"])
"""


@pytest.fixture
def site_directory(tmp_path):
    """A directory into which the wheels of this package and of the plug-in are installed."""
    package_directory = tmp_path / "package"
    for name in ("recbole_stgcan", "dataset_prep", "properties"):
        shutil.copytree(ROOT / name, package_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "requirements-serving.txt", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, package_directory)
    plugin_directory = tmp_path / "plugin"
    plugin_directory.mkdir()
    shutil.copy(example_models.__file__, plugin_directory)
    (plugin_directory / "pyproject.toml").write_text(PLUGIN_PYPROJECT)
    for directory in (package_directory, plugin_directory):
        run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path / "wheels", cwd=directory)
    pip_options = ("--no-deps", "--no-index", "--no-compile", "--target", tmp_path / "site")
    run_python("-m", "pip", "install", *pip_options, *(tmp_path / "wheels").iterdir(), cwd=tmp_path)
    for path in ROOT.glob(
        "recbole_stgcan/*/__pycache__/*.nb[ic]"
    ):  # Numba's cache is keyed by the source, not its path
        (cache_directory := tmp_path / "site" / path.parent.relative_to(ROOT)).mkdir(exist_ok=True)
        shutil.copy(path, cache_directory)
    return tmp_path / "site"


@pytest.mark.slow
def test_installed_wheel_runs_commands_with_plugin(site_directory, tmp_path):
    run_installed = partial(run_python, cwd=tmp_path, import_directory=site_directory)
    simulate_small_log().to_csv(tmp_path / "log.csv")
    module_path = run_installed("-c", "import recbole_stgcan.dataset_prep.options as module; print(module.__file__)")
    assert Path(module_path.strip()).is_relative_to(site_directory)

    options = ("--width=8", "--epochs=1", "--dataset=custom", "--source=log.csv", "--output=out")
    models = "--models=LastVenue,example_models:RecBoleStyleModel"
    run_installed(site_directory / "bin/stgcan", "compare", models, *options)
    labels = {row["label"] for row in json.loads((tmp_path / "out/results.json").read_text())}
    assert labels == {"LastVenue", "RecBoleStyleModel", "Habit"}
    assert "FAILED" not in run_installed("-c", REPORT_AND_CHECK_SCRIPT)

    stdout = run_installed("-m", "recbole_stgcan", "recommend", "--source=log.csv", "--user=7", "--format=json")
    recommendations = json.loads(stdout)
    assert len(recommendations) == 10
    assert recommendations[0]["probability"] > recommendations[-1]["probability"]
