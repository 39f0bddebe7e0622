"""The limit on the number of results in one category."""

from collections import Counter
from collections.abc import Iterable

from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.dataset_prep.atomic import NO_CATEGORY


class CategoryCap:
    """Selects venues from one ordering, best first, and skips each venue that has a full category.

    A selected venue counts toward all of its categories. A venue without a category is never skipped.

    Args:
        venue_table: The source of the venues' categories.
        max_per_category: The number of selected venues at which a category is full.
        k: The maximum total number of selected venues.

    Attributes:
        missing_count: The number of venues that remain to be selected.
        full_categories: The case-folded names of the full categories.
    """

    def __init__(self, venue_table: VenueTable, max_per_category: int, k: int) -> None:
        self.missing_count = k
        self.full_categories: set[str] = set()
        self._venue_table = venue_table
        self._max_per_category = max_per_category
        self._counts = Counter[str]()

    def select_venues(self, venues: Iterable[int]) -> list[int]:
        """Continue with the next `venues` of the ordering, and return the indices of the selected ones."""
        selected = []
        for index, venue in enumerate(venues):
            if not self.missing_count:
                break
            names = {name.casefold() for name in self._venue_table.get_category_names(venue)} - {NO_CATEGORY}
            if self.full_categories.isdisjoint(names):
                selected.append(index)
                self.missing_count -= 1
                self._counts.update(names)
                self.full_categories.update(name for name in names if self._counts[name] == self._max_per_category)
        return selected
