"""Plug-in models in `check`, `train`, `compare` and saved runs."""

import pytest

import recbole_stgcan
from recbole_stgcan import UserError
from recbole_stgcan.cli.main import main
from tests.plugins import example_models
from tests.support import run_python

pytestmark = pytest.mark.slow

MODULE = example_models.__name__


@pytest.mark.parametrize(
    ("class_name", "overrides"), [("LastVenueModel", {}), ("RecBoleStyleModel", {"width": 8}), ("SingleVenueModel", {})]
)
def test_valid_model_passes_checks(class_name, overrides):
    assert recbole_stgcan.check(getattr(example_models, class_name), **overrides).failures == {}


@pytest.mark.parametrize("case_name", example_models.LEAKY_MODELS)
def test_check_detects_leakage(case_name):
    check_name_fragment, model_class = example_models.LEAKY_MODELS[case_name]
    failures = recbole_stgcan.check(model_class).failures
    (message,) = [message for check_name, message in failures.items() if check_name_fragment in check_name]
    assert message.startswith("failed in")  # A check that raised an exception has another message.


def test_failed_check_exits_with_status_1(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["check", f"--model={MODULE}:BatchLeakModel"])
    assert "FAILED  A query does not see the others" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model_path", "overrides", "expected_message"),
    [
        (f"{MODULE}:RecBoleStyleModel", {}, "--width=VALUE"),
        (f"{MODULE}:RecBoleStyleModel", {"widht": 8}, "Did you mean width"),
        (f"{MODULE}:LastVenueModel", {"std": "wide"}, "Bad value for --std"),
        (f"{MODULE}:StatefulRecBoleStyleModel", {"mean": 3}, "never reads --mean"),
        (f"{MODULE}:UnsupportedKeyModel", {}, "train_neg_sample_args, which is not supported"),
        (f"{MODULE}:MissingModel", {}, "Cannot import"),
        ("pathlib:Path", {}, "not a model class"),
    ],
)
def test_train_rejects_invalid_model_or_setting(model_path, overrides, expected_message, small_dataset, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        recbole_stgcan.train(model_path, **small_dataset, **overrides, output=tmp_path / "run")


def test_run_restores_state_of_recbole_style_model(small_dataset, tmp_path):
    overrides = {"L": 2, "alpha": 0.5, "lam": 0.5, "epochs": 1}
    run = recbole_stgcan.train(
        example_models.StatefulRecBoleStyleModel, **small_dataset, **overrides, output=tmp_path / "run"
    )
    assert recbole_stgcan.Recommender(run.folder).scorer.model.inner.layer.scale == 2.5
    assert recbole_stgcan.evaluate(run.folder)["test"] == run.result["test"]


def test_compare_retrains_edited_model_and_separates_it_from_builtin_of_same_name(small_dataset, tmp_path):
    def compute_mrr(offset):
        namespace = {"__name__": "notebook", "Base": example_models.SingleVenueModel}
        method = f"def select_venue(self, visits, row): return visits.venue[row] % 9 + {offset}"
        exec(f"class Popular(Base):\n {method}", namespace)
        metrics = recbole_stgcan.compare([namespace["Popular"], "Popular"], **small_dataset, output=tmp_path).metrics
        assert set(metrics["label"]) == {"notebook:Popular", "Popular", "Habit"}
        return metrics.set_index("label")["mrr"]["notebook:Popular"]

    original_mrr = compute_mrr(1)
    assert compute_mrr(2) != original_mrr
    assert compute_mrr(1) == original_mrr
    assert len(list(tmp_path.glob("Popular-seed*"))) == 3


@pytest.mark.parametrize(
    ("models", "expected_message"),
    [
        ({"Habit": {"model": "Popular"}}, "label 'Habit' is reserved"),
        ({"LLM": {"predictions": {"Town": "x"}}}, "none of the datasets"),
    ],
)
def test_compare_rejects_entry_that_it_would_drop(models, expected_message, small_dataset, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        recbole_stgcan.compare(models, **small_dataset, output=tmp_path)


def test_run_imports_plugin_only_after_user_names_it(small_dataset, tmp_path):
    run = recbole_stgcan.train(example_models.LastVenueModel, **small_dataset, output=tmp_path / "run")
    script = f"""
import sys
from recbole_stgcan import UserError, evaluate, forget, recommend, report, train
for command in (evaluate, recommend, lambda run: train(resume=run).settings, lambda run: forget(run, user="1"), report):
    try:
        command("run")
    except UserError as error:
        print("--model={MODULE}:LastVenueModel" in str(error), end=" ")
print("{MODULE}" in sys.modules, evaluate("run", model="{MODULE}:LastVenueModel")["test"]["mrr"])
"""
    assert run_python("-c", script, cwd=tmp_path) == f"True True True True False {run.result['test']['mrr']}\n"
