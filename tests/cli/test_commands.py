"""Tests of argument parsing, `--help`, error reporting and lazy imports."""

import json
import os
import re
from unittest.mock import MagicMock

import pytest

from recbole_stgcan.cli.arguments import CommandParser
from recbole_stgcan.cli.commands import COMMANDS, collect_options
from recbole_stgcan.cli.main import main
from recbole_stgcan.cli.options import Option, extract_function_options
from tests.support import run_python, simulate_small_log


def run_failing_command(argv, capsys):
    """Assert that the command exits with status 2 and prints nothing to stdout, and return its stderr."""
    with pytest.raises(SystemExit) as exit_info:
        main(argv)
    captured = capsys.readouterr()
    assert (exit_info.value.code, captured.out) == (2, "")
    return captured.err


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("--model=STGCNA", "Did you mean STGCAN?"),
        ("--lerning_rate=0.1", "Did you mean learning_rate?"),
        ("--epochs=many", "Bad value for --epochs"),
        ("--learning_rate=-1", "greater than 0"),
        ("--protocol=random", "leave_one_out"),
        ("--depth=9", "at most 1000"),
        ("--valid_metric=recall@7", "--valid_metric must be one of"),
        ("--rm_dup_inter=first", "would alter the check-ins"),
        ("--seed=1 --seed=2", "given twice"),
        ("--config_files=absent.yaml", "Cannot read absent.yaml"),
        ("--source=absent.csv", "absent.csv"),
        ("--timezone=Mars", "Bad value for --timezone"),
        pytest.param("--model=SASRecF", "needs feature columns", marks=pytest.mark.slow),
        pytest.param("--model=DeepFM", "only general and sequential", marks=pytest.mark.slow),
        pytest.param("--learning_rate=1e30 --train_batch_size=100", "Lower --learning_rate", marks=pytest.mark.slow),
        ("--output", "--output: expected one argument"),
        ("--min_visitors=0", "Bad value for --min_visitors"),
        ("train stray", "Unrecognized arguments: stray"),
        ("trian", "Did you mean train?"),
        ("evaluate", "has no option --"),
        ("prepare --epochs=3", "epochs"),
        ("compare --models=BPR,Nope", "Unknown model Nope"),
        ("compare --models=BPR --depth=2", "no setting --depth"),
        ("compare --folds=2 --protocol=trajectory", "leave_one_out only"),
        ("study --parts=width", "Unknown part"),
        ("tune --model=Habit", "nothing to tune"),
        ("tune --threads=2 --cpus_per_trial=1", "one number"),
        ("tune --gpu_id=1", "CUDA_VISIBLE_DEVICES"),
        ("compare --models=BPR --preset=paper", "is for STGCAN"),
        ("compare --models=BPR --PRME.alpha=0.3", "not among the models"),
        ("compare --models=BPR --BPR.protocol=future", "what is measured"),
    ],
)
def test_invalid_input_exits_with_status_2(
    command_line, expected_message, small_dataset, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    argv = [*command_line.split(), "--state=error", *(f"--{key}={value}" for key, value in small_dataset.items())]
    stderr_text = run_failing_command(argv, capsys)
    assert expected_message in stderr_text
    assert len(stderr_text.splitlines()) <= 2


@pytest.mark.parametrize("command", ["evaluate", "recommend", "forget", "report"])
def test_command_without_input_names_run_option(command, capsys):
    assert "--run" in run_failing_command([command], capsys)


def test_options_are_extracted_from_signature_and_docstring():
    def run_job(run: str, *, k: int = 10, is_dry: bool | None = None, **options: object):
        """Run a job.

        Args:
            run: The run
                directory: required.
            k: The list length.
            is_dry: Whether to write nothing.
            **options: Forwarded.

        Raises:
            k: Not a parameter.
        """

    assert extract_function_options(run_job) == {
        "run": Option("The run directory: required.", is_required=True),
        "k": Option("The list length. The default is 10."),
        "is_dry": Option("Whether to write nothing.", is_boolean=True),
    }


def test_parser_accepts_hyphens_bare_booleans_and_repeated_sources():
    argv = ["--source=a.csv", "--allow-policy-overrides", "--source", "b-c.csv", "--builtin_privacy_rules=false"]
    expected = {"source": ["a.csv", "b-c.csv"], "allow_policy_overrides": "true", "builtin_privacy_rules": "false"}
    assert CommandParser("serve").parse_options(argv) == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_option(command, capsys):
    main([command, "--help"])
    listed_names = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE))
    assert collect_options(command).keys() - listed_names == ({"output"} if command == "prepare" else set())


def test_help_lists_defaults_of_recbole_model(capsys):
    main(["--model=SASRec", "--help"])
    help_text = capsys.readouterr().out
    assert "n_heads" in help_text
    assert help_text.index("train_batch_size: 1600") < help_text.index("train_batch_size: 512")


@pytest.mark.parametrize("module", ["torch", "recbole.utils", "ray"])
def test_missing_training_dependency_names_install_command(module, monkeypatch, capsys):
    monkeypatch.setattr("recbole_stgcan.cli.main.load_job", MagicMock(side_effect=ModuleNotFoundError(name=module)))
    stderr_text = run_failing_command(["--dataset=demo"], capsys)
    assert f"requires {module.partition('.')[0]}," in stderr_text
    assert "pip install" in stderr_text


def test_other_missing_module_propagates(monkeypatch):
    monkeypatch.setattr("recbole_stgcan.cli.main.load_job", MagicMock(side_effect=ModuleNotFoundError(name="other")))
    with pytest.raises(ModuleNotFoundError):
        main(["--dataset=demo"])


@pytest.mark.slow
def test_option_overrides_config_file_which_overrides_preset(small_dataset, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(
        f"dataset: {small_dataset['dataset']}\nnegatives: 7\nepochs: 9\nweight_decay: 1e-5\n"
    )
    command_line = f"--preset=paper --config_files={tmp_path}/mine.yaml --epochs 1 --topk=[1,3] --output={tmp_path}/run"
    main([*command_line.split(), f"--data_path={small_dataset['data_path']}"])
    settings = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert [settings[key] for key in ("loss_type", "negatives", "epochs", "weight_decay")] == ["BCE", 7, 1, 1e-5]
    assert "recall@3" in capsys.readouterr().out


@pytest.mark.slow
def test_help_prepare_and_input_errors_import_no_training_dependency(tmp_path):
    simulate_small_log().to_csv(tmp_path / "log.csv", index=False)
    script = """
import contextlib, sys
from recbole_stgcan.cli.commands import COMMANDS
from recbole_stgcan.cli.main import main
command_lines = ["--help", *(f"{name} --help" for name in COMMANDS)]
for line in (*command_lines, "prepare --dataset=mine --source=log.csv", "--epoch=1", "tune --dataset=a --space=x"):
    with contextlib.suppress(SystemExit):
        main(line.split())
print(sorted({"torch", "ray", "recbole"} & sys.modules.keys()))
"""
    stdout_text = run_python("-c", script, cwd=tmp_path)
    assert "Usage:" in stdout_text
    assert stdout_text.endswith(f"dataset{os.sep}mine\n[]\n")


@pytest.mark.slow
def test_training_needs_no_posix_modules_and_run_does_not_pin_gpu(small_dataset, tmp_path):
    script = f"""
import os, sys, psutil, torch, recbole_stgcan
sys.modules.update(dict.fromkeys(["resource", "pwd", "grp"]))
del os.sched_getaffinity
run = recbole_stgcan.train("STGCAN", epochs=1, use_gpu=False, gpu_id=3, **{small_dataset})
settings = recbole_stgcan.Recommender(run.folder).scorer.settings
print(run.result["peak_memory_mb"] > 0, settings.use_gpu, settings.gpu_id)
"""
    assert run_python("-c", script, cwd=tmp_path) == "True True 0\n"
