"""Regenerate the tables of README.md and docs/ from benchmarks/results/.

The text between `<!-- NAME -->` and `<!-- /NAME -->` is replaced by the result of `BLOCK_BUILDERS[NAME]`.

    python benchmarks/write_docs.py
"""

import re

from accuracy_tables import ACCURACY_BLOCKS
from any_log_tables import ANY_LOG_BLOCKS
from common import ROOT, create_parser
from countnet_tables import COUNTNET_BLOCKS
from feature_tables import FEATURE_BLOCKS
from speed_tables import SPEED_BLOCKS

from recbole_stgcan.table_formats import format_markdown_table

BLOCK_PATTERN = re.compile(r"<!-- (\w+) -->\n.*?<!-- /\1 -->", re.DOTALL)


def get_table_cell(block_name: str, row_label: str, column_label: str) -> str:
    """Return a cell of the table `block_name`, from the row whose first cell is `row_label`."""
    table = SPEED_BLOCKS[block_name]()
    return table.set_index(table.columns[0]).loc[row_label, column_label]


def build_speed_summary() -> str:
    """Return the README's paragraph on speed. It quotes the tables, so that it cannot disagree with them."""
    ratio = get_table_cell("pairs", "median", "ratio")
    latency = get_table_cell("latencies", "CountNet: one user", "Gowalla's size")
    return (
        f"On two CPU cores, STGCAN trains on NYC {ratio} times as fast as RecTools' SASRec. CountNet answers a\n"
        f"request in {latency} on a simulated log of 6.4 million visits. See the [timings](docs/benchmarks.md#speed)."
    )


BLOCK_BUILDERS = (
    ACCURACY_BLOCKS
    | SPEED_BLOCKS
    | COUNTNET_BLOCKS
    | ANY_LOG_BLOCKS
    | FEATURE_BLOCKS
    | {"speed_summary": build_speed_summary}
)


def render_block(match: re.Match[str]) -> str:
    """Return the Markdown for a match of `BLOCK_PATTERN`, with its delimiters."""
    content = BLOCK_BUILDERS[match[1]]()
    if not isinstance(content, str):
        content = "This table has not been measured." if content.empty else format_markdown_table(content)
    return f"<!-- {match[1]} -->\n{content}\n<!-- /{match[1]} -->"


if __name__ == "__main__":
    create_parser(__doc__, has_data_options=False).parse_args()
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        page.write_text(BLOCK_PATTERN.sub(render_block, page.read_text("utf-8")), "utf-8")
