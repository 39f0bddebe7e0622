"""Data and helpers that several test modules use."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import torch

from recbole_stgcan.checking.fixtures import build_evaluation_set
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.evaluation.result import build_rank_table
from recbole_stgcan.training.experiment import Experiment

ROOT = Path(__file__).resolve().parent.parent


def simulate_small_log():
    return simulate_city(users=40, venues=40, checkins=1800, seed=1)


def create_experiment(dataset, model="STGCAN", **settings):
    return Experiment(build_settings(model, {"use_gpu": False, "dataset": "test", **settings}), dataset)


def train_experiment(dataset, model="STGCAN", **settings):
    experiment = create_experiment(dataset, model, **settings)
    experiment.trainer.fit()
    experiment.model.eval()
    return experiment


def train_and_rank(dataset, model="STGCAN", **settings):
    experiment = train_experiment(dataset, model, **settings)
    return build_rank_table(experiment.test_set, experiment.test_set.rank_targets(experiment.model, 1))


def build_test_batch(experiment, count):
    """Return a batch of the first `count` test queries, each with its target as `item_id`."""
    evaluation_set = build_evaluation_set(experiment, experiment.test_set.target_rows[:count])
    model = experiment.model
    batch = model.build_batch(evaluation_set.create_pipeline(model).build_sequences(evaluation_set.queries))
    batch["item_id"] = torch.from_numpy(evaluation_set.target_venues).long()
    return batch


def build_training_sequences(experiment, ranges):
    experiment.model.bind_snapshot(experiment.dataset)
    every_step = experiment.model.trains_on_every_step
    return SequenceBatch(
        experiment.test_set.eligibility,
        Split.TRAIN,
        experiment.settings.target_time,
        ranges,
        is_every_step_queried=every_step,
    )


def build_environment(import_directory=ROOT):
    """Return the environment of a new interpreter that imports the package from `import_directory`."""
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(import_directory), str(ROOT / "tests/startup")])}


def run_python(*argv, cwd, import_directory=ROOT):
    """Run a new interpreter that can import the checkout or `import_directory`, and return its standard output."""
    environment = build_environment(import_directory)
    process = subprocess.run(
        [sys.executable, *map(str, argv)], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@contextmanager
def start_server(*argv, cwd):
    """Start `stgcan serve` on a free port, and yield its process and a client."""
    command = [sys.executable, ROOT / "run.py", "serve", *argv, "--port=0"]
    with subprocess.Popen(command, cwd=cwd, stderr=subprocess.PIPE, text=True) as process:
        try:
            stderr_text = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", stderr_text)):
                stderr_text += (line := process.stderr.readline())
                assert line, stderr_text
            with httpx.Client(base_url=address[0], timeout=60, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()
