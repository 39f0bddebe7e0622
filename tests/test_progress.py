"""The status line of long steps."""

import io
import sys
import threading

import pytest

import recbole_stgcan
from recbole_stgcan.cli.main import main
from recbole_stgcan.progress import show_status
from tests.support import simulate_small_log


@pytest.fixture
def redirect_stderr(monkeypatch):
    def redirect_stderr(is_terminal):
        stream = io.StringIO()
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    return redirect_stderr


def test_inner_step_replaces_text_and_error_clears_line(redirect_stderr):
    stream = redirect_stderr(True)
    with pytest.raises(KeyError), show_status("outer", True), show_status("inner"):
        raise KeyError
    texts = [line.partition(" ")[0] for line in stream.getvalue().split("\r") if line]
    assert texts == ["outer", "inner", "outer", ""]
    assert "status-line" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("is_terminal", "show_progress"), [(True, True), (True, False), (False, True)])
def test_prepare_shows_steps_only_on_terminal_with_show_progress(is_terminal, show_progress, redirect_stderr, tmp_path):
    simulate_small_log().to_csv(tmp_path / "log.csv")
    stream = redirect_stderr(is_terminal)
    paths = [f"--source={tmp_path / 'log.csv'}", f"--data_path={tmp_path}"]
    main(["prepare", "--dataset=log", *paths, f"--show_progress={show_progress}"])
    for text in ("\r", "reading the source", "cleaning the visits", "writing log.inter"):
        assert (text in stream.getvalue()) == (is_terminal and show_progress)


@pytest.mark.slow
@pytest.mark.parametrize("show_progress", [True, False])
def test_commands_on_run_follow_its_show_progress(show_progress, small_dataset, redirect_stderr, tmp_path):
    stream = redirect_stderr(True)
    run = recbole_stgcan.train("Habit", **small_dataset, show_progress=show_progress, output=tmp_path)
    recbole_stgcan.evaluate(run.folder)
    recbole_stgcan.recommend(run.folder, k=1)
    recbole_stgcan.report(run.folder)
    for text in ("\r", "loading the dataset", "evaluating", "loading the run", "building the index", "the report"):
        assert (text in stream.getvalue()) == show_progress
