"""The `report` command."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd

from recbole_stgcan.config.registry import get_model_label
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import write_text
from recbole_stgcan.progress import show_status
from recbole_stgcan.reporting.comparison_directory import Comparison
from recbole_stgcan.storage.run import GRID_FILE, MANIFEST_FILE, RANKS_FILE, REPORT_FILE, RESULT_FILE, SEARCH_FILE, Run
from recbole_stgcan.tuning.trial_store import TrialStore


def report(
    run: str | Path, output: str | Path | None = None, *, user: Any = None, model: str | type | None = None
) -> Path:
    """Write a self-contained HTML report on a run, a comparison, a search or a study.

    The report holds no data of any individual user, unless `user` is given or the dataset is simulated.

    Args:
        run: The report describes this output directory of `train`, `compare`, `tune`, `study`, `evaluate` or `score`.
        output: `report.html` is written to this directory. The default is the directory of `run`.
        user: Each of these users, at most 50, gets a map of their latest visits and their recommendations. Several ids
            are given as a list, or separated by commas.
        model: In a comparison, this model makes the recommendations on the maps; the default is the best model. For a
            run of a user-defined model, it is the `module:Class` path or the class to import.

    Returns:
        The path of `report.html`.

    Raises:
        UserError: `run` holds no finished result, or `user` or `model` does not occur in it.
    """
    directory = Path(run)
    trial_store = TrialStore.load(directory) if (directory / SEARCH_FILE).exists() else None
    if trial_store and not trial_store.best_run_name:
        raise UserError(f"The search in {directory} has not finished. Run its tune command again.")
    if (directory / GRID_FILE).exists():
        comparison = Comparison.load(directory)
    else:
        saved = _load_result(
            directory / trial_store.best_run_name if trial_store and trial_store.best_run_name else directory, model
        )
        comparison = Comparison.from_runs(directory, None, {get_model_label(saved.result["model"]): [saved]}, {})
    if user is not None and comparison.children:
        raise UserError(f"--user needs a single dataset. Set --run to that dataset's subdirectory of {directory}.")

    runs = [saved for group in comparison.runs.values() for saved in group if isinstance(saved, Run)]
    # The stored value is read, because the settings of a custom model require its class.
    show_progress = all(saved.manifest["settings"].get("show_progress", True) for saved in runs)
    with show_status("building the report", show_progress):
        from recbole_stgcan.reporting import page, sections, styles, user_maps  # These import torch and Plotly.

        series_styles = styles.assign_styles(label for child in comparison.by_dataset.values() for label in child.runs)
        page_sections = [
            replace(section, title=f"{name}: {section.title}".removesuffix(": ")) if comparison.children else section
            for name, child in comparison.by_dataset.items()
            for section in sections.build_sections(
                child, series_styles, trial_store, user_maps.build_user_section(child, user, model)
            )
        ]
    subject = comparison.kind or ", ".join(comparison.runs)
    title = f"{'Search for ' if trial_store else ''}{subject} on {', '.join(comparison.by_dataset)}"
    path = Path(output or directory) / REPORT_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page.render_page(title, page_sections))
    return path


def _load_result(directory: Path, model: str | type | None) -> Any:
    """Open a run, or the output of `evaluate` or `score`, which has only a `result` and its `ranks`."""
    if (directory / MANIFEST_FILE).exists() or not (directory / RANKS_FILE).exists():
        return Run(directory, model)
    try:
        result = json.loads((directory / RESULT_FILE).read_bytes())
        defaults = {"fold": 0, "uses_target_time": result["target_time"]}
        return SimpleNamespace(result=defaults | result, ranks=pd.read_parquet(directory / RANKS_FILE))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{RESULT_FILE} or {RANKS_FILE} in {directory} is missing or damaged. Run its command again."
        ) from error
