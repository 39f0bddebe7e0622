"""An invalid source raises `UserError`, with a message that names the cause and the fix."""

import gzip
import io
import zipfile
from contextlib import suppress

import pandas as pd
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recbole_stgcan.dataset_prep import archives
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.errors import UserError


def format_csv(visits):
    return visits.to_csv(index=False)


def create_zip(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "text" * 99)
    return buffer.getvalue()


INVALID_SOURCES = {
    "is empty": lambda visits: "\n \n",
    "header but no rows": lambda visits: visits[:0],
    "truncated or corrupt": lambda visits: gzip.compress(format_csv(visits).encode())[:-20],
    "truncated or corrupt .*zip": lambda visits: create_zip("log.csv")[:-30],
    "corrupt Parquet": lambda visits: visits.to_parquet()[:-20],
    "ends inside line 31": lambda visits: format_csv(visits)[:-12],
    "appears truncated": lambda visits: format_csv(visits[[*visits.columns.drop("time"), "time"]])[:-14],
    "spreadsheet. Save": lambda visits: create_zip("[Content_Types].xml"),
    "a.csv, one of several files": lambda visits: create_zip("a.csv", "b.csv"),
    "not text": lambda visits: bytes(range(256)),
    "no column for user.*'kunde'.*--column=user=NAME": lambda visits: visits.rename(columns={"user_id": "kunde"}),
    "venue_id and place_id.*--column=venue=NAME": lambda visits: visits.assign(place_id=1),
    "no header line: count its 7 columns": lambda visits: visits.to_csv(header=False),
    "line 2: latitude '139.5'.*swapped": lambda visits: visits.assign(
        latitude=visits.longitude, longitude=visits.latitude
    ),
    "line 2: time '41002.75'.*--column=time": lambda visits: visits.assign(time=41002.75),
    "offset 'soon'.*--column=offset=": lambda visits: visits.assign(tz="soon"),
    "more fields than the header": lambda visits: format_csv(visits).replace(".", ","),
    "quote on line 3": lambda visits: format_csv(visits).replace(",Bar\n", ',"Bar\n', 1).replace('"Park, big"', "Park"),
    "1.23457E\\+15.*rounded": lambda visits: visits.assign(user_id="1.23457E+15"),
    "--date_order=dmy or --date_order=mdy": lambda visits: visits.assign(time="03/04/2012 10:00"),
    "split 'A'.*--column=split=": lambda visits: visits.assign(split="A"),
}


@pytest.mark.parametrize("expected_message", INVALID_SOURCES)
def test_invalid_source_is_rejected_and_writes_nothing(expected_message, visits, write_file, create_dataset, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        create_dataset(write_file(INVALID_SOURCES[expected_message](visits)))
    assert [path.name for path in tmp_path.glob("data0/*") if path.suffix != ".lock"] == []


@pytest.mark.parametrize(
    ("name", "source_name", "expected_message"),
    [
        ("mine", "absent.csv", "no file or directory"),
        ("gowala", None, "Did you mean gowalla"),
        ("logs/mine.csv", None, "--source=PATH"),
        ("..", "log.csv", "cannot name a dataset"),
    ],
)
def test_invalid_name_or_missing_source_is_rejected(
    name, source_name, expected_message, tmp_path, visits, write_file, update_dataset
):
    write_file(visits)
    with pytest.raises(UserError, match=expected_message):
        update_dataset(source_name and tmp_path / source_name, name=name)
    assert not (tmp_path / "data").exists()


def test_misspelled_column_gets_suggestion(visits, create_dataset):
    with pytest.raises(UserError, match="Did you mean user_id"):
        create_dataset(visits, column={"user": "usr_id"})


@pytest.mark.parametrize("kind", ["user", "venue"])
def test_empty_filter_result_names_option(kind, visits, create_dataset):
    with pytest.raises(UserError, match=f"Lower --min_{kind}_checkins"):
        create_dataset(visits, **{f"min_{kind}_checkins": 99})


def test_dropped_rows_are_reported_by_line(visits, write_file, load_tables, caplog):
    table = visits.astype({"time": str}).assign(note="")
    table.loc[0, "note"] = "two\nlines"
    table.loc[3, "user_id"] = ""
    table.loc[4, "time"] = "2012-02-30 10:00:00"
    table.loc[5, ["latitude", "longitude"]] = 0
    table.loc[6, "latitude"] = 91
    lines = table.to_csv().split("\n")
    lines[9] += ",surplus"
    source = write_file("\n".join(["A title", lines[0], "", *lines[1:]]))
    with pytest.raises(UserError, match=r"5 of the 30 rows.*--max_dropped_share=0.17"):
        load_tables(source)
    files = load_tables(source, max_dropped_share=0.17)
    assert len(files.inter) == 25
    for expected_warning in ("missing id: line 8.", "time: line 9.", "(0, 0): line 10, line 11.", "header: line 12."):
        assert expected_warning in caplog.text
    assert sum(files.manifest["dropped_rows"].values()) == 5


def test_size_limits_are_enforced(visits, write_file, create_dataset, monkeypatch):
    monkeypatch.setattr("recbole_stgcan.dataset_prep.source.MAX_ROWS", 29)
    for source in (visits, write_file(visits.to_parquet(), "log.parquet"), write_file(visits)):
        with pytest.raises(UserError, match="30 rows, over the limit"):
            create_dataset(source)
    monkeypatch.setattr(archives, "MAX_BYTES", 1500)
    for content in (format_csv(visits), gzip.compress(format_csv(visits).encode())):
        with pytest.raises(UserError, match="GB unpacked"):
            create_dataset(write_file(content))


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 400), st.integers(0, 400), st.binary(max_size=6) | st.sampled_from([b'"', b"\n", b",", b"\r"]))
def test_corrupt_bytes_give_dataset_or_user_error(visits, write_file, load_tables, start, length, replacement):
    content = format_csv(visits[:6]).encode()
    with suppress(UserError):
        files = load_tables(write_file(content[:start] + replacement + content[start + length :]), max_dropped_share=1)
        assert 1 <= len(files.inter) <= 6


def test_options_are_parsed_from_strings():
    options = PrepareOptions(min_user_checkins="5", keep_duplicates="true", column="user=a=b", timezone="Asia/Tokyo")
    assert options.get_explicit_values() == {
        "min_user_checkins": 5,
        "keep_duplicates": True,
        "column": {"user": "a=b"},
        "timezone": "Asia/Tokyo",
    }


@pytest.mark.parametrize(
    "invalid_options",
    [{"timezone": "Tokio"}, {"encoding": "zip"}, {"column": "usr=a"}, {"column": "a"}, {"min_users": 1}],
)
def test_invalid_options_are_rejected(invalid_options):
    with pytest.raises(pydantic.ValidationError):
        PrepareOptions(**invalid_options)


def test_empty_dataframe_is_rejected(create_dataset):
    with pytest.raises(UserError, match="no column for user"):
        create_dataset(pd.DataFrame())
