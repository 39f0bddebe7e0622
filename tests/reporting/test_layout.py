"""The geometry of maps and charts."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

from recbole_stgcan.reporting.charts import plot_histogram
from recbole_stgcan.reporting.maps import MIN_MARKER_SPACING, compute_map_layout
from recbole_stgcan.reporting.styles import SeriesStyle
from recbole_stgcan.reporting.user_maps import format_probability


def test_map_separates_coincident_markers_and_keeps_scale_across_antimeridian():
    markers = pd.DataFrame({"latitude": [-17.0] * 14 + [-17.01, 50], "longitude": 179.999})
    background = np.array(list(product(np.linspace(-17.01, -17, 70), np.linspace(179.995, 180.004, 70))))
    layout = compute_map_layout(markers, markers[:1].to_numpy(), background)
    assert pdist(layout.markers[["x", "y"]]).min() >= MIN_MARKER_SPACING - 0.2
    assert layout.markers["is_off_map"].tolist() == [False] * 15 + [True]
    assert len(layout.background) == len(background)
    assert layout.scale_bar_label == "200 m"
    length = layout.markers["anchor_y"][14] - layout.markers["anchor_y"][0]
    assert length / layout.scale_bar_length == pytest.approx(1112 / 200, abs=0.02)  # 0.01 degrees are 1,112 m.


def test_last_visit_in_another_city_does_not_shrink_map():
    markers = pd.DataFrame({"latitude": [34.0, *np.linspace(40.7, 40.75, 10)], "longitude": [-118.0] + [-74.0] * 10})
    layout = compute_map_layout(markers, markers[:1].to_numpy(), np.empty((0, 2)))
    assert layout.width_km < 10
    assert layout.markers["is_off_map"].tolist() == [True] + [False] * 10


@pytest.mark.parametrize("values", [[1.0, 1.0], [1.0, np.nextafter(1.0, 2)], [0.0]])
def test_histogram_accepts_nearly_equal_values(values):
    assert plot_histogram(np.array(values), "", SeriesStyle("red")).table["users"].sum() == len(values)


def test_small_probability_is_not_shown_as_zero():
    assert list(map(format_probability, [0.0001, 0.005, 0.006, 0.25])) == ["<1%", "<1%", "1%", "25%"]
