"""Time each list option and similar venues with the pretrained CountNet, on NYC and at Gowalla's size.

Protocol: each case is the median and the 95th percentile of single-user calls of `Recommender` with a time, after one
call that builds its indexes. The cases with opening hours follow an update of every venue: 1,000 distinct
expressions, most of which are open at noon and none at 04:00 local time. The last case marks every venue as
public, and adds 10% more venues without visits. The machine should otherwise be idle.

    python benchmarks/screens.py --sources DIR [--simulated FILE]
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import DATASETS, create_parser, save_result
from speed import SIMULATED_SIZES

from recbole_stgcan import Recommender
from recbole_stgcan.dataset_prep.simulate import simulate_city

CALL_COUNT = 100
EXPRESSION_COUNT = 1000


def measure_calls(function: Callable[[str], Any], ids: Sequence[str]) -> dict[str, float]:
    """Return the median and the 95th percentile of the milliseconds that `function` takes for one of `ids`."""
    function(ids[0])
    durations_ms = []
    for id_ in ids:
        start_s = time.perf_counter()
        function(id_)
        durations_ms.append(1000 * (time.perf_counter() - start_s))
    return {"median_ms": round(np.median(durations_ms), 2), "p95_ms": round(np.percentile(durations_ms, 95), 2)}


def measure_options(recommender: Recommender) -> dict[str, dict[str, float]]:
    """Return the timings of each case. The venues of `recommender` are modified."""
    rng = np.random.default_rng(0)
    users = rng.choice(recommender.store.list_users(), CALL_COUNT).tolist()
    date = pd.Timestamp(recommender.store.end_s, unit="s").date() + pd.Timedelta(days=2)
    recommend = partial(recommender.recommend, time=f"{date}T12:00")
    sample = recommend(users)
    category = sample["category"].mode()[0]
    cases: dict[str, dict[str, Any]] = {
        "plain": {},
        "category": {"category": category},
        "exclude_category": {"exclude_category": category},
        "max_per_category=2": {"max_per_category": 2},
        "max_per_category=1, k=50": {"max_per_category": 1, "k": 50},
        "offset=10": {"offset": 10},
        "offset=1000": {"offset": 1000},
    }
    timings = {name: measure_calls(partial(recommend, **options), users) for name, options in cases.items()}
    novel_venues = recommend(users, new_only=True, k=1)["venue"].tolist()  # These are eligible for everyone.
    timings["similar"] = measure_calls(recommender.find_similar_venues, novel_venues)

    table = recommender.store.dataset.venue_table
    venues = pd.DataFrame(table.describe_venues(np.arange(1, len(table))))
    expressions = [f"Mo-Su {5 + index % 9:02}:{index % 59:02}-{14 + index % 8}:00" for index in range(EXPRESSION_COUNT)]
    recommender.add_places(venues[["venue"]].assign(opening_hours=rng.choice(expressions, len(venues))))
    timings["opening_hours"] = measure_calls(recommend, users)
    timings["opening_hours, at night"] = measure_calls(partial(recommend, time=f"{date}T04:00"), users)

    new_venues = venues[["venue", "latitude", "longitude"]][::10].assign(venue=lambda rows: "new" + rows["venue"])
    recommender.add_places(venues[["venue"]].assign(public=True))
    recommender.add_places(new_venues.assign(public=True))
    timings["opening_hours, public venues"] = measure_calls(recommend, users)
    return timings


def main() -> None:
    """Measure both sizes, and save the results."""
    parser = create_parser(__doc__)
    parser.add_argument(
        "--simulated", type=Path, help="a saved simulated log of Gowalla's size; the default creates it"
    )
    arguments = parser.parse_args()
    for size in ("nyc", "gowalla_size"):
        source = arguments.sources / DATASETS[size][0] if size == "nyc" else arguments.simulated
        timings = measure_options(Recommender(source=source or simulate_city(*SIMULATED_SIZES[size])))
        print(size, pd.DataFrame(timings).T, sep="\n")
        save_result("screens", size, timings)


if __name__ == "__main__":
    main()
