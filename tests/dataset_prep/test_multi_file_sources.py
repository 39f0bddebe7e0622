"""Sources that consist of several files, including the layouts of public datasets."""

import gzip
import json
import uuid

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import recbole_stgcan
from recbole_stgcan.dataset_prep import archives
from recbole_stgcan.errors import UserError

VISIT_COLUMNS = ["user_id", "venue_id", "time"]


def extract_venues(visits):
    return visits.drop_duplicates("venue_id")[["venue_id", "latitude", "longitude", "category"]]


def format_tsv(table):
    return table.to_csv(sep="\t", header=False, index=False)


def format_twitter_times(visits):
    return visits.time.dt.strftime("%a %b %d %H:%M:%S +0000 %Y")


def get_local_times(visits):
    return visits.time.dt.tz_convert("Asia/Tokyo").dt.tz_localize(None)


def split_in_three(table):
    return table[::3], table[1::3], table[2::3]


DIRECTORY_LAYOUTS = {
    "visit and venue tables": lambda visits: {
        "visits.csv": visits[VISIT_COLUMNS],
        "shops.csv": extract_venues(visits).rename(columns={"venue_id": "id"}),
    },
    "mixed formats": lambda visits: {
        "a.csv": visits[:9],
        "b.csv.gz": gzip.compress(visits[9:15].to_csv(sep=";", decimal=",").encode()),
        "deeper/c.parquet": visits[15:25].to_parquet(),
        "d.jsonl": visits[25:]
        .rename(columns={"latitude": "lat"})
        .to_json(orient="records", lines=True, date_format="iso"),
        "e.csv": visits[:0],
        "f.csv": "",
        "_SUCCESS": "",
        ".a.csv.crc": "x",
    },
    "hive": lambda visits: {
        f"category={name.replace(',', '%2C')}/part-0.parquet": rows.drop(columns="category").to_parquet(index=False)
        for name, rows in visits.groupby("category")
    },
    "TIST2015": lambda visits: {
        "dataset_TIST2015_Checkins.txt": format_tsv(
            visits[VISIT_COLUMNS].assign(time=format_twitter_times(visits), offset=540)
        ),
        "dataset_TIST2015_POIs.txt": format_tsv(extract_venues(visits).assign(country="JP")),
        "dataset_TIST2015_Cities.txt": "Tokyo\t35.67\t139.77\tJP\tJapan\tCapital\n",
    },
    "LibCity": lambda visits: {
        "x.dyna": visits.rename(columns={"user_id": "entity_id", "venue_id": "location"})[
            ["entity_id", "location", "time"]
        ],
        "x.geo": pd.DataFrame(
            {"geo_id": venue, "type": "Point", "coordinates": f"[{lon},{lat}]", "venue_category_name": category}
            for venue, lat, lon, category in extract_venues(visits).to_numpy()
        ),
        "x.usr": "usr_id\nu0\n",
        "config.json": "{}",
    },
    "STHGCN": lambda visits: (
        dict.fromkeys(
            ("sample.csv", "train_sample.csv"),
            visits.drop(columns="time")
            .rename(columns={"category": "PoiCategoryName"})
            .assign(UTCTimeOffset=get_local_times(visits), PoiCategoryId=1),
        )
        | {"test_sample_with_traj.csv": "x"}
    ),
}


@pytest.mark.parametrize("layout", DIRECTORY_LAYOUTS)
def test_directory_layout_matches_single_table(layout, visits, write_file, convert_source, tmp_path):
    for name, content in DIRECTORY_LAYOUTS[layout](visits).items():
        write_file(content, f"source/{name}")
    assert convert_source(tmp_path / "source") == convert_source(visits)


def test_liu_2017_layout_from_directory_or_visit_file(visits, write_file, convert_source):
    visits_path = write_file(
        format_tsv(visits[VISIT_COLUMNS].assign(time=visits.time.dt.as_unit("s").astype("int64"))),
        "liu/Gowalla_checkins.txt",
    )
    write_file(format_tsv(extract_venues(visits).drop(columns="category")), "liu/Gowalla_poi_coos.txt")
    for split in ("train", "tune", "test"):
        write_file("u0\tv0\t1\n", f"liu/Gowalla_{split}.txt")
    assert (
        convert_source(visits_path.parent)
        == convert_source(visits_path)
        == convert_source(visits.drop(columns="category"))
    )


def test_massive_steps_split_is_ignored_with_note(visits, write_file, load_tables, tmp_path, caplog):
    table = visits.assign(trail_id=visits.index // 6, name="At " + visits.venue_id, venue_city_latitude=35.0)
    table.loc[table.venue_id == "v1", ["latitude", "longitude"]] = None
    for split, rows in zip(
        ("train", "validation", "test"),
        split_in_three(table.assign(time=visits.time.dt.tz_localize(None))),
        strict=True,
    ):
        write_file(rows, f"steps/tokyo_checkins_{split}.csv")
    files = load_tables(tmp_path / "steps")
    expected = load_tables(visits[visits.venue_id != "v1"])
    pd.testing.assert_frame_equal(files.inter.drop(columns="trajectory"), expected.inter)
    assert files.place.name[0] == "At v0"
    assert "not chronological" in files.manifest["note"]
    assert "Dropped" in caplog.text


@pytest.mark.slow
def test_glob_pattern_and_source_list(visits, write_file, convert_source, tmp_path):
    paths = [write_file(rows, f"logs/day{index}.csv") for index, rows in enumerate(split_in_three(visits))]
    write_file("some,other\nthing,here\n", "logs/other.csv")
    assert (
        convert_source(tmp_path / "logs/day*.csv")
        == convert_source([*paths[:2], visits[2::3]])
        == convert_source(visits)
    )
    with pytest.raises(UserError, match=r"other\.csv, one of several files"):
        convert_source(tmp_path / "logs")


@pytest.mark.slow
def test_new_file_or_changed_venue_table_triggers_rebuild(visits, write_file, tmp_path):
    write_file(visits[:20][VISIT_COLUMNS], "logs/1.csv")
    options = {"dataset": "mine", "data_path": str(tmp_path / "data")}
    directory = recbole_stgcan.prepare(
        **options, source=tmp_path / "logs/*.csv", places=write_file(extract_venues(visits), "p.csv")
    )
    write_file(visits[20:][VISIT_COLUMNS], "logs/2.csv")
    assert len((recbole_stgcan.prepare(**options) / "mine.inter").read_text().splitlines()) == 31
    write_file(extract_venues(visits).assign(category="Zoo"), "p.csv")
    assert recbole_stgcan.prepare(**options) == directory
    assert "Zoo" in (directory / "mine.item").read_text()


def test_invalid_row_is_reported_with_file_and_line(visits, write_file, load_tables, tmp_path, caplog):
    for index, rows in enumerate(split_in_three(visits.assign(user_id=visits.user_id.mask(visits.index == 4)))):
        write_file(rows, f"logs/{index}.csv")
    load_tables(tmp_path / "logs")
    assert f"missing id: line 3 ({tmp_path}/logs/1.csv)" in caplog.text


def test_size_limits_apply_to_total_of_files(visits, write_file, create_dataset, tmp_path, monkeypatch):
    for index, rows in enumerate(split_in_three(visits)):
        size = write_file(rows, f"logs/{index}.csv").stat().st_size
    with monkeypatch.context() as patched, pytest.raises(UserError, match="30 rows, over the limit"):
        patched.setattr("recbole_stgcan.dataset_prep.source.MAX_ROWS", 29)
        create_dataset(tmp_path / "logs")
    monkeypatch.setattr(archives, "MAX_BYTES", 2 * size)
    with pytest.raises(UserError, match=r"with the other files.*GB unpacked"):
        create_dataset(tmp_path / "logs")


@pytest.mark.slow
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8-sig", "utf-16", "cp1252"]),
    format_name=st.sampled_from([str.upper, str.title]),
    title=st.sampled_from(["", "Our shops\n", "\n"]),
)
def test_csv_dialect_does_not_change_venue_table(
    visits, write_file, convert_source, separator, encoding, format_name, title
):
    text = (
        title
        + extract_venues(visits).rename(columns=format_name).to_csv(sep=separator, index=False)
        + f"{separator * 3}\n\n"
    )
    assert convert_source(
        visits[VISIT_COLUMNS], venue_source=write_file(text.encode(encoding), "places.csv")
    ) == convert_source(visits)


@pytest.mark.slow
def test_venue_table_adds_names_flags_and_unvisited_venues(visits, tmp_path):
    shop = {"venue_id": "shop", "latitude": 35.5, "longitude": 139.6, "name": 'The "Shop"', "public": "yes"}
    venues = pd.concat(
        [extract_venues(visits).assign(closed=lambda table: table.venue_id == "v1"), pd.DataFrame([shop])]
    )
    data = {"source": visits[VISIT_COLUMNS], "places": venues}
    run = recbole_stgcan.train("Habit", "mine", **data, data_path=str(tmp_path), output=tmp_path / "run")
    for table in (recbole_stgcan.recommend(run.folder), recbole_stgcan.recommend(**data)):
        assert table.dropna(subset="name")["name"].tolist() == ['The "Shop"'] * 3
        assert "v1" not in set(table["venue"])


def test_venue_missing_from_table_is_reported(visits, create_dataset):
    with pytest.raises(UserError, match=r"table of places lacks.*venue 'v0'"):
        create_dataset(visits[VISIT_COLUMNS], venue_source=extract_venues(visits)[1:])


@pytest.mark.slow
def test_json_wkt_points_and_category_lists(visits, write_file, convert_source):
    expected = convert_source(visits)
    iso_visits = visits.assign(time=visits.time.dt.tz_convert("Asia/Tokyo").map(pd.Timestamp.isoformat))
    lines = "\n\n".join(json.dumps(row) for row in iso_visits.to_dict("records"))
    wkt = "POINT (" + visits.longitude.astype(str) + " " + visits.latitude.astype(str) + ")"
    list_categories = visits.assign(category=[[name, "Place"] for name in visits.category])
    for content in (lines, lines.encode("utf-16"), iso_visits.to_json(orient="records")):
        assert convert_source(write_file(content, "log")) == expected
    assert convert_source(write_file(visits.drop(columns=["latitude", "longitude"]).assign(geom=wkt))) == expected
    actual = convert_source(list_categories)
    assert convert_source(write_file(list_categories.to_parquet(), "log")) == actual
    assert b'v1\tBar\t"[""Bar"", ""Place""]"\n' in actual["mine.item"]
    assert actual | {"mine.item": expected["mine.item"]} == expected


@pytest.mark.parametrize("arrow_type", [pa.binary(16), pa.uuid()], ids=str)
def test_binary_uuids_use_canonical_format(arrow_type, visits, tmp_path, convert_source):
    ids = [uuid.uuid5(uuid.NAMESPACE_OID, user) for user in visits.user_id]
    column = pa.array([user_id.bytes for user_id in ids], pa.binary(16)).cast(arrow_type)
    pyarrow.parquet.write_table(pa.table(visits).set_column(0, "user_id", column), tmp_path / "log.parquet")
    assert convert_source(tmp_path / "log.parquet") == convert_source(visits.assign(user_id=list(map(str, ids))))
