"""Inspection of a plug-in model's code: the setting names that it may read, and a hash that detects edits."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from recbole_stgcan.files import hash_json


def find_identifier_literals(model_class: type) -> set[str]:
    """Return the string literals in a model's code that are public identifiers.

    A RecBole-style model need not declare its settings, but its code names them, as in `config["hidden_size"]`. The
    result is a superset of those names. It comes from the loaded functions' constants, which exist even without source.
    """
    return {
        literal
        for function in _iter_user_functions(model_class)
        for code in _iter_code_objects(function.__code__)
        for constant in code.co_consts
        for literal in (constant if isinstance(constant, tuple) else [constant])
        if isinstance(literal, str) and literal.isidentifier() and not literal.startswith("_")
    }


def compute_source_hash(model_class: type) -> str:
    """Return a hash of the source of a model and its helpers, and of the global constants that they read."""
    parts = set()
    for function in _iter_user_functions(model_class):
        parts.add(_read_source(function))
        values = {name: function.__globals__.get(name) for name in _list_referenced_names(function)}
        parts.update(f"{name}={value!r}" for name, value in values.items() if _is_literal(value))
    return hash_json(sorted(parts))


def _read_source(function: FunctionType) -> str:
    """Return the source of the function's whole file or, in a notebook, of the function alone."""
    with suppress(OSError, SyntaxError):
        if "__file__" not in function.__globals__:
            return inspect.getsource(function)
        source = Path(function.__code__.co_filename).read_bytes()
        if function.__code__ in _iter_code_objects(compile(source, "", "exec")):
            return repr(source)
    # The source is unavailable, or the file was edited after its import: its hash would label results of the old
    # code as results of the new. Bytecode identifies the loaded code, although only within one Python release.
    code_objects = _iter_code_objects(function.__code__)
    return repr([(code.co_code, code.co_names, *filter(_is_literal, code.co_consts)) for code in code_objects])


def _iter_user_functions(model_class: type) -> Iterator[FunctionType]:
    """Yield the model's methods and, transitively, the user-defined helpers that they reference."""
    model_package = model_class.__module__.partition(".")[0]
    stack: list[Any] = [model_class]
    visited = set()
    while stack:
        node = inspect.unwrap(stack.pop())
        if not isinstance(node, type | FunctionType) or node in visited or not _is_user_code(node, model_package):
            continue
        visited.add(node)
        if isinstance(node, type):
            members = (getattr(member, "fget", getattr(member, "__func__", member)) for member in vars(node).values())
            references = [*node.__bases__, *members]
        else:
            yield node
            names = _list_referenced_names(node)
            references = [node.__globals__.get(name) for name in names]
            references += [vars(module).get(name) for module in filter(inspect.ismodule, references) for name in names]
        stack += [reference for reference in references if isinstance(reference, type | FunctionType)]


def _list_referenced_names(function: FunctionType) -> list[str]:
    """Return the global and attribute names that a function uses."""
    return [name for code in _iter_code_objects(function.__code__) for name in code.co_names]


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and all that are nested in it."""
    yield code
    for nested_code in filter(inspect.iscode, code.co_consts):
        yield from _iter_code_objects(nested_code)


def _is_literal(value: object) -> bool:
    """Return whether a value consists of strings and numbers, so that its repr is stable."""
    return all(map(_is_literal, value)) if isinstance(value, tuple | list) else isinstance(value, str | int | float)


def _is_user_code(definition: type | FunctionType, model_package: str) -> bool:
    """Return whether a definition belongs to the model's package or to a module that is not an installed library."""
    package = (definition.__module__ or "").partition(".")[0]
    if package in ("recbole", "recbole_stgcan", *sys.stdlib_module_names):
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return package == model_package or bool(file and {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts))
