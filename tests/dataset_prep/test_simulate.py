"""The simulator of visit logs."""

import numpy as np
import pandas as pd
import pytest

from recbole_stgcan.dataset_prep.atomic import read_atomic_files
from recbole_stgcan.dataset_prep.simulate import simulate_city


def test_simulation_is_determined_by_seed():
    pd.testing.assert_frame_equal(simulate_city(9, 30, 400, seed=1), simulate_city(9, 30, 400, seed=1))
    assert not simulate_city(9, 30, 400, seed=1).equals(simulate_city(9, 30, 400, seed=2))


@pytest.mark.parametrize("sizes", [(1, 1, 1, 0, 1), (3, 7, 50, 0, 3), (50, 900, 60, 0, 2), (40, 45, 900, 0, 20)])
def test_edge_case_sizes_are_exact(sizes):
    frame = simulate_city(*sizes)
    assert (frame.user_id.nunique(), len(frame)) == (sizes[0], sizes[2])


@pytest.mark.slow
def test_multi_city_log_passes_frequency_filter_and_is_labeled(load_tables):
    files = load_tables(simulate_city(500, 600, 32_000, seed=0, cities=6), min_user_checkins=20, min_venue_checkins=20)
    visit_counts = files.inter.user_id.value_counts()
    assert (len(visit_counts), len(files.gps)) == (500, 600)
    assert visit_counts.max() > 5 * visit_counts.median()
    assert files.inter.utc_offset.nunique() >= 6
    assert files.manifest["simulated"]


@pytest.mark.slow
def test_demo_has_daily_patterns_and_short_trips(update_dataset):
    files = read_atomic_files(update_dataset(name="demo"))
    assert "simulated" in files.manifest["note"]
    table = files.inter.merge(files.gps).merge(files.item)
    hour = (table.timestamp // 60 + table.utc_offset) // 60 % 24
    is_home = table.category == "Home"
    assert len(table) > 19_000
    assert is_home[hour >= 20].mean() > 3 * is_home[hour.between(10, 15)].mean()
    assert 0.5 < table.duplicated(["user_id", "item_id"]).mean() < 0.9
    shuffled_distance = np.abs(np.diff(table.latitude.sample(frac=1, random_state=0))).mean()
    assert table.groupby("user_id", observed=True).latitude.diff().abs().mean() < 0.7 * shuffled_distance
