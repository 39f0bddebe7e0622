"""A small visit table, and fixtures that convert a source into a dataset."""

import itertools

import pandas as pd
import pytest

from recbole_stgcan.dataset_prep.atomic import read_atomic_files
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.prepare import open_prepared_dataset


@pytest.fixture
def visits():
    """Return thirty visits in Tokyo by three users to five venues, 13 hours and 7 seconds apart."""
    venues = [row * row % 7 % 5 if row > 4 else row for row in range(30)]
    return pd.DataFrame(
        {
            "user_id": [f"u{row % 3}" for row in range(30)],
            "venue_id": [f"v{venue}" for venue in venues],
            "time": pd.date_range("2012-04-03 18:00:09", periods=30, freq="46807s", tz="UTC"),
            "latitude": [35.5 + venue / 64 for venue in venues],
            "longitude": [139.5 + venue / 32 for venue in venues],
            "category": [["Café", "Bar", "Park, big", "Gym", "Bar"][venue] for venue in venues],
        }
    )


@pytest.fixture
def venues(visits):
    """Return the venue table of `visits`."""
    return visits.drop_duplicates("venue_id")[["venue_id", "latitude", "longitude", "category"]]


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes a DataFrame, a string or bytes under `tmp_path`, and returns the path."""

    def write_file(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def update_dataset(tmp_path):
    """Return a function that builds, reuses or rebuilds a dataset in `tmp_path / "data"`, and returns its directory."""

    def update_dataset(source=None, venue_source=None, *, name="mine", data_path=tmp_path / "data", **options):
        with open_prepared_dataset(name, data_path, source, PrepareOptions(**options), venue_source) as directory:
            return directory

    return update_dataset


@pytest.fixture
def create_dataset(tmp_path, update_dataset):
    """Return a function that builds a dataset in a new directory. By default it does not merge stays."""
    data_paths = (tmp_path / f"data{index}" for index in itertools.count())
    return lambda source, **options: update_dataset(
        source, data_path=next(data_paths), **{"merge_within_minutes": 0} | options
    )


@pytest.fixture
def load_tables(create_dataset):
    """Return a function that converts a source into `AtomicFiles`."""
    return lambda source, **options: read_atomic_files(create_dataset(source, **options))


@pytest.fixture
def convert_source(create_dataset):
    """Return a function that converts a source into the bytes of its atomic files, by file name."""
    return lambda source, **options: {
        path.name: path.read_bytes() for path in create_dataset(source, **options).glob("mine.*")
    }
