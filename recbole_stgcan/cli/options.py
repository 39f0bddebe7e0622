"""Generation of command-line options from function signatures, docstrings and Pydantic models."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable
from typing import NamedTuple, get_args

from pydantic import BaseModel

# A Google-style entry: its name is indented by four spaces, and its continuation lines by more.
_ARGUMENT_ENTRY = re.compile(r"^ {4}(\w+): (.*(?:\n {5,}.*)*)", re.MULTILINE)


class Option(NamedTuple):
    """A command-line option.

    Attributes:
        description: The text in `--help`.
        is_boolean: Whether the value may be omitted, which means true.
        is_required: Whether the job has no default for it.
    """

    description: str
    is_boolean: bool = False
    is_required: bool = False


type Options = dict[str, Option]


def extract_model_options(model: type[BaseModel]) -> Options:
    """Return an option for each field of a Pydantic model, with the field's description."""
    return {
        name: Option(
            field.description or "", bool in (field.annotation, *get_args(field.annotation)), field.is_required()
        )
        for name, field in model.model_fields.items()
    }


def extract_function_options(function: Callable) -> Options:
    """Return an option for each named parameter of `function`, described by the `Args:` section of its docstring."""
    section = (inspect.getdoc(function) or "").partition("\nArgs:\n")[2].partition("\n\n")[0]
    descriptions = {name: " ".join(text.split()) for name, text in _ARGUMENT_ENTRY.findall(section)}
    options = {}
    # Annotations stay strings, because some name types that are imported only for type checking.
    for name, parameter in inspect.signature(function, annotation_format=Format.STRING).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            is_required = parameter.default is parameter.empty
            description = descriptions.get(name, "")
            if not is_required and parameter.default is not None:
                description += f" The default is {str(parameter.default).replace('False', 'false')}."
            options[name] = Option(description, "bool" in parameter.annotation.split(" | "), is_required)
    return options
