"""The `similar` job."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_stgcan.config.settings import pop_device_settings
from recbole_stgcan.dataset_prep.inputs import Records
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.serving.request import SimilarVenuesRequest

if TYPE_CHECKING:
    import pandas as pd


def similar(
    run: str | Path | None = None,
    *,
    venue: str | int,
    source: Records | None = None,
    places: Records | None = None,
    model: str | type | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Load a run or a log, and return the result of one `Recommender.find_similar_venues` call.

    Args:
        run: The directory of a finished run of any model.
        venue: The venue's id.
        source: A visit log, instead of a run.
        places: A venue table.
        model: The class of a run's custom model.
        **options: The options of `Recommender.find_similar_venues`, reader options and device settings.

    Returns:
        A row for each similar venue, best first.

    Raises:
        UserError: If an option or an input file is invalid, or `venue` is unknown or not eligible for everyone.
    """
    options["venue"] = venue
    request = SimilarVenuesRequest.pop_from(options)
    device_settings = pop_device_settings(options)
    other_options = [*SimilarVenuesRequest.model_fields, "places", "format"]
    read_options = PrepareOptions.parse_strict("similar", options, other_options).get_explicit_values()

    # Imported after validation, so that an invalid option fails without loading Numba.
    from recbole_stgcan.serving.recommender import Recommender

    recommender = Recommender(run, source=source, places=places, model=model, **device_settings, **read_options)
    return recommender.find_similar_venues(**dict(request))
