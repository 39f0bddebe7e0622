"""Classification of the files in a directory, and detection of headers, points and ids."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from recbole_stgcan.errors import UserError

VISIT_COLUMNS = ["user_id", "venue_id", "time"]


@pytest.mark.parametrize("name", ["users.csv", "categories.csv", "store_visits.csv"])
def test_unrelated_table_is_not_classified_as_venues(name, visits, venues, write_file, load_tables):
    renamed_visits = visits.rename(columns={"user_id": "usr", "time": "created_at"})
    write_file(renamed_visits if "visits" in name else venues.rename(columns={"venue_id": "id"}), f"in/{name}")
    with pytest.raises(UserError, match=f"{name}.*--places"):
        load_tables(write_file(visits, "in/visits.csv").parent)


def test_venue_source_may_be_inside_source_directory(visits, venues, write_file, convert_source):
    table = write_file(venues.rename(columns={"venue_id": "id"}), "in/outlets.csv")
    log = write_file(visits[VISIT_COLUMNS], "in/visits.csv")
    assert convert_source(log.parent, venue_source=table) == convert_source(visits)


def test_venue_table_with_only_wkt_points(visits, venues, write_file, convert_source):
    points = "POINT (" + venues.longitude.astype(str) + "\N{NO-BREAK SPACE}" + venues.latitude.astype(str) + ")"
    write_file(pd.DataFrame({"id": venues.venue_id, "geom": points}), "in/places.csv")
    assert convert_source(write_file(visits[VISIT_COLUMNS], "in/visits.csv").parent) == convert_source(
        visits.drop(columns="category")
    )


def test_symlinked_and_readme_prefixed_files_are_read(visits, write_file, convert_source, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "linked").symlink_to(write_file(visits[:10], "elsewhere/a.csv").parent)
    assert convert_source(write_file(visits[10:], "in/readme_visits.csv").parent) == convert_source(visits)


def test_extra_file_beside_split_is_rejected(visits, write_file, load_tables):
    paths = [
        write_file(visits[index::4], f"in/log_{name}.csv")
        for index, name in enumerate(["train", "val", "test", "2025"])
    ]
    with pytest.raises(UserError, match=r"log_2025\.csv beside a split"):
        load_tables(paths[0].parent)


def test_hive_partitions_apply_to_expanded_paths(visits, write_file, convert_source):
    paths = [
        write_file(rows.drop(columns="category"), f"category={name}/a.csv") for name, rows in visits.groupby("category")
    ]
    assert convert_source(paths) == convert_source([path.parent for path in paths]) == convert_source(visits)


def test_venue_table_with_mismatched_ids_is_rejected(visits, venues, load_tables):
    for table in (venues, venues[["venue_id"]].assign(closed=True)):
        with pytest.raises(UserError, match="No id in"):
            load_tables(visits, venue_source=table.assign(venue_id=table.venue_id.str.upper()))
    with pytest.raises(UserError, match="id and location_id could each be the place"):
        load_tables(
            visits,
            venue_source=venues.rename(columns={"venue_id": "id"}).assign(location_id=venues.venue_id.values[::-1]),
        )


def test_headerless_file_keeps_first_row(visits, venues, write_file, convert_source):
    wide = visits.iloc[:, :5].assign(**{name: ["", *"x" * 29] for name in "abcde"})
    column = {field: str(index) for index, field in enumerate(["user", "venue", "time", "latitude", "longitude"], 1)}
    log = wide.to_csv(header=False, index=False)
    table = venues[["venue_id", "category"]].to_csv(header=False, index=False)
    assert convert_source(write_file(log), column=column) == convert_source(visits.drop(columns="category"))
    assert convert_source(
        visits.drop(columns="category"), venue_source=write_file(table), column={"place": "1", "category": "2"}
    ) == convert_source(visits)


def test_quote_is_literal_in_unquoted_layout(visits, venues, write_file, load_tables):
    write_file(
        visits[VISIT_COLUMNS].assign(offset=540).to_csv(sep="\t", header=False, index=False), "in/x_Checkins.txt"
    )
    text = venues.assign(country="JP").to_csv(sep="\t", header=False, index=False).replace("Gym", '"Gym')
    assert len(load_tables(write_file(text, "in/x_POIs.txt").parent).inter) == 30


def test_list_points_and_mixed_type_json_keys(visits, write_file, convert_source):
    table = visits[[*VISIT_COLUMNS, "category"]].assign(pair=visits[["longitude", "latitude"]].to_numpy().tolist())
    records = table.astype({"time": str}).to_dict("records")
    mixed = [record | {"meta": [[1], {"a": 1}][index % 2]} for index, record in enumerate(records)]
    texts = ("\n".join(map(json.dumps, rows)) for rows in (records, mixed))
    for content in (*texts, table.to_parquet()):
        assert convert_source(write_file(content), column={"point": "pair"}) == convert_source(visits)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["7.0"] * 29 + ["NULL"], {"7"}),
        ([Decimal("0E-10")] * 30, {"0"}),
        (["1e+05", "100001"] * 15, {"1e+05", "100001"}),
    ],
)
def test_numeric_ids_are_normalized(ids, expected, visits, write_file, load_tables):
    table = visits.assign(user_id=ids)
    for source in (table, write_file(table.to_parquet())):
        assert set(load_tables(source).inter["user_id"]) == expected


@pytest.mark.parametrize("user_id", [np.float32(2**25), "1.23457e+06", "1.2E+11", True])
def test_lossy_ids_are_rejected(user_id, visits, load_tables):
    with pytest.raises(UserError, match=r"rounded|true or false"):
        load_tables(visits.assign(user_id=pd.Series([user_id] * 30, dtype=object)))
