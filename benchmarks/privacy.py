"""Measure how many users the built-in privacy rules expose to other users' homes, and their cost in test MRR.

Protocol: the pretrained CountNet on five logs, each with its categories unchanged, with its home labels renamed to an
unknown word, and with no categories. The baseline policy has no home detection: it excludes only the venues whose
category is a recognised home label.

    python benchmarks/privacy.py --sources DIR
"""

from pathlib import Path
from typing import Any

import pandas as pd
from common import create_parser, save_result

import recbole_stgcan
from recbole_stgcan.data.units import format_local_times
from recbole_stgcan.index.policy import CategoryKind, classify_category

LOGS = {
    "Calgary": "cities/foursquare_calgary.csv.gz",
    "Charlotte": "cities/foursquare_charlotte.csv.gz",
    "Gowalla California": "cities/gowalla_california.csv.gz",
    "NYC": "foursquare_nyc.txt.gz",
    "Tokyo subset": "foursquare_tky_subset.txt.gz",
}


def read_log(source: Path) -> pd.DataFrame:
    """Return the cleaned visits of `source` in one layout."""
    dataset = recbole_stgcan.Recommender(source=source).store.dataset
    visits = dataset.checkins
    log = pd.DataFrame(
        {"user": dataset.log.users.id_by_index[visits.user], **dataset.venue_table.describe_venues(visits.venue)}
    )
    return log.assign(time=format_local_times(visits.time_s, visits.offset_min))


def measure_policy(log: pd.DataFrame, home_venues: set[str], **policy: Any) -> dict[str, float]:
    """Return the test MRR, and the number of users whose top ten unvisited venues include one of `homes`."""
    table = recbole_stgcan.recommend(source=log, new_only=True, **policy)
    return {
        "exposed_users": table.loc[table["venue"].isin(home_venues), "user"].nunique(),
        "mrr": recbole_stgcan.evaluate(source=log, **policy)["test"]["mrr"],
    }


if __name__ == "__main__":
    arguments = create_parser(__doc__).parse_args()
    for name, file_name in LOGS.items():
        log = read_log(arguments.sources / file_name)
        home_labels = [label for label in log["category"].unique() if classify_category(label) == CategoryKind.PRIVATE]
        is_home = log["category"].isin(home_labels)
        home_venues = set(log.loc[is_home, "venue"])
        variants = {
            "recognised": log,
            "renamed": log.assign(category=log["category"].mask(is_home, "Type 17")),
            "removed": log.drop(columns="category"),
        }
        for variant, source in variants.items():
            baseline = measure_policy(source, home_venues, private_categories=home_labels, builtin_privacy_rules=False)
            result = {
                "users": log["user"].nunique(),
                "baseline": baseline,
                "default": measure_policy(source, home_venues),
            }
            save_result("privacy", f"{name}/{variant}", result)
