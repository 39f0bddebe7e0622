"""The conventions of other programs' exports, in files and in records: each is read correctly or rejected."""

import json
from datetime import datetime
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

from recbole_stgcan import UserError
from recbole_stgcan.data.ingestion import validate_visits
from recbole_stgcan.data.loading import build_dataset
from recbole_stgcan.data.store import InteractionStore
from recbole_stgcan.dataset_prep.additions import read_venues, read_visits
from recbole_stgcan.dataset_prep.build import convert_in_memory
from recbole_stgcan.dataset_prep.options import PrepareOptions

TIME_S = 1677661200  # 2023-03-01 10:00 in Berlin
BERLIN = {"latitude": 52.5, "longitude": 13.375}
VISIT = {"user": "7", "venue": "1", "time": TIME_S, **BERLIN}


def parse_visits(source, **options):
    return read_visits(source, PrepareOptions(**{"max_dropped_share": 0} | options), {}.get).visits


def convert_log(source, **options):
    return convert_in_memory([source], [], PrepareOptions(**options))


@pytest.fixture(params=["records", "json", "wrapped", "jsonl", "parquet", "frame"])
def export_records(request, write_file, tmp_path):
    """Return a function that converts records to one kind of source."""

    def export_records(records):
        match request.param:
            case "json":
                return write_file(json.dumps(records, indent=1), "log.json")
            case "wrapped":
                return write_file(json.dumps({"items": records}, indent=1), "log.json")
            case "jsonl":
                return write_file("\n".join(map(json.dumps, records)), "log.jsonl")
            case "parquet":
                pq.write_table(pa.Table.from_pylist(records), tmp_path / "log.parquet")
                return tmp_path / "log.parquet"
        return pd.DataFrame(records) if request.param == "frame" else records

    return export_records


@pytest.mark.parametrize(("position", "offset"), [((35.7, 139.7), 540), ((40.7, -74.0), -300)])
def test_reversed_offsets_are_rejected(position, offset):
    visit = VISIT | dict(zip(BERLIN, position, strict=True))
    assert parse_visits([visit | {"timezoneOffset": offset}])[0].offset_min == offset
    records = [visit | {"timezoneOffset": -offset}]
    with pytest.raises(UserError, match="contradict the positions"):
        parse_visits(records)
    with pytest.raises(UserError, match=r"contradict the positions.*--column=offset= "):
        convert_log(pd.DataFrame(records))
    assert convert_log(pd.DataFrame(records), column="offset=").inter["utc_offset"].tolist() == [offset]


@pytest.mark.parametrize("marker", [r"\N", "NULL", "null", "None", "NA"])
def test_null_marker_is_a_missing_id(marker, write_file):
    records = [VISIT | {"venue": venue, "time": TIME_S + index} for index, venue in enumerate([1, 2, marker])]
    files = convert_log(write_file(pd.DataFrame(records)))
    assert (files.gps["item_id"].tolist(), files.manifest["dropped_rows"]) == (["1", "2"], {"a missing id": 1})
    with pytest.raises(UserError, match="missing id"):
        parse_visits(records)


@pytest.mark.parametrize("marker", [r"\N", "null", "undefined", "None"])
def test_null_marker_in_single_record_is_rejected(marker):
    with pytest.raises(UserError, match="missing id"):
        parse_visits([VISIT | {"user": marker}])


def test_mostly_null_ids_are_rejected():
    with pytest.raises(UserError, match="missing id"):
        convert_log(pd.DataFrame([VISIT | {"user": user} for user in ("1", "NULL", "NULL")]))


def test_ambiguous_null_marker_among_names_is_an_id():
    assert [visit.user for visit in parse_visits([VISIT | {"user": user} for user in ("ann", "nan")])] == ["ann", "nan"]


@pytest.mark.parametrize(("is_int96", "expected_time_s"), [(True, TIME_S), (False, TIME_S - 3600)])
def test_only_int96_timestamps_are_utc(is_int96, expected_time_s, tmp_path):
    table = pa.Table.from_pylist([VISIT | {"time": datetime(2023, 3, 1, 9)}])
    pq.write_table(table, tmp_path / "log.parquet", use_deprecated_int96_timestamps=is_int96, store_schema=False)
    assert parse_visits(tmp_path / "log.parquet")[0][2:4] == (expected_time_s, 60)


def test_geojson_type_is_not_a_category(export_records):
    location = {"type": "Point", "coordinates": [13.375, 52.5]}
    source = export_records([{"user": 7, "venue": 1, "time": TIME_S, "category_id": "cafe", "location": location}])
    expected = parse_visits([VISIT | {"category": "cafe"}])
    assert parse_visits(source) == parse_visits(source, column="point=location.coordinates") == expected


def test_location_type_with_other_values_is_a_category():
    assert parse_visits([VISIT | {"location_type": "Cafe"}])[0].category == "Cafe"
    assert parse_visits([VISIT | {"location_type": "Point"}])[0].category is None


def test_nested_objects_are_flattened(export_records):
    venue = {"id": "1", "location": {"lat": 52.5, "lng": 13.375}, "categories": [{"name": "Bar"}, {"name": "Pub"}]}
    source = export_records([{"user": {"id": "7"}, "venue": venue, "event": {"time": "2023-03-01T11:00:00+02:00"}}])
    assert parse_visits(source) == [("7", "1", TIME_S, 120, 52.5, 13.375, '["Bar", "Pub"]')]


@pytest.mark.parametrize("indent", [None, 1])
def test_wrapped_json_list_is_found_among_other_members(indent, write_file):
    visits = [VISIT, VISIT | {"user": "other"}]
    document = {"status": "ok", "errors": [], "links": [{"rel": "next"}], "response": {"count": 2, "items": visits}}
    assert parse_visits(write_file(json.dumps(document, indent=indent), "log.json")) == parse_visits(visits)


def test_json_object_with_list_member_is_one_record(write_file):
    source = write_file(json.dumps(VISIT | {"tags": [{"id": 1, "name": "lunch"}]}), "log.json")
    assert parse_visits(source) == parse_visits([VISIT])


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"visits": [VISIT], "places": [{"id": 1, **BERLIN}]}, "several lists of records: .*visits.*places"),
        ({"a": [{"x": 1}], "b": [{"x": 1}]}, "several lists of records"),
        ({"status": "ok", "items": [{"who": 1}]}, "Its columns are 'who'"),
        ({"items": [VISIT, 5]}, "Expected a list of objects"),
    ],
)
def test_unusable_wrapped_json_names_cause(document, message, write_file):
    with pytest.raises(UserError, match=message):
        parse_visits(write_file(json.dumps(document), "log.json"))


@pytest.mark.parametrize(
    ("text", "line_number"), [('// export\n{"items": []}', 1), ('{\n"items": [\n{"user": 1,}\n]}', 3)]
)
def test_json_syntax_error_names_line(text, line_number, write_file):
    with pytest.raises(UserError, match=f"as JSON .*line {line_number} "):
        parse_visits(write_file(text, "log.json"))


def test_unsigned_64_bit_json_ids_are_exact(write_file):
    ids = [2**64 - 1, 2**64 - 2, 5]
    source = write_file("\n".join(json.dumps(VISIT | {"venue": {"id": venue}}) for venue in ids), "log.jsonl")
    assert [visit.venue for visit in parse_visits(source)] == list(map(str, ids))


POINT = shapely.Point(13.375, 52.5)


@pytest.mark.parametrize(
    "geometry",
    [
        POINT.wkb,
        shapely.to_wkb(POINT, hex=True, byte_order=0),
        shapely.to_wkb(shapely.set_srid(POINT, 4326), hex=True, include_srid=True),
        shapely.to_geojson(POINT),
        shapely.box(13.25, 52.25, 13.5, 52.75).wkt,
    ],
    ids=["WKB", "big-endian", "PostGIS", "GeoJSON", "polygon"],
)
def test_geometry_column_is_detected(geometry):
    records = [{"user": 7, "venue": 1, "time": TIME_S, "geom": geometry}]
    arrow_frame = pa.Table.from_pylist(records).to_pandas(types_mapper=pd.ArrowDtype)
    assert parse_visits(records) == parse_visits(arrow_frame) == parse_visits([VISIT])


@pytest.mark.parametrize(
    ("geometry", "expected_message"),
    [
        (shapely.to_wkb(shapely.set_srid(POINT, 3857), hex=True, include_srid=True), "SRID 3857"),
        ("POINT (13.375)", r"latitude 'POINT \(13.375\)' for venue a"),
    ],
)
def test_invalid_geometry_is_rejected(geometry, expected_message):
    with pytest.raises(UserError, match=expected_message):
        list(read_venues([{"venue": "a", "geom": geometry}], PrepareOptions(), {}))


def test_feature_collection_is_a_venue_table(write_file):
    feature = {"type": "Feature", "id": "a", "properties": {"name": "A"}, "geometry": POINT.__geo_interface__}
    source = write_file(json.dumps({"type": "FeatureCollection", "features": [feature]}), "places.geojson")
    assert next(read_venues(source, PrepareOptions(), {}))[:2] == ("a", BERLIN | {"name": "A"})


@pytest.mark.parametrize("time_format", ["%Y-%m-%dT00:00:00Z", "%Y-%m-%d 00:00:00+00", None])
def test_midnight_utc_times_are_local_dates(time_format):
    days = pd.date_range("2023-03-01", periods=3, tz="UTC")
    times = days.strftime(time_format) if time_format else days.as_unit("s").astype("int64")
    records = [VISIT | {"time": time, "venue": str(index)} for index, time in enumerate(times.tolist())]
    expected = [day.timestamp() - 3600 for day in days]
    files = convert_log(pd.DataFrame(records))
    assert files.inter["timestamp"].tolist() == [visit.time_s for visit in parse_visits(records)] == expected
    assert parse_visits(records, clock="utc")[0].time_s == parse_visits(records[:1])[0].time_s == days[0].timestamp()
    store = InteractionStore(build_dataset(files, None))
    assert validate_visits(store, [records[0] | {"user": "8"}], PrepareOptions()).new_visits[0].time_s == expected[0]


@pytest.mark.parametrize(
    "times",
    [
        {"time": "2023-03-01T10:00:00+01:00[Europe/Berlin]"},
        {"time": "2023-03-01T09:00Z[UTC]"},
        {"time": "2023-03-01T10:00[Europe/Berlin]"},
        {"time": "2023-03-01 10:00:00.000 Etc/GMT-1"},
        {"time": "2023-03-01 10:00:00 +0100 CET"},
        {"time": "Wed Mar 01 2023 10:00:00 GMT+0100 (Central European Standard Time)"},
        {"date": "2023-03-01T00:00:00.000Z", "time": "10:00"},
        {"date": pd.Timestamp("2023-03-01", tz="UTC"), "time": "10:00"},
        {"date": 20230301, "time": "10:00:00"},
        {"time": TIME_S * 1000 + 0.5},
    ],
    ids=str,
)
def test_time_formats(times):
    records = [VISIT | times]
    assert parse_visits(records)[0][2:4] == parse_visits(pd.DataFrame(records))[0][2:4] == (TIME_S, 60)


def test_dates_in_column_named_utc_are_local():
    records = [{"user": 7, "venue": 1, "utc_time": f"2023-03-0{day}", **BERLIN} for day in (1, 2, 3)]
    assert parse_visits(records)[0].time_s == TIME_S - 10 * 3600


def test_eight_digit_date_is_local_midnight():
    assert parse_visits([VISIT | {"time": 20230301}])[0].time_s == TIME_S - 10 * 3600


@pytest.mark.parametrize("time", ["2023-03-01T10:00[Europe/Atlantis]", "2023-03-01 10:00 CET", 20231301])
def test_unknown_zone_or_date_is_rejected(time):
    with pytest.raises(UserError, match="unreadable time"):
        parse_visits([VISIT | {"time": time}])


def test_zoned_arrow_time_keeps_daylight_saving_after_2037():
    time = datetime(2040, 7, 1, 12, tzinfo=ZoneInfo("America/St_Johns"))
    frame = pa.Table.from_pylist([VISIT | {"time": time}]).to_pandas(types_mapper=pd.ArrowDtype)
    assert convert_log(frame).inter[["timestamp", "utc_offset"]].to_numpy().tolist() == [[time.timestamp(), -150]]


def test_half_hour_clock_gap_has_one_result():
    records = [VISIT | {"time": "2023-10-01 02:15", "latitude": -31.55, "longitude": 159.08}]
    expected = (datetime(2023, 10, 1, 2, 15, tzinfo=ZoneInfo("Australia/Lord_Howe")).timestamp(), 660)
    assert parse_visits(records)[0][2:4] == expected
    assert tuple(convert_log(pd.DataFrame(records)).inter.loc[0, ["timestamp", "utc_offset"]]) == expected
