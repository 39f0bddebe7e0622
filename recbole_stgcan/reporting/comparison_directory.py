"""The output directory of a comparison or a study: its result tables, and `grid.json`, which lists its runs."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd

from recbole_stgcan.errors import UserError
from recbole_stgcan.files import write_json, write_text
from recbole_stgcan.locks import acquire_file_lock
from recbole_stgcan.reporting.latex import format_latex_tables
from recbole_stgcan.reporting.statistics import RunsByLabel, summarize_runs
from recbole_stgcan.reporting.tables import build_caption, format_metrics
from recbole_stgcan.storage.external_result import open_result
from recbole_stgcan.storage.run import GRID_FILE, REPORT_FILE, Run
from recbole_stgcan.table_formats import escape_markdown, format_csv_table, format_markdown_table

GRID_FORMAT_VERSION = 1  # A `grid.json` without `format_version` has version 1.

type ComparisonKind = Literal["Comparison", "Study"] | None  # Stored in `grid.json`. None is a single run.


@dataclass(frozen=True)
class Comparison:
    """The result of `compare` or `study`.

    Attributes:
        directory: The output directory.
        kind: "Comparison", "Study", or None for the report on a single run.
        caption: A description of the dataset and the protocol.
        metrics: One row of numbers for each label, as in `results.csv`.
        table: The same rows formatted as strings, as in `results.md`.
        runs: The runs of each label. A label with a failed run is omitted, so that all rows cover the same queries.
        failures: The error message of each omitted label.
        children: The comparison on each dataset, if there are several. The keys of `runs` and `failures` are then
            `DATASET/LABEL`, and the tables have a `dataset` column.
        trial_count: The number of tuning trials for each model, or None if the models were not tuned.
    """

    folder: Path
    kind: ComparisonKind
    caption: str
    metrics: pd.DataFrame
    table: pd.DataFrame
    runs: RunsByLabel
    failures: dict[str, str]
    children: dict[str, Comparison] = field(default_factory=dict)
    trial_count: int | None = None

    @classmethod
    def from_runs(
        cls,
        directory: Path,
        kind: ComparisonKind,
        runs: RunsByLabel,
        failures: dict[str, str],
        trial_count: int | None = None,
    ) -> Self:
        """Compare runs on one dataset. The arguments become the attributes of the same names.

        A study keeps the order of `runs`, and its first label is the reference. Otherwise the rows are sorted by
        descending MRR, and the best is the reference.
        """
        if kind == "Study":
            metrics = summarize_runs(runs, reference=next(iter(runs)))
        else:
            metrics = summarize_runs(runs).sort_values("mrr", ascending=False, ignore_index=True, kind="stable")
        table = format_metrics(metrics, "variant" if kind == "Study" else "model")
        return cls(directory, kind, build_caption(runs, trial_count), metrics, table, runs, failures, {}, trial_count)

    @classmethod
    def from_children(cls, directory: Path, children: dict[str, Comparison]) -> Self:
        """Combine the comparisons on several datasets, each of which is in a subdirectory of `directory`."""

        def concatenate_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
            return pd.concat(tables, keys=list(children), names=["dataset"]).reset_index(0).reset_index(drop=True)

        return cls(
            directory,
            "Comparison",
            " ".join(child.caption for child in children.values()),
            concatenate_tables([child.metrics for child in children.values()]),
            concatenate_tables([child.table for child in children.values()]).fillna(""),
            {f"{name}/{label}": runs for name, child in children.items() for label, runs in child.runs.items()},
            {f"{name}/{label}": error for name, child in children.items() for label, error in child.failures.items()},
            children,
        )

    @classmethod
    def load(cls, directory: Path) -> Comparison:
        """Read the comparison that `save` wrote to `directory`, and recompute its tables from its runs.

        Raises:
            UserError: `grid.json` is damaged or has a newer format, or one of its runs is damaged.
        """
        path = directory / GRID_FILE
        try:
            grid = json.loads(path.read_bytes())
            if (version := grid.get("format_version", 1)) > GRID_FORMAT_VERSION:
                raise UserError(
                    f"{path} has format {version}, and this release reads up to format {GRID_FORMAT_VERSION}. "
                    "Upgrade recbole-stgcan."
                )
            if "datasets" in grid:
                children = {name: cls.load(directory / child) for name, child in grid["datasets"].items()}
                return cls.from_children(directory, children)
            runs = {label: [open_result(directory / name) for name in names] for label, names in grid["runs"].items()}
            arguments = (grid["kind"], runs, grid["failures"], grid.get("trials"))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged. Run its command again; finished runs are reused.") from error
        return cls.from_runs(directory, *arguments)

    @property
    def by_dataset(self) -> dict[str, Comparison]:
        """The comparison on each dataset, by the dataset's name."""
        return self.children or {next(iter(self.runs.values()))[0].result["dataset"]: self}

    @property
    def first_runs(self) -> dict[str, Run]:
        """The first run of each label on one dataset, in table order. External results have no run, and are omitted."""
        return {label: run for label in self.metrics["label"] if isinstance(run := self.runs[label][0], Run)}

    def save(self) -> Self:
        """Write `grid.json` and `results.{json,csv,md,tex}`, delete the outdated report, and return `self`."""
        comparisons = self.by_dataset
        results = [
            {"label": label, **run.result}
            for comparison in comparisons.values()
            for label, group in comparison.runs.items()
            for run in group
        ]
        grid: dict[str, Any] = (
            {"datasets": {name: child.folder.name for name, child in self.children.items()}}
            if self.children
            else {
                "runs": {label: [run.folder.name for run in group] for label, group in self.runs.items()},
                "failures": self.failures,
                "trials": self.trial_count,
            }
        )
        markdown = "\n".join(
            f"{escape_markdown(comparison.caption)}\n\n{format_markdown_table(comparison.table)}\n"
            for comparison in comparisons.values()
        )
        latex = format_latex_tables({name: child.metrics for name, child in comparisons.items()}, self.caption)
        # The lock keeps the files consistent with each other when two comparisons share the directory.
        with acquire_file_lock(self.folder / ".tables.lock"):
            (self.folder / REPORT_FILE).unlink(missing_ok=True)
            write_json(self.folder / "results.json", results)
            write_json(self.folder / GRID_FILE, {"format_version": GRID_FORMAT_VERSION, "kind": self.kind, **grid})
            write_text(self.folder / "results.csv", format_csv_table(self.metrics))
            write_text(self.folder / "results.md", markdown)
            write_text(self.folder / "results.tex", latex)
        return self
