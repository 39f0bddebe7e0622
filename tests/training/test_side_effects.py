"""Side effects of training and serving on the calling process and on the file system, and resource errors."""

import os
import random
import shutil

import numpy as np
import pytest
import torch

import recbole_stgcan
from recbole_stgcan import Run, UserError
from recbole_stgcan.checking.fixtures import generate_random_dataset
from recbole_stgcan.cli.main import main
from tests.support import run_python, train_experiment

pytestmark = pytest.mark.slow

FILE_SIZE_LIMIT_SCRIPT = """
import resource, sys, recbole_stgcan
for max_bytes in (100, 70_000, 300_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))
    try:
        recbole_stgcan.train(dataset="town", data_path=sys.argv[1], epochs=1, output=str(max_bytes))
    except recbole_stgcan.UserError as error:
        print(error)
"""
NO_NUMBA_CACHE_SCRIPT = """
import numba.core.caching, numpy as np
numba.core.caching.CacheImpl._locator_classes = []
from recbole_stgcan.index.statistics import compute_running_totals
print(compute_running_totals(*np.ones((3, 2), int), np.ones(2, bool), 1)[0][1, 0])
"""


def seed_global_generators():
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


def sample_global_generators():
    return random.random(), np.random.random(), torch.rand(1).item()


@pytest.mark.parametrize("model_name", ["STGCAN", "KGCN", "CountNet"])
def test_train_and_recommend_preserve_global_random_state(model_name, small_dataset, tmp_path):
    seed_global_generators()
    expected = sample_global_generators()
    seed_global_generators()
    recbole_stgcan.recommend(recbole_stgcan.train(model_name, **small_dataset, epochs=1, output=tmp_path).folder)
    assert sample_global_generators() == expected


def test_metric_decimal_place_does_not_affect_best_epoch():
    actual = train_experiment(generate_random_dataset(), epochs=8, metric_decimal_place=1).trainer.progress
    expected = train_experiment(generate_random_dataset(), epochs=8, metric_decimal_place=8).trainer.progress
    assert actual.best_epoch == expected.best_epoch
    assert len(actual.history) == len(expected.history)


def test_run_files_respect_umask(small_dataset, tmp_path):
    previous_umask = os.umask(0o027)
    try:
        recbole_stgcan.train("STGCAN", **small_dataset, epochs=1, output=tmp_path / "run")
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "run").iterdir()} == {0o640}


def test_report_rejects_modified_result_file(trained_run, tmp_path):
    result_path = shutil.copytree(trained_run("Habit").folder, tmp_path / "run") / "result.json"
    result_path.write_text(result_path.read_text().replace('"mrr": 0.', '"mrr": 0.9'))
    with pytest.raises(UserError, match=r"result\.json is missing or altered"):
        recbole_stgcan.report(Run(tmp_path / "run").folder)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--embedding_size=1000000000000", "Bad value for --embedding_size"),
        ("--model=BPR --embedding_size=1000000000000", "more memory than there is"),
        (f"--model=SASRec --hidden_size={10**30}", "more memory than there is"),
        ("--threads=99999999999", "Bad value for --threads"),
        ("prepare --output=here", "set --data_path"),
    ],
)
def test_invalid_option_exits_with_error_message(
    arguments, expected_message, small_dataset, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main([*arguments.split(), *(f"--{key}={value}" for key, value in small_dataset.items())])
    assert expected_message in capsys.readouterr().err


def test_write_failure_raises_user_error(small_dataset, tmp_path):
    assert run_python("-c", FILE_SIZE_LIMIT_SCRIPT, small_dataset["data_path"], cwd=tmp_path).count("Cannot write") == 3


def test_numba_kernels_run_without_cache_directory(tmp_path):
    assert run_python("-c", NO_NUMBA_CACHE_SCRIPT, cwd=tmp_path) == "2.0\n"
