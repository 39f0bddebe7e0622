"""The colour and shape of each series, which are the same on every chart of a report."""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

# The Okabe-Ito palette for colour-blind readers, without black and yellow, which a dark or light background hides.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
GRAY = "#8b929b"
_FIXED_STYLE_INDICES = {"STGCAN": 0, "STGCANPlus": 1, "CountNet": 2}
_SHAPES = (
    ("●", "circle", "solid", ""),
    ("■", "square", "dash", "/"),
    ("▲", "triangle-up", "dot", "."),
    ("◆", "diamond", "dashdot", "x"),
)


class SeriesStyle(NamedTuple):
    """A colour, the legend's glyph, and Plotly's names for the marker symbol, line dash and bar pattern."""

    colour: str
    glyph: str = "●"
    symbol: str = "circle"
    dash: str = "solid"
    pattern: str = ""


type Styles = dict[str, SeriesStyle]


def assign_styles(labels: Iterable[str]) -> Styles:
    """Return a style for each label and for Habit. The shape changes each time that the colors are exhausted.

    STGCAN, STGCANPlus, CountNet and Habit have the same style in every report.
    """
    unique_labels = [label for label in dict.fromkeys(labels) if label != "Habit"]
    fixed_indices = {label: index for label, index in _FIXED_STYLE_INDICES.items() if label in unique_labels}
    free_indices = (index for index in count() if index not in fixed_indices.values())
    indices = {label: fixed_indices[label] if label in fixed_indices else next(free_indices) for label in unique_labels}
    return {
        label: SeriesStyle(COLORS[index % len(COLORS)], *_SHAPES[index // len(COLORS) % len(_SHAPES)])
        for label, index in indices.items()
    } | {"Habit": SeriesStyle(GRAY)}
