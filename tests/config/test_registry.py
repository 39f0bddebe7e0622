import pickle

import pytest

from recbole_stgcan import UserError
from recbole_stgcan.config.recbole_catalog import explain_unsupported_model, find_recbole_models
from recbole_stgcan.config.registry import BUILTIN_MODELS, build_settings
from tests.support import run_python

SCRIPT_WITHOUT_TRAINING_PACKAGES = """
from importlib.machinery import PathFinder

find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in ("recbole", "torch", "ray") else find_spec(name, *rest)

from recbole_stgcan import UserError
from {registry} import {build_settings} as build_settings

for model, overrides in [("CountNet", []), ("countnet", []), ("CountNte", []), ("BPR", []), ("CountNet", [("sed", 1)])]:
    try:
        print(build_settings(model, dict(overrides)).model)
    except UserError as error:
        print(error)
"""


@pytest.mark.slow
def test_default_settings_round_trip_through_text_and_pickle():
    for name in [*BUILTIN_MODELS, *(name for name in find_recbole_models() if not explain_unsupported_model(name))]:
        expected = build_settings(name, {})
        assert build_settings(name, {key: str(value) for key, value in expected.model_dump().items()}) == expected
        assert pickle.loads(pickle.dumps(expected)) == expected


def test_setting_with_shared_name_is_validated_per_model():
    assert build_settings("FISM", {"alpha": "0"}).alpha == 0
    with pytest.raises(UserError, match="--alpha"):
        build_settings("PRME", {"alpha": "0"})


@pytest.mark.slow
def test_builtin_names_resolve_without_recbole_torch_or_ray(tmp_path):
    script = SCRIPT_WITHOUT_TRAINING_PACKAGES.format(
        registry=build_settings.__module__, build_settings=build_settings.__name__
    )
    exact, lower_case, misspelled, recbole_model, unknown_key = run_python("-c", script, cwd=tmp_path).splitlines()
    assert exact == lower_case == "CountNet"
    assert misspelled.startswith("Unknown model CountNte. Did you mean CountNet?")
    assert "pip install ." in recbole_model
    assert unknown_key == "CountNet has no setting --sed. Did you mean seed?"
