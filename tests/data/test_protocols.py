from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_stgcan import UserError
from recbole_stgcan.checking.fixtures import (
    START_S,
    build_atomic_files,
    build_synthetic_dataset,
    generate_random_dataset,
)
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.loading import build_dataset
from recbole_stgcan.data.protocols import PROTOCOLS, split_by_trajectory, split_leave_one_out
from recbole_stgcan.data.sequences import sample_training_ranges
from recbole_stgcan.data.units import DAY_S

LOG_STRATEGY = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 40), st.integers(1, 4)), min_size=1, max_size=80)


def build_rows(log):
    rows = pd.DataFrame(sorted(log), columns=["user", "time_s", "venue"])
    return rows.assign(time_s=rows["time_s"] * DAY_S // 3)


@given(LOG_STRATEGY, st.sampled_from(list(PROTOCOLS)))
def test_splits_are_chronological_and_first_checkin_is_not_target(log, protocol):
    rows = build_rows(log)
    rows["split"], rows["is_target"] = PROTOCOLS[protocol](rows.copy())
    for _, user_rows in rows[rows["split"] != Split.DROPPED].groupby("user"):
        assert user_rows["split"].is_monotonic_increasing
        assert not user_rows["is_target"].iloc[0]


@given(LOG_STRATEGY, st.integers(0, 3))
def test_leave_one_out_drops_last_checkins_of_fold(log, fold):
    rows = build_rows(log)
    for _, split in pd.Series(split_leave_one_out(rows, fold)[0]).groupby(rows["user"]):
        assert split.tolist() == ([0] * len(split) + [1, 2] + [3] * fold)[-len(split) :]


@given(LOG_STRATEGY)
def test_trajectory_split_matches_reference(log):
    rows = build_rows(log)
    split, is_target = split_by_trajectory(rows)
    trajectories = []
    for row in rows.itertuples():
        if trajectories and trajectories[-1][-1].user == row.user and row.time_s - trajectories[-1][-1].time_s <= DAY_S:
            trajectories[-1].append(row)
        else:
            trajectories.append([row])
    trajectories = [trajectory for trajectory in trajectories if len(trajectory) >= 3]
    retained_rows = sorted((row for trajectory in trajectories for row in trajectory), key=lambda row: row.time_s)
    cutoffs = len(retained_rows) * 8 // 10, len(retained_rows) * 9 // 10
    assert [split[row.Index] for row in retained_rows] == [
        (n >= cutoffs[0]) + (n >= cutoffs[1]) for n in range(len(retained_rows))
    ]
    assert np.sum(split != Split.DROPPED) == len(retained_rows)
    training = [row for trajectory in trajectories for row in trajectory[1:] if split[row.Index] == Split.TRAIN]
    users = {row.user for row in training}
    venues = {row.venue for row in training}
    last_rows = [
        trajectory[-1] for trajectory in trajectories if trajectory[-1].user in users and trajectory[-1].venue in venues
    ]
    assert set(np.flatnonzero(is_target & (split != Split.DROPPED))) == {row.Index for row in training + last_rows}


@given(LOG_STRATEGY)
def test_future_split_uses_global_cutoffs_and_targets_rows_with_history(log):
    rows = build_rows(log)
    split, is_target = PROTOCOLS["future"](rows)
    cutoffs = [sorted(rows["time_s"])[len(rows) * tenths // 10] for tenths in (8, 9)]
    assert split.tolist() == [sum(time >= cutoff for cutoff in cutoffs) for time in rows["time_s"]]
    assert is_target.tolist() == (rows["time_s"] > rows.groupby("user")["time_s"].transform("min")).tolist()


def test_user_ratio_is_80_10_10():
    dataset = build_synthetic_dataset([1] * 20, range(20), range(20), "user_ratio")
    assert dataset.checkins.split.tolist() == [0] * 16 + [1] * 2 + [2] * 2


def test_non_chronological_source_split_is_rejected():
    files = build_atomic_files([1] * 4, range(4), range(4), split=["train", "test", "valid", "train"])
    with pytest.raises(UserError, match="training would see held-out visits"):
        build_dataset(files, "trajectory")


def test_checkins_are_sorted_at_second_resolution():
    order = np.random.default_rng(0).permutation(50)
    checkins = build_synthetic_dataset([1] * 50, order, START_S + order).checkins
    assert checkins.venue.tolist() == list(range(1, 51))
    assert checkins.venue[checkins.find_target_rows(Split.TEST)].tolist() == [50]


def test_event_inherits_checkin_split_or_defaults_to_training():
    files = build_atomic_files([1] * 5, range(5), range(5))
    extra_events = pd.DataFrame({"head_id": ["u0001", "unknown_user"], "tail_id": "v000", "timestamp": 3})
    events = build_dataset(replace(files, tkg=pd.concat([files.tkg, extra_events])), "leave_one_out", fold=1).log.events
    assert list(zip(events.venue, events.split, strict=True)) == [(1, 0), (2, 0), (3, 1), (4, 2), (1, 0)]


@given(st.integers(1, 30), st.integers(0, 99), st.sampled_from(list(PROTOCOLS)))
def test_epoch_contains_each_training_target_once(length, seed, protocol):
    checkins = generate_random_dataset(protocol=protocol).checkins
    spans = sample_training_ranges(checkins, length, np.random.default_rng(seed))
    spans = spans.take_rows(np.concatenate(spans.split_into_batches(50)))
    rows = np.concatenate(
        [first + 1 + np.arange(size) for first, size in zip(spans.start_row, spans.length, strict=True)]
    )
    assert sorted(rows[checkins.is_target[rows]]) == checkins.find_target_rows(Split.TRAIN).tolist()
    assert spans.length.max() <= length
    assert (checkins.user[spans.start_row] == checkins.user[spans.start_row + spans.length]).all()
