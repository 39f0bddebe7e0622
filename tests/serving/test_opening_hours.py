"""A request with a time omits the venues whose `opening_hours` are closed then."""

import pandas as pd
import pytest

from recbole_stgcan import Recommender
from recbole_stgcan.config.registry import MODEL_GROUPS
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.index import opening_hours
from recbole_stgcan.ranking import fallback

TOKYO = {"latitude": 35.68, "longitude": 139.76}
NEW_YORK = {"latitude": 40.75, "longitude": -73.99}
DELHI = {"latitude": 28.61, "longitude": 77.21}


def create_recommender(position, expression):
    """Return a recommender whose one user is in London, and whose venue "shop" has the opening hours `expression`."""
    visit = {"user": "u", "venue": "start", "time": "2023-01-01T12:00", "latitude": 51.5, "longitude": -0.1}
    shop = {"venue": "shop", "public": True, "opening_hours": expression, **position}
    return Recommender(source=pd.DataFrame([visit]), places=pd.DataFrame([shop]))


def is_shop_recommended(recommender, time, **options):
    return "shop" in recommender.recommend("u", time=time, **options)["venue"].tolist()


@pytest.mark.parametrize(
    ("position", "expression", "open_time", "closed_time"),
    [
        (TOKYO, "Mo-Fr 09:00-17:00", "2024-01-15T00:00Z", "2024-01-14T23:59:59Z"),
        (TOKYO, "Mo-Fr 09:00-17:00", "2024-01-15T07:59", "2024-01-15T08:00"),  # local times of the user, in London
        (NEW_YORK, "09:00-17:00", "2024-07-15T13:30Z", "2024-01-15T13:30Z"),  # daylight saving
        (TOKYO, "Fr 22:00-02:00", "2024-01-20T01:00+09:00", "2024-01-19T01:00+09:00"),
        (NEW_YORK, "09:00-17:00; PH off", "2024-07-03T16:00Z", "2024-07-04T16:00Z"),
        (DELHI, "09:00-17:00; PH off", "2024-07-04T06:00Z", "2024-07-04T16:00Z"),  # no holiday calendar
        (NEW_YORK, "sunrise-sunset", "2024-06-21T20:00-04:00", "2024-12-21T17:00-05:00"),
        (TOKYO, "Mo unknown", "2024-01-15T03:00Z", "2024-01-16T03:00Z"),
    ],
)
def test_hours_apply_in_time_zone_of_venue(position, expression, open_time, closed_time):
    recommender = create_recommender(position, expression)
    assert is_shop_recommended(recommender, open_time)
    assert not is_shop_recommended(recommender, closed_time)
    assert not is_shop_recommended(recommender, closed_time, candidates="shop")
    assert is_shop_recommended(recommender, None)


@pytest.mark.slow
def test_updated_hours_and_position_apply_immediately():
    recommender = create_recommender(TOKYO, "09:00-17:00")
    updates = [{"opening_hours": "off"}, {"opening_hours": "09:00-17:00"}, NEW_YORK, {"opening_hours": "24/7"}]
    actual = []
    for fields in updates:
        recommender.add_places({"venue": "shop", **fields})
        actual.append(is_shop_recommended(recommender, "2024-01-15T03:00Z"))
    assert actual == [False, True, False, True]


def assert_closed_venues_are_omitted(recommender, times, k_values):
    users = recommender.store.list_users()[:3]
    venues = recommender.store.dataset.venue_table.ids.list_ids()
    closed_venues = set(venues) - set(venues[::5])
    recommender.add_places([{"venue": venue, "opening_hours": "24/7"} for venue in venues])
    orderings = [recommender.recommend(users, time=time, k=9999) for time in times]
    recommender.add_places([{"venue": venue, "opening_hours": "2001 00:00-24:00"} for venue in closed_venues])
    for time, ordering in zip(times, orderings, strict=True):
        for k in k_values:
            expected = ordering[~ordering["venue"].isin(closed_venues)].groupby("user").head(k)
            assert recommender.recommend(users, time=time, k=k)["venue"].tolist() == expected["venue"].tolist() != []


@pytest.mark.slow
@pytest.mark.parametrize("model", MODEL_GROUPS["all"])
def test_every_model_omits_closed_venues(model, trained_run):
    assert_closed_venues_are_omitted(Recommender(trained_run(model).folder), ["2024-01-15T12:00"], [5])


@pytest.mark.slow
def test_distance_fallback_fills_list_with_open_venues(monkeypatch):
    monkeypatch.setattr(fallback, "MIN_SCANNED_COUNT", 16)
    recommender = Recommender(source=simulate_city(users=120, venues=900, checkins=9000, seed=2), min_visitors=1)
    assert_closed_venues_are_omitted(recommender, ["2024-01-15T12:00"], [40, 999])


@pytest.mark.slow
def test_distance_fallback_skips_closed_venues_until_they_are_updated(monkeypatch):
    recommender = Recommender(source=simulate_city(users=120, venues=900, checkins=9000, seed=2), min_visitors=1)
    user = recommender.store.list_users()[0]
    ordering = recommender.recommend(user, time="2024-01-15T04:00", k=999)["venue"].tolist()
    recommender.add_places([{"venue": venue, "opening_hours": "09:00-17:00"} for venue in ordering[:-1]])
    assert recommender.recommend(user, time="2024-01-15T04:00")["venue"].tolist() == ordering[-1:]
    recommender.add_places({"venue": ordering[-2], "opening_hours": "24/7"})
    monkeypatch.setattr(fallback, "_filter_nearest_first", lambda *_: pytest.fail("The catalog was scanned."))
    assert recommender.recommend(user, time="2024-01-15T04:00")["venue"].tolist() == ordering[-2:]


def test_full_state_cache_is_cleared(monkeypatch):
    monkeypatch.setattr(opening_hours, "MAX_CACHED_MINUTES", 4)
    recommender = create_recommender(TOKYO, "09:00-17:00")
    actual = [is_shop_recommended(recommender, f"2024-01-15T{hour:02}:00+09:00") for hour in (7, 8, 9, 16, 17, 8, 9)]
    assert actual == [False, False, True, True, False, False, True]


@pytest.mark.slow
def test_now_is_current_time_for_model_without_target_time(trained_run):
    recommender = Recommender(trained_run("Habit", target_time=False).folder)
    user = recommender.store.list_users()[0]
    first, second = recommender.recommend(user, k=2)["venue"]
    recommender.add_places({"venue": first, "opening_hours": "2000-2025 00:00-24:00"})
    recommender.add_places({"venue": second, "opening_hours": "2026+ 00:00-24:00"})
    assert recommender.recommend(user, time="now", k=1)["venue"].tolist() == [second]


def test_expression_is_evaluated_once_for_each_time_zone_and_minute(monkeypatch):
    recommender = create_recommender(TOKYO, "09:00-17:00")
    recommender.add_places(
        [
            {"venue": f"shop{index}", "public": True, "opening_hours": "09:00-17:00", **position}
            for index, position in enumerate([TOKYO, NEW_YORK] * 10)
        ]
    )
    calls = []
    monkeypatch.setattr(opening_hours, "_is_schedule_closed", lambda *arguments: calls.append(arguments))
    for time in ("2024-01-15T03:00:10Z", "2024-01-15T03:00:50Z"):
        recommender.recommend("u", time=time, k=99)
    assert len(calls) == 2
