"""The `recommend` job."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_stgcan.config.settings import pop_device_settings
from recbole_stgcan.dataset_prep.inputs import Records
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.serving.request import RecommendationRequest

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)


def recommend(run: str | Path | None = None, *, source: Records | None = None, **options: Any) -> pd.DataFrame:
    """Load a run or a log, and return the result of one `Recommender.recommend` call.

    Args:
        run: The directory of a finished run.
        source: A visit log for the pretrained CountNet, instead of a run.
        **options: The arguments of `Recommender.recommend`, and `places`, `model` and `allow_policy_overrides`.

    Returns:
        A row for each user and rank.

    Raises:
        UserError: If an option or an input file is invalid, or no user can be served.
    """
    tables = list(stream_recommendations(run, source=source, **options))

    from recbole_stgcan.serving.result_tables import concatenate_results

    return concatenate_results(tables)


def stream_recommendations(
    run: str | Path | None = None,
    *,
    source: Records | None = None,
    places: Records | None = None,
    history: Records | None = None,
    model: str | type | None = None,
    allow_policy_overrides: bool = False,
    **options: Any,
) -> Iterator[pd.DataFrame]:
    """Yield the result of `recommend`, in chunks of several thousand users.

    Args:
        run: The directory of a finished run.
        source: A visit log for the pretrained CountNet, instead of a run.
        places: A venue table.
        history: Visits that count for this request only, of known or new users.
        model: The class of a run's custom model; or with `source`, a model that needs no training.
        allow_policy_overrides: Whether --candidates ranks ineligible venues, such as other users' homes.
        **options: The request's options, reader options and device settings.

    Raises:
        UserError: If an option or an input file is invalid, or no user can be served.
    """
    request = RecommendationRequest.pop_from(options)
    device_settings = pop_device_settings(options)
    other_options = [*RecommendationRequest.model_fields, "history", "places", "format"]
    read_options = PrepareOptions.parse_strict("recommend", options, other_options).get_explicit_values()

    # Imported after validation, so that an invalid option fails without loading Numba.
    from recbole_stgcan.serving.recommender import Recommender

    has_tables = source is not None or places is not None
    recommender = Recommender(
        run,
        source=source,
        places=places,
        model=model,
        allow_policy_overrides=allow_policy_overrides,
        **device_settings,
        **(read_options if has_tables else {}),
    )
    if has_tables and (source is not None or history is None):  # a history inherits the log's column mapping
        read_options.pop("column", None)
    for table in recommender.stream(history=history, **dict(request), **read_options):
        table.attrs["dropped_rows"] = recommender.dropped_rows
        yield table
    if (
        not request.time
        and recommender.runner.default_gap_s
        and recommender.run
        and recommender.run.result["uses_target_time"]
    ):
        minutes = round(recommender.runner.default_gap_s / 60)
        logger.info(
            "--time is not set, so each query is %d minutes (the median gap) after the user's last check-in.", minutes
        )
