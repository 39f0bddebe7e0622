"""Tests of `export` and `score`."""

import json

import pytest

import recbole_stgcan
from recbole_stgcan import UserError
from recbole_stgcan.checking.fixtures import generate_temporal_dataset, perturb_visits, replace_interaction_columns
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.evaluation.prediction_io import generate_query_records, generate_venue_records


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def write_json_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.mark.parametrize(
    "options", [{}, {"protocol": "leave_one_out"}, {"target_time": False}, {"protocol": "trajectory"}], ids=str
)
def test_exported_predictions_reproduce_model_metrics(options, small_dataset, trained_run, tmp_path):
    directory = recbole_stgcan.export(**small_dataset, **options, model="Habit", output=tmp_path / "export")
    result = recbole_stgcan.score(**small_dataset, **options, predictions=directory / "predictions.jsonl")
    expected = trained_run("Habit", **options).result
    assert all(result[key] == expected[key] for key in ("test", "beyond_accuracy", "habit", "reach"))
    assert not any(result["predictions"].values())
    assert [line["query"] for line in read_json_lines(directory / "queries.jsonl")] == [
        line["query"] for line in read_json_lines(directory / "predictions.jsonl")
    ]


@pytest.mark.parametrize("target_time", [True, False])
def test_query_record_ignores_later_visits(target_time):
    dataset = generate_temporal_dataset()
    settings = build_settings("Habit", {"protocol": "future", "target_time": target_time})
    rows = dataset.checkins
    test_set = EvaluationSet.from_split(build_protocol_eligibility(dataset, settings), Split.TEST)
    expected_records = list(generate_query_records(test_set, settings))
    for index, row in list(enumerate(test_set.target_rows))[::4]:
        is_later = rows.time_s >= rows.time_s[row]
        perturbed = replace_interaction_columns(
            perturb_visits(dataset, is_later), time_s=rows.time_s + 999 * is_later * (not target_time)
        )
        perturbed_set = EvaluationSet.from_split(build_protocol_eligibility(perturbed, settings), Split.TEST)
        assert list(generate_query_records(perturbed_set, settings))[index] == expected_records[index]
        assert list(generate_venue_records(perturbed_set, settings)) == list(generate_venue_records(test_set, settings))


def test_invalid_predictions_are_counted_and_waste_their_rank(small_dataset, trained_run, tmp_path):
    options = small_dataset | {"protocol": "leave_one_out"}
    queries = [
        line["query"]
        for line in read_json_lines(recbole_stgcan.export(**options, output=tmp_path / "export") / "queries.jsonl")
    ]
    targets = trained_run("Habit", protocol="leave_one_out").ranks["venue"]
    other = next(venue for venue in targets if venue != targets[2])
    lines = [[targets[0]], ["invented", int(targets[1])], [other, other, targets[2]]]
    lines = [{"query": query, "venues": venues} for query, venues in zip(queries, lines, strict=False)]
    path = write_json_lines(tmp_path / "external.jsonl", [*lines, lines[0], {"query": "other", "venues": []}])
    result = recbole_stgcan.score(**options, predictions=path)
    assert result["test"]["mrr"] == pytest.approx((1 + 1 / 2 + 1 / 3) / 40, abs=1e-4)
    assert result["beyond_accuracy"]["distance_km"] is None
    assert list(result["predictions"].values()) == [37, 1, 1, 1, 1, 0]
    with pytest.raises(UserError, match="No query"):
        recbole_stgcan.score(**options, predictions=path, split="valid")
    with pytest.raises(UserError, match="Line 2"):
        recbole_stgcan.score(**options, predictions=write_json_lines(path, [lines[0], ["a"]]))


@pytest.mark.slow
def test_compare_accepts_prediction_files(small_dataset, trained_run, tmp_path):
    path = recbole_stgcan.export(run=trained_run("STGCAN").folder, output=tmp_path / "export") / "predictions.jsonl"
    recbole_stgcan.score(**small_dataset, predictions=path, output=tmp_path / "external")
    comparison = recbole_stgcan.compare(
        ["Popular", path, tmp_path / "external"], **small_dataset, seeds=2, output=tmp_path / "out"
    )
    mrr = comparison.metrics.set_index("label")["mrr"]
    assert mrr["external"] == mrr["predictions"] == trained_run("STGCAN").result["test"]["mrr"]
    assert recbole_stgcan.report(comparison.folder).exists()
    with pytest.raises(UserError, match="other queries"):
        recbole_stgcan.compare([tmp_path / "external"], **small_dataset, protocol="user_ratio", output=tmp_path / "out")
