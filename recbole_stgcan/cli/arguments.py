"""Parsing of command-line arguments into a job's keyword arguments. Values stay strings, which the job validates."""

import argparse
from typing import Any, NoReturn, override

from recbole_stgcan.cli.commands import COMMANDS, collect_options
from recbole_stgcan.errors import UserError, format_suggestion

_REPEATABLE_OPTIONS = {"column", "source", "places", "history", "later"}
_BOOLEAN_ARGUMENTS: dict[str, Any] = {"nargs": "?", "const": "true", "metavar": "true|false"}


class CommandParser(argparse.ArgumentParser):
    """The argument parser of one command. It raises `UserError` instead of exiting.

    Args:
        command_name: A key of `COMMANDS`.
    """

    def __init__(self, command_name: str) -> None:
        super().__init__(
            usage=f"stgcan {command_name} [--key=value ...]    (in a checkout: python run.py ...)",
            description=COMMANDS[command_name].summary,
            argument_default=argparse.SUPPRESS,
            add_help=False,
            allow_abbrev=False,
        )
        self._command_name = command_name
        self._options = collect_options(command_name)
        self.add_argument("-h", "--help", action="store_true", help="Show this help and exit.")
        self.add_argument("--state", action=_StoreOnce, metavar="LEVEL", help="The log level: debug, info or warning.")
        for name, option in self._options.items():
            self.add_argument(
                f"--{name}",
                action="append" if name in _REPEATABLE_OPTIONS else _StoreOnce,
                help=option.description.replace("%", "%%"),
                **(_BOOLEAN_ARGUMENTS if option.is_boolean else {}),
            )

    def parse_options(self, argv: list[str]) -> dict[str, Any]:
        """Return the options in `argv`, which excludes the command name. Omitted options are absent from the result.

        Raises:
            UserError: An option is unknown, lacks its value, has two values, or is required and missing.
        """
        argv = list(map(_normalize_flag, argv))
        unparsed = self.parse_known_args(argv)[1]
        # The valid settings depend on the model, which a config file may select, so the job validates their names.
        for name in dict.fromkeys(item[2:].partition("=")[0] for item in unparsed if item.startswith("--")):
            if not COMMANDS[self._command_name].default_model or not name:
                hint = format_suggestion(name, self._options) or f" `{self._command_name} --help` lists the options."
                raise UserError(f"{self._command_name} has no option --{name}.{hint}")
            self.add_argument(f"--{name}", action=_StoreOnce, help=argparse.SUPPRESS, **_BOOLEAN_ARGUMENTS)
        values = vars(self.parse_args(argv))
        missing_names = [name for name, option in self._options.items() if option.is_required and name not in values]
        if missing_names and "help" not in values:
            raise UserError(f"{self._command_name} requires --{missing_names[0]}. See `{self._command_name} --help`.")
        return values

    @override
    def format_help(self) -> str:
        """Return the help text, with a capitalized first word."""
        return super().format_help().replace("usage:", "Usage:", 1)

    @override
    def error(self, message: str) -> NoReturn:
        """Raise `UserError` with argparse's message."""
        raise UserError(f"{message[0].upper()}{message[1:]}. Options are written --key=value.")


class _StoreOnce(argparse.Action):
    """Stores a value, and rejects a different second value."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if (first_value := vars(namespace).setdefault(self.dest, value)) != value:
            raise UserError(f"--{self.dest} is given twice, as {first_value} and {value}. It accepts one value.")


def _normalize_flag(argument: str) -> str:
    """Convert `--new-only=a-b` to `--new_only=a-b`."""
    name, separator, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{separator}{value}" if argument.startswith("--") else argument
