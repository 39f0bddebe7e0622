"""The calls that RecBole's manual documents for a sequential model, applied to the built-in models."""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.interaction import Interaction
from recbole.quick_start import load_data_and_model, objective_function, run_recbole
from recbole.trainer import Trainer as RecBoleTrainer
from recbole.utils import get_model, get_trainer, init_seed
from recbole.utils.case_study import full_sort_scores, full_sort_topk
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recbole_stgcan
from recbole_stgcan import UserError
from recbole_stgcan.config.registry import BUILTIN_MODELS, build_settings
from recbole_stgcan.integration.config import extract_settings
from tests.support import simulate_small_log

TRAINABLE_MODELS = [name for name in BUILTIN_MODELS if name not in ("Popular", "UserFrequency", "Habit", "Markov")]


@pytest.fixture
def build_components(small_dataset):
    """A factory of the config, model, trainer and data loaders, built as in RecBole's manual."""

    def build_for_model(model_name="STGCAN", **overrides):
        config = Config(
            model_name, "town", config_dict={"data_path": small_dataset["data_path"], "epochs": 2, **overrides}
        )
        train, valid, test = data_preparation(config, create_dataset(config))
        init_seed(config["seed"], True)
        model = get_model(model_name)(config, train.dataset)
        trainer = get_trainer(config["MODEL_TYPE"], model_name)(config, model)
        return SimpleNamespace(config=config, model=model, trainer=trainer, loaders=(train, valid), test_loader=test)

    return build_for_model


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["leave_one_out", "future"])
def test_case_study_returns_one_row_per_query_of_each_user(protocol, build_components, trained_run):
    components = build_components(protocol=protocol)
    components.trainer.fit(*components.loaders)
    ranks = trained_run("STGCAN", protocol=protocol).ranks
    user_ids = ranks["user"].unique()[[7, 2, 5]].tolist()
    expected = ranks.set_index("user").loc[user_ids]
    dataset = components.test_loader.dataset
    arguments = (dataset.token2id("user_id", user_ids), components.model, components.test_loader)
    rankings = dataset.id2token("item_id", full_sort_topk(*arguments, k=40).indices)
    actual_targets = [
        ranking[int(rank) - 1] for ranking, rank in zip(rankings, expected["rank"], strict=True) if rank < np.inf
    ]
    assert actual_targets == list(expected["venue"][expected["rank"] < np.inf])
    assert full_sort_scores(*arguments).shape == (len(expected), 41)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_name", "overrides"),
    [
        ("STGCAN", {}),
        ("Habit", {}),
        ("BPR", {}),
        ("EASE", {}),
        ("ItemKNN", {}),
        ("GRU4Rec", {"train_neg_sample_args": None, "MAX_ITEM_LIST_LENGTH": 5}),
    ],
)
def test_checkpoint_loads_with_weights_only_enabled(model_name, overrides, small_dataset):
    columns = {"inter": ["user_id", "item_id", "timestamp"]}
    config_dict = {"data_path": small_dataset["data_path"], "epochs": 1, "load_col": columns, **overrides}
    expected = run_recbole(model_name, "town", config_dict=config_dict)["test_result"]
    (checkpoint_path,) = Path("saved").iterdir()
    config, model, *_, test_loader = load_data_and_model(checkpoint_path)
    trainer = get_trainer(config["MODEL_TYPE"], model_name)(config, model)
    assert trainer.evaluate(test_loader, load_best_model=False) == expected


def test_checkpoint_with_pickled_class_is_rejected():
    torch.save({"config": Config}, "pickled.pth")
    with pytest.raises(Exception, match="Weights only load failed"):
        load_data_and_model("pickled.pth")


@pytest.mark.slow
def test_checkpoint_is_rejected_after_dataset_changes():
    recbole_stgcan.prepare("custom", source=simulate_small_log())
    run_recbole("Habit", "custom")
    recbole_stgcan.prepare("custom", source=simulate_small_log()[5:])
    with pytest.raises(UserError, match="other data"):
        load_data_and_model(next(Path("saved").iterdir()))


def test_config_of_older_checkpoint_disables_stgcan_terms(small_dataset):
    config = Config("STGCAN", "town", config_dict={"data_path": small_dataset["data_path"]})
    assert extract_settings(config).here_term
    for key in [key for key in config.final_config_dict if key.endswith("_term") or key == "preference_scale"]:
        del config.final_config_dict[key]
    actual = extract_settings(config)
    assert not actual.here_term
    assert actual.preference_scale == 1


@pytest.mark.slow
def test_resumed_training_matches_uninterrupted_training(build_components):
    uninterrupted = build_components(epochs=3)
    uninterrupted.trainer.fit(*uninterrupted.loaders)
    expected = uninterrupted.trainer.evaluate(uninterrupted.test_loader)
    interrupted = build_components(epochs=1)
    interrupted.trainer.fit(*interrupted.loaders)
    resumed = build_components(epochs=3)
    assert resumed.trainer.evaluate(resumed.test_loader, model_file=interrupted.trainer.saved_model_file) != expected
    resumed.trainer.resume_checkpoint(interrupted.trainer.saved_model_file)
    resumed.trainer.fit(*resumed.loaders)
    assert resumed.trainer.evaluate(resumed.test_loader) == expected
    assert list(resumed.trainer.train_loss_dict) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("model_name", TRAINABLE_MODELS)
def test_recbole_trainer_trains_builtin_model(model_name, build_components):
    # RecBole's trainer encodes a whole history for each target, so its time is proportional to this length.
    max_length = min(build_settings(model_name, {}).MAX_ITEM_LIST_LENGTH, 6)
    components = build_components(model_name, weight_decay=0, train_batch_size=400, MAX_ITEM_LIST_LENGTH=max_length)
    recbole_trainer = RecBoleTrainer(components.config, components.model)
    recbole_trainer.fit(*components.loaders)
    assert recbole_trainer.train_loss_dict[1] < recbole_trainer.train_loss_dict[0]
    actual = recbole_trainer.evaluate(components.test_loader)["recall@5"]
    assert actual == pytest.approx(components.trainer.evaluate(components.test_loader)["recall@5"], abs=0.02)


@pytest.mark.slow
def test_each_epoch_is_reported_to_tensorboard_wandb_and_callback(build_components, monkeypatch):
    wandb = Mock(__spec__=ModuleSpec("wandb", None), run=SimpleNamespace(summary={}))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    callback = Mock()
    components = build_components(log_wandb=True)
    components.trainer.fit(*components.loaders, callback_fn=callback)
    events = EventAccumulator(components.trainer.tensorboard.log_dir).Reload()
    assert [event.step for event in events.Scalars("Loss/Train")][-2:] == [0, 1]
    assert [call.args[0] for call in callback.call_args_list] == [0, 1]
    assert sum("valid/mrr" in call.args[0] for call in wandb.log.call_args_list) == 2


@pytest.mark.slow
def test_objective_function_reports_validation_and_test_metrics(small_dataset, trained_run):
    expected = trained_run("Habit").result
    actual = objective_function({"model": "Habit", **small_dataset}, saved=False)
    assert actual["best_valid_score"] == expected["valid"]["mrr"]
    assert actual["test_result"] == expected["test"]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"lerning_rate": 0.1}, "Did you mean learning_rate"),
        ({"train_neg_sample_args": {"distribution": "uniform"}}, "`negatives`"),
        ({"eval_args": {"mode": "uni100"}}, "eval_args"),
        ({"enable_amp": True}, "enable_amp"),
        ({"USER_ID_FIELD": "member"}, "USER_ID_FIELD"),
        ({"load_col": {"item": ["genre"]}}, "load_col"),
        ({"metrics": ["GiniIndex"]}, "metrics"),
        ({"nproc": 2}, "one device"),
        ({"log_wandb": True}, "needs the package wandb"),
    ],
    ids=str,
)
def test_config_rejects_key_without_effect(overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        Config("STGCAN", "missing_dataset", config_dict=overrides)


def test_config_rejects_subclass_of_builtin_model():
    with pytest.raises(UserError, match="RecBole cannot run the class CustomModel"):
        Config(type("CustomModel", (get_model("STGCAN"),), {}), "town")


@pytest.mark.slow
def test_batch_with_only_ids_is_rejected(build_components):
    batch = Interaction({"item_id_list": torch.ones(1, 3).long(), "item_length": torch.tensor([3])})
    with pytest.raises(UserError, match="The batch has no field"):
        build_components().model.full_sort_predict(batch)


@pytest.mark.slow
def test_trainer_subclass_overriding_bypassed_method_is_rejected(build_components):
    components = build_components()
    trainer_class = type("CustomTrainer", (type(components.trainer),), {"_train_epoch": lambda *_: 0})
    with pytest.raises(UserError, match="never calls _train_epoch"):
        trainer_class(components.config, components.model)


@pytest.mark.slow
def test_trainer_attributes_override_settings(build_components):
    components = build_components()
    components.trainer.learning_rate = 0.125
    components.trainer.epochs = 1
    components.trainer.fit(*components.loaders)
    assert components.model.settings.learning_rate == 0.125
    assert len(components.trainer.train_loss_dict) == 1


def test_dataset_builds_history_matrix_from_training_queries(small_dataset):
    dataset = create_dataset(Config("STGCAN", "town", config_dict={"data_path": small_dataset["data_path"]}))
    *_, history_lengths = dataset.history_item_matrix()
    assert history_lengths.sum() == len(dataset)
    assert [len(split.inter_feat) for split in dataset.build()] == [len(split) for split in dataset.build()]
