"""RecBole's `run_recbole` and this package's `train`, each in a fresh process."""

import json

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow

SCRIPT_TEMPLATE = """
import json, sys
{imports}
from recbole.config import Config
settings = dict(data_path=sys.argv.pop(), epochs=2, show_progress=False)
results = [run_recbole(model=model, dataset="town", config_dict=dict(settings)) for model in {model_names}]
bpr_config = Config(model="BPR", dataset="town", config_dict=dict(settings))
print(json.dumps([results, bpr_config["learning_rate"], bpr_config["protocol"]]))
"""
IMPORTS = ["import recbole_stgcan", "from recbole.quick_start import run_recbole"]


@pytest.mark.parametrize(
    ("imports", "model_names"),
    [(IMPORTS, ["STGCAN", "STGCANPlus", "CountNet", "DeepMove", "Habit"]), (IMPORTS[::-1], ["STGCAN"])],
    ids=["plugin_first", "recbole_first"],
)
def test_run_recbole_matches_train_and_keeps_recbole_defaults(
    imports, model_names, small_dataset, trained_run, tmp_path
):
    script = SCRIPT_TEMPLATE.format(imports="\n".join(imports), model_names=model_names)
    stdout = run_python("-c", script, small_dataset["data_path"], cwd=tmp_path)
    results, bpr_learning_rate, bpr_protocol = json.loads(stdout.splitlines()[-1])
    for model_name, actual in zip(model_names, results, strict=True):
        expected = trained_run(model_name).result
        assert actual["test_result"] == expected["test"]
        assert actual["best_valid_result"] == expected["valid"]
    assert bpr_learning_rate == 0.001
    assert bpr_protocol is None


def test_training_recbole_model_keeps_anomaly_detection_disabled(small_dataset, tmp_path):
    script = f"""
import torch, recbole_stgcan
recbole_stgcan.train("TransRec", epochs=1, **{small_dataset})
print(torch.is_anomaly_enabled())
"""
    assert run_python("-c", script, cwd=tmp_path).strip() == "False"
