"""Every supported layout, file format and CSV dialect produces identical atomic files."""

import csv
import gzip
import io
import json
import zipfile

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recbole_stgcan.errors import UserError

fast_settings = settings(
    max_examples=30, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def convert_to_foursquare(visits):
    return pd.DataFrame(
        {
            "userId": visits.user_id,
            "venueId": visits.venue_id,
            "venueCategoryId": "4bf58",
            "venueCategory": visits.category,
            "latitude": visits.latitude,
            "longitude": visits.longitude,
            "timezoneOffset": 540,
            "utcTimestamp": visits.time.dt.strftime("%a %b %d %H:%M:%S +0000 %Y"),
        }
    )


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def get_local_times(visits):
    return visits.time.dt.tz_convert("Asia/Tokyo")


def test_atomic_files_contain_visits(visits, load_tables):
    files = load_tables(visits)
    assert files.inter.iloc[0].tolist() == ["u0", "v0", 1333476009, 540]
    assert files.tkg.iloc[0].tolist() == ["u0", "visit", "v0", 1333476009]
    assert files.gps.iloc[1].tolist() == ["v1", 35.515625, 139.53125]
    assert files.item.iloc[0].tolist() == ["v0", "Café"]
    assert files.kg.iloc[0].tolist() == ["venue:v0", "has_category", "category:Café"]
    assert files.link.iloc[0].tolist() == ["v0", "venue:v0"]
    assert (len(files.inter), len(files.tkg), len(files.gps)) == (30, 30, 5)


FILE_VARIANTS = {
    "tsmc": lambda visits: convert_to_foursquare(visits).to_csv(sep="\t", header=False, index=False).encode("latin-1"),
    "kaggle": lambda visits: convert_to_foursquare(visits).to_csv(index=False, lineterminator="\r\n"),
    "gzip": lambda visits: gzip.compress(visits.to_csv().encode()),
    "zip": lambda visits: create_zip(
        {"a/log.csv": visits.to_csv(), "a/README.txt": "Hello", "__MACOSX/a/._log.csv": "x"}
    ),
    "parquet": lambda visits: visits.to_parquet(),
    "parquet with an index": lambda visits: visits.set_index("user_id").astype({"category": "category"}).to_parquet(),
    "epoch seconds": lambda visits: visits.assign(time=visits.time.dt.as_unit("s").astype("int64")),
    "epoch milliseconds": lambda visits: visits.assign(time=visits.time.dt.as_unit("ms").astype("int64")),
    "local with offset": lambda visits: visits.assign(time=get_local_times(visits)),
    "local": lambda visits: visits.assign(time=get_local_times(visits).dt.tz_localize(None)),
    "UTC in column name": lambda visits: visits.assign(time=visits.time.dt.tz_localize(None)).rename(
        columns={"time": "Time (UTC)"}
    ),
    "date and time of day": lambda visits: visits.assign(
        date=get_local_times(visits).dt.strftime("%d.%m.%Y"), time=get_local_times(visits).dt.time
    ),
    "offset in hours": lambda visits: visits.assign(utc_offset=9),
    "offset in seconds": lambda visits: visits.assign(utc_offset=32400),
    "offset as string": lambda visits: visits.assign(tz="+09:00", time=get_local_times(visits).dt.tz_localize(None)),
    "zone names": lambda visits: visits.assign(
        timezone="Asia/Tokyo", time=get_local_times(visits).dt.tz_localize(None)
    ),
    "trailing separators": lambda visits: visits.to_csv(index=False).replace("\n", ",\n").replace(",\n", "\n", 1),
    "padded": lambda visits: visits.to_csv(index=False, sep=";").replace(";", " ; "),
    "no last line break": lambda visits: visits.to_csv(index=False).strip(),
    "multiline field": lambda visits: visits.assign(note='good,\n"very"'),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_matches_dataframe(variant, visits, write_file, convert_source):
    assert convert_source(write_file(FILE_VARIANTS[variant](visits))) == convert_source(visits)


def test_dataframe_dtypes_do_not_change_output(visits, convert_source):
    expected = convert_source(visits)
    assert convert_source(visits.assign(time=get_local_times(visits)).set_index(["user_id", "time"])) == expected
    assert convert_source(visits.assign(time=list(get_local_times(visits).astype(object)), tags=[[1]] * 30)) == expected
    assert convert_source(visits.assign(time=visits.time.dt.as_unit("ms").astype("int64").astype(float))) == expected
    local_times = get_local_times(visits).dt.tz_localize(None)
    assert convert_source(visits.assign(date=local_times.dt.normalize(), time=local_times.dt.time)) == expected
    integer_ids = visits.assign(user_id=visits.index % 3)
    assert convert_source(integer_ids.astype({"user_id": float})) == convert_source(integer_ids)


@pytest.mark.slow
@fast_settings
@given(
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.lists(st.sampled_from(["Visits by user, venue and time", "", "sep=;", ",,,"]), max_size=2),
    format_name=st.sampled_from([str.upper, str.title, lambda name: f" {name.replace('_', ' ')} "]),
    columns=st.permutations(range(7)),
    rows=st.permutations(range(30)),
    blank_row_index=st.integers(1, 30),
)
def test_csv_dialect_does_not_change_output(
    visits,
    write_file,
    convert_source,
    separator,
    decimal,
    encoding,
    line_end,
    quoting,
    title,
    format_name,
    columns,
    rows,
    blank_row_index,
):
    table = visits.assign(rating=4.5).iloc[rows, columns].rename(columns=format_name)
    lines = table.to_csv(index=False, sep=separator, decimal=decimal, quoting=quoting).splitlines()
    lines[blank_row_index:blank_row_index] = ["", separator * 6]
    assert convert_source(write_file(line_end.join([*title, *lines, ""]).encode(encoding))) == convert_source(visits)


@pytest.mark.slow
@fast_settings
@given(st.lists(st.text(st.sampled_from("a0 ,;\t\n\"'é東\\"), min_size=1, max_size=4), min_size=5, max_size=5))
def test_labels_round_trip(visits, write_file, load_tables, names):
    labels = {f"v{index}": f"{name}x{index}" for index, name in enumerate(names)}
    ids = visits.venue_id.map(labels)
    categories = [json.dumps([name]) if ";" in name else name for name in ids]  # a bare semicolon separates names
    files = load_tables(write_file(visits.assign(venue_id=ids, category=categories)))
    assert {"".join(id_.split()) for id_ in files.inter.item_id} == {"".join(id_.split()) for id_ in labels.values()}
    assert files.item.item_id.tolist() == files.item.category.tolist()


def test_ids_are_strings(visits, write_file, load_tables):
    ids = {"v0": "007", "v1": "7", "v2": "NA", "v3": "null", "v4": "7.0"}
    files = load_tables(write_file(visits.assign(venue_id=visits.venue_id.map(ids))))
    assert set(files.inter.item_id) == set(files.gps.item_id) == set(ids.values())


def test_snap_layout(visits, write_file, convert_source, load_tables):
    snap = visits.assign(time=visits.time.dt.strftime("%Y-%m-%dT%H:%M:%SZ")).iloc[::-1, [0, 2, 3, 4, 1]]
    source = write_file(snap.to_csv(sep="\t", header=False, index=False))
    assert convert_source(source) == convert_source(visits.drop(columns="category"))
    assert load_tables(source).item is load_tables(source).kg is load_tables(source).link is None


def test_column_and_encoding_options(visits, write_file, convert_source):
    visits["category"] = "居酒屋"
    source = write_file(visits.rename(columns={"user_id": "Kunde Nr"}).to_csv().encode("shift_jis"))
    with pytest.raises(UserError, match="--encoding"):
        convert_source(source)
    assert convert_source(source, column=["user=kunde nr"], encoding="shift_jis") == convert_source(visits)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "ISO-8859-1", "mac-roman"])
def test_explicit_encoding_is_used(encoding, visits, write_file, convert_source):
    assert convert_source(write_file(visits.to_csv(index=False).encode(encoding)), encoding=encoding) == convert_source(
        visits
    )


def test_valid_utf8_is_decoded_as_utf8(visits, write_file, load_tables):
    visits.loc[visits.venue_id == "v1", "category"] = "\x1b[31mBar\x1b[0m"
    assert load_tables(write_file(visits)).item.category[0] == "Café"


def test_utc_across_word_boundary_is_ignored(visits, convert_source):
    table = visits.assign(checkout_clock=get_local_times(visits).dt.tz_localize(None))
    assert convert_source(table, column="time=checkout_clock") == convert_source(visits)


def test_getnext_layout_keeps_split(visits, write_file, tmp_path, load_tables):
    table = visits.rename(columns={"venue_id": "POI_id"}).drop(columns=["time", "category"])
    table["POI_catname"] = "[{'url': '/categories/6'; 'name': 'Other - Food '}]"
    table["local_time"] = get_local_times(visits).dt.strftime("%Y-%m-%d %H:%M:%S+00:00")
    table["trajectory_id"] = visits.user_id + "_" + (visits.index // 10).astype(str)
    for split, rows in {"train": [0, *range(20)], "val": range(20, 25), "test": range(25, 30)}.items():
        write_file(table.iloc[rows], f"getnext/TKY_{split}.csv")
    files = load_tables(tmp_path / "getnext", min_user_checkins=None, min_venue_checkins=None)
    assert files.inter.split.value_counts().to_dict() == {"train": 21, "valid": 5, "test": 5}
    assert files.inter.iloc[0].tolist() == ["u0", "v0", 1333476009, 540, "train", "u0_0"]
    assert set(files.item.category) == {"Other - Food"}


def format_atomic_file(visits, columns):
    table = visits.assign(
        time=visits.time.dt.as_unit("s").astype("int64").astype(float), offset=540, count=visits.index % 2 + 1
    )
    return table[list(columns)].rename(columns=columns).drop_duplicates().to_csv(sep="\t", index=False)


POSITION_COLUMNS = {"latitude": "latitude:float", "longitude": "longitude:float"}
VISIT_COLUMNS = {"user_id": "user_id:token", "venue_id": "item_id:token", "time": "timestamp:float"}


@pytest.mark.slow
def test_recbole_foursquare_layout(visits, write_file, convert_source):
    venue_column = {"venue_id": "venue_id:token"}
    members = {
        "f.inter": format_atomic_file(visits, VISIT_COLUMNS | venue_column | {"offset": "timezone_offset:float"}),
        "f.item": format_atomic_file(
            visits, venue_column | POSITION_COLUMNS | {"category": "venue_category_name:token_seq"}
        ),
    }
    inter, _ = (write_file(content, f"f/{name}") for name, content in members.items())
    for source in (inter, inter.parent, write_file(create_zip(members), "f.zip")):
        assert convert_source(source) == convert_source(visits)


def test_recbole_gowalla_layout(visits, write_file, convert_source):
    assert convert_source(
        write_file(format_atomic_file(visits, VISIT_COLUMNS | POSITION_COLUMNS), "g.inter")
    ) == convert_source(visits.drop(columns="category"))


def test_recbole_merged_files_are_rejected(visits, write_file, create_dataset):
    with pytest.raises(UserError, match="not-merged"):
        create_dataset(
            write_file(
                format_atomic_file(visits, VISIT_COLUMNS | POSITION_COLUMNS | {"count": "num_repeat:float"}), "g.inter"
            )
        )
    unique_visits = visits.sample(1000, replace=True, random_state=0).assign(venue_id=range(1000))
    with pytest.raises(UserError, match="not-merged"):
        create_dataset(write_file(format_atomic_file(unique_visits, VISIT_COLUMNS | POSITION_COLUMNS), "g.inter"))


def test_dataset_directory_is_valid_source(visits, create_dataset, convert_source):
    assert convert_source(create_dataset(visits)) == convert_source(visits)
