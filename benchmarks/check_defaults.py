"""Check that each model's default settings equal those of its best trial in results/search.json.

It trains nothing. On a mismatch it lists the differing settings and exits with status 1.

    python benchmarks/check_defaults.py
"""

import sys
from collections.abc import Iterator

from common import create_parser, load_results
from search import SEARCHED_MODELS, get_best_settings

from recbole_stgcan.config.registry import build_settings

# At the best trial's learning rate, these models fail on an unfiltered log, so their default is half of it.
HALVED_LEARNING_RATE_MODELS = ("GETNext", "TiSASRec")


def find_mismatches(model: str) -> Iterator[str]:
    """Yield a message for each default of `model` that differs from its best trial, or if it has no trials."""
    if not (trials := load_results("search").get(model)):
        yield f"{model}: results/search.json has no trials. Run benchmarks/search.py --models {model}."
        return
    expected_settings = get_best_settings(trials)
    if model in HALVED_LEARNING_RATE_MODELS:
        expected_settings["learning_rate"] /= 2
    defaults = build_settings(model, {}).model_dump()
    for name, expected in expected_settings.items():
        if defaults.get(name) != expected:
            yield f"{model}: the default {name} is {defaults.get(name)!r}, expected {expected!r}."


if __name__ == "__main__":
    create_parser(__doc__, has_data_options=False).parse_args()
    if mismatches := [message for model in SEARCHED_MODELS for message in find_mismatches(model)]:
        sys.exit("\n".join(mismatches))
    print(f"The defaults of {len(SEARCHED_MODELS)} models match results/search.json.")
