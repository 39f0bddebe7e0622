"""The layout of one user's SVG map. The page loads no tiles, so other venues are drawn as the background."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from recbole_stgcan.data.venues import EARTH_RADIUS_KM

# Lengths without a unit are in SVG user units, which are about one pixel on a phone.
MAP_SIZE = 360
MARGIN = 26
MIN_MARKER_SPACING = 23
MIN_ANCHOR_CLEARANCE = 13  # Between a marker and the true position (anchor) of any other marker.
MIN_SPAN_KM = 0.4
# A marker is an outlier if its distance from the central marker exceeds both MIN_OUTLIER_KM and OUTLIER_FACTOR times
# the 60th percentile of these distances.
MIN_OUTLIER_KM = 40
OUTLIER_FACTOR = 4
# A close-up is added if at least MIN_CLOSE_UP_MARKERS are within CLOSE_UP_RADIUS map widths of the last visit.
MIN_ZOOM_MARKER_COUNT = 3
ZOOM_RADIUS = 1 / 12


@dataclass(frozen=True)
class MapLayout:
    """The geometry of one map.

    Attributes:
        markers: The input rows, with the venue's position (`anchor_x`, `anchor_y`), the marker's position after
            overlaps are resolved (`x`, `y`), and `is_off_map`. An off-map venue is anchored at the edge nearest to it.
        trail: The positions [visits, 2] of the latest visits.
        background: The distinct integer positions [points, 2] of the background venues within the map.
        scale_bar_length: The length of the scale bar.
        scale_bar_label: The distance that the scale bar represents.
        width_km: The distance that the map's width represents.
        size: The width and height of the map.
    """

    markers: pd.DataFrame
    trail: np.ndarray
    background: np.ndarray
    scale_bar_length: float
    scale_bar_label: str
    width_km: float
    size: int = MAP_SIZE


def compute_map_layouts(markers: pd.DataFrame, trail: np.ndarray, background: np.ndarray) -> list[MapLayout]:
    """Lay out an overview map, followed by a close-up if several markers cluster around the last visit.

    The arguments are those of `compute_map_layout`, and `markers` also has `distance_km` from the last visit.
    """
    overview = compute_map_layout(markers, trail, background)
    radius_km = ZOOM_RADIUS * overview.width_km
    nearby_markers = markers[markers["distance_km"] < radius_km]
    has_close_up = len(nearby_markers) >= MIN_ZOOM_MARKER_COUNT and radius_km > MIN_SPAN_KM / 4
    return [overview, compute_map_layout(nearby_markers, trail, background)] if has_close_up else [overview]


def compute_map_layout(markers: pd.DataFrame, trail: np.ndarray, background: np.ndarray) -> MapLayout:
    """Fit a map to the markers. Outliers are excluded, because one distant venue would shrink the rest to a point.

    Args:
        markers: At least one venue, with the columns `latitude` and `longitude`.
        trail: The latitude and longitude [visits, 2] of the latest visits, oldest first.
        background: The latitude and longitude [venues, 2] of the background venues.
    """
    coordinates = markers[["latitude", "longitude"]].to_numpy(float)
    # The centre is the medoid and not the last visit, which may itself be in another city.
    centre = min(coordinates, key=lambda point: np.hypot(*_project_km(point, coordinates).T).sum())
    markers_km = _project_km(centre, coordinates)
    radii_km = np.hypot(*markers_km.T)
    inliers_km = markers_km[
        radii_km <= max(OUTLIER_FACTOR * np.quantile(radii_km, 0.6, method="lower"), MIN_OUTLIER_KM)
    ]
    units_per_km = (MAP_SIZE - 2 * MARGIN) / max(*np.ptp(inliers_km, axis=0), MIN_SPAN_KM)

    def convert_to_svg(points: np.ndarray) -> np.ndarray:
        return (_project_km(centre, points) - (inliers_km.min(0) + inliers_km.max(0)) / 2) * units_per_km + MAP_SIZE / 2

    offsets = convert_to_svg(coordinates) - MAP_SIZE / 2
    overshoot = np.abs(offsets).max(1, keepdims=True) / (MAP_SIZE / 2)
    anchors = MAP_SIZE / 2 + offsets / np.maximum(overshoot, 1)
    markers = markers.assign(is_off_map=overshoot[:, 0] > 1)
    markers[["anchor_x", "anchor_y", "x", "y"]] = np.hstack([anchors, _resolve_overlaps(anchors)]).round(1)
    points = convert_to_svg(background).round()
    bar_km = max(km for km in np.outer(10.0 ** np.arange(-2, 5), [1, 2, 5]).flat if km * units_per_km <= MAP_SIZE / 3)
    return MapLayout(
        markers=markers,
        trail=convert_to_svg(trail).round(1),
        background=np.unique(points[((points >= 0) & (points <= MAP_SIZE)).all(1)], axis=0).astype(int),
        scale_bar_length=round(bar_km * units_per_km, 1),
        scale_bar_label=f"{bar_km:,.0f} km" if bar_km >= 1 else f"{1000 * bar_km:.0f} m",
        width_km=MAP_SIZE / units_per_km,
    )


def _project_km(centre: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Return the km east and south [N, 2] of `centre`, in the azimuthal equidistant projection around it."""
    centre_latitude, centre_longitude = np.radians(centre)
    latitude, longitude = np.radians(coordinates).T
    east = np.cos(latitude) * np.sin(longitude - centre_longitude)
    meridional = np.cos(latitude) * np.cos(longitude - centre_longitude)
    south = np.sin(centre_latitude) * meridional - np.cos(centre_latitude) * np.sin(latitude)
    sine = np.hypot(east, south)
    angle = np.arctan2(sine, np.sin(centre_latitude) * np.sin(latitude) + np.cos(centre_latitude) * meridional)
    return np.stack([east, south], 1) * (EARTH_RADIUS_KM * angle / np.maximum(sine, 1e-15))[:, None]


def _resolve_overlaps(anchors: np.ndarray) -> np.ndarray:
    """Return for each anchor the nearest position [N, 2] that covers no earlier marker, other anchor or scale bar."""
    offsets = np.mgrid[-120:121:2, -120:121:2].reshape(2, -1).T
    offsets = offsets[np.argsort(np.hypot(*offsets.T), kind="stable")]
    positions = np.empty_like(anchors)
    for index, anchor in enumerate(anchors):
        candidates = anchor + offsets
        is_free = (np.abs(candidates - MAP_SIZE / 2) <= (MAP_SIZE - MIN_MARKER_SPACING) / 2).all(1)
        is_free &= (candidates[:, 1] < MAP_SIZE - 28) | (candidates[:, 0] > MAP_SIZE / 2)  # The scale bar's corner.
        for obstacles, min_distance in (
            (positions[:index], MIN_MARKER_SPACING),
            (np.delete(anchors, index, 0), MIN_ANCHOR_CLEARANCE),
        ):
            is_free &= (np.hypot(*(candidates[:, None] - obstacles).T) >= min_distance).all(0)
        positions[index] = candidates[is_free.argmax()]
    return positions
