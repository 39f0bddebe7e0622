"""Keeps a write that computes in Python from delaying the requests in other threads."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

LARGE_WRITE_INTERVAL_S = 2e-5
SMALL_WRITE_INTERVAL_S = 5e-4

_lock = Lock()
_saved_intervals_s: list[float] = []


@contextmanager
def shorten_switch_interval(is_small_write: bool = False) -> Iterator[None]:
    """Shorten the interpreter's thread switch interval while any thread is in this block.

    A request releases the GIL dozens of times. By default, a busy thread then keeps it for 5 ms each time.

    Args:
        is_small_write: Whether the block computes for about a millisecond only. It then gets a longer interval, since
            with the shortest one the threads' context switches would cost more than the write itself.
    """
    with _lock:
        _saved_intervals_s.append(sys.getswitchinterval())
        sys.setswitchinterval(SMALL_WRITE_INTERVAL_S if is_small_write else LARGE_WRITE_INTERVAL_S)
    try:
        yield
    finally:
        with _lock:
            sys.setswitchinterval(_saved_intervals_s.pop())
