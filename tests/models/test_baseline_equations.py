"""LSTPM, STHGCN, ROTAN and CountGRU, compared with loop-based reference implementations."""

import cmath
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import selu

from recbole_stgcan.checking.fixtures import START_S, build_synthetic_dataset, generate_random_dataset
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.sequences import SequenceBatch, SequenceRanges, sample_training_ranges
from recbole_stgcan.data.trajectories import build_hypergraph
from recbole_stgcan.evaluation.evaluation_set import build_protocol_eligibility
from recbole_stgcan.models.baselines.lstpm import compute_slot_similarity
from recbole_stgcan.models.baselines.rotan import TimeRotation
from tests.support import build_training_sequences, create_experiment


def generate_trajectory_dataset(seed):
    """Generate 20 visits for each of 6 users: several a day, with occasional gaps that end a trajectory."""
    rng = np.random.default_rng(seed)
    hours = rng.choice([1, 2, 5, 30], (6, 20), p=[0.3, 0.3, 0.2, 0.2]).cumsum(1)
    user = np.repeat(np.arange(6), 20)
    return build_synthetic_dataset(user, rng.integers(7, size=len(user)), START_S + 3600 * hours.ravel() + user)


@torch.no_grad()
def test_lstpm_matches_reference_equations():
    experiment = create_experiment(generate_trajectory_dataset(0), "LSTPM", embedding_size=4, hidden_size=5)
    model = experiment.model.eval()
    interactions = experiment.dataset.checkins
    actual = model.encode(
        model.build_batch(build_training_sequences(experiment, SequenceRanges(np.array([0, 20]), np.array([16, 3]))))
    )[0]

    history = torch.tensor(interactions.venue[:16]).long()
    day = interactions.time_s[:16] // 86400
    slot = interactions.week_s // 3600 % 24 + 24 * (interactions.week_s >= 5 * 86400)
    inputs = model.venues(history)
    distance_km = model.scene.distances(history, history).clamp(min=1)
    history_states, _ = model.over_days(inputs)
    day_states = []
    dilated_states = []
    for step in range(16):
        previous_steps = [other for other in range(step) if day[other] == day[step]]
        nearest_step = min(reversed(previous_steps), key=lambda other: distance_km[step, other], default=None)
        day_states.append(model.in_order(inputs[step], day_states[-1] if previous_steps else None))
        dilated_states.append(model.by_nearness(inputs[step], dilated_states[nearest_step] if previous_steps else None))
        long_term = torch.zeros(5)
        if earlier_days := [np.flatnonzero(day == date) for date in np.unique(day[day < day[step]])]:
            day_vectors = torch.stack(
                [model.likeness[slot[step], slot[steps]].softmax(0) @ history_states[steps] for steps in earlier_days]
            )
            day_mean = torch.stack([day_states[other][0] for other in [*previous_steps, step]]).mean(0)
            summary = selu(model.summary((day_vectors @ day_mean).softmax(0) @ day_vectors))
            mean_distance_km = torch.stack([distance_km[step, steps].mean() for steps in earlier_days])
            logits = day_vectors @ (summary + day_states[step][0]) / (2 * mean_distance_km)
            long_term = logits.softmax(0) @ day_vectors
        short_term = (selu(day_states[step][0]) + selu(dilated_states[step][0])) / 2
        torch.testing.assert_close(actual[step], torch.cat([selu(long_term), short_term]))


def test_lstpm_slot_similarity_is_jaccard_index_of_venue_sets():
    monday_s = START_S - (START_S + 3 * 86400) % (7 * 86400)
    hours = np.array([1, 2, 25, 26, 49, 98, 99, 100])
    actual = compute_slot_similarity(
        build_synthetic_dataset([1] * 8, [0, 0, 1, 2, 3, 2, 0, 0], monday_s + 3600 * hours).select_training_rows()
    )
    assert (actual[1, 2], actual[1, 1], actual[1, 7], actual[7, 7]) == (0.25, 1, 0, 0)


@pytest.mark.slow
@settings(max_examples=15)
@given(seed=st.integers(0, 1000))
def test_sthgcn_neighbors_precede_query_trajectory_and_share_its_venues(seed):
    dataset = generate_trajectory_dataset(seed)
    interactions = dataset.checkins
    eligibility = build_protocol_eligibility(dataset, build_settings("STHGCN", {}))
    ranges = sample_training_ranges(interactions, 100, np.random.default_rng(0))
    sequences = SequenceBatch(eligibility, Split.TRAIN, True, ranges, is_every_step_queried=True)
    graph = build_hypergraph(sequences, 3, 2)

    def get_users_and_venues(prefix, trajectory_index):
        is_member = graph[f"{prefix}_owner"][0] == trajectory_index
        return set(graph[f"{prefix}_user"][0][is_member]), graph[f"{prefix}_venue"][0][is_member].tolist()

    other_neighbor_count = 0
    for query_index, row in enumerate(sequences.query_rows.ravel()):
        history_rows = np.arange(row - interactions.position[row], row + 1)
        boundaries = np.flatnonzero(np.diff(interactions.time_s[history_rows]) > 86400) + 1
        *earlier_trajectories, current_rows = np.split(history_rows, boundaries)
        user = interactions.user[row]
        neighbors = graph["neighbour"].reshape(-1, 5)[query_index]
        assert get_users_and_venues("current", query_index) == ({user}, interactions.venue[current_rows].tolist())

        actual = [get_users_and_venues("earlier", index) for index in neighbors[:3] if index >= 0]
        assert actual == [({user}, interactions.venue[rows].tolist()) for rows in earlier_trajectories[::-1][:3]]

        is_visible = (interactions.time_s < interactions.time_s[current_rows[0]]) & (interactions.split == Split.TRAIN)
        for (other_user,), venues in (get_users_and_venues("earlier", index) for index in neighbors[3:] if index >= 0):
            other_history = interactions.venue[(interactions.user == other_user) & is_visible].tolist()
            assert other_user != user
            assert set(venues) & set(interactions.venue[current_rows])
            assert venues in [other_history[start : start + len(venues)] for start in range(len(other_history))]
            other_neighbor_count += 1
    assert other_neighbor_count > 0


@torch.no_grad()
def test_rotan_rotation_equals_complex_product():
    rotation = TimeRotation(3)
    vector = torch.randn(6)
    actual = rotation(vector, torch.tensor(2 * 86400 + 10 * 3600 + 20 * 60))  # Wednesday, 10:20
    linear_terms = rotation.frequency.view(2, 3) * torch.tensor([[41 / 96], [2 / 7]]) + rotation.phase.view(2, 3)
    for index in range(3):
        time_of_day_factor, weekday_factor = (
            cmath.exp(1j * math.pi * 3 / 26 * (term if index == 2 else math.sin(term)))
            for term in linear_terms[:, index].tolist()
        )
        expected = complex(vector[index], vector[3 + index]) * (0.7 * time_of_day_factor + 0.3 * weekday_factor)
        assert complex(actual[index], actual[3 + index]) == pytest.approx(expected, abs=1e-5)


@torch.no_grad()
def test_count_gru_adds_count_term_and_distance_term():
    dataset = generate_random_dataset(user_count=3, venue_count=9, row_count=60)
    experiment = create_experiment(dataset, "CountGRU")
    model = experiment.model.eval()
    for parameter in (*model.head.parameters(), model.weights.weight):
        parameter.zero_()
    model.weights.bias.copy_(torch.tensor([2.0, 3.0]))
    batch = model.build_batch(build_training_sequences(experiment, SequenceRanges(np.array([0]), np.array([8]))))
    candidates = np.arange(1, 10)
    for step, actual in enumerate(model.score(model.encode(batch), torch.tensor(candidates[None]))[0]):
        history = dataset.checkins.venue[: step + 1]
        distance_km = dataset.venue_table.compute_distance_km(history[-1:], candidates)
        visit_counts = np.bincount(history, minlength=10)[1:]
        assert actual == pytest.approx(3 * np.log1p(visit_counts) - 2 * np.log1p(distance_km / 0.3), abs=1e-3)
