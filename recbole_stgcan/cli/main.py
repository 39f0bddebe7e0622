"""The entry point. Results go to stdout; logs and errors go to stderr."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

from recbole_stgcan.cli.arguments import CommandParser
from recbole_stgcan.cli.commands import COMMANDS, OUTPUT_OPTIONS, format_command_list, format_settings_help, load_job
from recbole_stgcan.config.values import CASE_INSENSITIVE, validate_option
from recbole_stgcan.dataset_prep.urls import redact_password
from recbole_stgcan.dependencies import build_missing_dependency_error
from recbole_stgcan.errors import UserError, format_suggestion

LogLevel = Annotated[Literal["debug", "info", "warning", "error", "critical"], CASE_INSENSITIVE]

# The top-level modules that the default installation has and the serving-only installation lacks.
TRAINING_MODULES = {"torch", "recbole", "ray", "optuna", "plotly", "jinja2", "kmeans_pytorch", "psutil", "scipy"}


class _TerminalHandler(logging.StreamHandler):
    """Writes each record above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with tqdm.external_write_mode(self.stream):
            super().emit(record)


def main(argv: list[str] | None = None) -> None:
    """Run a command.

    Args:
        argv: The arguments without the program name. The default is `sys.argv[1:]`.

    Raises:
        SystemExit: With status 2 for invalid input or a missing dependency, 130 after an interrupt, and 1 if `check`
            finds a failure.
    """
    # By default torch's idle OpenMP threads spin for milliseconds, which makes training ten times slower on a busy
    # machine. The variable is read when torch is imported.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # ids may contain any character, regardless of the locale
    try:
        with _translate_import_errors():
            _run_command(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print(f"error: {redact_password(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted. Completed results are kept.", file=sys.stderr)
        sys.exit(130)


def _run_command(argv: list[str]) -> None:
    has_command_name = bool(argv) and not argv[0].startswith("-")
    name = argv[0] if has_command_name else "train"
    if (command := COMMANDS.get(name)) is None:
        raise UserError(f"Unknown command {name}.{format_suggestion(name, COMMANDS)} --help lists the commands.")
    parser = CommandParser(name)
    options = parser.parse_options(argv[1:] if has_command_name else argv)
    if not argv or "help" in options:
        sections = [
            parser.format_help().rstrip(),
            None if has_command_name else format_command_list(),
            command.default_model and format_settings_help(options.get("model", command.default_model)),
        ]
        print(*filter(None, sections), sep="\n\n")
        return
    writes_table = "format" in command.forwarded_options
    output_options = {key: options.pop(key) for key in OUTPUT_OPTIONS if writes_table and key in options}
    with _log_to_stderr(validate_option("state", options.pop("state", "info"), LogLevel)):
        command.print_result(load_job(name)(**options), **output_options)


@contextmanager
def _translate_import_errors() -> Iterator[None]:
    """Turn the failed import of a training dependency into a `UserError` that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (module := (error.name or "").partition(".")[0]) not in TRAINING_MODULES:
            raise
        raise build_missing_dependency_error(module) from error


@contextmanager
def _log_to_stderr(level: str) -> Iterator[None]:
    logger = logging.getLogger("recbole_stgcan")
    logger.addHandler(handler := _TerminalHandler() if sys.stderr.isatty() else logging.StreamHandler())
    logger.setLevel(level.upper())
    try:
        yield
    finally:
        logger.removeHandler(handler)
