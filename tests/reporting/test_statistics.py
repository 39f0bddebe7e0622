"""The bootstrap, Holm's correction, the LaTeX table and the headline of a comparison."""

import numpy as np
import pandas as pd
import pytest

from recbole_stgcan.reporting.latex import format_latex_tables
from recbole_stgcan.reporting.statistics import apply_holm_correction, compute_bootstrap_means
from recbole_stgcan.reporting.summary import describe_best_model


def test_bootstrap_resamples_users_and_not_queries():
    user_means = np.random.default_rng(0).random(100)
    means = compute_bootstrap_means(pd.DataFrame({"a": user_means.repeat(50)}), pd.Series(np.arange(100).repeat(50)))
    assert means["a"].std() == pytest.approx(user_means.std() / 10, rel=0.1)  # Resampling queries gives 1/7 of this.


def test_holm_correction_is_monotonic():
    actual = apply_holm_correction(pd.Series({"b": 0.03, "c": 0.04, "d": 0.001}))
    assert actual.to_dict() == pytest.approx({"d": 0.003, "b": 0.06, "c": 0.06})


def test_latex_table_marks_best_second_and_significant_rows():
    metrics = pd.DataFrame(
        {
            "label": list("abcd"),
            "reference": "a",
            "mrr": [0.4, 0.3, 0.2, 0.1],
            "p_holm": [np.nan, 0.06, 0.06, 0.003],
            "distance_km": [4, 3, 2, 1],
            "category_accuracy": np.nan,
            "coverage@10": np.nan,
        }
    )
    rows = [line for line in format_latex_tables({"x": metrics}, "").splitlines() if line[1:3] == " &"]
    assert rows == [
        r"a & \textbf{0.400} & 4.00 \\",
        r"b & \underline{0.300} & 3.00 \\",
        r"c & 0.200 & \underline{2.00} \\",
        r"d & 0.100\rlap{$^\dagger$} & \textbf{1.00} \\",
    ]


@pytest.mark.parametrize(
    ("difference", "p_value", "p_holm", "expected"),
    [
        (-0.05, 0.0009995, 0.001999, "lead of 0.050 over the runner-up, B, is significant (p < 0.002 after"),
        (-0.02, 0.01, 0.02, "lead of 0.020 over the runner-up, B, is significant (p = 0.020 after"),
        (-0.01, 0.03, 0.06, "lead of 0.010 over the runner-up, B, is not significant (p = 0.060 after"),
        (0.0, 1.0, 1.0, "A and B tie for the highest MRR, 0.400."),
    ],
)
def test_headline_tests_lead_over_runner_up(difference, p_value, p_holm, expected):
    metrics = pd.DataFrame(
        [("A", 0.4, 0, 1, np.nan), ("B", 0.4 + difference, difference, p_value, p_holm), ("Habit", 0.1, -0.3, 0, 0)],
        columns=["label", "mrr", "difference", "p_value", "p_holm"],
    )
    headline = describe_best_model(metrics)
    assert headline.startswith("A ")
    assert expected in headline
