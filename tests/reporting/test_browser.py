"""The report, rendered in Chromium."""

import os
import re
import shutil
from functools import cache

import pytest
from playwright.sync_api import sync_playwright

import recbole_stgcan
from recbole_stgcan.reporting.comparison_directory import Comparison
from recbole_stgcan.tuning.trial_store import Trial, TrialStore
from tests.support import simulate_small_log

pytestmark = pytest.mark.slow

INJECTED_HTML = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1><a href='x'>link</a>"
OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
LOG = simulate_small_log().astype({"user_id": str, "venue_id": str})
LOG = LOG.assign(user_id="<b>user" + LOG["user_id"], venue_name=INJECTED_HTML + LOG["venue_id"])
LOG.attrs = {}  # Removes the flag that marks the log as simulated.
USERS = ["<b>user7", "<b>user9"]
TIMEOUT_MS = 180_000  # On a loaded machine, parsing Plotly and drawing the charts exceeds the default of 30 s.
PHONE_WIDTH_PX = 375
PHONE_OPTIONS = {"viewport": {"width": PHONE_WIDTH_PX, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable_path and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=[*OFFLINE_FLAGS, "--disable-gpu"])


@pytest.fixture(scope="module")
def load_page(browser, report_paths):
    """Return a function that loads each report once per device, with the lists of its errors and requests."""
    # Each context opens a browser window, which costs more than a page.
    desktop_context = browser.new_context(offline=True)
    phone_context = browser.new_context(offline=True, **PHONE_OPTIONS)

    @cache
    def load_page(name, is_phone):
        page = (phone_context if is_phone else desktop_context).new_page()
        page.set_default_timeout(TIMEOUT_MS)
        errors = []
        requests = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report_paths[name].as_uri())
        page.wait_for_function(
            "() => [...document.querySelectorAll('.chart')].every(chart => chart.querySelector('.point'))", polling=100
        )
        return page, errors, requests

    return load_page


@pytest.fixture
def open_page(load_page):
    """Open a shared page. On teardown, assert that it raised no error, made no request and ran no injected HTML."""
    loaded_pages = []

    def open_page(name, is_phone=False):
        loaded_pages.append(load_page(name, is_phone))
        page = loaded_pages[-1][0]
        page.bring_to_front()
        return page

    yield open_page
    for page, errors, requests in loaded_pages:
        page.emulate_media(media="screen", color_scheme="light")
        assert errors == []
        assert requests == [page.url]
        assert page.evaluate("() => window.ran") is None
        assert page.locator("main a, main img, main b").count() == 0


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    models = {"STGCAN": {}, "CountNet": {}, INJECTED_HTML: {"model": "PRME"}}
    return recbole_stgcan.compare(
        models, "real", source=LOG, data_path=str(directory), epochs=3, train_batch_size=200, output=directory / "out"
    )


def write_search(run, directory):
    """Write the directory of a search whose best trial is `run`."""
    shutil.copytree(run.folder, directory / "winner-trial-1")
    curve = [record["valid"]["mrr"] for record in run.history]
    outcomes = [
        {"status": "stopped early", "curve": [curve[0] - 0.02]},
        {"status": "finished", "curve": curve},
        {"status": "failed", "error": INJECTED_HTML},
    ]
    trials = [
        Trial(number=number, settings={"learning_rate": 0.00123456789 * (number + 1), "weight_decay": 0.1}, **outcome)
        for number, outcome in enumerate(outcomes)
    ]
    TrialStore(directory, "key", trials, "winner-trial-1").save()
    return directory


def write_study(comparison, directory):
    """Write the directory of a study whose variants are the runs of `comparison`."""
    shutil.copytree(comparison.folder, directory, dirs_exist_ok=True)
    labels = {"STGCAN": "STGCAN", "no TKG": INJECTED_HTML, "depth=1": "CountNet", "depth=2": "STGCAN"}
    runs = {variant: comparison.runs[label] for variant, label in labels.items()}
    return Comparison.from_runs(directory, "Study", runs, {}).save().folder


def get_chart_traces(page, caption):
    return page.get_by_role("img", name=caption, exact=True).evaluate("chart => chart.data")


@pytest.fixture(scope="module")
def report_paths(comparison, tmp_path_factory):
    run = comparison.runs["CountNet"][0]
    return {
        "comparison": recbole_stgcan.report(comparison.folder),
        "search": recbole_stgcan.report(write_search(run, tmp_path_factory.mktemp("search"))),
        "study": recbole_stgcan.report(write_study(comparison, tmp_path_factory.mktemp("study"))),
        "users": recbole_stgcan.report(run.folder, tmp_path_factory.mktemp("page"), user=USERS),
    }


def test_run_report_has_headline_and_metric_descriptions(open_page, comparison):
    page = open_page("users")
    result = comparison.runs["CountNet"][0].result
    headline = page.locator(".headline").inner_text()
    recall, habit_recall, _, ineligible_share = (float(text) / 100 for text in re.findall(r"([\d.]+)%", headline))
    expected = (result["test"]["recall@10"], result["habit"]["recall@10"], 1 - result["reach"]["answerable"])
    assert (recall, habit_recall, ineligible_share) == pytest.approx(expected, abs=1e-3)
    difference, low, high = map(float, re.findall(r"[+-][\d.]+", headline))
    assert low < difference < high
    assert min(map(len, page.locator(".described td:last-child").all_inner_texts())) > 20
    captions = set(page.locator("figcaption").all_inner_texts())
    assert {"Calibration", "Local hour of the visit", "Repeat visits and first visits"} <= captions
    assert page.locator(".scroll-hint:visible").count() == 0


def test_best_epoch_is_marked_and_each_model_has_one_colour(open_page, comparison):
    page = open_page("comparison", is_phone=True)
    traces = page.evaluate("() => [...document.querySelectorAll('.chart')].flatMap(chart => chart.data)")
    labels = ("STGCAN", "CountNet", "Habit")
    colours = {(trace["name"], trace["marker"]["color"]) for trace in traces if trace.get("name") in labels}
    assert len(colours) == len({colour for _, colour in colours}) == len(labels)
    best_epoch = comparison.runs["STGCAN"][0].result["best_epoch"]
    assert [trace["x"] for trace in traces if trace.get("name") == "STGCAN, best epoch"] == [[best_epoch]] * 2


def test_curve_of_tuned_countnet_starts_at_pretrained_weights(open_page, comparison):
    result = comparison.runs["CountNet"][0].result
    pretrained_mrr = recbole_stgcan.evaluate(source=LOG)["valid"]["mrr"]
    traces = get_chart_traces(open_page("comparison", is_phone=True), "Validation")
    traces_by_name = {trace["name"]: trace for trace in traces}
    assert (traces_by_name["CountNet"]["x"][:2], traces_by_name["CountNet"]["y"][0]) == ([0, 1], pretrained_mrr)
    assert traces_by_name["CountNet, best epoch"]["x"] == [result["best_epoch"]]
    assert traces_by_name["STGCAN"]["x"][0] == 1


def test_search_page_ranks_trials_and_marks_best_epoch(open_page, comparison):
    page = open_page("search", is_phone=True)
    assert page.locator("h1").text_content() == "Search for CountNet on real"
    table = page.get_by_role("region", name="Trials")
    assert table.locator("tbody th").all_text_contents() == ["1", "0", "2"]
    assert table.locator("td").last.text_content() == INJECTED_HTML
    result = comparison.runs["CountNet"][0].result
    assert {trace["name"]: trace["x"] for trace in get_chart_traces(page, "Validation by epoch")} == {
        "trial 0": [1],
        "trial 1": list(range(result["epochs"] + 1)),
        "trial 1, best epoch": [result["best_epoch"]],
    }


def test_study_page_keeps_variant_order_and_has_chart_for_each_part(open_page):
    page = open_page("study", is_phone=True)
    variants = page.get_by_role("region", name="Metrics").locator("tbody th").all_text_contents()
    assert variants == ["STGCAN", "no TKG", "depth=1", "depth=2"]
    for caption, expected_count in [("Ablation", 2), ("Depth", 2)]:
        assert page.get_by_role("img", name=caption, exact=True).locator(".point").count() == expected_count


def test_legend_is_below_map_and_has_every_marker_kind(open_page):
    page = open_page("users")
    for user_map in page.locator(".user-map").all():
        marker_kinds, legend_kinds = (
            user_map.locator(selector).evaluate_all("symbols => symbols.map(symbol => [...symbol.classList])")
            for selector in (".marker", ".legend .symbol")
        )
        marker_roles = {role for roles in marker_kinds for role in roles} - {"marker", "highlighted"}
        assert {"recommended", "frequent", "last-visit"} <= marker_roles <= set().union(*legend_kinds)
        entries = [text.strip("\n ╱•") for text in user_map.locator(".map + .legend li").all_text_contents()]
        assert entries[:4] == ["recommended", "visited often", "both", "last visit (ring)"]
        trail_length = len(user_map.locator(".trail").first.get_attribute("points").split())
        assert entries[-3:] == [f"last {trail_length} visits", "exact position of a marker", "other eligible venues"]


def test_hovering_highlights_marker_and_its_row(open_page, comparison):
    page = open_page("users")
    page.locator("select").select_option(index=0)
    recommender = recbole_stgcan.Recommender(comparison.runs["CountNet"][0].folder)
    user_map = page.locator(".user-map:visible")
    assert user_map.locator(".marker.recommended.frequent").count() > 0
    for user in USERS:
        for rank, name in recommender.recommend(user)[["rank", "name"]].to_numpy():
            marker = user_map.locator(f".marker[data-label='{rank}']").first
            marker.hover()
            assert user_map.locator(".highlighted-title").text_content().startswith(f"{rank}: {name} (")
            assert user_map.locator("tr.highlighted strong").text_content().startswith(f"{name} (")
            assert marker.locator(".shape").evaluate("shape => getComputedStyle(shape).strokeWidth") == "3px"
        page.locator("select").focus()
        page.keyboard.press("ArrowDown")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.evaluate("() => document.activeElement.closest('tr').dataset.label") == "1"


@pytest.mark.parametrize(
    ("name", "expected_headers"),
    [
        ("comparison", ["model", "mrr", "Δmrr", "p"]),
        ("users", ["", "CountNet", "Habit"]),
        ("search", ["trial", "valid", "status"]),
        ("study", ["variant", "mrr", "Δmrr", "p"]),
    ],
)
def test_page_fits_phone_and_swipe_on_chart_scrolls(name, expected_headers, open_page):
    page = open_page(name, is_phone=True)
    assert page.evaluate("() => document.documentElement.scrollWidth") <= PHONE_WIDTH_PX
    headers = (
        page.locator("section > .scroll-container")
        .nth(1 if name == "search" else 0)
        .locator("thead th")
        .all()[: len(expected_headers)]
    )
    assert [header.text_content().partition(" ")[0] for header in headers] == expected_headers
    assert max(header.bounding_box()["x"] + header.bounding_box()["width"] for header in headers) <= PHONE_WIDTH_PX
    assert page.locator(".scroll-hint:visible").count() == (0 if name == "users" else 1)

    chart = page.locator(".chart").nth(1)
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    initial_scroll_y, initial_range = chart.evaluate("chart => [scrollY, chart.layout.yaxis.range]")
    session = page.context.new_cdp_session(page)
    for event_type, y in [("touchStart", 400), *(("touchMove", y) for y in range(380, 200, -20)), ("touchEnd", None)]:
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": 200, "y": y}] if y else []})
    page.wait_for_function(f"() => scrollY > {initial_scroll_y + 50}")
    assert chart.evaluate("chart => chart.layout.yaxis.range") == initial_range
    assert page.locator(".modebar-btn").count() == 0


def test_page_follows_dark_mode_and_prints_all_users_on_white(open_page):
    page = open_page("users")
    page.emulate_media(color_scheme="dark")

    def get_background_and_text_shades():
        colours = page.evaluate(
            """() => [
                getComputedStyle(document.body).backgroundColor,
                getComputedStyle(document.querySelector('.xtick text')).fill
            ]"""
        )
        return ["light" if int(re.search(r"\d+", colour)[0]) > 128 else "dark" for colour in colours]

    assert get_background_and_text_shades() == ["dark", "light"]
    assert page.locator(".user-map:visible").count() == 1
    page.emulate_media(media="print")
    assert get_background_and_text_shades() == ["light", "dark"]
    assert page.locator(".user-map:visible").count() == 2
