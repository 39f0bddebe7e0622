"""The split settings, against naive implementations that use only the standard library."""

from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_stgcan import UserError
from recbole_stgcan.checking.fixtures import build_atomic_files
from recbole_stgcan.config.registry import build_settings, restore_settings
from recbole_stgcan.config.split_options import DEFAULT_SPLIT_OPTIONS
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.loading import build_dataset
from recbole_stgcan.data.protocols import apply_protocol
from recbole_stgcan.dataset_prep.atomic import compute_temporal_cutoffs
from recbole_stgcan.storage.migrations import upgrade_settings

DEFAULT_SETTINGS = build_settings("Habit", {})
START = datetime(2020, 1, 1, tzinfo=UTC)
# Each visit is (user, hours since START, venue, UTC offset in hours).
LOG_STRATEGY = st.lists(
    st.tuples(st.integers(1, 4), st.integers(0, 200), st.integers(1, 4), st.sampled_from([-5, 0, 9])),
    min_size=10,
    max_size=80,
).map(sorted)
PERCENTAGES_STRATEGY = st.sets(st.integers(1, 19), min_size=2, max_size=2).map(
    lambda twentieths: np.diff([0, *sorted(twentieths), 20]) * 5
)


def split_log(log, protocol, **settings):
    rows = pd.DataFrame(log, columns=["user", "hours", "venue", "offset_hours"])
    rows = rows.assign(time_s=int(START.timestamp()) + rows["hours"] * 3600, offset_min=rows["offset_hours"] * 60)
    split, is_target = apply_protocol(rows, protocol, 0, DEFAULT_SETTINGS.replace(**settings).split_options)
    return split.tolist(), is_target.tolist()


def format_ratios(percentages):
    return ",".join(f"0.{percentage:02}" for percentage in percentages)


def list_splits(row_count, percentages):
    train_count = row_count * percentages[0] // 100
    valid_count = row_count * (percentages[0] + percentages[1]) // 100 - train_count
    return [0] * train_count + [1] * valid_count + [2] * (row_count - train_count - valid_count)


@pytest.mark.slow
@given(LOG_STRATEGY, PERCENTAGES_STRATEGY)
def test_future_ratios_match_reference(log, percentages):
    # Equal times stay together, in the latest split that one of them reaches.
    split_by_time = dict(zip(sorted(visit[1] for visit in log), list_splits(len(log), percentages), strict=True))
    actual, _ = split_log(log, "future", split_ratios=format_ratios(percentages))
    assert actual == [split_by_time[visit[1]] for visit in log]


@pytest.mark.slow
@given(LOG_STRATEGY, PERCENTAGES_STRATEGY)
def test_user_ratios_match_reference(log, percentages):
    users = [visit[0] for visit in log]
    expected = [split for user in sorted(set(users)) for split in list_splits(users.count(user), percentages)]
    assert split_log(log, "user_ratio", split_ratios=format_ratios(percentages))[0] == expected


@pytest.mark.slow
@given(LOG_STRATEGY, st.integers(1, 3), st.integers(1, 3), st.sampled_from(["", "T06:00Z", "T06:00+09:00"]))
def test_split_dates_match_reference(log, train_days, valid_days, suffix):
    dates = [f"{START.date() + timedelta(days)}{suffix}" for days in (train_days, train_days + valid_days)]
    bounds = list(map(datetime.fromisoformat, dates))
    split_by_time = {}
    split = 0
    for _, hours, _, offset_hours in sorted(log, key=lambda visit: visit[1]):
        time = (START + timedelta(hours=hours)).astimezone(timezone(timedelta(hours=offset_hours)))
        split = max(split, sum((time if suffix else time.replace(tzinfo=None)) >= bound for bound in bounds))
        split_by_time[hours] = split
    expected = [split_by_time[visit[1]] for visit in log]
    if len(set(expected)) == 3:
        assert split_log(log, "future", split_dates=",".join(dates))[0] == expected
    else:
        with pytest.raises(UserError, match=r"--split_dates=.* The dataset covers 2020-01"):
            split_log(log, "future", split_dates=",".join(dates))


@pytest.mark.slow
@given(LOG_STRATEGY, PERCENTAGES_STRATEGY, st.sampled_from([0.5, 2, 6, 24, 72]), st.integers(1, 5))
def test_trajectory_settings_match_reference(log, percentages, gap_hours, min_length):
    trajectories = []
    for index, (user, hours, _, _) in enumerate(log):
        if not index or user != log[index - 1][0] or hours - log[index - 1][1] > gap_hours:
            trajectories.append([])
        trajectories[-1].append(index)
    trajectories = [trajectory for trajectory in trajectories if len(trajectory) >= min_length]
    retained = sorted((index for trajectory in trajectories for index in trajectory), key=lambda index: log[index][1])
    expected_splits = dict(zip(retained, list_splits(len(retained), percentages), strict=True))
    expected_targets = {index for trajectory in trajectories for index in trajectory[1:] if not expected_splits[index]}
    users = {log[index][0] for index in expected_targets}
    venues = {log[index][2] for index in expected_targets}
    expected_targets |= {
        last for *rest, last in trajectories if rest and log[last][0] in users and log[last][2] in venues
    }

    split, is_target = split_log(
        log,
        "trajectory",
        split_ratios=format_ratios(percentages),
        trajectory_gap_hours=gap_hours,
        min_trajectory_length=min_length,
    )
    assert split == [expected_splits.get(index, Split.DROPPED) for index in range(len(log))]
    assert {index for index in retained if is_target[index]} == expected_targets


@pytest.mark.slow
@given(LOG_STRATEGY)
def test_default_future_split_has_cutoffs_of_dataset_preparation(log):
    hours = np.array([visit[1] for visit in log])
    assert split_log(log, "future")[0] == np.searchsorted(compute_temporal_cutoffs(hours), hours, "right").tolist()


def test_gap_equal_to_decimal_limit_continues_trajectory():
    files = build_atomic_files([1] * 30, [1] * 30, np.arange(30) * 14_760 + np.arange(30) // 3)
    dataset = build_dataset(files, "trajectory", 0, {"trajectory_gap_hours": 4.1})
    assert len(dataset.checkins) == 30


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        *(
            ({"split_ratios": ratios}, "--split_ratios.*TRAIN,VALID,TEST")
            for ratios in ("0.8,0.2", "70,10,20", "0.8,0,0.2", "1.2,-0.1,-0.1", "nan,0.1,0.1", "")
        ),
        ({"split_dates": "2020-01-01"}, "--split_dates.*VALID_START,TEST_START"),
        ({"split_dates": "2020-02-01,2020-01-01"}, "ascending"),
        ({"split_dates": "2020-01-01,2020-02-01T00:00Z"}, "UTC offset on both"),
        ({"split_dates": "01/02/2020,01/03/2020"}, "--split_dates.*ISO 8601"),
        ({"split_dates": "2020-01-01,2020-02-01", "split_ratios": "0.8,0.1,0.1"}, "only one of them"),
        ({"split_dates": "2020-01-01,2020-02-01", "protocol": "user_ratio"}, "needs --protocol=future"),
        ({"split_ratios": "0.7,0.1,0.2", "protocol": "leave_one_out"}, "--split_ratios needs"),
        ({"split_ratios": "0.7,0.1,0.2", "fold": 1}, "--split_ratios needs"),
        ({"trajectory_gap_hours": 24, "protocol": "future"}, "needs --protocol=trajectory"),
        ({"min_trajectory_length": 2, "protocol": "future"}, "needs --protocol=trajectory"),
        ({"trajectory_gap_hours": 0}, "--trajectory_gap_hours"),
        ({"min_trajectory_length": 0}, "--min_trajectory_length"),
        ({"clip_grad_norm": '{"norm_type":2}'}, "--clip_grad_norm needs max_norm"),
    ],
)
def test_invalid_setting_is_rejected(settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_settings("Habit", settings)


@pytest.mark.parametrize(
    ("column", "name"),
    [("split", "split_ratios"), ("split", "min_trajectory_length"), ("trajectory", "trajectory_gap_hours")],
)
def test_setting_that_source_column_overrides_is_rejected(column, name):
    files = build_atomic_files([1] * 3, range(3), range(3), **{column: ["train", "valid", "test"]})
    with pytest.raises(UserError, match=f"--{name} has no effect.* own {column} column"):
        build_dataset(files, "trajectory", 0, {name: DEFAULT_SPLIT_OPTIONS[name]})


def test_split_dates_have_one_spelling():
    for dates in ("2020-01-01, 2020-02-01T00:00", "[2020-01-01,2020-02-01]", [date(2020, 1, 1), datetime(2020, 2, 1)]):
        assert build_settings("Habit", {"split_dates": dates}).split_dates == ["2020-01-01", "2020-02-01"]


def test_cache_key_omits_split_settings_at_their_defaults():
    expected = build_settings("Habit", {}).compute_cache_key()
    assert not any(name in expected for name in DEFAULT_SPLIT_OPTIONS)
    assert build_settings("Habit", DEFAULT_SPLIT_OPTIONS).compute_cache_key() == expected
    assert build_settings("Habit", {"min_trajectory_length": 2}).compute_cache_key() != expected


def test_older_run_with_clipping_but_no_max_norm_opens():
    stored = {"model": "Habit", "clip_grad_norm": {"norm_type": 2}}
    assert restore_settings("Habit", upgrade_settings(stored, 4)).clip_grad_norm is None
