"""The venue table: positions, categories, names and status flags."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from recbole_stgcan.data.arrays import pad_array
from recbole_stgcan.data.ids import IdMap
from recbole_stgcan.data.kd_tree import KdTree, partition_points
from recbole_stgcan.dataset_prep.atomic import FLAG_COLUMNS, NO_CATEGORY
from recbole_stgcan.dataset_prep.categories import get_primary_category, parse_category_label

EARTH_RADIUS_KM = 6371.0
UNLIMITED_DISTANCE_KM = 1e9  # a distance limit that excludes no venue
TEXT_COLUMNS = ("name", "category_label", "opening_hours")  # object arrays, with None for a missing value


class Venue(NamedTuple):
    """The attributes of one venue."""

    latitude: float
    longitude: float
    category: str | None = None  # one name, or a JSON list of several: see `parse_category_label`
    name: str | None = None
    public: bool | None = None  # None leaves the decision to the eligibility policy
    closed: bool = False
    opening_hours: str | None = None  # in OpenStreetMap's syntax


@dataclass(eq=False)
class VenueTable:
    """Venue attributes, with one array entry per index of `ids`. Only `set_venue` modifies a table."""

    ids: IdMap
    categories: IdMap
    latitude: np.ndarray
    longitude: np.ndarray
    category: np.ndarray  # the primary category, which the models read: an index of `categories`, or 0
    category_label: np.ndarray  # the label of all categories, or None if it equals the primary category
    opening_hours: np.ndarray  # in OpenStreetMap's syntax, or None if they are unknown
    name: np.ndarray  # None if the venue has no name
    public: np.ndarray
    private: np.ndarray
    closed: np.ndarray
    listed: np.ndarray  # given in a venue file, so that its existence reveals nothing about its visitors
    catalogued: np.ndarray  # known before its first visit, as the papers' protocols assume

    @classmethod
    def from_columns(cls, ids: IdMap, categories: IdMap, catalogued: bool, **columns: np.ndarray) -> Self:
        """Build a table from `columns`. Missing texts are None, missing flags false, and `catalogued` is a default."""
        defaults = {flag: np.zeros(len(ids), bool) for flag in FLAG_COLUMNS}
        defaults |= {name: np.full(len(ids), None) for name in TEXT_COLUMNS}
        defaults["catalogued"] = np.full(len(ids), catalogued)
        return cls(ids, categories, **defaults | columns)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, venue: int) -> Venue:
        return Venue(
            latitude=float(self.latitude[venue]),
            longitude=float(self.longitude[venue]),
            category=self._get_category_label(venue),
            name=self.name[venue],
            public=bool(self.public[venue]) if self.public[venue] or self.private[venue] else None,
            closed=bool(self.closed[venue]),
            opening_hours=self.opening_hours[venue],
        )

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return the arrays by name."""
        names = (*Venue._fields, "category_label", "private", "listed", "catalogued")
        return {name: getattr(self, name) for name in names}

    def reindex_ids(self, ids: IdMap, categories: IdMap) -> VenueTable:
        """Return the table under other id maps. An id that this table lacks gets the values of the padding entry."""
        if ids is self.ids and categories is self.categories:
            return self
        old_index = ids.map_indices_to(self.ids)
        columns = {name: column[old_index] for name, column in self.get_columns().items()}
        columns["category"] = self.categories.map_indices_to(categories)[columns["category"]]
        columns["catalogued"] &= old_index > 0
        return VenueTable(ids, categories, **columns)

    def apply_updates(self, updates: pd.DataFrame) -> VenueTable:
        """Return a copy with `updates` applied: `Venue` fields, indexed by id. A NaN changes nothing."""
        if updates.empty:
            return self
        labels = updates["category"].dropna()
        primary_names = labels.map(get_primary_category)
        table = self.reindex_ids(self.ids.add_ids(updates.index), self.categories.add_ids(primary_names))
        columns = {name: column.copy() for name, column in table.get_columns().items()}
        is_private = updates["public"].eq(False).where(updates["public"].notna())
        for name, column in updates.assign(category=primary_names, private=is_private).items():
            values = column.dropna()
            columns[name][table.ids.get_indices(values.index)] = (
                table.categories.get_indices(values) if name == "category" else values
            )
        columns["category_label"][table.ids.get_indices(labels.index)] = np.where(
            labels == primary_names, np.array(None), labels.to_numpy(object)
        )
        return VenueTable(table.ids, table.categories, **columns)

    def reserve_capacity(self) -> VenueTable:
        """Return a copy with free capacity for venues and categories, which `set_venue` may modify."""
        ids = self.ids.reserve_capacity()
        columns = {
            name: pad_array(column, len(ids), None if name in TEXT_COLUMNS else 0)
            for name, column in self.get_columns().items()
        }
        table = VenueTable(ids, self.categories.reserve_capacity(), **columns)
        table.kd_tree = self.kd_tree.reserve_capacity(len(ids))
        return table

    def set_venue(self, venue: int, attributes: Venue) -> None:
        """Overwrite the attributes of index `venue` in place, and update the derived arrays and the k-d tree."""
        primary_name = attributes.category and get_primary_category(attributes.category)
        derived_values = {
            "category": self.categories.get_or_add(primary_name) if primary_name else 0,
            "category_label": None if attributes.category == primary_name else attributes.category,
            "private": attributes.public in (False,),
        }
        for name, value in (attributes._asdict() | derived_values).items():
            getattr(self, name)[venue] = value
        self.point_km[venue] = convert_to_cartesian(
            self.latitude[venue : venue + 1], self.longitude[venue : venue + 1]
        )[0]
        self.has_names |= bool(attributes.name)
        self.has_opening_hours |= bool(attributes.opening_hours)
        self._has_category_labels |= bool(self.category_label[venue])
        if not attributes.closed:
            self.kd_tree.insert_venue(venue, self.point_km[venue])

    def describe_venues(self, venues: np.ndarray) -> dict[str, np.ndarray]:
        """Return the output columns of `venues`: id, name (if any venue has one), category and coordinates."""
        category = self.category[venues]
        return {
            "venue": self.ids.id_by_index[venues],
            **({"name": self.name[venues]} if self.has_names else {}),
            "category": np.where(category > 0, self.categories.id_by_index[category], np.array(None)),
            "latitude": self.latitude[venues],
            "longitude": self.longitude[venues],
        }

    def has_category(self, venue: int) -> bool:
        """Return whether `venue` has a category other than the placeholder `NO_CATEGORY`."""
        return bool(self.category[venue]) and self.categories.id_by_index[self.category[venue]] != NO_CATEGORY

    def get_category_names(self, venue: int) -> tuple[str, ...]:
        """Return all categories of `venue`, with the primary category first."""
        return parse_category_label(self._get_category_label(venue))

    def list_category_names(self, venues: np.ndarray | slice = slice(None)) -> list[str]:
        """Return the sorted, distinct categories of `venues`, including those that are not primary."""
        return sorted({name for names in self.group_by_categories(venues)[0] for name in names})

    def group_by_categories(self, venues: np.ndarray | slice) -> tuple[list[tuple[str, ...]], np.ndarray]:
        """Return the distinct category lists of `venues`, and each venue's index into them."""
        keys = self.category[venues]
        labels = self.categories.id_by_index
        if self._has_category_labels:
            label_indices, distinct_labels = pd.factorize(self.category_label[venues].ravel())
            keys = np.where(label_indices < 0, keys.ravel(), len(labels) + label_indices).reshape(keys.shape)
            labels = np.concatenate([labels, distinct_labels])
        group_indices, distinct_keys = pd.factorize(keys.ravel())
        groups = [parse_category_label(labels[key]) if key else () for key in distinct_keys.tolist()]
        return groups, group_indices.reshape(keys.shape)

    def match_categories(self, names: Iterable[str], venues: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return whether any category of each of `venues` is one of `names`, ignoring letter case."""
        folded_names = {name.casefold() for name in names}
        groups, group_indices = self.group_by_categories(venues)
        is_match = [not folded_names.isdisjoint(map(str.casefold, group)) for group in groups]
        return np.array(is_match, bool)[group_indices]

    def _get_category_label(self, venue: int) -> str | None:
        primary_name = self.categories.id_by_index[self.category[venue]] if self.category[venue] else None
        return self.category_label[venue] or primary_name

    def compute_chord_km(self, origin: np.ndarray, destination: np.ndarray) -> np.ndarray:
        """Return the straight-line distances between two broadcastable arrays of venues."""
        return np.linalg.norm(self.point_km[origin] - self.point_km[destination], axis=-1)

    def compute_distance_km(self, origin: np.ndarray, destination: np.ndarray) -> np.ndarray:
        """Return the great-circle distances between two broadcastable arrays of venues."""
        return (
            2
            * EARTH_RADIUS_KM
            * np.arcsin(np.minimum(self.compute_chord_km(origin, destination) / (2 * EARTH_RADIUS_KM), 1))
        )

    def find_neighbors(self, ranks: np.ndarray, thread_count: int = 1) -> np.ndarray:
        """Return each venue's neighbors [venues, len(ranks)] at the distance `ranks`. Rank 1 is the venue itself."""
        chunks = np.array_split(self.point_km, len(self) * len(ranks) // 2**22 + 1)
        ranks = np.minimum(ranks, self._scipy_tree.n)
        return np.concatenate(
            [self._scipy_tree.query(chunk, ranks, workers=thread_count)[1].astype(np.int32) + 1 for chunk in chunks]
        )

    def find_within_radius(self, venue: int, radius_km: float) -> np.ndarray:
        """Return the venues within the great-circle distance `radius_km` of `venue`, in no particular order."""
        return (
            np.array(
                self._scipy_tree.query_ball_point(
                    self.point_km[venue], convert_arc_to_chord(radius_km), return_sorted=False
                )
            )
            + 1
        )

    def partition_kd(self, depth: int) -> np.ndarray:
        """Return the venues [2 ** depth, size] of a k-d partition. See `partition_points`."""
        return partition_points(self.point_km, depth)

    @cached_property
    def point_km(self) -> np.ndarray:
        """The Cartesian positions [venues, 3], relative to the Earth's center."""
        return convert_to_cartesian(self.latitude, self.longitude)

    @cached_property
    def has_names(self) -> bool:
        """Whether any venue has a name."""
        return bool(self.name.astype(bool).any())

    @cached_property
    def has_opening_hours(self) -> bool:
        """Whether any venue has opening hours."""
        return bool(self.opening_hours.astype(bool).any())

    @cached_property
    def _has_category_labels(self) -> bool:
        return bool(self.category_label.astype(bool).any())

    @cached_property
    def kd_tree(self) -> KdTree:
        """The tree that candidate retrieval and the distance fallback search."""
        return KdTree.build(self.point_km)

    @cached_property
    def _scipy_tree(self) -> Any:
        """The tree of the models that score all venues. SciPy is imported late, because CountNet does not need it."""
        from scipy.spatial import KDTree

        return KDTree(self.point_km[1:])


def convert_to_cartesian(latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Convert coordinates [N] in degrees to Cartesian positions [N, 3] in km."""
    latitude = np.radians(latitude)
    longitude = np.radians(longitude)
    axes = np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)
    return EARTH_RADIUS_KM * np.stack(axes, axis=1)


def convert_arc_to_chord(arc_km: float) -> float:
    """Convert a great-circle distance to a chord, plus 1e-9 km so that rounding excludes no venue at that distance."""
    return 2 * EARTH_RADIUS_KM * np.sin(min(arc_km / EARTH_RADIUS_KM, np.pi) / 2) + 1e-9
