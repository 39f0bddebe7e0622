"""One eligibility policy on every path, checked against a naive implementation of its definition."""

import json
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recbole_stgcan
from recbole_stgcan import Recommender, UserError
from recbole_stgcan.config.registry import MODEL_GROUPS
from recbole_stgcan.data.store import InteractionStore
from recbole_stgcan.index.policy import CategoryKind, classify_category
from tests.support import simulate_small_log

LOG = simulate_small_log().astype({"user_id": str, "venue_id": str})
END_TIME = LOG["time"].max()
USERS = sorted(LOG["user_id"].unique())
NON_VISITOR = LOG[LOG["user_id"].isin(USERS[24:])].sort_values("time")["user_id"].iloc[-1]  # has a test query
POSITION = {"latitude": float(LOG["latitude"].median()), "longitude": float(LOG["longitude"].median())}
EXPLAINABLE_MODELS = ["CountNet", "STGCAN", "STGCANPlus"]
# Every field of an injected venue is distinctive, so that a search of the output finds any of them.
INJECTED_VENUES = {
    f"injected{index}x": {"latitude": round(POSITION["latitude"], 2) + 0.00123 + index / 10_000, "category": category}
    for index, category in enumerate(["Zuhause", "Typ Elf", "Typ Zwoelf", "Oncology Clinic"])
}


def make_visits(venue, users, start=END_TIME, **fields):
    return [
        {"user": user, "venue": venue, "time": start + pd.Timedelta(hours=2 * index + 2), **POSITION, **fields}
        for index, user in enumerate(users)
    ]


def get_recommended_venues(recommender, user, **options):
    return set(recommender.recommend(user, k=999, **options)["venue"])


def is_eligible_for_non_visitors(visitors, category, public=None):
    """Apply the documented rule to a venue's visitors, given in order of time."""
    if public is not None:
        return public
    if category == "Zuhause" or len(set(visitors)) < 3:
        return False
    is_suspected_home = False
    for stop in range(1, len(visitors) + 1):
        counts = Counter(visitors[:stop])
        has_resident = max(counts.values()) >= max(3, stop / 3)
        if len(counts) >= 20 or (len(counts) >= 8 and not has_resident):
            return True
        is_suspected_home |= has_resident
    return category == "Oncology Clinic" or not is_suspected_home


@st.composite
def injected_venues(draw):
    """Draw each injected venue's visitors and its `public` flag."""
    visitors = st.lists(st.sampled_from(USERS[:1] * 6 + USERS[:12]), min_size=1, max_size=24)
    return {venue: (draw(visitors), draw(st.sampled_from([None] * 4 + [True, False]))) for venue in INJECTED_VENUES}


def make_injected_visits(injected, start=END_TIME):
    return [
        visit
        for index, (venue, (visitors, _)) in enumerate(injected.items())
        for visit in make_visits(venue, visitors, start + pd.Timedelta(days=3 * index), **INJECTED_VENUES[venue])
    ]


def find_ineligible_venues(injected, user):
    return {
        venue
        for venue, (visitors, public) in injected.items()
        if user not in visitors
        and not is_eligible_for_non_visitors(visitors, INJECTED_VENUES[venue]["category"], public)
    }


def assert_venues_absent(venues, text):
    for venue in venues:
        for field in (venue, INJECTED_VENUES[venue]["category"], f"{INJECTED_VENUES[venue]['latitude']:.5f}"):
            assert field not in text


def get_response_text(recommender, subject, method="recommend", **options):
    try:
        return getattr(recommender, method)(subject, **options).to_json(double_precision=5)
    except UserError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODEL_GROUPS["all"])
def test_ineligible_venue_appears_in_no_response(model, trained_run):
    recommender = Recommender(trained_run(model).folder)
    dataset = recommender.store.dataset
    requests = [
        {"k": 999, "explain": model in EXPLAINABLE_MODELS},
        {"k": 999, "new_only": True, "radius_km": 50, "time": "now", **POSITION},
        {"candidates": [*INJECTED_VENUES, LOG["venue_id"].mode()[0]]},
        *({"category": name} for name in ("Zuhuase", "Typ Efl", "Oncology Clinik")),
        {"exclude_category": "Zuhuase"},
        {"k": 999, "max_per_category": 1, "offset": 1, "exclude_category": LOG["category"].mode()[0]},
    ]

    @settings(max_examples=12 if model == "CountNet" else 3)
    @given(injected_venues())
    def check_responses(injected):
        recommender.store = InteractionStore(dataset)
        recommender.recommend(NON_VISITOR)
        for visit in make_injected_visits(injected):
            recommender.observe(visit)
        for venue, (_, public) in injected.items():
            if public is not None:
                recommender.add_places({"venue": venue, "public": public})
        for user in (NON_VISITOR, USERS[1]):
            ineligible = find_ineligible_venues(injected, user)
            assert get_recommended_venues(recommender, user) & injected.keys() == injected.keys() - ineligible
            for options in requests:
                assert_venues_absent(ineligible, get_response_text(recommender, user, **options))
        ineligible = find_ineligible_venues(injected, NON_VISITOR)
        for venue in [LOG["venue_id"].mode()[0], *sorted(injected.keys() - ineligible)]:
            for options in ({"k": 999}, {"category": "Typ Efl"}):
                assert_venues_absent(
                    ineligible, get_response_text(recommender, venue, "find_similar_venues", **options)
                )
        for venue in ineligible:
            expected = get_response_text(recommender, "absent", "find_similar_venues").replace("absent", venue)
            assert get_response_text(recommender, venue, "find_similar_venues") == expected

    check_responses()


@pytest.mark.slow
@settings(max_examples=4)
@given(injected=injected_venues())
def test_ineligible_venue_appears_in_no_export_or_report(injected, tmp_path_factory):
    directory = tmp_path_factory.mktemp("injected")
    injected = {venue: (visitors, None) for venue, (visitors, _) in injected.items()}
    visits = pd.DataFrame(make_injected_visits(injected, LOG["time"].min()))
    source = pd.concat([LOG, visits.rename(columns={"user": "user_id", "venue": "venue_id"})])
    run = recbole_stgcan.train("Habit", "log", source=source, data_path=str(directory), output=directory / "run")
    exported = recbole_stgcan.export(run=run.folder, output=directory / "export")
    ineligible = find_ineligible_venues(injected, NON_VISITOR)
    queries = [json.loads(line) for line in (exported / "queries.jsonl").read_text().splitlines()]
    predictions = (exported / "predictions.jsonl").read_text().splitlines()
    user_lines = [
        f"{query} {line}" for query, line in zip(queries, predictions, strict=True) if query["user"] == NON_VISITOR
    ]
    assert user_lines
    assert_venues_absent(ineligible, "".join(user_lines) + (exported / "venues.jsonl").read_text())
    assert_venues_absent(ineligible, recbole_stgcan.report(run.folder, user=NON_VISITOR).read_text("utf-8"))
    assert_venues_absent(injected, recbole_stgcan.report(run.folder).read_text("utf-8"))


@pytest.mark.slow
@given(st.lists(st.sampled_from(USERS[:1] * 12 + USERS[:24]), min_size=3, max_size=60), st.integers(1, 60))
@settings(max_examples=25)
def test_home_detection_uses_only_earlier_visits(visitors, visit_count):
    visits = pd.DataFrame(make_visits("injected", visitors, category="Typ Elf"))
    other_visits = pd.DataFrame(make_visits("shop", [NON_VISITOR], END_TIME - pd.Timedelta(days=1), category="Shop"))
    recommender = Recommender(source=pd.concat([other_visits, visits]), merge_within_minutes=0)
    time = END_TIME + pd.Timedelta(hours=2 * visit_count + 1)
    is_recommended = "injected" in get_recommended_venues(recommender, NON_VISITOR, time=time)
    assert is_recommended == is_eligible_for_non_visitors(visitors[:visit_count], "Typ Elf")


@pytest.mark.parametrize("has_categories", [True, False])
def test_unlabelled_home_is_ineligible_even_after_earlier_guests(has_categories):
    recommender = Recommender(source=LOG if has_categories else LOG.drop(columns="category"))
    recommender.observe(make_visits("flat", USERS[:3]))
    assert "flat" in get_recommended_venues(recommender, NON_VISITOR)
    recommender.observe(make_visits("flat", USERS[3:4] * 3, END_TIME + pd.Timedelta(days=1)))
    assert "flat" not in get_recommended_venues(recommender, NON_VISITOR)
    assert "flat" in get_recommended_venues(recommender, USERS[0])
    assert "flat" in get_recommended_venues(recommender, NON_VISITOR, builtin_privacy_rules=False)


@pytest.mark.parametrize(
    ("expected_kind", "names"),
    [
        (
            CategoryKind.PRIVATE,
            ["Home (private)", "ZUHAUSE", "Casa (privada)", "自宅", "Дом", "Residência", "private_home"],
        ),
        (CategoryKind.PUBLIC, ["Café", "Train Station", "fast_food", "Burgers"]),
        (CategoryKind.UNKNOWN, ["Building", "Other", "unknown", "University Housing", "Home Office", "4bf58dd8"]),
    ],
)
def test_category_names_are_classified(expected_kind, names):
    assert {name: classify_category(name) for name in names} == dict.fromkeys(names, expected_kind)


def test_private_categories_add_to_builtin_list():
    recommender = Recommender(source=LOG, private_categories="Klause")
    for index, category in enumerate(["Home (private)", "Klause", "Laube"]):
        recommender.observe(make_visits(category, USERS[:4], END_TIME + pd.Timedelta(days=index), category=category))
    injected = {"Home (private)", "Klause", "Laube"}
    assert get_recommended_venues(recommender, NON_VISITOR) & injected == {"Laube"}
    assert get_recommended_venues(recommender, NON_VISITOR, private_categories="") & injected == {"Laube"}
    assert get_recommended_venues(recommender, NON_VISITOR, private_categories="laube") & injected == set()


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"public": False}, {"private": True}], ids=str)
def test_private_venue_is_eligible_for_its_visitors_only(fields, tmp_path):
    venue = LOG["venue_id"].mode()[0]
    visitors = set(LOG["user_id"][LOG["venue_id"] == venue])
    updated = Recommender(source=LOG)
    updated.recommend(NON_VISITOR)
    updated.add_places({"venue": venue, **fields})
    venue_table = pd.DataFrame([{"venue": venue, **fields}])
    run = recbole_stgcan.train(
        "Habit", "log", source=LOG, places=venue_table, data_path=str(tmp_path), output=tmp_path / "run"
    )
    for recommender in (updated, Recommender(source=LOG, places=venue_table), Recommender(run.folder)):
        table = recommender.recommend(k=999)
        assert set(table["user"][table["venue"] == venue]) == visitors < set(USERS)
        recommender.add_places({"venue": venue, "public": True})
        assert (recommender.recommend(k=999)["venue"] == venue).sum() == len(USERS)


def test_ineligible_candidate_is_indistinguishable_from_unknown_id():
    with_home = Recommender(source=LOG)
    with_home.observe(make_visits("flat", USERS[:4], category="Home"))
    without_home = Recommender(source=LOG)
    expected = get_response_text(without_home, NON_VISITOR, candidates="flat")
    assert get_response_text(with_home, NON_VISITOR, candidates="flat") == expected
    assert with_home.recommend([USERS[0], NON_VISITOR], candidates="flat")["user"].tolist() == USERS[:1]


def test_category_of_request_history_stays_in_its_request():
    recommender = Recommender(source=LOG)
    expected = [get_response_text(recommender, NON_VISITOR, category=name) for name in ("Oncology", "Oncology clinic")]
    for user in USERS[:3]:
        recommender.recommend(history=make_visits("clinic", [user], category="Oncology clinic"))
    actual = [get_response_text(recommender, NON_VISITOR, category=name) for name in ("Oncology", "Oncology clinic")]
    assert actual == expected
