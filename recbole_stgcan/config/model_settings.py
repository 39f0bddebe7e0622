"""The settings schemas of the built-in models.

They are separate from the models, so that settings are validated without importing torch. The default values are in
properties/model/NAME.yaml.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.config.values import COMMA_SEPARATED, Count, Fraction, NonNegativeFloat, PositiveFloat, WithinDays
from recbole_stgcan.errors import UserError

# The limit on neighbours ** depth. A training batch holds that many embeddings for each step.
MAX_RECEPTIVE_FIELD = 1000

# STGCAN's optional terms. The setting NAME_term enables each one.
STGCAN_TERMS = ("gap", "here", "clock", "before", "again", "pace", "returns", "category")

Size = Annotated[int, Field(gt=0, le=8192)]
LayerCount = Annotated[int, Field(gt=0, le=64)]
MixingWeight = Annotated[float, Field(gt=0, lt=1)]


class EmbeddingSettings(Settings):
    """The settings of a model that has embeddings and trains with sampled negatives."""

    embedding_size: Size
    negatives: Count


class ConfigurableLossSettings(EmbeddingSettings):
    """The settings of a model that supports the sampled softmax ("CE") and the sigmoid loss ("BCE")."""

    loss_type: Literal["CE", "BCE"]


class EncoderSettings(ConfigurableLossSettings):
    """The settings of the history encoder that STGCAN and STGCANPlus share."""

    dropout_prob: Fraction
    use_tkg: bool
    use_st: bool
    depth: LayerCount
    neighbours: PositiveInt
    neighbour_decay_per_day: NonNegativeFloat
    aggregator: Literal["sum", "concat", "neighbor"]

    @model_validator(mode="after")
    def _validate_receptive_field(self) -> Self:
        if self.neighbours**self.depth > MAX_RECEPTIVE_FIELD:
            raise UserError(
                f"--neighbours to the power of --depth must be at most {MAX_RECEPTIVE_FIELD}, "
                f"got neighbours={self.neighbours} and depth={self.depth}."
            )
        return self


class STGCANSettings(EncoderSettings):
    """The settings of STGCAN."""

    neighbour_time: Literal["checkin", "query"]
    neighbour_venue: Literal["latest", "next"]
    preference_scale: NonNegativeFloat
    gap_term: bool
    here_term: bool
    clock_term: bool
    before_term: bool
    again_term: bool
    pace_term: bool
    returns_term: bool
    category_term: bool

    def has_term(self, name: str) -> bool:
        """Return whether the term `name` is enabled. `use_st=False` disables the terms that depend on intervals."""
        return getattr(self, f"{name}_term") and (self.use_st or name in ("returns", "category"))


class STGCANPlusSettings(EncoderSettings):
    """The settings of STGCANPlus."""

    hidden_size: Size
    counted_history: Count
    own_places: Size
    new_places: Size
    without: Annotated[
        list[Literal["recency", "clock", "sequence", "rhythm", "crowd", "category", "distance", "attention"]],
        COMMA_SEPARATED,
    ]


class CountNetSettings(Settings):
    """The settings of CountNet."""

    epochs: NonNegativeInt
    counted_history: Count
    share_without_time: Fraction
    # None is not serialized, so that the cache keys of finished runs stay valid.
    within_days: WithinDays | None = Field(exclude_if=lambda value: value is None)


class PRMESettings(EmbeddingSettings):
    """The settings of PRME and PRMEG."""

    loss_type: Literal["CE", "BPR"]
    softmax_draws: Count
    alpha: MixingWeight
    threshold_hours: NonNegativeFloat


class RecurrentSettings(ConfigurableLossSettings):
    """The settings of a model that has a recurrent layer."""

    hidden_size: Size
    dropout_prob: Fraction


class DeepMoveSettings(RecurrentSettings):
    """The settings of DeepMove."""

    slot_size: Size


class TiSASRecSettings(ConfigurableLossSettings):
    """The settings of TiSASRec."""

    n_layers: LayerCount
    dropout_prob: Fraction
    max_interval: Count
    min_time_unit_hours: PositiveFloat


class GeoSANSettings(ConfigurableLossSettings):
    """The settings of GeoSAN."""

    softmax_draws: Count
    geography_size: Size
    n_layers: LayerCount
    dropout_prob: Fraction
    use_decoder: bool
    nearest_venues: Size
    uniform_share: Annotated[float, Field(ge=0, le=1)]
    temperature: PositiveFloat


class STANSettings(ConfigurableLossSettings):
    """The settings of STAN."""

    dropout_prob: Fraction


class CyGNetSettings(ConfigurableLossSettings):
    """The settings of CyGNet."""

    alpha: MixingWeight


class FlashbackSettings(ConfigurableLossSettings):
    """The settings of Flashback."""

    decay_per_day: NonNegativeFloat
    decay_per_km: NonNegativeFloat


class GETNextSettings(ConfigurableLossSettings):
    """The settings of GETNext."""

    context_size: Size
    inner_size: Size
    n_layers: LayerCount
    dropout_prob: Fraction


class STHGCNSettings(ConfigurableLossSettings):
    """The settings of STHGCN."""

    dropout_prob: Fraction
    own_trajectories: Annotated[int, Field(gt=0, le=100)]
    other_trajectories: Annotated[int, Field(ge=0, le=16)]


class ROTANSettings(ConfigurableLossSettings):
    """The settings of ROTAN."""

    geography_size: Size
    inner_size: Size
    n_layers: LayerCount
    dropout_prob: Fraction


class HabitSettings(Settings):
    """The settings of the Habit baseline."""

    use_clock: bool | None
