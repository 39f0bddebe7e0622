"""The conversion of result columns to a DataFrame."""

import numpy as np
import pandas as pd
import pytest

from recbole_stgcan.serving.result_tables import build_table


def create_columns(row_count):
    columns = {
        "user": np.array([None, None]),
        "rank": np.array([1, 2], np.int32),
        "venue": np.array(["7", "café"], object),
        "score": np.array([-1.0, -2.0]),
        "category": np.array([None, "Bar"]),
    }
    return {name: column[:row_count] for name, column in columns.items()}


@pytest.mark.parametrize("row_count", [0, 1, 2])
def test_table_equals_that_of_the_pandas_constructor(row_count):
    expected = pd.DataFrame(create_columns(row_count))
    pd.testing.assert_frame_equal(build_table(create_columns(row_count)), expected, check_index_type=True)


def test_modifying_a_table_leaves_later_tables_unchanged():
    table = build_table(create_columns(2))
    table.columns.name = "fields"
    table.insert(0, "first", 1)
    del table["rank"]
    table.loc[0, "venue"] = "8"
    pd.testing.assert_frame_equal(build_table(create_columns(2)), pd.DataFrame(create_columns(2)))
