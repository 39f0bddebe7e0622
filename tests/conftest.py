import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.postgres import postgres_server, postgres_url  # noqa: F401
from tests.startup import sitecustomize

STARTUP_DIRECTORY = str(Path(sitecustomize.__file__).parent)
LONGEST_FILES = ("test_model_conformance.py", "test_tune.py")

# The test data is tiny, and on a busy machine threads that spin for each other cost more than they gain.
os.environ["OMP_NUM_THREADS"] = "1"
# The tests spawn dozens of interpreters, each of which would otherwise compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.path.append(STARTUP_DIRECTORY)  # Ray's workers inherit sys.path instead of PYTHONPATH
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_DIRECTORY, os.environ.get("PYTHONPATH")]))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the files with few tests last, and they are the slowest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Order the files from slow to fast, so that xdist's workers finish together. Each file keeps its own order."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.name not in LONGEST_FILES, item.path not in slow_paths))


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    """Return the options that name a small prepared dataset."""
    import recbole_stgcan
    from tests.support import simulate_small_log

    options = {"dataset": "town", "data_path": str(tmp_path_factory.mktemp("dataset"))}
    recbole_stgcan.prepare(source=simulate_small_log(), **options)
    return options


@pytest.fixture(scope="session")
def trained_run(small_dataset, tmp_path_factory):
    """Return a function that trains a model on the small dataset once, and returns its run."""
    from functools import cache

    import recbole_stgcan

    @cache
    def get_run(model, **settings):
        return recbole_stgcan.train(model, **small_dataset, epochs=2, output=tmp_path_factory.mktemp("run"), **settings)

    return get_run
