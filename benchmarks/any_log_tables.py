"""Table builders for the results of `any_log.py`. `write_docs.py` renders them."""

from functools import partial

import pandas as pd
from common import load_result_rows

MODES = ("given", "hidden")
MRR_LABELS = {"rule": "MRR, rule", "0.5.0": "MRR, 0.5.0", "pretrained": "MRR, pretrained"}
LOG_LABELS = {
    "foursquare_nyc": "NYC",
    "foursquare_tky_subset": "Tokyo subset",
    "gowalla_nyc": "Gowalla New York",
    "getnext_nyc": "NYC, GETNext's rows",
    "flickr_toronto": "Flickr Toronto",
    "veronacard_verona2020": "VeronaCard",
}


def get_log_label(log_name: str) -> str:
    """Return the display name of a log, given its file name without suffixes."""
    return LOG_LABELS.get(log_name) or log_name.replace("_", " ").title()


def build_any_log_table(*, is_training_data: bool) -> pd.DataFrame:
    """Return the test MRR on the training logs or on the others. A cell has the time given, and then hidden."""
    return pd.DataFrame(
        {
            "log": get_log_label(log_name),
            "with": resolution,
            "queries": f"{result['given']['queries']:,}",
            "best rule": " / ".join(dict.fromkeys(result[mode]["rule"] for mode in MODES)),
        }
        | {
            label: " / ".join(f"{result[mode]['mrr'][name]:.3f}" for mode in MODES)
            for name, label in MRR_LABELS.items()
        }
        for log_name, resolution, result in load_result_rows("any_log")
        if ("pretrained" in result["in_training_data_of"]) == is_training_data
    )


def build_candidate_recall_table() -> pd.DataFrame:
    """Return the shares of first visits that are eligible and that are candidates, with the time given."""
    return pd.DataFrame(
        {
            "log": get_log_label(log_name),
            "first visits at an eligible venue": f"{result['given']['eligible_share']:.0%}",
            "first visits among the candidates": f"{result['given']['candidate_recall']:.0%}",
        }
        for log_name, resolution, result in load_result_rows("any_log")
        if resolution == "times" and "pretrained" not in result["in_training_data_of"]
    )


ANY_LOG_BLOCKS = {
    "any_log": partial(build_any_log_table, is_training_data=False),
    "any_log_training": partial(build_any_log_table, is_training_data=True),
    "candidate_recall": build_candidate_recall_table,
}
