"""The eligibility policy: when a venue may be recommended to a user who has not visited it."""

import re
import unicodedata
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple, Self

import numpy as np

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.units import ALWAYS_S, NEVER_S
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.files import get_properties_directory, read_yaml
from recbole_stgcan.index.home_detection import VenueVisits, find_home_intervals


class CategoryKind(IntEnum):
    """What a category name shows about the privacy of its venues."""

    PUBLIC = 0
    UNKNOWN = 1
    PRIVATE = 2


class EligibilityPolicy(NamedTuple):
    """The settings that decide which venues are eligible for users who have not visited them."""

    min_visitors: int
    private_categories: frozenset[str] = frozenset()
    builtin_privacy_rules: bool = True

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Return the policy of `settings`."""
        return cls(settings.min_visitors, frozenset(settings.private_categories), bool(settings.builtin_privacy_rules))

    def compute_times(
        self, venue_table: VenueTable, venues: np.ndarray, visits: VenueVisits
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute when each venue is eligible for a user who has not visited it.

        Args:
            venue_table: The venue table.
            venues: [N] sorted, distinct venue indices.
            visits: The source of the venues' visits.

        Returns:
            `eligible_since_s` [N], and `suppression_interval_s` [N, 2], during which it is classified as a home.
        """
        groups, group_indices = venue_table.group_by_categories(venues)
        kinds = np.array([self._classify_categories(names) for names in groups], int)[group_indices]
        is_public = venue_table.public[venues]
        is_private = ~is_public & (venue_table.private[venues] | (kinds == CategoryKind.PRIVATE) | (venues == 0))
        is_always = is_public | (venue_table.catalogued[venues] & (self.min_visitors == 1))
        since_s = np.where(is_always, ALWAYS_S, visits.find_threshold_times(venues, self.min_visitors))
        since_s[is_private] = NEVER_S
        suppression_interval_s = np.full((len(venues), 2), NEVER_S)
        if (may_be_home := ~is_public & (kinds == CategoryKind.UNKNOWN) & (since_s < NEVER_S)).any():
            suppression_interval_s[may_be_home] = find_home_intervals(venues[may_be_home], visits)
        return since_s, suppression_interval_s

    def _classify_categories(self, names: tuple[str, ...]) -> CategoryKind:
        """Classify a venue: private if any name is, and public if one is and none has a residential word."""
        if not set(map(normalize_category, self.private_categories)).isdisjoint(map(normalize_category, names)):
            return CategoryKind.PRIVATE
        if not self.builtin_privacy_rules:
            return CategoryKind.PUBLIC
        is_private = CategoryKind.PRIVATE in map(classify_category, names)
        return CategoryKind.PRIVATE if is_private else classify_category(", ".join(names))


@lru_cache(maxsize=1 << 14)
def classify_category(name: str) -> CategoryKind:
    """Classify a category name by the built-in lists of `properties/privacy.yaml`."""
    lists = _load_builtin_lists()
    name = normalize_category(name)
    if name.partition("(")[0].strip() in lists["private_categories"] or "home (private)" in name:
        return CategoryKind.PRIVATE
    words = {form for word in re.findall(r"\w+", name) for form in (word, word.removesuffix("s"))}
    is_public = words & lists["public_words"] and not words & lists["residential_words"]
    return CategoryKind.PUBLIC if is_public else CategoryKind.UNKNOWN


@lru_cache(maxsize=1 << 14)
def normalize_category(name: str) -> str:
    """Return a category name without letter case, accents, full-width forms or repeated separators."""
    unaccented = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name.casefold()))
    return " ".join(unaccented.replace("_", " ").split())


@cache
def _load_builtin_lists() -> dict[str, frozenset[str]]:
    lists = read_yaml(get_properties_directory() / "privacy.yaml")
    return {key: frozenset(map(normalize_category, names)) for key, names in lists.items()}
