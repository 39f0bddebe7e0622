"""A comparison as LaTeX tables that need only the `booktabs` package."""

from collections.abc import Mapping, Sequence
from itertools import batched
from math import ceil

import pandas as pd

from recbole_stgcan.reporting.statistics import BEYOND_ACCURACY_METRICS, SIGNIFICANCE_LEVEL, get_ranking_metric_names
from recbole_stgcan.reporting.tables import format_metric
from recbole_stgcan.table_formats import replace_control_characters

MAX_METRIC_COLUMNS = 9  # The number that fits the width of a page.
MAX_UNWRAPPED_LABEL_LENGTH = 20
_ABBREVIATIONS = {
    "recall": "R",
    "ndcg": "N",
    "mrr": "MRR",
    "hit": "Hit",
    "precision": "P",
    "map": "MAP",
    "coverage": "Cov.",
    "distance_km": "km",
    "category_accuracy": "Cat.",
}
_LEGEND = (
    "Means over runs; best in bold, second underlined. R is Recall, N is NDCG, Cov. the share of venues recommended, "
    "km the mean distance from the top venue to the target, and Cat. how often it has the target's category. "
    r"$^\dagger$MRR differs from {reference} (paired bootstrap over users, $p < {level}$ after Holm's correction)."
)
_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "Δ": r"$\Delta$",
        **{character: "\\" + character for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},
    }
)


def format_latex_tables(metrics_by_dataset: Mapping[str, pd.DataFrame], caption: str) -> str:
    """Format a comparison with its datasets side by side.

    Args:
        metrics_by_dataset: The result of `summarize_runs` for each dataset.
        caption: Plain text that precedes the legend in the first table's caption.

    Returns:
        LaTeX source. Metrics that exceed `MAX_METRIC_COLUMNS` are distributed evenly over further tables.
    """
    tables = {name: metrics.set_index("label") for name, metrics in metrics_by_dataset.items()}
    all_rows = pd.concat(tables.values())
    metric_names = sorted(
        (name for name in (*get_ranking_metric_names(all_rows), *BEYOND_ACCURACY_METRICS) if all_rows[name].count()),
        key=lambda name: (not name.startswith("recall"), name != "mrr"),
    )
    table_count = ceil(len(metric_names) / max(MAX_METRIC_COLUMNS // len(tables), 1))
    is_reference_best = all(table["mrr"].idxmax() == table["reference"].iloc[0] for table in tables.values())
    reference = "the best" if is_reference_best else escape_latex(f"{all_rows['reference'].iloc[0]}'s")
    first_caption = f"{escape_latex(caption)} {_LEGEND.format(reference=reference, level=SIGNIFICANCE_LEVEL)}"
    return "% Needs \\usepackage{booktabs}.\n" + "\n".join(
        _format_table(tables, names, "Continued." if index else first_caption)
        for index, names in enumerate(batched(metric_names, ceil(len(metric_names) / table_count), strict=False))
    )


def escape_latex(text: str) -> str:
    """Escape the characters that LaTeX would interpret."""
    return replace_control_characters(text).translate(_ESCAPES)


def _format_table(tables: Mapping[str, pd.DataFrame], metric_names: Sequence[str], caption: str) -> str:
    """Return one `table*` environment with the given metrics of every dataset."""
    width = len(metric_names)
    labels = dict.fromkeys(label for table in tables.values() for label in table.index)
    headers = [
        _ABBREVIATIONS.get(stem, stem) + at + k for stem, at, k in (name.partition("@") for name in metric_names)
    ]
    columns = [_format_column(table, name) for table in tables.values() for name in metric_names]
    label_alignment = "l" if max(map(len, labels)) <= MAX_UNWRAPPED_LABEL_LENGTH else "p{3cm}"
    return "\n".join(
        [
            r"\begin{table*}",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{{label_alignment}{'r' * len(columns)}}}",
            r"\toprule",
            _format_row(["", *(rf"\multicolumn{{{width}}}{{c}}{{{escape_latex(name)}}}" for name in tables)]),
            " ".join(rf"\cmidrule(lr){{{start}-{start + width - 1}}}" for start in range(2, 2 + len(columns), width)),
            _format_row(["Model", *headers * len(tables)]),
            r"\midrule",
            *(_format_row([escape_latex(label), *(column.get(label, "--") for column in columns)]) for label in labels),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table*}",
            "",
        ]
    )


def _format_column(table: pd.DataFrame, metric_name: str) -> dict[str, str]:
    """Return each label's cell. Values are ranked after rounding, so that equal cells get the same emphasis."""
    cells = table[metric_name].dropna().map(lambda value: format_metric(metric_name, value))
    ranks = cells.astype(float).rank(method="dense", ascending=metric_name == "distance_km")
    is_significant = (table["p_holm"] < SIGNIFICANCE_LEVEL) & (metric_name == "mrr")
    return {
        label: {1: rf"\textbf{{{cell}}}", 2: rf"\underline{{{cell}}}"}.get(ranks[label], cell)
        + (r"\rlap{$^\dagger$}" if is_significant[label] else "")
        for label, cell in cells.items()
    }


def _format_row(cells: list[str]) -> str:
    """Join cells into one row of a `tabular` environment."""
    return " & ".join(cells) + r" \\"
