"""The settings that parameterize a protocol's split: their types, their defaults, and the protocols that use them."""

import math
from collections.abc import Mapping
from datetime import date, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from recbole_stgcan.config.values import COMMA_SEPARATED
from recbole_stgcan.errors import UserError

type SplitOptions = Mapping[str, Any]  # Validated values by setting name. A setting that is not set is absent.

MIN_SPLIT_RATIO = 0.0001
DEFAULT_SPLIT_OPTIONS: SplitOptions = {
    "split_ratios": [0.8, 0.1, 0.1],
    "split_dates": None,
    "trajectory_gap_hours": 24,
    "min_trajectory_length": 3,
}
PROTOCOLS_BY_SPLIT_OPTION = {
    "split_ratios": ("future", "user_ratio", "trajectory"),
    "split_dates": ("future",),
    "trajectory_gap_hours": ("trajectory",),
    "min_trajectory_length": ("trajectory",),
}


def _validate_ratios(ratios: list[float]) -> list[float]:
    """Require three positive fractions that sum to 1. Early stopping needs a validation split, so 0 is invalid."""
    if len(ratios) != 3 or not math.isclose(sum(ratios), 1, abs_tol=1e-6) or min(ratios) < MIN_SPLIT_RATIO:
        raise ValueError(
            f"expected the fractions TRAIN,VALID,TEST, each at least {MIN_SPLIT_RATIO} and summing to 1, "
            "such as 0.7,0.1,0.2"
        )
    return ratios


def _normalize_date(value: Any) -> str:
    """Return one ISO 8601 spelling of a date or time, which YAML may already have parsed."""
    try:
        time = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str(value).strip())
    except ValueError:
        raise ValueError("expected an ISO 8601 date or time, such as 2012-10-01 or 2012-10-01T18:00Z") from None
    return time.isoformat().removesuffix("T00:00:00")


def _validate_dates(dates: list[str]) -> list[str]:
    """Require two ascending times. A local time cannot be ordered against one with a UTC offset."""
    times = list(map(datetime.fromisoformat, dates))
    if len(times) != 2 or (times[0].tzinfo is None) != (times[1].tzinfo is None) or times[0] >= times[1]:
        raise ValueError("expected VALID_START,TEST_START in ascending order, with a UTC offset on both or on neither")
    return dates


SplitRatios = Annotated[list[float], COMMA_SEPARATED, AfterValidator(_validate_ratios)]
SplitDates = Annotated[
    list[Annotated[str, BeforeValidator(_normalize_date)]], COMMA_SEPARATED, AfterValidator(_validate_dates)
]


def validate_split_options(protocol: str | None, options: SplitOptions) -> None:
    """Check that each of `options` has an effect under `protocol`, which is None until the dataset is loaded.

    Raises:
        UserError: An option does not apply to `protocol`, or both ratios and dates are set.
    """
    if {"split_ratios", "split_dates"} <= options.keys():
        raise UserError("--split_ratios and --split_dates both define the split. Set only one of them.")
    for name in options:
        if protocol not in (None, *(protocols := PROTOCOLS_BY_SPLIT_OPTION[name])):
            raise UserError(f"--{name} needs --protocol={' or '.join(protocols)}, but the protocol is {protocol!r}.")


def format_split_options(options: SplitOptions) -> str:
    """Return `options` as command-line flags, separated by spaces. Exported query ids depend on this format."""
    return " ".join(
        f"--{name}={','.join(str(item).removesuffix('.0') for item in (value if isinstance(value, list) else [value]))}"
        for name, value in sorted(options.items())
    )


def format_protocol(result: Mapping[str, Any]) -> str:
    """Return the protocol of the content of a `result.json`, followed by its split settings if it has any."""
    return f"{result['protocol']} {format_split_options(result.get('split_options', {}))}".strip()
