"""Runs at the start of each interpreter that a test spawns, because conftest.py puts this directory on its path."""

import gc

# At the default threshold, garbage collection takes a third of the time of importing torch and RecBole.
gc.set_threshold(200_000)
