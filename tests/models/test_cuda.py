"""Training, scoring and the lifecycle of a run on CUDA. The tests are skipped without a GPU."""

import shutil

import numpy as np
import pytest
import torch

import recbole_stgcan
from recbole_stgcan import Run
from recbole_stgcan.config.registry import MODEL_GROUPS
from recbole_stgcan.models.loading import load_model
from recbole_stgcan.training.trainer import Trainer
from tests.support import build_test_batch, create_experiment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")]

MODEL_NAMES = [*MODEL_GROUPS["all"], "SASRec", "GRU4Rec", "BERT4Rec", "FPMC", "LightGCN", "NeuMF"]
EXPLAINABLE_MODEL_NAMES = ["STGCAN", "STGCANPlus", "CountNet"]
# With the default batch size an epoch of the small dataset is one step, too few for the loss to decrease reliably.
TRAINING_SETTINGS = {"use_gpu": True, "train_batch_size": 200}
parametrize_device = pytest.mark.parametrize("use_gpu", [True, False], ids=["cuda", "cpu"])


@torch.inference_mode()
def score_test_queries(run, use_gpu):
    """Return the scores [64, venues] of the run's weights, without the padding column."""
    trained_model, dataset = load_model(run, False, {"use_gpu": use_gpu})
    assert trained_model.device.type == ("cuda" if use_gpu else "cpu")
    experiment = create_experiment(dataset, run.settings.model)
    experiment.model = trained_model
    batch = trained_model.move_batch_to_device(build_test_batch(experiment, 64))
    # By default cuDNN runs recurrent layers in TF32, whose 10-bit mantissa would exceed a float32 tolerance.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return trained_model.score_all_venues(trained_model.encode(batch), batch)[:, 1:].cpu().numpy()


def train_until_interrupt(monkeypatch, model_name, **options):
    """Start a run and interrupt it after the checkpoint of its first epoch."""
    run_epoch = Trainer.run_epoch

    def run_first_epoch(trainer):
        if trainer.progress.history:
            raise KeyboardInterrupt
        run_epoch(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", run_first_epoch)
        with pytest.raises(KeyboardInterrupt):
            recbole_stgcan.train(model_name, **options)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_model_trains_on_cuda_and_scores_as_on_cpu(model_name, trained_run):
    run = trained_run(model_name, **TRAINING_SETTINGS)
    assert run.result["device"] == "cuda:0"
    if model_name not in ("Popular", "UserFrequency", "Habit", "Markov"):
        assert run.history[1]["loss"] < run.history[0]["loss"]
    expected_scores = score_test_queries(run, use_gpu=False)
    actual_scores = score_test_queries(run, use_gpu=True)
    np.testing.assert_allclose(actual_scores, expected_scores, rtol=1e-4, atol=1e-4, equal_nan=False)
    cpu_metrics = recbole_stgcan.evaluate(run.folder, use_gpu=False)["test"]
    assert cpu_metrics["mrr"] == pytest.approx(run.result["test"]["mrr"], abs=0.005)


@pytest.mark.parametrize("model_name", [*EXPLAINABLE_MODEL_NAMES, "DeepMove", "SASRec"])
def test_run_resumed_on_cuda_matches_uninterrupted_run(model_name, small_dataset, trained_run, tmp_path, monkeypatch):
    train_until_interrupt(monkeypatch, model_name, **small_dataset, epochs=2, output=tmp_path, **TRAINING_SETTINGS)
    actual = recbole_stgcan.train(resume=tmp_path, use_gpu=True)
    expected = trained_run(model_name, **TRAINING_SETTINGS)
    # CUDA accumulates gradients with atomic additions in no fixed order, so the runs need not be bit-identical.
    assert actual.history[1]["loss"] == pytest.approx(expected.history[1]["loss"], rel=1e-3)


@parametrize_device
@pytest.mark.parametrize("model_name", ["STGCAN", "DeepMove"])
def test_run_resumes_on_other_device(model_name, use_gpu, small_dataset, tmp_path, monkeypatch):
    settings = TRAINING_SETTINGS | {"use_gpu": not use_gpu, "refit": True}
    train_until_interrupt(monkeypatch, model_name, **small_dataset, epochs=2, output=tmp_path, **settings)
    run = recbole_stgcan.train(resume=tmp_path, use_gpu=use_gpu)
    assert run.result["device"] == ("cuda:0" if use_gpu else "cpu")
    assert run.history[1]["loss"] < run.history[0]["loss"]


@pytest.mark.parametrize("model_name", EXPLAINABLE_MODEL_NAMES)
def test_evaluate_on_cuda_reproduces_test_metrics(model_name, trained_run):
    run = trained_run(model_name, **TRAINING_SETTINGS)
    assert recbole_stgcan.evaluate(run.folder, use_gpu=True)["test"] == run.result["test"]


@pytest.mark.parametrize("model_name", EXPLAINABLE_MODEL_NAMES)
def test_explained_recommendations_match_on_both_devices(model_name, trained_run):
    run = trained_run(model_name, **TRAINING_SETTINGS)
    options = {"user": "1", "k": 5, "explain": True}
    expected = recbole_stgcan.recommend(run.folder, use_gpu=False, **options)
    actual = recbole_stgcan.recommend(run.folder, use_gpu=True, **options)
    assert len(actual) == 5
    assert actual["venue"].tolist() == expected["venue"].tolist()
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-4)
    for actual_explanation, expected_explanation in zip(actual["explanation"], expected["explanation"], strict=True):
        if model_name == "CountNet":
            assert actual_explanation["reasons"] == expected_explanation["reasons"]
        else:
            assert actual_explanation["terms"] == pytest.approx(expected_explanation["terms"], abs=1e-3)


@parametrize_device
@pytest.mark.parametrize("model_name", ["STGCAN", "CountNet", "DeepMove"])
def test_forget_deletes_user_from_cuda_run(model_name, use_gpu, small_dataset, tmp_path):
    # `forget` also edits the dataset, so it must not use the shared one.
    data_path = shutil.copytree(small_dataset["data_path"], tmp_path / "dataset")
    run = recbole_stgcan.train(model_name, "town", data_path=str(data_path), epochs=1, output=tmp_path / "run")
    assert run.result["device"] == "cuda:0"
    assert recbole_stgcan.forget(run.folder, user="1") > 0
    assert "1" not in Run(run.folder).vocabulary.users
    assert len(recbole_stgcan.recommend(run.folder, user="2", k=5, use_gpu=use_gpu)) == 5
