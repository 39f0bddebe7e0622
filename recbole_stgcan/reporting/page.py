"""The report as one self-contained HTML page."""

from dataclasses import dataclass, field
from typing import Any

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from recbole_stgcan.reporting.charts import Chart


@dataclass(frozen=True)
class Section:
    """One section of the page. The template escapes all of its text.

    Attributes:
        title: The heading, or "" for none.
        paragraphs: The text below the headline. Empty strings are skipped.
        table: A table with its most important columns first, because a phone shows only those without scrolling.
        charts: The charts, by caption.
        headline: An emphasised first paragraph.
        has_description_column: Whether the last column of `table` holds sentences.
        definitions: A definition list below the table.
        user_maps: The variables of `user_maps.html` for each user.
    """

    title: str
    paragraphs: list[str] = field(default_factory=list)
    table: pd.DataFrame | None = None
    charts: dict[str, Chart] = field(default_factory=dict)
    headline: str = ""
    has_description_column: bool = False
    definitions: dict[str, str] = field(default_factory=dict)
    user_maps: list[dict[str, Any]] = field(default_factory=list)


def render_page(title: str, sections: list[Section]) -> str:
    """Return the HTML of a page, with its styles, its scripts and Plotly inlined."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("recbole_stgcan.reporting", "page_files"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(title=title, sections=sections, plotly=get_plotlyjs())
