"""The report's Plotly charts. Plotly interprets some HTML in labels, so all user-supplied text is escaped."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from math import ceil

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from recbole_stgcan.reporting.styles import GRAY, SeriesStyle, Styles

MAX_LABEL_LENGTH = 18
MAX_CALIBRATION_BINS = 10
MIN_QUERIES_PER_BIN = 30


@dataclass(frozen=True)
class Chart:
    """A figure, with the content that the page renders beside it.

    Attributes:
        figure: The Plotly figure.
        table: The plotted values, for readers who cannot hover over the figure.
        legend: The style of each series. The page renders the legend as HTML, so that it can wrap.
        height_px: The height of the figure.
    """

    figure: go.Figure
    table: pd.DataFrame
    legend: Styles
    height_px: int = 260


def plot_curves(
    curves: Mapping[str, Mapping[int, float | None]], best_epochs: Mapping[str, int], styles: Styles, y_title: str
) -> Chart:
    """Plot one learning curve for each label.

    Args:
        curves: Each label's value by epoch, or None where it was not measured. Epoch 0 is the pretrained weights.
        best_epochs: The epoch to mark with a ring, by label. An epoch that is not in its curve is not marked.
        styles: The style of each label.
        y_title: The title of the value axis.
    """
    lines = [_build_line(label, styles[label], list(curve), list(curve.values())) for label, curve in curves.items()]
    rings = [
        go.Scatter(
            x=[epoch],
            y=[curves[label][epoch]],
            name=f"{_format_label(label)}, best epoch",
            mode="markers+text",
            text="best" if len(best_epochs) == 1 else None,
            textposition="top center",
            marker={"size": 15, "symbol": "circle-open", "color": styles[label].colour, "line": {"width": 2}},
            cliponaxis=False,
        )
        for label, epoch in best_epochs.items()
        if epoch in curves[label]
    ]
    table = pd.DataFrame({label: pd.Series(curve, dtype=float) for label, curve in curves.items()}).sort_index()
    figure = _build_figure(lines + rings, "epoch", y_title).update_xaxes(dtick=ceil(len(table) / 10))
    return Chart(figure, _format_table(table, "epoch"), {label: styles[label] for label in curves})


def plot_breakdown(ranks: Mapping[str, pd.DataFrame], column: str, bins: dict[float, str], styles: Styles) -> Chart:
    """Plot MRR as grouped bars, with the queries binned by one of their attributes.

    Args:
        ranks: The per-query ranks of each label, all on the same queries.
        column: The column of `ranks` to bin.
        bins: The name of each bin, by its inclusive lower bound in ascending order.
        styles: The style of each label.
    """
    groups = {
        label: (1 / queries["rank"]).groupby(
            pd.cut(queries[column].astype(float), [*bins, np.inf], right=False, labels=list(bins.values())),
            observed=True,
        )
        for label, queries in ranks.items()
    }
    shares = next(groups[label].size() / len(queries) for label, queries in ranks.items())
    table = pd.DataFrame({label: group.mean() for label, group in groups.items()}).reindex(shares.index)
    bars = [
        go.Bar(
            x=[f"{name}<br>{share:.0%}" for name, share in shares.items()],
            y=table[label].tolist(),
            name=_format_label(label),
            marker={"color": styles[label].colour, "pattern_shape": styles[label].pattern},
        )
        for label in ranks
    ]
    figure = _build_figure(bars, "share of the queries", "MRR").update_xaxes(type="category", tickangle=0)
    return Chart(figure, _format_table(table), {label: styles[label] for label in ranks})


def plot_calibration(ranks: Mapping[str, pd.DataFrame], styles: Styles) -> Chart:
    """Plot a reliability diagram of each label's `top_probability`, in bins with equal numbers of queries."""
    traces = [
        go.Scatter(x=[0, 1], y=[0, 1], mode="lines", line={"color": GRAY, "dash": "dot", "width": 1}, hoverinfo="skip")
    ]
    tables = {}
    for label, queries in ranks.items():
        pairs = pd.DataFrame({"probability": queries["top_probability"], "accuracy": queries["rank"] == 1}).dropna()
        bin_count = max(min(MAX_CALIBRATION_BINS, len(pairs) // MIN_QUERIES_PER_BIN), 1)
        tables[label] = pairs.sort_values("probability").groupby(np.arange(len(pairs)) * bin_count // len(pairs)).mean()
        traces.append(_build_line(label, styles[label], tables[label]["probability"], tables[label]["accuracy"]))
    figure = _build_figure(traces, "predicted probability of the top venue", "top-1 accuracy")
    table = _format_table(pd.concat(tables).droplevel(1), "model")
    return Chart(figure, table, {label: styles[label] for label in ranks})


def plot_differences(metrics: pd.DataFrame, styles: Styles) -> Chart:
    """Plot each label's MRR difference from the reference, with its 95% interval, from rows of `summarize_runs`."""
    table = metrics.set_index("label")[["difference", "difference_low", "difference_high"]]
    traces = [
        _build_line(label, styles[label], [difference], [index]).update(
            error_x={"array": [high - difference], "arrayminus": [difference - low], "color": styles[label].colour},
            marker_size=9,
            hovertemplate="%{x:+.3f}",
        )
        for index, (label, difference, low, high) in enumerate(table.itertuples())
    ]
    figure = _build_figure(traces, f"MRR minus {_format_label(metrics['reference'].iloc[0])}'s", "").update_layout(
        xaxis={"zeroline": True, "zerolinecolor": GRAY},
        yaxis_tickvals=list(range(len(table))),
        yaxis_ticktext=list(map(_format_label, table.index)),
        yaxis_range=[len(table) - 0.5, -0.5],
    )
    return Chart(figure, _format_table(table.set_axis(["difference", "from", "to"], axis=1)), {}, 80 + 24 * len(table))


def plot_histogram(values: np.ndarray, x_title: str, style: SeriesStyle) -> Chart:
    """Plot the distribution of `values` [users] in 20 bins."""
    values = values.astype(float)
    # NumPy cannot divide the range of nearly equal values into bins, so such a range is widened.
    padding = max(1e-3 * max(np.abs(values).max(), 1) - np.ptp(values), 0) / 2
    counts, edges = np.histogram(values, 20, (values.min() - padding, values.max() + padding))
    centres = (edges[1:] + edges[:-1]) / 2
    bars = go.Bar(x=centres.tolist(), y=counts.tolist(), marker_color=style.colour, name="")
    figure = _build_figure([bars], x_title, "users").update_yaxes(hoverformat="d")
    return Chart(figure, pd.DataFrame({x_title: centres.round(5), "users": counts}), {})


def _build_line(label: str, style: SeriesStyle, x: Iterable, y: Iterable) -> go.Scatter:
    """Return a line trace with markers."""
    return go.Scatter(
        x=list(x),
        y=list(y),
        name=_format_label(label),
        mode="lines+markers",
        connectgaps=True,
        marker={"color": style.colour, "symbol": style.symbol, "size": 6},
        line={"color": style.colour, "dash": style.dash},
    )


def _format_label(label: str) -> str:
    """Shorten a label to `MAX_LABEL_LENGTH` characters by eliding its middle, and escape it for Plotly."""
    if len(label) > MAX_LABEL_LENGTH:
        label = f"{label[: MAX_LABEL_LENGTH // 2]}…{label[1 - MAX_LABEL_LENGTH // 2 :]}"
    return escape(label, quote=False)


def _format_table(table: pd.DataFrame, index_header: str = " ") -> pd.DataFrame:
    """Format the values with three decimal places, and make the index the first column."""
    cells = table.map(lambda value: "" if pd.isna(value) else f"{value:.3f}")
    return cells.rename_axis(index_header).reset_index(allow_duplicates=True)


def _build_figure(traces: list, x_title: str, y_title: str) -> go.Figure:
    """Return a figure without zoom, so that a swipe scrolls the page. The titles must already be escaped."""
    axis = {"automargin": True, "fixedrange": True, "zeroline": False}
    layout = {
        "template": "none",  # page.css colors the text and the grid, for light and dark mode.
        "font": {"family": "system-ui, sans-serif", "size": 11},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "margin": {"l": 10, "r": 14, "t": 22, "b": 10},
        "xaxis": axis | {"title": {"text": x_title, "font_size": 12}},
        "yaxis": axis | {"title": {"text": y_title, "font_size": 12}, "hoverformat": ".3f"},
        "hoverlabel": {"namelength": -1},
        "showlegend": False,
        "dragmode": False,
    }
    return go.Figure(traces, layout)
