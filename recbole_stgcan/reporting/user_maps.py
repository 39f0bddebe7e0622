"""The report's section on individual users, which appears only for named users and for simulated datasets."""

from math import ceil
from string import ascii_uppercase
from typing import Any

import numpy as np
import pandas as pd

from recbole_stgcan.config.registry import get_model_label, resolve_model_name
from recbole_stgcan.countnet.explanations import TextExplainer
from recbole_stgcan.errors import UserError
from recbole_stgcan.ranking.pipeline import Pipeline
from recbole_stgcan.reporting.comparison_directory import Comparison
from recbole_stgcan.reporting.glossary import SCORE_TERM_DESCRIPTIONS
from recbole_stgcan.reporting.maps import compute_map_layouts
from recbole_stgcan.reporting.page import Section
from recbole_stgcan.serving.id_parsing import parse_ids
from recbole_stgcan.serving.query_builder import build_next_visit_queries
from recbole_stgcan.serving.recommender import Recommender

MAX_USER_COUNT = 50
SAMPLE_USER_COUNT = 3
TRAJECTORY_LENGTH = 12
MAX_FREQUENT_VENUE_COUNT = 5
MAX_TERM_COUNT = 2


def build_user_section(comparison: Comparison, user: Any, model: str | type | None) -> Section | None:
    """Build a map and a table of recommendations for each user.

    A user's map and table show only venues that are eligible for that user, under the recommender's policy.

    Args:
        comparison: The runs on one dataset. The first run of the best label makes the recommendations.
        user: The ids of the users to show, or None to show a sample if the dataset is simulated.
        model: If given, only the runs of this model are considered.

    Returns:
        The section, or None if there is no user to show.

    Raises:
        UserError: No run matches `model`, a user is unknown, or the number of users is outside 1 to `MAX_USER_COUNT`.
    """
    runs = (
        run for run in comparison.first_runs.values() if not model or run.result["model"] == resolve_model_name(model)
    )
    run = next(runs, None)
    if user is None and not (run and run.manifest["manifest"].get("simulated") is True):
        return None
    if not run:
        raise UserError(
            f"No run here can make recommendations for --user (--model={model}). "
            "--run must hold a trained run, and --model, if given, must be the model of one of its runs."
        )
    user_ids = None if user is None else parse_ids("user", user, run.vocabulary.users)
    if user_ids is not None and not 1 <= len(user_ids) <= MAX_USER_COUNT:
        raise UserError(
            f"--user must name 1 to {MAX_USER_COUNT} users, got {len(user_ids)}. "
            "For more, use recommend --format=geojson."
        )
    try:
        recommender = Recommender(run.folder, model=None if comparison.kind else model)
        user_maps = [_build_user_map(recommender, user_id) for user_id in user_ids or _sample_users(recommender)]
    except UserError:
        if user_ids:
            raise
        return None  # The sample is optional, and a user-defined model cannot be loaded unless it is named.
    term_names = {name for user_map in user_maps for name in user_map["term_names"]}
    return Section(
        "Recommendations",
        [
            f"{get_model_label(recommender.settings.model)}'s top ten after each user's last visit, "
            "explained to that user.",
            "This section shows where the named users have been. Treat it as personal data."
            if user_ids
            else "These users are simulated.",
        ],
        definitions={name: text for name, text in SCORE_TERM_DESCRIPTIONS.items() if name in term_names},
        user_maps=user_maps,
    )


def format_probability(probability: float) -> str:
    """Format a probability as a whole percentage, and as `<1%` if it would round to 0%."""
    return "<1%" if probability <= 0.005 else f"{probability:.0%}"


def _sample_users(recommender: Recommender) -> list[str]:
    """Return up to `SAMPLE_USER_COUNT` evenly spaced ids of users that the model supports."""
    user_ids = recommender.recommend(recommender.store.list_users()[:100], k=1)["user"].tolist()
    return user_ids[:: ceil(len(user_ids) / SAMPLE_USER_COUNT)]


def _build_user_map(recommender: Recommender, user_id: str) -> dict[str, Any]:
    """Return the template variables of one user."""
    recommendations = recommender.recommend(
        [user_id], explain=not recommender.scorer.has_probabilities and recommender.scorer.supports_explanations
    )
    pipeline = Pipeline(
        recommender.scorer, recommender.index_manager.get_eligibility(recommender.runner.get_policy(), [user_id])
    )
    snapshot = pipeline.eligibility.snapshot
    venue_table = snapshot.venue_table
    query = build_next_visit_queries(
        snapshot, snapshot.log.users.get_indices([user_id]), recommender.runner.default_gap_s
    )
    is_eligible = pipeline.eligibility.compute_mask(
        np.arange(len(venue_table)), query.last_row, pipeline.get_catalog_times(query)
    )
    history = snapshot.checkins.venue[snapshot.checkins.get_history_slice(query.last_row[0])]
    # A visited venue can be ineligible too, for example because it has closed.
    visit_counts = pd.Series(history[is_eligible[history]]).value_counts()
    venues_by_role = {
        "recommended": venue_table.ids.get_indices(recommendations["venue"].tolist()).tolist(),
        "last-visit": [history[-1]] if is_eligible[history[-1]] else [],
        "frequent": visit_counts.index[visit_counts > 1][:MAX_FREQUENT_VENUE_COUNT].tolist(),
    }
    venues = np.array(list(dict.fromkeys(venue for group in venues_by_role.values() for venue in group)), int)
    # The recommended venues are the first markers, so the two tables align on their index.
    top_terms = {
        index: list(explanation["terms"].items())[:MAX_TERM_COUNT]
        for index, explanation in enumerate(recommendations.get("explanation", []))
    }
    explainer = TextExplainer(pipeline.build_sequences(query))
    markers = pd.DataFrame(venue_table.describe_venues(venues)).assign(
        label=[*map(str, recommendations["rank"]), *ascii_uppercase[: len(venues) - len(recommendations)]],
        roles=[" ".join(role for role, group in venues_by_role.items() if venue in group) for venue in venues],
        explanation=["; ".join(explainer.explain_venue(venue)) for venue in venues],
        terms=[
            ", ".join(f"{name} {value:+.1f}" for name, value in top_terms.get(index, []))
            for index in range(len(venues))
        ],
        probability=pd.Series(map(format_probability, recommendations.get("probability", [])), dtype=object),
        distance_km=venue_table.compute_distance_km(history[-1], venues),
    )
    markers["name"] = markers.get("name", markers["venue"]).fillna(markers["venue"])
    coordinates = np.stack([venue_table.latitude, venue_table.longitude], 1)
    trail = [venue for venue in history[-TRAJECTORY_LENGTH:] if is_eligible[venue]]
    return {
        "user_id": user_id,
        "time": next(iter(recommendations["time"].dropna()), ""),
        "has_probabilities": "probability" in recommendations,
        "term_names": {name for terms in top_terms.values() for name, _ in terms},
        "layouts": compute_map_layouts(markers.fillna(""), coordinates[trail], coordinates[is_eligible])
        if len(venues)
        else [],
    }
