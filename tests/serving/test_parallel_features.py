"""Extracting the features of one batch in several threads changes no result."""

from unittest.mock import MagicMock

import pandas as pd
import pytest

from recbole_stgcan import Recommender
from recbole_stgcan.countnet import parallel
from tests.support import simulate_small_log


@pytest.mark.slow
def test_recommendations_do_not_depend_on_thread_count(monkeypatch):
    log = simulate_small_log()
    options = {"user": list(range(1, 12)), "time": "2024-01-01T09:00"}
    expected = Recommender(source=log, threads=1).recommend(**options)
    monkeypatch.setattr(parallel, "extract_countnet_counts", spy := MagicMock(wraps=parallel.extract_countnet_counts))
    actual = Recommender(source=log, threads=3).recommend(**options)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    assert sorted(len(call.args[1].last_row) for call in spy.call_args_list) == [3, 4, 4]
