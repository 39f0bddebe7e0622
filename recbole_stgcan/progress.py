"""A status line with the elapsed time, for long steps that have no loop to count."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event, Thread
from typing import Any

REFRESH_INTERVAL_S = 0.5

_status_line: ContextVar[Any] = ContextVar("status_line", default=None)


@contextmanager
def show_status(text: str, show_progress: bool = False) -> Iterator[None]:
    """Show `text` on the terminal during the block, or during the calls of the decorated function.

    Args:
        text: The name of the step. Within another `show_status`, it replaces that step's text.
        show_progress: Whether to open a status line if none is open and stderr is a terminal. A step that has no
            settings omits it, and is shown if its caller is.
    """
    if (line := _status_line.get()) is not None:
        outer_text = line.desc
        line.set_description_str(text)
        try:
            yield
        finally:
            line.set_description_str(outer_text)
    elif show_progress and sys.stderr and sys.stderr.isatty():
        with _open_status_line(text):
            yield
    else:
        yield


@contextmanager
def _open_status_line(text: str) -> Iterator[None]:
    from tqdm import tqdm  # the import is slow, and most processes have no terminal

    def refresh_line() -> None:
        while not stop_event.wait(REFRESH_INTERVAL_S):
            line.refresh()

    stop_event = Event()
    with tqdm(desc=text, bar_format="{desc} [{elapsed}]", leave=False) as line:
        thread = Thread(target=refresh_line, name="status-line", daemon=True)
        thread.start()
        token = _status_line.set(line)
        try:
            yield
        finally:
            _status_line.reset(token)
            stop_event.set()
            thread.join()
