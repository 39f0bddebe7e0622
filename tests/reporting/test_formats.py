"""Escaping in the table formats, and the output formats of `recommend`."""

import io
import json

import pandas as pd
import pytest

from recbole_stgcan.cli.recommendation_output import write_recommendations
from recbole_stgcan.reporting.latex import escape_latex
from recbole_stgcan.table_formats import format_csv_table, format_markdown_table, format_text_table

BATCH = pd.DataFrame({"venue": ["a", "b"], "category": ["Cafe", None], "latitude": 1.5, "longitude": 2.5})


def format_batches(batches, output_format):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    write_recommendations(batches, output_format, stream)
    return stream.buffer.getvalue()


def test_table_formats_escape_user_text():
    names = ["=SUM(A1)", "<script>|[a](b)", r"\input{x} & 5%", "\x1b[2J"]
    table = pd.DataFrame({"name": names, "value": [-1, 2, 3, 4]})
    assert format_csv_table(table).splitlines()[1] == "'=SUM(A1),-1"
    assert r"\<script\>\|[a\](b)" in format_markdown_table(table)
    assert escape_latex(names[2]) == r"\textbackslash{}input\{x\} \& 5\%"
    assert "\x1b" not in format_text_table(table)


@pytest.mark.parametrize(("output_format", "read_table"), [("csv", pd.read_csv), ("parquet", pd.read_parquet)])
def test_batches_are_written_as_one_table(output_format, read_table):
    actual = read_table(io.BytesIO(format_batches([BATCH[1:], BATCH], output_format)))
    pd.testing.assert_frame_equal(actual, pd.concat([BATCH[1:], BATCH], ignore_index=True))


def test_json_has_null_for_missing_values():
    records = json.loads(format_batches([BATCH, BATCH[:0], BATCH], "json"))
    assert [record["category"] for record in records] == ["Cafe", None, "Cafe", None]


def test_geojson_has_longitude_first_and_null_for_missing_values():
    feature = json.loads(format_batches([BATCH], "geojson"))["features"][1]
    assert feature["geometry"]["coordinates"] == [2.5, 1.5]
    assert feature["properties"] == {"venue": "b", "category": None}


def test_text_table_shows_explanations_below_their_rows():
    visit = {"venue": "b", "time": "2020-01-02T03:04:05+01:00", "weight": 0.25}
    decomposition = {"terms": {"here": 1.0}, "visits": [visit], "others": {"count": 0, "weight": 0.0}}
    batch = BATCH.assign(explanation=[{"reasons": ["near", "popular"]}, decomposition])
    lines = format_batches([batch], "table").decode().splitlines()
    assert lines[3] == "      near; popular"
    assert lines[5:] == ["      terms: here +1.00", "      past visits: b at 2020-01-02T03:04 +0.25"]
