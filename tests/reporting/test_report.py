"""The content of the report: supported directories, the summary, and privacy."""

import json
import re
import shutil
from html import unescape

import numpy as np
import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan import UserError
from recbole_stgcan.reporting import user_maps
from tests.support import ROOT, simulate_small_log

pytestmark = pytest.mark.slow

FILTER_CAVEAT = "were filtered out"
LOG = simulate_small_log().astype({"user_id": str, "venue_id": str})
LOG = LOG.assign(user_id="user-" + LOG["user_id"], venue_id="venue-" + LOG["venue_id"])
LOG.attrs = {}  # Removes the flag that marks the log as simulated.
USER = "user-7"
OTHER_USERS = [f"user-{number}" for number in range(1, 6)]
# By venue id: its category and the visitor of each visit. Only `own-home` is eligible for USER.
SPECIAL_VENUES = {
    "own-home": ("Home (private)", [USER] * 60),
    "hidden-labelled-home": ("Home (private)", OTHER_USERS * 3),
    "hidden-unlabelled-home": ("Other", [OTHER_USERS[0]] * 20 + OTHER_USERS[1:3]),
    "hidden-rare": ("Cafe", OTHER_USERS[:2]),
    "hidden-closed": ("Cafe", OTHER_USERS * 3 + [USER] * 60),  # Also the last visit of USER.
}


def read_report(*arguments, **options):
    """Write a report, and return its HTML without the scripts and with character references resolved."""
    text = recbole_stgcan.report(*arguments, **options).read_text("utf-8")
    return unescape(text[: text.index("</main>")])


@pytest.fixture
def released_comparison(tmp_path):
    return shutil.copytree(ROOT / "tests/released/format_4/comparison", tmp_path / "comparison")


@pytest.fixture(scope="module")
def private_log():
    rows = [
        (user, venue, category, LOG["latitude"].median() + index / 1000, LOG["longitude"].median())
        for index, (venue, (category, users)) in enumerate(SPECIAL_VENUES.items(), 1)
        for user in users
    ]
    visits = pd.DataFrame(rows, columns=["user_id", "venue_id", "category", "latitude", "longitude"])
    visits["time"] = pd.date_range(LOG["time"].max(), periods=len(visits), freq="h")
    return pd.concat([LOG, visits], ignore_index=True)


@pytest.fixture(scope="module")
def private_comparison(private_log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("private")
    return recbole_stgcan.compare(
        "STGCAN,CountNet",
        "private",
        source=private_log,
        places=pd.DataFrame({"venue": ["hidden-closed"], "closed": [True]}),
        data_path=str(directory),
        epochs=1,
        output=directory / "comparison",
    )


def test_comparison_from_release_0_5_0_gives_report(released_comparison):
    text = read_report(released_comparison)
    assert "Habit has the highest MRR, 0.308. Its lead of 0.018 over the runner-up, Popular, is not significant" in text
    assert "(p = 0.524 after" in text
    assert "<td>-0.070 [-0.117, -0.016]</td>" in text
    assert "STGCAN kept epoch 1." in text
    assert "These users are simulated" in text


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format_version": 2}, r"grid\.json has format 2.*Upgrade"), ({"runs": None}, r"grid\.json is damaged")],
)
def test_newer_or_damaged_grid_is_rejected(changes, message, released_comparison):
    path = released_comparison / "grid.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        recbole_stgcan.report(released_comparison)


@pytest.mark.parametrize(("min_venue_checkins", "has_caveat"), [(2, False), (30, True)])
def test_filter_caveat_appears_only_if_rows_were_filtered(min_venue_checkins, has_caveat, tmp_path):
    options = {"source": LOG, "data_path": str(tmp_path), "min_venue_checkins": min_venue_checkins}
    comparison = recbole_stgcan.compare("Habit", "filtered", **options, output=tmp_path / "comparison")
    assert (FILTER_CAVEAT in read_report(comparison.folder)) == has_caveat


def test_output_of_evaluate_gives_report(tmp_path):
    result = recbole_stgcan.evaluate(source=LOG, output=tmp_path)
    assert f"CountNet's top ten {result['test']['recall@10']:.1%} of the time" in read_report(tmp_path)
    with pytest.raises(UserError, match="No run here"):
        recbole_stgcan.report(tmp_path, user=USER)


def test_default_report_has_no_user_venue_or_map(private_comparison):
    for directory in (private_comparison.folder, private_comparison.runs["STGCAN"][0].folder):
        assert re.findall(r"user-\d+|venue-\d+|own-home|hidden-\w+|<svg", read_report(directory)) == []


@pytest.mark.parametrize("model", ["STGCAN", "CountNet", "Habit"])
def test_user_report_shows_only_venues_eligible_for_that_user(model, private_comparison, monkeypatch):
    drawn_coordinates = set()

    def record_coordinates(markers, trail, background, compute_map_layouts=user_maps.compute_map_layouts):
        points = np.vstack([markers[["latitude", "longitude"]], trail, background])
        drawn_coordinates.update(map(tuple, points))
        return compute_map_layouts(markers, trail, background)

    monkeypatch.setattr(user_maps, "compute_map_layouts", record_coordinates)
    text = read_report(private_comparison.folder, user=USER, model=model)
    assert set(re.findall(r"user-\d+", text)) == {USER}
    assert "own-home" in text
    assert "hidden-" not in text
    eligible = recbole_stgcan.Recommender(private_comparison.runs[model][0].folder).recommend(USER, k=999)
    assert not eligible["venue"].str.startswith("hidden-").any()
    assert drawn_coordinates == set(zip(eligible["latitude"], eligible["longitude"], strict=True))


def test_each_map_uses_its_own_users_eligibility(private_comparison):
    text = read_report(private_comparison.folder, user=[USER, OTHER_USERS[0]], model="Habit")
    first_map, second_map = text.split("<article")[1:]
    assert ("own-home" in first_map, "hidden-unlabelled-home" in first_map) == (True, False)
    assert ("own-home" in second_map, "hidden-unlabelled-home" in second_map) == (False, True)


def test_score_terms_are_defined_on_page(private_comparison):
    text = read_report(private_comparison.folder, user=USER, model="STGCAN")
    shown_terms = set(re.findall(r"([a-z]+) [+-]\d", " ".join(re.findall(r"score terms: ([^<]*)", text))))
    assert shown_terms
    assert shown_terms <= set(re.findall(r"<dt>(.*?)</dt>", text))


@pytest.mark.parametrize(
    ("user", "message"),
    [("nobody", "nobody is not in"), ([], "1 to 50 users, got 0"), (range(51), "1 to 50 users, got 51")],
)
def test_invalid_user_is_rejected(user, message, private_comparison):
    with pytest.raises(UserError, match=message):
        recbole_stgcan.report(private_comparison.folder, user=user, model="Habit")
