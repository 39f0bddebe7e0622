"""Prints the result of each job."""

import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Literal, get_args

from tabulate import tabulate

from recbole_stgcan.config.split_options import format_protocol
from recbole_stgcan.config.values import validate_option
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import write_atomically

OutputFormat = Literal["table", "csv", "json", "geojson", "parquet"]


def print_evaluation(result: dict[str, Any]) -> None:
    """Print the metrics and the target coverage in `result`, which has the structure of result.json."""
    if "within_days" in result:
        print(f"{result['model']} on {result['dataset']}")
        _print_discovery(result)
        return
    target_time = "given" if result["target_time"] else "withheld"
    print(f"{result['model']} on {result['dataset']} ({format_protocol(result)}, target time {target_time})")
    if result["dataset_note"]:
        print(result["dataset_note"])
    split = "later" if result.get("later") else result.get("split", "test")
    test_count = result["queries"]["test"]
    without_time = result.get("without_time") or {}
    rows = [
        ("valid", result["queries"].get("valid"), result.get("valid")),
        ("test", result.get("run_queries"), result["run_test"] if result.get("later") else None),
        (split, test_count, result["test"]),
        (f"Habit, {split}", test_count, result.get("habit")),  # run format 1 has neither `habit` nor `reach`
        *_list_best_rule_rows(result, split, test_count),
        ("test, time hidden", test_count, without_time.get("test")),
        ("Habit, time hidden", test_count, without_time.get("habit")),
        *_list_best_rule_rows(without_time, "time hidden", test_count),
    ]
    table = [{"": label, "queries": query_count, **metrics} for label, query_count, metrics in rows if metrics]
    print(tabulate(table, headers="keys", floatfmt=".4f"))
    for metrics in filter(None, [result.get("beyond_accuracy"), result.get("predictions")]):
        print(", ".join(f"{name.replace('_', ' ')} {value:,}" for name, value in metrics.items() if value is not None))
    for sampled_split, total_count in result.get("sampled_from", {}).items():
        print(
            f"The {split if sampled_split == 'test' else sampled_split} queries are an even sample of {total_count:,}."
        )
    if coverage := result.get("reach"):
        kept_rows = f"{coverage['rows_kept']:.0%} of the source's rows"
        print(f"Reach: {kept_rows} are used, and {coverage['answerable']:.0%} of the {split} targets are eligible.")
        if result.get("is_filtered") and not result.get("later"):
            print(f"Filtered to {kept_rows}: these metrics are comparable with papers, not with production use.")


def _list_best_rule_rows(result: dict[str, Any], suffix: str, query_count: int) -> list[tuple[str, int, Any]]:
    """Return the table row of the best simple rule, which only `evaluate --source` computes."""
    rule = result.get("best_rule")
    return [(f"best rule ({rule['model']}), {suffix}", query_count, rule["test"])] if rule else []


def _print_discovery(result: dict[str, Any]) -> None:
    """Print the metrics of `evaluate_discovery`."""
    print(f"First visits in the {result['within_days']} days from {result['cutoff']}")
    labels = {"test": "CountNet", "popular": "Popular", "ease": "EASE"}
    table = [{"": label, "queries": result["queries"]["test"], **result[key]} for key, label in labels.items()]
    print(tabulate(table, headers="keys", floatfmt=".4f"))
    calibration = result["calibration"]
    print(
        f"Calibration: mean probability {calibration['predicted']:.4f}, observed rate {calibration['observed']:.4f}, "
        f"error {calibration['error']:.4f}. EASE's regularization is {result['ease_regularization']}."
    )


def print_run(run: Any) -> None:
    """Print the metrics and the directory of a `Run`."""
    print_evaluation(run.result)
    if "discovery" in run.result:
        _print_discovery(run.result["discovery"])
    print(f"Run directory: {run.folder}")


def print_comparison(comparison: Any) -> None:
    """Print a `Comparison`: one table for each dataset, the output directory, and the models that failed."""
    from recbole_stgcan.table_formats import format_text_table

    print("\n\n".join(f"{part.caption}\n{format_text_table(part.table)}" for part in comparison.by_dataset.values()))
    print(f"Results: {comparison.folder}")
    for label, error in comparison.failures.items():
        print(f"{label} failed: {error}")


def print_check_report(report: Any) -> None:
    """Print the outcome of each model check, and exit with status 1 if any failed."""
    for name in report.checks:
        print(f"FAILED  {name}: {report.failures[name]}" if name in report.failures else f"ok      {name}")
    for name, reason in report.skipped.items():
        print(f"skipped {name}: {reason}")
    if not report.has_passed:
        sys.exit(1)


def print_search(search: Any) -> None:
    """Print the trials of a hyperparameter search, and the run and the settings file of the best trial."""
    print(tabulate(search.trials.fillna(""), headers="keys", showindex=False), end="\n\n")
    print_run(search.best_run)
    print(f"Settings: {search.folder / 'best.yaml'}")


def print_deletion_count(visit_count: int) -> None:
    """Print the number of visits that `forget` deleted."""
    print(f"Removed {visit_count:,} visits. The source files and other runs may still contain copies.")


def write_table(table: Any, **output_options: str) -> None:
    """Write one DataFrame of venues, with the options of `write_recommendations`."""
    write_recommendations(iter([table]), **output_options)


def write_recommendations(tables: Iterator[Any], output: str | None = None, format: str | None = None) -> None:
    """Write recommendations incrementally.

    Args:
        tables: A generator of DataFrames. It starts only after the other arguments have been validated.
        output: The file to create, or None for stdout.
        format: An `OutputFormat`. The default is the suffix of `output` if that is a format, and otherwise "table".

    Raises:
        UserError: `format` is invalid, `output` exists, or Parquet would be written to a terminal.
    """
    path = None if output is None else Path(output).expanduser()
    suffix = path.suffix[1:].lower() if path else None
    default_format = suffix if suffix in get_args(OutputFormat) else "table"
    output_format = validate_option("format", default_format if format is None else format, OutputFormat)
    if output_format == "parquet" and not path and sys.stdout.isatty():
        raise UserError("--format=parquet is binary and stdout is a terminal. Pass --output=FILE, or redirect stdout.")
    if path and path.exists():
        raise UserError(f"{path} exists. Choose another --output, or delete that file.")
    tables = chain([next(tables)], tables)  # an invalid request fails before anything is written

    from recbole_stgcan.cli.recommendation_output import write_recommendations

    if not path:
        return write_recommendations(tables, output_format, sys.stdout)
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as stream:
        return write_recommendations(tables, output_format, stream)
