"""Serving reproduces the rankings of evaluation, since both run the same `Pipeline`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recbole_stgcan
from recbole_stgcan import Recommender, UserError
from recbole_stgcan.checking.fixtures import generate_temporal_dataset, replace_interaction_columns
from recbole_stgcan.config.registry import MODEL_GROUPS
from recbole_stgcan.data.ingestion import validate_visits
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.store import InteractionStore
from recbole_stgcan.data.units import format_local_times
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.models.loading import load_model
from recbole_stgcan.ranking.filters import Filters

pytestmark = pytest.mark.slow


def convert_to_log(dataset):
    checkins = dataset.checkins
    log = pd.DataFrame(
        {"user": dataset.log.users.id_by_index[checkins.user], **dataset.venue_table.describe_venues(checkins.venue)}
    )
    return log.assign(time=pd.to_datetime(checkins.time_s, unit="s", utc=True)).sort_values("time", kind="stable")


LOG = convert_to_log(generate_temporal_dataset(row_count=240))
CASES = [
    *((model, {}) for model in [*MODEL_GROUPS["all"], "FPMC"]),
    ("GRU4Rec", {"MAX_ITEM_LIST_LENGTH": 6}),
    *((model, {"target_time": False}) for model in ("STGCAN", "STGCANPlus", "CountNet", "Habit")),
]


def train_model(model, directory, source=LOG, **settings):
    options = {"data_path": str(directory), "private_categories": "c4", "min_visitors": 2, "epochs": 1, **settings}
    return recbole_stgcan.train(model, "log", source=source, output=directory / "run", **options)


@pytest.mark.parametrize(("model", "options"), CASES, ids=str)
def test_incremental_serving_matches_evaluation(model, options, tmp_path):
    run = train_model(model, tmp_path, **{"user_dropout": 0.1} | options)
    trained_model, dataset = load_model(run, for_serving=False)
    evaluation_set = EvaluationSet.from_split(build_protocol_eligibility(dataset, run.settings), Split.TEST)
    checkins = dataset.checkins
    ranked = evaluation_set.create_pipeline(trained_model).recommend_top_k(
        evaluation_set.queries, len(dataset.venue_table), Filters()
    )
    scores = pd.Series(ranked.score, dataset.venue_table.ids.id_by_index[ranked.venue], float)
    expected_scores = {
        row: group.sort_index() for row, group in scores.groupby(evaluation_set.target_rows[ranked.query])
    }

    recommender = Recommender(run.folder)
    base_dataset = replace_interaction_columns(
        dataset, split=np.where(checkins.split == Split.TEST, Split.TEST, Split.TRAIN)
    ).select_training_rows()
    recommender.store = InteractionStore(
        replace_interaction_columns(base_dataset, split=checkins.split[checkins.split != Split.TEST])
    )
    assert len(base_dataset.venue_table) < len(dataset.venue_table)
    assert len(base_dataset.log.users) < len(dataset.log.users)
    ranks = run.ranks.set_index(evaluation_set.target_rows)["rank"]
    log = convert_to_log(dataset)
    for row, visit in log[checkins.split[log.index] == Split.TEST].iterrows():
        if row in expected_scores:
            table = recommender.recommend(visit["user"], time=visit["time"], k=999).set_index("venue")
            actual_scores = table["score"].sort_index().rename_axis(None)
            pd.testing.assert_series_equal(actual_scores, expected_scores[row], check_names=False, rtol=1e-4, atol=1e-4)
            assert table["rank"].get(visit["venue"], np.inf) == ranks[row]
        recommender.observe(visit)
    assert np.isinf(ranks).any()
    assert np.isfinite(ranks).any()


def test_countnet_ranks_match_evaluation_beyond_candidate_limit(tmp_path):
    log = simulate_city(users=120, venues=900, checkins=9000, seed=2).astype({"user_id": str, "venue_id": str})
    recbole_stgcan.evaluate(source=log, output=tmp_path / "result")
    ranks = pd.read_parquet(tmp_path / "result/ranks.parquet")
    beyond_candidates = ranks[ranks["rank"].between(113, 900)]
    assert len(beyond_candidates) > 10
    recommender = Recommender(source=log)
    for query in pd.concat([ranks[::10], beyond_candidates]).itertuples():
        table = recommender.recommend(query.user, time=pd.Timestamp(query.timestamp, unit="s", tz="UTC"), k=900)
        assert table.set_index("venue")["rank"].get(query.venue, np.inf) == query.rank


@pytest.mark.parametrize("model", ["STGCAN", "STGCANPlus", "CountNet", "Habit"])
def test_timed_request_matches_leave_one_out_rank(model, trained_run):
    run = trained_run(model, protocol="leave_one_out")
    recommender = Recommender(run.folder, min_visitors=1, builtin_privacy_rules=False)
    checkins = run.load_dataset().checkins
    targets = checkins.take_rows(checkins.find_target_rows(Split.TEST))
    times = format_local_times(targets.time_s, targets.offset_min)
    for query, time in list(zip(run.ranks.itertuples(), times, strict=True))[::5]:
        for request_time in (time, time[:19]):  # with its offset, and as a local time
            table = recommender.recommend(query.user, time=request_time, k=99)
            assert table["venue"][query.rank - 1] == query.venue
            assert set(table["time"]) == {time}


@pytest.mark.parametrize("refit", [False, True])
def test_later_metrics_match_sequential_requests(refit, tmp_path):
    is_later = LOG["time"] > LOG["time"].quantile(0.85)
    run = train_model("STGCANPlus", tmp_path, LOG[~is_later], refit=refit, merge_within_minutes=0)
    result = recbole_stgcan.evaluate(run.folder, later=LOG[is_later], output=tmp_path / "later")
    recommender = Recommender(run.folder)
    reciprocal_ranks = []
    for _, visit in LOG[is_later].drop_duplicates().iterrows():
        if (LOG["time"][LOG["user"] == visit["user"]] < visit["time"]).any():
            ranks = recommender.recommend(visit["user"], time=visit["time"], k=999).set_index("venue")["rank"]
            reciprocal_ranks.append(1 / ranks.get(visit["venue"], np.inf))
        recommender.observe(visit)
    assert result["queries"]["test"] == len(reciprocal_ranks) == len(pd.read_parquet(tmp_path / "later/ranks.parquet"))
    assert result["test"]["mrr"] == pytest.approx(np.mean(reciprocal_ranks), abs=1e-4)
    assert result["reach"]["answerable"] == pytest.approx(np.mean(np.array(reciprocal_ranks) > 0), abs=1e-4)
    with pytest.raises(UserError, match="holds no query"):
        recbole_stgcan.evaluate(run.folder, later=LOG[~is_later])


@settings(max_examples=15)
@given(st.permutations(range(6)), st.sampled_from([0, 45]))
def test_snapshot_is_independent_of_arrival_order_and_duplicates(order, merge_within_minutes):
    dataset = replace(generate_temporal_dataset(), manifest={"options": {"merge_within_minutes": merge_within_minutes}})
    start = pd.Timestamp(dataset.checkins.time_s.max(), unit="s", tz="UTC")
    visits = pd.DataFrame({"user": list("aaaabb"), "venue": list("xxxyyx"), "longitude": -74.0})
    visits = visits.assign(
        latitude=visits["venue"].map({"x": 40.0, "y": 40.5}), category=visits["venue"].map({"x": "Home", "y": "Bar"})
    )
    visits["time"] = start + pd.to_timedelta([0, 40, 80, 90, 5, 5], "min")
    batch_store = InteractionStore(dataset)
    incremental_store = InteractionStore(dataset)
    batch_store.add_visits(validate_visits(batch_store, visits, PrepareOptions()).new_visits)
    for row in [*order, order[0]]:
        incremental_store.add_visits(
            validate_visits(incremental_store, visits[row : row + 1], PrepareOptions()).new_visits
        )
    assert convert_to_log(incremental_store.snapshot).equals(convert_to_log(batch_store.snapshot))
    assert len(batch_store.snapshot.checkins) - len(dataset.checkins) == (4 if merge_within_minutes else 6)
