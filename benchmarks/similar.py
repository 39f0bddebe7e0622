"""Check similar venues against held-out co-visits, beside nearest-by-distance and the most visited venues.

Protocol: the index contains the visits of a random 80% of the users. A query is a held-out user and one of their
venues; its targets are that user's other venues. Both must be eligible for everyone. Precision@10 divides the hits by
10 even if a list is shorter, and is averaged over each user's queries and then over users. A list of similar venues is
short if few pairs have `min_visitors` common visitors, so each baseline is also cut to that list's length.

    python benchmarks/similar.py --sources DIR                  NYC, the Tokyo subset and Gowalla New York
    python benchmarks/similar.py --sources DIR --select LOG...  other logs, with discounted scores as alternatives
"""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATASETS, create_parser, save_result

from recbole_stgcan import Recommender
from recbole_stgcan.data.units import PRESENT_S
from recbole_stgcan.ranking.filters import Filters
from recbole_stgcan.ranking.similarity import rank_similar_venues

K = 10
MAX_USERS = 400
QUERIES_PER_USER = 3
# The exponents (a, b) of the alternative scores: common visitors / visits ** a / (1 + distance in km) ** b.
DISCOUNT_EXPONENTS = list(product((0, 0.25, 0.5), repeat=2))[1:]


def evaluate_log(source: Path, discount_exponents: list[tuple[float, float]]) -> dict[str, float]:
    """Return the Precision@10 of each method on one log, and the mean length of the lists of similar venues."""
    recommender = Recommender(source=source)
    dataset = recommender.store.dataset
    rng = np.random.default_rng(0)
    held_out_ids = rng.permutation(dataset.log.users.list_ids())[: len(dataset.log.users) // 5].tolist()
    recommender.forget(held_out_ids)
    policy = recommender.runner.get_policy()
    eligibility = recommender.index_manager.get_eligibility(policy, [])
    table = eligibility.snapshot.venue_table
    venue_index = dataset.venue_table.ids.map_indices_to(table.ids)
    eligible = np.flatnonzero(eligibility.is_open_to_everyone(np.arange(len(table)), PRESENT_S))
    visit_counts = np.bincount(eligibility.snapshot.checkins.venue, minlength=len(table))

    def evaluate_query(venue: int, visited: np.ndarray) -> dict[str, float]:
        similar, scores = rank_similar_venues(eligibility, venue, policy.min_visitors, Filters(), len(table))
        others = eligible[eligible != venue]
        distance_km = table.compute_distance_km(np.array(venue), np.arange(len(table)))
        lists = {
            "nearest": others[np.argsort(distance_km[others], kind="stable")],
            "most_visited": others[np.argsort(-visit_counts[others], kind="stable")],
        }
        lists |= {f"{name}_at_equal_length": venues[: len(similar)] for name, venues in lists.items()}
        lists["similar"] = similar
        for popularity, distance in discount_exponents:
            discounted = scores / visit_counts[similar] ** popularity / (1 + distance_km[similar]) ** distance
            lists[f"discounted_{popularity}_{distance}"] = similar[np.argsort(-discounted, kind="stable")]
        precisions = {name: np.isin(venues[:K], visited).sum() / K for name, venues in lists.items()}
        return precisions | {"mean_length": len(similar[:K])}

    rows = []
    for user in dataset.log.users.get_indices(held_out_ids[:MAX_USERS]):
        visited = np.intersect1d(venue_index[dataset.checkins.venue[dataset.checkins.user == user]], eligible)
        if len(visited) > 1:
            venues = rng.permutation(visited)[:QUERIES_PER_USER]
            rows += [{"user": user, **evaluate_query(venue, visited)} for venue in venues]
    user_means = pd.DataFrame(rows).groupby("user").mean()
    return {"users": len(user_means), **user_means.mean().round(4).to_dict()}


def main() -> None:
    """Evaluate the logs that the command line selects, and save the results."""
    parser = create_parser(__doc__)
    parser.add_argument("--select", type=Path, nargs="+", help="logs on which the alternative scores are evaluated")
    arguments = parser.parse_args()
    for source in arguments.select or ():
        save_result("similar", f"{source.name.partition('.')[0]}/selection", evaluate_log(source, DISCOUNT_EXPONENTS))
    for dataset in () if arguments.select else ("nyc", "tky_log", "gowalla_log"):
        save_result("similar", f"{dataset}/test", evaluate_log(arguments.sources / DATASETS[dataset][0], []))


if __name__ == "__main__":
    main()
