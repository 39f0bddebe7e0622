"""The settings common to all models. The classes define types and ranges; the defaults are in `properties/`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from recbole_stgcan.config.split_options import (
    DEFAULT_SPLIT_OPTIONS,
    SplitDates,
    SplitOptions,
    SplitRatios,
    validate_split_options,
)
from recbole_stgcan.config.values import (
    CASE_INSENSITIVE,
    COMMA_SEPARATED,
    Count,
    Fraction,
    NameList,
    NonNegativeFloat,
    PositiveFloat,
    parse_option_text,
    translate_validation_errors,
    validate_option,
)
from recbole_stgcan.errors import UserError

Metric = Annotated[Literal["recall", "ndcg", "mrr", "hit", "precision", "map"], CASE_INSENSITIVE]
# The device and runtime settings affect neither a run's weights nor its metrics.
DEVICE_KEYS = ("threads", "use_gpu", "gpu_id")
RUNTIME_KEYS = {"data_path", "show_progress", "eval_batch_size", *DEVICE_KEYS}
# These settings define the evaluation, so runs that differ in them are not comparable.
EVALUATION_KEYS = {
    "dataset",
    "data_path",
    "protocol",
    "fold",
    *DEFAULT_SPLIT_OPTIONS,
    "target_time",
    "metrics",
    "topk",
    "min_visitors",
    "private_categories",
    "builtin_privacy_rules",
}


class Settings(BaseModel):
    """Validated, immutable settings. `properties/overall.yaml` documents each field.

    The field names are stored in runs and are part of the cache key, so renaming one invalidates finished runs.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, protected_namespaces=())

    model: str
    dataset: str = ""
    data_path: str
    protocol: Literal["future", "leave_one_out", "user_ratio", "trajectory"] | None  # None until data is loaded
    fold: Annotated[int, Field(ge=0, le=10**6)]
    split_ratios: SplitRatios | None
    split_dates: SplitDates | None
    trajectory_gap_hours: Annotated[float, Field(gt=0, le=24 * 366)] | None
    min_trajectory_length: Count | None
    target_time: bool
    MAX_ITEM_LIST_LENGTH: Count
    min_visitors: Count
    private_categories: NameList
    builtin_privacy_rules: bool | None  # None in a run that predates the rules, where they apply to serving only

    seed: Annotated[int, Field(ge=0, lt=2**32)]
    epochs: Count
    stopping_step: NonNegativeInt
    eval_step: Count
    refit: bool
    train_batch_size: Count
    max_steps_per_epoch: Count | None
    learner: Annotated[Literal["adamw", "adam", "sgd", "adagrad", "rmsprop"], CASE_INSENSITIVE]
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat
    max_decay_per_epoch: PositiveFloat | None
    weight_averaging: NonNegativeFloat
    clip_grad_norm: dict[Literal["max_norm", "norm_type"], PositiveFloat] | None
    user_dropout: Fraction
    venue_dropout: Fraction

    metrics: Annotated[list[Metric], COMMA_SEPARATED, Field(min_length=1)]
    topk: Annotated[list[Annotated[int, Field(gt=0, le=1000)]], COMMA_SEPARATED, Field(min_length=1)]
    valid_metric: Annotated[str, CASE_INSENSITIVE]
    max_valid_queries: Count
    eval_batch_size: Count
    metric_decimal_place: Annotated[int, Field(gt=0, le=17)]

    threads: Annotated[int, Field(gt=0, le=1024)] | None
    use_gpu: bool
    gpu_id: NonNegativeInt
    reproducibility: bool
    show_progress: bool

    @classmethod
    def validate_values(cls, **values: Any) -> Self:
        """Create settings from the field `values`.

        Raises:
            UserError: A field is missing, unknown or invalid.
        """
        with translate_validation_errors():
            return cls(**values)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes`, whose values may be command-line strings.

        Raises:
            UserError: A field is unknown or invalid.
        """
        return self.validate_values(
            **vars(self) | {key: parse_option_text(key, value) for key, value in changes.items()}
        )

    @property
    def split_options(self) -> SplitOptions:
        """The split settings that are set, by name."""
        return self.model_dump(include=set(DEFAULT_SPLIT_OPTIONS), exclude_none=True)

    @property
    def custom_split_options(self) -> SplitOptions:
        """The split settings that differ from their defaults. With the protocol, they identify the split."""
        return {name: value for name, value in self.split_options.items() if value != DEFAULT_SPLIT_OPTIONS[name]}

    def override_eligibility(
        self, min_visitors: int | None = None, private_categories: object = None, builtin_privacy_rules: object = None
    ) -> Self:
        """Return these settings with another eligibility policy. An argument of None keeps the current value.

        Args:
            min_visitors: The number of other users who must have visited a venue.
            private_categories: Categories to add to the current private categories.
            builtin_privacy_rules: Whether the built-in private categories and home detection apply.

        Raises:
            UserError: A value is invalid.
        """
        changes = {"min_visitors": min_visitors, "builtin_privacy_rules": builtin_privacy_rules}
        if private_categories is not None:
            added_categories = validate_option("private_categories", private_categories, NameList)
            changes["private_categories"] = list(dict.fromkeys([*self.private_categories, *added_categories]))
        changes = {key: value for key, value in changes.items() if value is not None}
        return self.replace(**changes) if changes else self

    def override_devices(self, overrides: dict[str, Any]) -> Self:
        """Return a copy with the default GPU settings, since a saved run's GPU may not exist, and with `overrides`.

        `threads` is kept, because it affects floating-point summation order.
        """
        return self.replace(**{"use_gpu": True, "gpu_id": 0} | overrides)

    def compute_cache_key(self) -> str:
        """Return the JSON of the settings that affect a run's weights and metrics."""
        # Split settings at their defaults are omitted, so that they do not invalidate runs that predate them.
        return self.model_dump_json(exclude=RUNTIME_KEYS | (DEFAULT_SPLIT_OPTIONS.keys() - self.custom_split_options))

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        """Validate the constraints that involve several fields."""
        metric_names = ["mrr", *(f"{metric}@{k}" for metric in self.metrics for k in self.topk)]
        if self.valid_metric not in metric_names:
            raise UserError(
                f"--valid_metric must be one of {', '.join(metric_names)}, got {self.valid_metric!r}. "
                "To use another metric, add it to --metrics and --topk."
            )
        if self.fold and self.protocol not in (None, "leave_one_out"):
            raise UserError(f"--fold={self.fold} is valid with --protocol=leave_one_out only, got {self.protocol!r}.")
        validate_split_options("leave_one_out" if self.fold else self.protocol, self.split_options)
        if self.clip_grad_norm and "max_norm" not in self.clip_grad_norm:
            raise UserError(f"--clip_grad_norm needs max_norm, as in {{max_norm: 5}}; got {self.clip_grad_norm}.")
        return self


def pop_device_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `DEVICE_KEYS` from `options` and return them with their values."""
    return {key: options.pop(key) for key in DEVICE_KEYS if key in options}
