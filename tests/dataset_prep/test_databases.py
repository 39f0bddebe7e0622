"""SQLite and PostgreSQL as sources."""

import logging
import sqlite3
import traceback
from contextlib import closing
from urllib.parse import quote
from uuid import UUID

import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan.cli.main import main
from recbole_stgcan.dataset_prep.atomic import read_atomic_files
from recbole_stgcan.dataset_prep.database import DatabaseSource
from recbole_stgcan.dataset_prep.manifest import read_manifest
from recbole_stgcan.dataset_prep.urls import is_database_url, redact_password
from recbole_stgcan.errors import UserError
from tests.postgres import PASSWORD
from tests.support import simulate_small_log

QUERY = "SELECT * FROM visits"
COLUMN_TYPES = "user_id text, venue_id text, time timestamptz, latitude float8, longitude float8, category text"


def execute_sql(url, statement, rows=((),)):
    """Execute and commit `statement` for each of `rows`. Its placeholder is `?`."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"))
    else:
        import psycopg

        connection = psycopg.connect(url)
        statement = statement.replace("?", "%s")
    with closing(connection):
        for row in rows:
            connection.execute(statement, row)
        connection.commit()


def create_table(url, table, column_types=COLUMN_TYPES, name="visits"):
    execute_sql(url, f"CREATE TABLE {name} ({column_types})")
    rows = [[str(cell) if isinstance(cell, pd.Timestamp) else cell for cell in row] for row in table.to_numpy(object)]
    execute_sql(url, f"INSERT INTO {name} VALUES ({', '.join('?' * table.shape[1])})", rows)


def format_exception_chain(error):
    """Return the text of `error` and of all chained exceptions, including suppressed ones."""
    if error is None:
        return ""
    text = "".join(traceback.format_exception_only(error))
    return text + format_exception_chain(error.__cause__) + format_exception_chain(error.__context__)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def url(request, tmp_path, visits, monkeypatch):
    """Return the URL of a database with the table `visits`, which is read in several batches."""
    monkeypatch.setattr("recbole_stgcan.dataset_prep.sql.BATCH_ROWS", 7)
    url = f"sqlite:///{tmp_path}/my #1.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")
    create_table(url, visits)
    return url


@pytest.mark.slow
def test_queries_equal_files(url, visits, venues, write_file, convert_source):
    create_table(
        url,
        venues.assign(closed=venues["venue_id"] == "v1"),
        "id text, lat real, lon real, category text, closed boolean",
        "stores",
    )
    venue_path = write_file(venues.assign(closed=venues["venue_id"] == "v1"), "places.csv")
    expected = convert_source(write_file(visits), venue_source=venue_path)
    query = "SELECT user_id, venue_id, time FROM visits WHERE user_id LIKE 'u%' AND category <> ':x?'; "
    places_query = "SELECT * FROM stores -- a comment"
    assert convert_source(url, query=query, places_query=places_query) == expected
    assert convert_source(visits, venue_source=url, places_query=places_query) == expected


@pytest.mark.slow
@pytest.mark.parametrize("time_type", ["timestamptz", "timestamp", "date"])
def test_postgres_types_keep_their_meaning(postgres_url, visits, write_file, convert_source, time_type):
    database_name = postgres_url.rpartition("/")[2]
    execute_sql(postgres_url, f"ALTER DATABASE {database_name} SET TimeZone = 'America/New_York'")
    execute_sql(postgres_url, f"ALTER DATABASE {database_name} SET DateStyle = 'SQL, DMY'")
    time_format = {"timestamptz": "%F %TZ", "timestamp": "%F %T.25", "date": "%F"}[time_type]
    table = visits.assign(
        user_id=[str(UUID(bytes=f"printable bytes{row % 3}".encode())) for row in range(30)],
        venue_id=[str(10**20 + int(venue[1])) for venue in visits["venue_id"]],
        time=visits["time"].dt.strftime(time_format),
        latitude=(visits["latitude"] + 0.1).round(3),
        category=[[] if category == "Gym" else [category, "Shop"] for category in visits["category"]],
    ).astype(object)
    table.iloc[0, 0] = None
    table.iloc[1, 2] = "infinity"
    column_types = f"user_id uuid, venue_id numeric, time {time_type}, lat real, lon numeric(9, 6), category varchar[]"
    create_table(postgres_url, table, column_types)
    expected = convert_source(write_file(table.to_json(orient="records", lines=True), "log.jsonl"))
    assert convert_source(postgres_url, query=QUERY) == expected


def test_sqlite_columns_may_mix_types(tmp_path, visits, write_file, convert_source, monkeypatch):
    monkeypatch.setattr("recbole_stgcan.dataset_prep.sql.BATCH_ROWS", 7)
    table = visits.assign(
        user_id=[2**60 + 1] * 7 + [0.5] * 7 + [7, "007"] * 8,
        venue_id=[UUID(int=2**127 + int(venue[1])) for venue in visits["venue_id"]],
        time=[int(time.timestamp()) for time in visits["time"][:10]] + list(visits["time"][10:].astype(str)),
        latitude=["", *visits["latitude"][1:] + 1 / 3],
        category=pd.Series([None] * 10 + list(visits["category"][10:]), dtype=object),
        image=[b"\xff\xd8", 1] * 15,
    )
    url = f"sqlite:///{tmp_path}/mixed.db"
    create_table(url, table.assign(venue_id=[venue.bytes for venue in table["venue_id"]]), ", ".join(table))
    assert convert_source(url, query=QUERY) == convert_source(write_file(table))


def test_writing_query_fails_and_changes_nothing(url, tmp_path, visits, convert_source):
    for query in (
        "DELETE FROM visits RETURNING *",
        "DROP TABLE visits",
        "SELECT 1; COMMIT; DELETE FROM visits; COMMIT",
        "WITH deleted AS (DELETE FROM visits RETURNING *) SELECT * FROM deleted",
        f"VACUUM INTO '{tmp_path}/copy.db'",
    ):
        with pytest.raises(UserError, match="--query must be one SELECT statement"):
            convert_source(url, query=query)
    assert not (tmp_path / "copy.db").exists()
    assert convert_source(url, query=QUERY) == convert_source(visits)


@pytest.mark.slow
def test_postgres_transaction_is_read_only(postgres_url, convert_source):
    execute_sql(postgres_url, "CREATE SEQUENCE counter")  # a rollback would not undo `nextval`
    with pytest.raises(UserError, match="read-only transaction"):
        convert_source(postgres_url, query="SELECT nextval('counter')")


def test_row_limit_aborts_unbounded_query(url, convert_source, monkeypatch):
    monkeypatch.setattr("recbole_stgcan.dataset_prep.source.MAX_ROWS", 30)
    query = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers) SELECT * FROM numbers"
    with pytest.raises(UserError, match="limit of 30 rows"):
        convert_source(url, query=query)
    assert convert_source(url, query=QUERY)


@pytest.mark.slow
def test_dataset_is_rebuilt_only_if_rows_change(url, update_dataset, monkeypatch, caplog):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    caplog.set_level(logging.INFO, "recbole_stgcan")
    hashes = [read_manifest(update_dataset(url, query=QUERY))["files"]]
    execute_sql(url, "UPDATE visits SET category = category WHERE user_id = 'u1'")  # reorders rows in PostgreSQL
    update_dataset(url, query=QUERY)
    update_dataset()
    assert caplog.text.count("Preparing mine") == 1
    execute_sql(url, "UPDATE visits SET user_id = 'u9' WHERE user_id = 'u1'")
    hashes.append(read_manifest(update_dataset())["files"])
    execute_sql(url, "DELETE FROM visits WHERE user_id = 'u9'")
    hashes.append(read_manifest(update_dataset(url, query=QUERY))["files"])
    hashes.append(read_manifest(update_dataset(query=f"{QUERY} WHERE user_id = 'u0'"))["files"])
    assert len({files["mine.inter"] for files in hashes}) == 4
    execute_sql(url, "DROP TABLE visits")
    assert read_manifest(update_dataset())["files"] == hashes[-1]
    assert "was not checked for changes" in caplog.text
    with pytest.raises(UserError, match=r"--query .*visits"):
        update_dataset(query=QUERY)


def test_invalid_query_has_clear_error(url, convert_source):
    for options, message in (
        ({"query": "SELECT * FROM visitz"}, "--query .*visitz"),
        ({"query": "SELECT usr FROM visits"}, "--query .*column.*usr"),
        ({"query": "SELECT user_id, time FROM visits"}, "no column for venue"),
        ({"query": f"{QUERY} WHERE 1 = 0"}, "no rows"),
        ({"query": QUERY, "places_query": "SELECT * FROM stores"}, "--places_query .*stores"),
        ({}, "pass --query="),
    ):
        with pytest.raises(UserError, match=message) as raised:
            convert_source(url, **options)
        assert PASSWORD not in format_exception_chain(raised.value)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("sqlite:///missing.db", {"query": QUERY}, "no SQLite file"),
        ("sqlite://missing.db", {"query": QUERY}, "Malformed SQLite URL"),
        (f"mysql://user:{PASSWORD}@127.0.0.1/db", {"query": QUERY}, "starts with postgresql://"),
        (f"host=127.0.0.1 password={PASSWORD}", {"query": QUERY}, "starts with postgresql://"),
        (f"postgresql://user:a@{PASSWORD}@127.0.0.1/db", {"query": QUERY}, "percent-encoded"),
        (f"postgresql://user:{PASSWORD}/a@127.0.0.1/db", {"query": QUERY}, "percent-encoded"),
        (__file__, {"query": QUERY}, "--query requires a database URL"),
        (__file__, {"places_query": QUERY}, "--places_query requires a database URL"),
    ],
)
def test_invalid_source_has_clear_error(convert_source, source, options, message):
    with pytest.raises(UserError, match=message) as raised:
        convert_source(source, **options)
    assert PASSWORD not in format_exception_chain(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "message"), [("x", "password authentication failed"), ("%zz", "percent-encoded")])
@pytest.mark.parametrize("query", [QUERY, None])
def test_connection_error_omits_password(postgres_url, convert_source, suffix, message, query):
    with pytest.raises(UserError, match=f"Cannot connect to postgresql://stgcan@127.*{message}") as raised:
        convert_source(postgres_url.replace(PASSWORD, PASSWORD + suffix), query=query)
    assert PASSWORD not in format_exception_chain(raised.value)


@pytest.mark.slow
def test_password_reaches_no_file_or_log(postgres_url, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    log = simulate_small_log()[["user_id", "venue_id", "time", "latitude", "longitude", "category"]]
    create_table(postgres_url, log)
    options = {"source": f"{postgres_url}?password={PASSWORD}", "query": QUERY}
    run = recbole_stgcan.train("Habit", "mine", **options, data_path=tmp_path, output=tmp_path / "run")
    result = recbole_stgcan.evaluate(**options, model="Habit", output=tmp_path / "evaluation")
    assert result["test"] == run.result["test"]
    recbole_stgcan.prepare("mine", data_path=tmp_path)  # the stored URL has no password, so the connection fails
    assert "was not checked for changes" in caplog.text
    recbole_stgcan.prepare("other", data_path=tmp_path, source=postgres_url, query=f"{QUERY} -- password={PASSWORD}")
    assert PASSWORD not in caplog.text
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_recommender_reads_database(url, visits):
    options = {"model": "Habit", "min_visitors": 1}
    expected = recbole_stgcan.recommend(source=visits, **options)
    pd.testing.assert_frame_equal(recbole_stgcan.recommend(source=url, query=QUERY, **options), expected)


@pytest.mark.slow
def test_run_reads_later_visits_and_venues_from_database(trained_run, tmp_path):
    log = simulate_small_log()[["user_id", "venue_id", "time", "latitude", "longitude", "category"]]
    later = log[:30].assign(time=log["time"][:30] + pd.Timedelta(days=1000))
    url = f"sqlite:///{tmp_path}/later.db"
    create_table(url, later)
    run_directory = trained_run("Habit").folder
    expected = recbole_stgcan.evaluate(run_directory, later=later)["test"]
    assert recbole_stgcan.evaluate(run_directory, later=url, query=QUERY)["test"] == expected
    places_query = "SELECT 'new' AS id, latitude, longitude, true AS public FROM visits LIMIT 1"
    actual = recbole_stgcan.recommend(
        run_directory, places=url, places_query=places_query, user=log["user_id"][0], candidates="new"
    )
    assert actual["venue"].tolist() == ["new"]


@pytest.mark.slow
def test_command_line_error_omits_password(capsys):
    with pytest.raises(SystemExit):
        main(["prepare", f"postgresql://user:{PASSWORD}@127.0.0.1/db"])
    assert "postgresql://user:***@127.0.0.1/db" in capsys.readouterr().err


@pytest.mark.slow
def test_url_without_query_is_journal(url, tmp_path, request, update_dataset):
    is_sqlite = url.startswith("sqlite")
    journal = tmp_path / "journal.db" if is_sqlite else request.getfixturevalue("postgres_server").create_database()

    def list_users():
        directory = update_dataset([url, f"sqlite:///{journal}" if is_sqlite else journal], query=QUERY)
        assert PASSWORD not in (directory / "manifest.json").read_text()
        return set(read_atomic_files(directory).inter["user_id"])

    with recbole_stgcan.Recommender(source=url, query=QUERY, journal=journal, model="Habit") as recommender:
        recommender.observe({"user": "new", "venue": "v0", "time": "2012-05-01T00:00Z"})
        assert list_users() == {"u0", "u1", "u2", "new"}
        recommender.forget("u1")  # changes only the tombstones
        assert list_users() == {"u0", "u2", "new"}


@pytest.mark.slow
@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_places_query_takes_precedence_over_earlier_journal_update(url, tmp_path, venues):
    create_table(url, venues[["venue_id", "category"]], "id text, category text", "stores")
    options = {"source": url, "query": QUERY, "places_query": "SELECT * FROM stores", "journal": tmp_path / "j.db"}
    with recbole_stgcan.Recommender(**options, model="Habit") as recommender:
        recommender.add_places({"venue": "v0", "category": "Updated"})
    for expected in ("Updated", "Museum"):
        with recbole_stgcan.Recommender(**options, model="Habit") as recommender:
            assert recommender.recommend("u0", candidates="v0")["category"].tolist() == [expected]
        execute_sql(url, "UPDATE stores SET category = 'Museum' WHERE id = 'v0'")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://user:a@b/c#d@host:5432/db", "postgresql://user:***@host:5432/db"),
        ("Cannot open postgres://user:a b@host: timeout", "Cannot open postgres://user:***@host: timeout"),
        ("postgresql://host/db?%70assword=a%20b&port=1", "postgresql://host/db?%70assword=***&port=1"),
        ("postgresql:/user:secret@host", "postgresql:/user:***@host"),
        ("host=a password='b c' user=d", "host=a password=*** user=d"),
        (quote("postgresql://user:secret@host", safe=""), "postgresql%3A%2F%2Fuser%3A***%40host"),
        ("postgresql://user@host:5432/db or sqlite:///a:b@c", "postgresql://user@host:5432/db or sqlite:///a:b@c"),
    ],
)
def test_redact_password(text, expected):
    assert redact_password(text) == expected


def test_public_url_omits_only_secrets():
    url = "postgres+asyncpg://user:secret@[::1]:5432,other/db?sslpassword=secret&application_name=a@b"
    assert is_database_url(url)
    source = DatabaseSource.from_url(url)
    assert str(source) == "postgresql://user@[::1]:5432,other/db?application_name=a@b"
    assert "secret" not in repr(source)
