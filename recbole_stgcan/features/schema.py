"""The names of the feature columns in order, and the group names that ablations and explanations use."""

from recbole_stgcan.features.covisit_features import CO_VISITOR, INCOMING, OUTGOING, SUM_COLUMN_COUNT
from recbole_stgcan.features.history_features import PERIODICITY, RECENCY, TIME_OF_DAY, TRANSITION
from recbole_stgcan.features.mobility_features import CONTEXT, DEPARTURE, GLOBAL_TREND, USER_MOBILITY
from recbole_stgcan.features.shared_features import DISTANCE, HISTORY, LAST_VISIT, RECENT_POPULARITY, USER_CATEGORY
from recbole_stgcan.features.venue_features import CATEGORY, COLLABORATIVE, GEOGRAPHIC, POPULARITY, TRANSITION_COUNT


def _list_names(*column_groups: tuple) -> list[str]:
    return [name for columns in column_groups for name in columns._fields]  # type: ignore[attr-defined]


# The features of STGCANPlus. The group names are public: they are the values of `--without`.
FEATURE_GROUPS = {
    name: group
    for group, columns in (
        ("recency", RECENCY),
        ("clock", TIME_OF_DAY),
        ("sequence", TRANSITION),
        ("rhythm", PERIODICITY),
        ("crowd", OUTGOING),
        ("crowd", INCOMING),
        ("crowd", CO_VISITOR),
        ("category", USER_CATEGORY),
        ("recency", LAST_VISIT),
        ("distance", DISTANCE),
        ("crowd", RECENT_POPULARITY),
    )
    for name in columns._fields
}
STGCAN_PLUS_FEATURES = list(FEATURE_GROUPS)
STGCAN_PLUS_QUERY_FEATURES = STGCAN_PLUS_FEATURES[:SUM_COLUMN_COUNT] + _list_names(HISTORY)

# The features of CountNet.
COUNTNET_FEATURES = STGCAN_PLUS_FEATURES + _list_names(
    POPULARITY, TRANSITION_COUNT, COLLABORATIVE, CATEGORY, GEOGRAPHIC
)
COUNTNET_QUERY_FEATURES = STGCAN_PLUS_QUERY_FEATURES + _list_names(USER_MOBILITY, DEPARTURE, CONTEXT, GLOBAL_TREND)
