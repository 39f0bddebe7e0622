"""STGCAN against its reference implementation, and the effect of its graph."""

import numpy as np
import pytest
import torch

from recbole_stgcan.checking.fixtures import START_S, build_synthetic_dataset, generate_random_dataset
from recbole_stgcan.config.model_settings import STGCAN_TERMS
from recbole_stgcan.data.sequences import SequenceRanges
from tests.models.reference_stgcan import ReferenceSTGCAN
from tests.support import build_training_sequences, create_experiment, train_and_rank

VENUE_COUNT = 7


@pytest.fixture
def float64_default_dtype():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def dataset():
    return generate_random_dataset(6, VENUE_COUNT, 90)


def compute_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for name, parameter in model.named_parameters()
    }


@pytest.mark.usefixtures("float64_default_dtype")
@pytest.mark.parametrize(
    "settings",
    [
        {"depth": 1},
        {"depth": 2},
        pytest.param({"depth": 3}, marks=pytest.mark.slow),
        {"depth": 2, "aggregator": "concat", "neighbour_time": "query", "neighbour_venue": "next"},
        {"aggregator": "neighbor", "neighbour_time": "checkin", "neighbour_venue": "latest"},
        {"use_tkg": False},
        {"use_st": False},
        {"target_time": False},
        *({f"{term}_term": False, "use_tkg": False} for term in STGCAN_TERMS),
        {f"{term}_term": False for term in STGCAN_TERMS} | {"preference_scale": 1},
    ],
    ids=str,
)
def test_scores_and_gradients_match_reference(settings, dataset):
    experiment = create_experiment(dataset, embedding_size=6, neighbours=2, **settings)
    model = experiment.model.eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():  # The gates are initialized to 0, which would disable the graph.
        parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
    start_rows = np.flatnonzero(dataset.checkins.position == 0)[:2] + np.array([0, 4])
    lengths = np.array([3, 5])
    sequences = build_training_sequences(experiment, SequenceRanges(start_rows, lengths))
    reference = ReferenceSTGCAN(experiment)

    padded_scores = model.score(model.encode(model.build_batch(sequences)), torch.arange(1, VENUE_COUNT + 1)[None])
    actual = padded_scores[torch.from_numpy(sequences.is_valid_step)]
    expected = torch.stack(
        [
            reference.compute_scores(start_row, start_row + step)
            for start_row, length in zip(start_rows, lengths, strict=True)
            for step in range(length)
        ]
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)

    loss_weights = torch.randn(expected.shape, generator=generator)
    actual_gradients = compute_gradients(model, (actual * loss_weights).sum())
    expected_gradients = compute_gradients(model, (expected * loss_weights).sum())
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_graph_predicts_visits_that_depend_only_on_other_users():
    """Each day, six random users visit venue 0 in sequence, and then all visit the same random venue."""
    rng = np.random.default_rng(0)
    visits = []
    for day in range(260):
        destination = rng.integers(1, 30)
        for index, user in enumerate(rng.choice(120, 6, replace=False)):
            time_s = START_S + 86400 * day + 1800 * index
            visits += [(user, 0, time_s), (user, destination, time_s + 600)]
    dataset = build_synthetic_dataset(*np.array(visits).T, protocol="user_ratio")

    def compute_destination_recall(use_tkg):
        ranks = train_and_rank(dataset, epochs=8, train_batch_size=200, use_tkg=use_tkg)
        return np.mean(ranks["rank"][ranks["venue"] != "v000"] == 1)

    assert compute_destination_recall(use_tkg=True) > 0.4
    assert compute_destination_recall(use_tkg=False) < 0.15
