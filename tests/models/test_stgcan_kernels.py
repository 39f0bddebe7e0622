"""STGCAN's fused CPU kernels against its torch implementation, which test_stgcan.py compares with the reference."""

from unittest import mock

import numpy as np
import pytest
import torch

from recbole_stgcan.checking.fixtures import generate_random_dataset
from recbole_stgcan.config.model_settings import STGCAN_TERMS
from recbole_stgcan.data.sequences import SequenceRanges
from recbole_stgcan.layers.kernels.user_side import NOISE_LEVEL_COUNT
from recbole_stgcan.models.stgcan import STGCAN, fused
from recbole_stgcan.threads import use_kernel_threads, use_torch_threads
from tests.support import build_test_batch, build_training_sequences, create_experiment

VENUE_COUNT = fused.RANKING_BLOCK_SIZE + 45  # The candidates fill more than one block.
LENGTHS = np.array([37, 1, 16, 5, 33])  # They are below, at and above multiples of the vector width.


@pytest.fixture(scope="module")
def dataset():
    return generate_random_dataset(8, VENUE_COUNT, 1200)


def create_perturbed_experiment(dataset, **settings):
    experiment = create_experiment(dataset, **settings)
    generator = torch.Generator().manual_seed(0)
    for parameter in experiment.model.parameters():  # The gates are initialized to 0, which would disable the graph.
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    experiment.model.eval()
    assert experiment.model.uses_kernels
    return experiment


def build_training_batch(experiment):
    start_rows = np.flatnonzero(experiment.dataset.checkins.position == 2)[: len(LENGTHS)]
    sequences = build_training_sequences(experiment, SequenceRanges(start_rows, LENGTHS))
    batch = experiment.model.build_batch(sequences, include_targets=True)
    batch["target_venue"][0, 3] = 0  # a step without a target
    return batch


def compute_loss_and_gradients(model, batch):
    model.zero_grad()
    torch.manual_seed(0)  # It selects the negatives.
    loss = model.calculate_loss(batch)
    (0.7 * loss).backward()
    return {"loss": loss.detach()} | {
        name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.grad is not None
    }


def assert_loss_and_gradients_match_torch(model, batch):
    actual = compute_loss_and_gradients(model, batch)
    with mock.patch.object(STGCAN, "uses_kernels", False):
        expected = compute_loss_and_gradients(model, batch)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).abs().max() <= 1e-4 * tensor.abs().max() + 1e-7, name


@torch.inference_mode()
def assert_ranking_scores_match_torch(model, batch):
    state = model.encode(batch)
    assert state.is_from_kernel
    with mock.patch.object(STGCAN, "uses_kernels", False):
        expected_state = model.encode(batch)
    shared_candidates = torch.arange(1, model.n_items)[None]
    separate_candidates = torch.cat([batch["item_id_list"][:, :1].expand(-1, 2), batch["item_id"][:, None]], 1)
    for candidates in (shared_candidates, separate_candidates):
        expected = model.score(expected_state, candidates)
        torch.testing.assert_close(model.score(state, candidates), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"embedding_size": 6, "neighbours": 1},
        {"embedding_size": 45, "neighbours": 7, "neighbour_time": "checkin", "neighbour_venue": "latest"},
        {"target_time": False},
        *({f"{term}_term": False} for term in STGCAN_TERMS),
        {f"{term}_term": False for term in STGCAN_TERMS},
    ],
    ids=str,
)
def test_loss_gradients_and_ranking_scores_match_torch(settings, dataset):
    experiment = create_perturbed_experiment(dataset, **settings)
    assert_loss_and_gradients_match_torch(experiment.model, build_training_batch(experiment))
    assert_ranking_scores_match_torch(experiment.model, build_test_batch(experiment, 6))


def test_loss_and_gradients_from_several_threads_match_torch(dataset):
    experiment = create_perturbed_experiment(dataset)
    with use_torch_threads(3), use_kernel_threads([]):
        assert_loss_and_gradients_match_torch(experiment.model, build_training_batch(experiment))


def test_dropout_matches_torch_with_same_noise(dataset, monkeypatch):
    experiment = create_perturbed_experiment(dataset, user_dropout=0, dropout_prob=0.75)
    model = experiment.model.train()
    batch = build_training_batch(experiment)
    torch.manual_seed(0)
    encoder_batch = fused.build_encoder_batch(model, batch)
    masks = 4 * torch.from_numpy(encoder_batch.dropout_noise >= 0.75 * NOISE_LEVEL_COUNT)
    assert masks.float().mean() == pytest.approx(1, abs=0.05)
    monkeypatch.setattr(fused, "build_encoder_batch", lambda *_: encoder_batch)
    monkeypatch.setattr(model.encoder.user_dropout, "forward", lambda user: user)
    for index, layer in enumerate([model.encoder.dropout, model.encoder.attention.dropout]):
        monkeypatch.setattr(layer, "forward", masks[:, index].mul)
    assert_loss_and_gradients_match_torch(model, batch)


def test_ranking_uses_weights_that_were_loaded_later(dataset):
    experiment = create_perturbed_experiment(dataset)
    batch = build_test_batch(experiment, 6)
    assert_ranking_scores_match_torch(experiment.model, batch)
    experiment.model.load_state_dict(create_experiment(dataset).model.state_dict())
    assert_ranking_scores_match_torch(experiment.model, batch)


@pytest.mark.parametrize(
    "settings", [{"depth": 2}, {"aggregator": "concat"}, {"use_st": False}, {"use_tkg": False}, {"loss_type": "BCE"}]
)
def test_other_architectures_use_torch(settings, dataset):
    assert not create_experiment(dataset, **settings).model.uses_kernels


def test_subclass_uses_torch(dataset):
    class ModifiedSTGCAN(STGCAN):
        pass

    experiment = create_experiment(dataset)
    assert not ModifiedSTGCAN(experiment.settings, experiment.training_data).uses_kernels
