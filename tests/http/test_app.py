"""In-process tests of the routes, their validation and their error messages."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from recbole_stgcan.cli.main import main
from recbole_stgcan.http.limits import MAX_BATCH_ROWS, MAX_QUERY_STRING_BYTES
from recbole_stgcan.http.responses import translate_flags
from recbole_stgcan.http.schemas import BatchResponse, Recommendation, RecommendationOptions, SimilarVenue

USER = "1"
VENUE = "1"
VISIT = {"user": "a,b/é", "venue": VENUE, "time": "2024-01-01T10:00:00+09:00"}
JSON_HEADERS = {"content-type": "application/json"}


@pytest.mark.parametrize(
    "options",
    [
        {"user": f"{USER},2", "k": 3, "explain": True, "new_only": True},
        {"latitude": 35.68, "longitude": 139.7, "radius_km": 5, "elsewhere": True, "exclude": VENUE},
        {"user": USER, "candidates": "1,2,3,4,5,6"},
    ],
    ids=str,
)
def test_response_matches_command_line_output(options, shared_client, visit_log, tmp_path, capsys):
    visit_log.to_csv(tmp_path / "log.csv")
    options = options | {"time": "2023-08-01T09:00"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    main(["recommend", f"--source={tmp_path}/log.csv", "--format=json", *flags])
    expected = [
        row | {name: pytest.approx(row[name], rel=1e-4) for name in ("score", "probability")}
        for row in json.loads(capsys.readouterr().out)
    ]
    assert expected
    assert shared_client.get("/recommendations", params=options).json() == expected
    assert shared_client.post("/recommendations", json=options).json() == expected


def test_similar_response_matches_python_api(shared_client, shared_recommender):
    venue = shared_recommender.recommend(USER, new_only=True)["venue"][0]
    options = {"k": 3, "offset": 1, "exclude": ["2", "3"]}
    expected = shared_recommender.find_similar_venues(venue, **options).to_dict("records")
    actual = shared_client.get("/similar", params={"venue": venue} | options).json()
    assert len(actual) == 3
    assert actual == expected
    assert SimilarVenue(**actual[0]).model_dump(exclude_unset=True) == actual[0]


def test_default_time_is_now_and_includes_visit_in_same_second(client):
    for clock_skew in (timedelta(0), timedelta(minutes=2)):
        venue = f"new{clock_skew}"
        visit_time = datetime.now(UTC) + clock_skew
        position = {"lat": 35.1 + clock_skew.seconds / 1e3, "lon": 139.1}
        client.post("/visits", json=[VISIT | {"venue": venue, "time": visit_time.isoformat()} | position])
        rows = client.get("/recommendations", params={"user": VISIT["user"], "radius_km": 0.001}).json()
        assert [row["venue"] for row in rows] == [venue]
        assert timedelta(0) < datetime.fromisoformat(rows[0]["time"]) - visit_time < timedelta(minutes=1)


@pytest.mark.parametrize("time", ["2024-01-01T10:00:00+01:00", "2024-01-01+09:00&timezone=UTC", ""])
def test_time_in_query_string_may_be_unescaped_or_empty(time, shared_client):
    rows = shared_client.get(f"/recommendations?user={USER}&time={time}").json()
    expected = datetime(2024, 1, 1, 9, tzinfo=UTC) if time else datetime.now(UTC)
    assert abs(datetime.fromisoformat(rows[0]["time"]) - expected) < timedelta(minutes=1)


def test_add_visits_update_venue_and_delete_user(client):
    counts = client.post("/visits", json=[VISIT, VISIT]).json()
    assert (counts["added"], counts["already_held"], "ignored_keys" in counts) == (1, 1, False)
    assert counts.keys() <= BatchResponse.model_fields.keys()
    counts = client.post("/places", json=[{"venue": VENUE, "name": "<b>"}]).json()
    assert (counts["added"], counts["already_held"]) == (0, 1)
    query = {"user": [VISIT["user"], "no one"], "candidates": VENUE, "explain": True}
    response = client.get("/recommendations", params=query)
    assert (response.json()[0]["name"], response.headers["left-out-users"]) == ("<b>", "no%20one")
    assert Recommendation(**response.json()[0]).model_dump() == response.json()[0]
    assert client.delete("/users", params={"user": VISIT["user"]}).json() == {"visits_removed": 1}
    assert client.get("/recommendations", params={"user": VISIT["user"]}).status_code == 404
    assert client.delete("/users", params={"user": "no one"}).status_code == 404


def test_openapi_describes_every_request_and_response(shared_client):
    document = shared_client.get("/openapi.json").json()
    paths = document["paths"]
    assert paths.keys() == {
        "/recommendations",
        "/visits",
        "/places",
        "/users",
        "/similar",
        "/health",
        "/ready",
        "/metrics",
    }
    for operation in (operation for methods in paths.values() for operation in methods.values()):
        assert operation["responses"].keys() == {"200", "4XX", "503", "5XX"}
        for response in operation["responses"].values():
            assert "#/components/schemas/" in str(response["content"]) or response["content"].keys() == {"text/plain"}
            assert "Model-Version" in response["headers"]
    assert [path for path in paths if paths[path].get("get", {}).get("security") == []] == ["/health", "/ready"]
    parameter_names = [parameter["name"] for parameter in paths["/recommendations"]["get"]["parameters"]]
    assert parameter_names == list(RecommendationOptions.model_fields)
    for path, model_name in {"/visits": "VisitRow", "/places": "VenueRow"}.items():
        assert model_name in str(paths[path]["post"]["requestBody"])
    assert set(document["components"]["schemas"]["VisitRow"]["required"]) == {"user", "venue", "time"}


@pytest.mark.parametrize(
    "invalid_row",
    [
        VISIT | {"time": "soon"},
        VISIT | {"user": None},
        VISIT | {"venue": "without position"},
        VISIT | {"time": (datetime.now(UTC) + timedelta(days=2)).isoformat()},
        VISIT | {"user": ["a", "b"]},
        {},
        {"event": "dismiss"},
    ],
)
def test_invalid_row_rejects_whole_batch(invalid_row, shared_client, shared_recommender):
    response = shared_client.post("/visits", json=[VISIT, invalid_row, VISIT])
    assert response.status_code == 400
    assert "row 2" in response.json()["error"]
    assert "--" not in response.json()["error"]
    assert VISIT["user"] not in shared_recommender.store


def test_unused_visit_keys_are_listed_in_response(client, caplog):
    counts = client.post("/visits", json=[VISIT | {"event": "dismiss", "venue_name": "Cafe"}]).json()
    assert (counts["added"], counts["ignored_keys"]) == (1, ["event", "venue_name"])
    assert "event" not in caplog.text


@pytest.mark.slow
def test_largest_batch_with_distinct_extra_keys_is_accepted(client):
    rows = [VISIT | {f"extra_{index}": 1} for index in range(MAX_BATCH_ROWS)]
    counts = client.post("/visits", json=rows).json()
    assert (counts["added"], len(counts["ignored_keys"])) == (1, MAX_BATCH_ROWS)


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ({"closd": True}, "'closd' in row 2. Did you mean closed?"),
        ({"open": False}, "'open' in row 2"),
        ({"status": "closed", "name": "Cafe"}, "'status' in row 2"),
        ({}, "row 2: it must have a venue and a value"),
        ({"closed": None, "name": " "}, "row 2: it must have a venue and a value"),
        ({"public": True, "private": True}, "contradicts"),
        ({"latitude": 51.1, "longitude": 200}, "row 2 has longitude '200'"),
    ],
    ids=str,
)
def test_invalid_venue_rejects_whole_batch(row, expected_message, shared_client, shared_recommender):
    response = shared_client.post("/places", json=[{"venue": "2", "name": "Bar"}, {"venue": VENUE} | row])
    assert response.status_code == 400
    assert expected_message in response.json()["error"]
    assert shared_recommender.store.get_venue("2").name != "Bar"


@pytest.mark.parametrize(
    ("method", "url", "arguments", "expected_status", "expected_message"),
    [
        ("GET", "/recommendations", {}, 400, "must have a user"),
        ("GET", "/recommendations?user=1&k=1001", {}, 400, "limit of 1,000"),
        ("GET", "/recommendations?user=1&k=many", {}, 400, "value for k, 'many'"),
        ("GET", "/recommendations?user=1&k=1&k=2", {}, 400, "2 values for k"),
        ("GET", "/recommendations?user=1&radius=1", {}, 400, "Did you mean radius_km"),
        ("GET", "/recommendations?user=1&history=log.csv", {}, 400, "no option history"),
        ("GET", "/recommendations?user=1&time=soon", {}, 400, "time"),
        ("GET", "/recommendations?user=1&timezone=Mars", {}, 400, "timezone"),
        ("GET", "/recommendations?user=1,2&latitude=1&longitude=1", {}, 400, "user"),
        ("GET", "/recommendations?latitude=1", {}, 400, "longitude"),
        ("GET", "/recommendations?latitude=nan&longitude=1", {}, 400, "latitude"),
        ("GET", "/recommendations?user=" + ",".join(map(str, range(101))), {}, 400, "101 users"),
        ("GET", "/recommendations?user=" + "x" * MAX_QUERY_STRING_BYTES, {}, 414, "query string"),
        ("GET", "/recommendations?user=1&offset=991", {}, 400, "offset + k has 1,001"),
        ("GET", "/similar", {}, 400, "value for venue"),
        ("GET", "/similar?venue=nowhere", {}, 404, "unknown"),
        ("GET", "/similar?venue=1&min_visitors=1", {}, 403, "policy"),
        ("GET", "/similar?venue=1&k=1001", {}, 400, "limit of 1,000"),
        ("PUT", "/recommendations", {}, 405, "Not Allowed"),
        ("GET", "/docs", {}, 404, "Not Found"),
        ("GET", "/health", {"headers": {"origin": "null"}}, 403, "web pages"),
        ("GET", "/health", {"headers": {"sec-fetch-site": "same-site"}}, 403, "web pages"),
        ("GET", "/health", {"headers": {"host": "localhost.example"}}, 403, "127.0.0.1"),
        ("DELETE", "/users", {}, 400, "value for user"),
        ("POST", "/recommendations", {"json": {"user": 1, "radius": 1}}, 400, "Did you mean radius_km"),
        ("POST", "/recommendations", {"json": {"user": 1, "k": 0}}, 400, "value for k, 0"),
        ("POST", "/recommendations", {"json": [1]}, 400, "request body"),
        ("POST", "/recommendations?k=1", {"json": {"user": 1}}, 400, "no option k"),
        ("POST", "/places?timezone=UTC", {"json": [{"venue": 1, "name": "Cafe"}]}, 400, "no option timezone"),
        ("POST", "/visits?clock=solar", {"json": [VISIT]}, 400, "clock"),
        ("POST", "/visits", {"json": [{"usr": 1, "venue": 1, "time": 1.7e9}]}, 400, "'usr'"),
        ("POST", "/visits", {"content": json.dumps([VISIT])}, 415, "Content-Type"),
        ("POST", "/visits", {"json": "log.csv"}, 400, "list"),
        ("POST", "/visits", {"json": ["log.csv"]}, 400, "row 1"),
        ("POST", "/visits", {"json": [0] * (MAX_BATCH_ROWS + 1)}, 413, "rows"),
        ("POST", "/visits", {"content": '[{"user": "\\ud800"}]', "headers": JSON_HEADERS}, 400, "not valid JSON"),
        ("POST", "/visits", {"content": "[" * 10**5, "headers": JSON_HEADERS}, 400, "not valid JSON"),
        ("POST", "/visits", {"content": iter([b" " * 10**6] * 3), "headers": JSON_HEADERS}, 413, "bytes"),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, str | int) else "",
)
def test_error_response_names_cause_without_flags(
    method, url, arguments, expected_status, expected_message, shared_client
):
    response = shared_client.request(method, url, **arguments)
    assert response.status_code == expected_status
    assert expected_message in response.json()["error"]
    assert "--" not in response.json()["error"]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Invalid --time: soon. Pass --timezone=UTC.", "Invalid time: soon. Pass timezone=UTC."),
        ("Row 2 is invalid. Pass --max_dropped_share=0.5.", "Row 2 is invalid."),
        ("No time. Write Unix time, or pass --column=time=NAME. Retry.", "No time. Write Unix time. Retry."),
        ("Unknown user a--b. Pass a position or a history.", "Unknown user a--b. Pass a position."),
    ],
)
def test_translate_flags_keeps_only_hints_for_accepted_options(message, expected):
    assert translate_flags(message, ["time", "timezone"]) == expected
