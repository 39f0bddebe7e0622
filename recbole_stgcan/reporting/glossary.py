"""The report's descriptions of protocols, metrics and score terms."""

from recbole_stgcan.config.split_options import DEFAULT_SPLIT_OPTIONS

_PROTOCOL_DESCRIPTIONS = {
    "future": "The log is split by time. The model is trained on the {train}, and each of the {test} is a query. Its "
    "target, the visited venue, is ranked among the venues that were eligible at that time.",
    "leave_one_out": "Each user's last visit is a query. Its target, the visited venue, is ranked among all venues.",
    "user_ratio": "Each user's history is split in time order, and each of its {test} is a query. Its target, the "
    "visited venue, is ranked among all venues.",
    "trajectory": "The last visit of each held-out trajectory is a query. Its target, the visited venue, is ranked "
    "among all venues.",
    "later": "The visits that followed the run's data are replayed in time order, and each is a query. Its target, the "
    "visited venue, is ranked among the venues that were eligible at that time.",
}
HABIT_DESCRIPTION = (
    "Habit is a baseline without training: it counts the user's own visits, weighted by recency and time of day."
)
# The terms that the explanations of STGCAN (the first six) and STGCANPlus name.
SCORE_TERM_DESCRIPTIONS = {
    "preference": "How well the venue's embedding and category match the user's recent history.",
    "popularity": "The venue's learned bias, which is the same for every user.",
    "neighbours": "The contribution of the venues that other users visited after sharing a venue with this user.",
    "here": "The effect of the venue's distance from the last visit.",
    "nearness": "How close the venue is to the venues in the history. Only differences between venues matter.",
    "returns": "The effect of the user's earlier visits to this venue.",
    "recency": "How often and how recently the user visited this venue.",
    "clock": "Whether the user visited this venue at a similar time of day or week.",
    "sequence": "Whether this venue followed the user's latest venues before.",
    "rhythm": "Whether the time since the user's last visit to this venue matches their earlier intervals.",
    "crowd": "The effect of other users' visits and transitions.",
    "category": "The effect of the user's visits to venues of this category.",
    "distance": "The effect of the venue's distance from the user's visits.",
    "taste and context": "The rest of the score, which comes from the embeddings and the context of the query.",
}
_COLUMN_DESCRIPTIONS = {
    "recall": "How often the target is in the top {k}.",
    "hit": "How often the target is in the top {k}. With one target for each query, it equals recall.",
    "ndcg": "Like recall@{k}, but a lower rank counts for less.",
    "precision": "The share of the top {k} that is the target: at most 1 in {k}.",
    "map": "The mean of 1 / rank, counting 0 outside the top {k}.",
    "mrr@": "The mean of 1 / rank, counting 0 outside the top {k}.",
    "mrr": "The mean of 1 / rank: 1 if the target is always first, 0.5 if it is always second.",
    "coverage": "The share of all venues that are in the top {k} of any query.",
    "distance km": "The mean distance from the top venue to the target.",
    "median distance km": "The median distance from the top venue to the target.",
    "category accuracy": "How often the top venue has the target's category.",
    "runs": "Seeds times folds. ± is the standard deviation over the runs.",
    "Δmrr": "The difference in MRR, with a 95% confidence interval from resampling users.",
    "p": "The probability of a difference at least this large if the true difference were zero.",
    "p (Holm)": "The p-value after Holm's correction for the number of rows.",
    "gain": "The relative improvement of that model's recall over this row's.",
    "returns mrr": "MRR over repeat visits, whose target the user had visited before.",
    "first visits mrr": "MRR over first visits, whose target the user had not visited before.",
    "new-only recall": "Recall over first visits, with the user's visited venues excluded from the ranking.",
    "target time": "Whether the model uses the time of the visit to predict.",
    "train s": "The training time of one run, in seconds.",
}


def describe_protocol(result: dict) -> str:
    """Describe the queries of the content of a `result.json`, with its split ratios or dates."""
    options = {**DEFAULT_SPLIT_OPTIONS, **result.get("split_options", {})}
    if dates := options["split_dates"]:
        periods = {"train": f"visits before {dates[0]}", "test": f"visits from {dates[1]} on"}
    else:
        train_ratio, _, test_ratio = options["split_ratios"]
        periods = {"train": f"first {100 * train_ratio:g}% of visits", "test": f"last {100 * test_ratio:g}% of visits"}
    return _PROTOCOL_DESCRIPTIONS["later" if result.get("later") else result["protocol"]].format_map(periods)


def describe_column(header: str) -> str | None:
    """Return the description of the result table's column `header`, or None if it has none."""
    name, separator, k = header.partition("@")
    key = "Δmrr" if name.startswith("Δmrr") else "gain" if " gain % " in name else name
    return _COLUMN_DESCRIPTIONS.get(key + separator, _COLUMN_DESCRIPTIONS.get(key, "")).format(k=k) or None
