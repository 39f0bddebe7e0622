"""Scoped seeding of the global random number generators."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from recbole.utils import init_seed


@contextmanager
def use_seed(seed: int, reproducibility: bool) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch inside the context, and restore their states on exit.

    Args:
        seed: The seed of all three generators.
        reproducibility: Whether cuDNN must use deterministic algorithms. Its flags are also restored on exit.
    """
    with torch.random.fork_rng(range(torch.cuda.device_count())), ExitStack() as cleanup:
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        for flag in ("benchmark", "deterministic"):
            cleanup.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
        init_seed(seed, reproducibility)
        yield
