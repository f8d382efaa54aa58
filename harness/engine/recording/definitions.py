"""Quoting the script's functions and classes in model.py, with the globals that they use."""

from __future__ import annotations

import ast
import collections
import re
import textwrap
import types
import typing

import torch

from ...core import syntax
from ...core.failures import Refusal
from .catalog import Definition, global_names
from .rewrite import first_line
from .source import spread
from .writer import BaseWriter


def define(writer: BaseWriter, value: object, definition: Definition, hint: str) -> str:
    """Quote a function or class. One with a closure is quoted inside a function that makes it."""
    node = definition.node
    source = writer.source
    defaults = detach_defaults(definition)
    text = source.text(node)
    own = getattr(node, "name", None)  # Only now, since quoting it may have renamed it.
    outer = global_names(f"def _():\n{textwrap.indent(text, ' ')}".replace("nonlocal ", "global "))
    enclosed = [name for name in outer if name in definition.scope and name != own]
    if (
        own
        and not enclosed
        and own not in source.bound
        and (source.is_free(own, value) or own == "build_")
    ):
        source.bound[own] = source.scratch[own] = value
        name = writer.remember(value, own)
        source.definitions.append((first_line(node), text))
    elif not own and not enclosed:
        name = writer.remember(
            value, source.new_name(hint if hint != "value" else "function", value)
        )
        source.scratch[name] = value
        source.definitions.append((first_line(node), f"{name} = {text}"))
    else:
        name = define_with_closure(writer, value, definition, text, enclosed)
    for key in models_first(
        [key for key in outer if key not in enclosed and key != own], writer.catalog.namespace
    ):
        provide(writer, key)
    for attribute, values in defaults.items():
        source.statements.append(f"{name}.{attribute} = {writer.write(values, 'default')}")
    return name


def define_with_closure(
    writer: BaseWriter, value: object, definition: Definition, text: str, enclosed: list[str]
) -> str:
    source = writer.source
    own = getattr(definition.node, "name", None)
    name = writer.remember(value, source.new_name(own or "function", value))
    source.scratch[name] = value
    maker = source.new_name(f"make_{name}", None)
    body = textwrap.indent(f"{text}\nreturn {own}" if own else f"return {text}", "    ")
    source.definitions.append(
        (first_line(definition.node), f"def {maker}({', '.join(enclosed)}):\n{body}")
    )
    keywords = [
        f"{key}={writer.write(definition.scope[key], key)}"
        for key in models_first(enclosed, definition.scope)
    ]
    source.statements.append(spread(f"{name} = {maker}(", keywords, ")"))
    source.globals.append(name)
    if definition.function is value:
        writer.roots[name] = lambda: value
    return name


def transform(writer: BaseWriter, value: object, hint: str) -> str:
    _, text, used = writer.catalog.transforms[id(value)]
    given = {name: writer.write(used[name], name) for name in models_first(list(used), used)}
    made = writer.source.text(syntax.parse_expression(text))
    if renamed := {name: text for name, text in given.items() if name != text}:
        made = f"(lambda {', '.join(renamed)}: {made})({', '.join(renamed.values())})"
    name = writer.remember(value, writer.source.new_name(hint, value))
    writer.source.scratch[name] = value
    writer.source.statements.append(f"{name} = {made}")
    return name


def models_first(names: list[str], scope: dict[str, object]) -> list[str]:
    """So that a parameter is written as a part of its model, and an optimizer after both."""
    ranks = (torch.nn.Module, torch.Tensor, object)
    return sorted(
        names,
        key=lambda name: (
            isinstance(scope.get(name), torch.optim.Optimizer),
            next(i for i, kind in enumerate(ranks) if isinstance(scope.get(name), kind)),
        ),
    )


def detach_defaults(definition: Definition) -> dict[str, object]:
    """Defaults were worked out when the script defined the function; those that are not literals
    are set later.
    """
    function = definition.function
    later = {}
    if function is None or getattr(definition.node, "decorator_list", None):
        return {}
    arguments = definition.node.args
    for attribute, nodes in (
        ("__defaults__", arguments.defaults),
        ("__kwdefaults__", arguments.kw_defaults),
    ):
        parts = [part for node in nodes if node for part in ast.walk(node)]
        if any(isinstance(part, ast.Name) and part.id != "torch" for part in parts):
            nodes[:] = [node and ast.Constant(None) for node in nodes]
            later[attribute] = getattr(function, attribute)
    return later


def provide(writer: BaseWriter, name: str) -> None:
    """Give model.py a global that quoted code uses."""
    namespace = writer.catalog.namespace
    key = "build" if name == "build_" else name
    if name in writer.provided or key not in namespace:
        return
    writer.provided.add(name)
    value = writer.catalog.unwrap(namespace[key])
    if isinstance(value, types.ModuleType):
        writer.source.module(value, name)
        return
    if name == "DEVICE" or import_from_library(writer, name, value):
        return
    statements_before = len(writer.source.statements)
    try:
        expression = write_global(writer, name, value)
    except Refusal:
        if not repeat_scripts_statement(writer, name, key, value):
            raise
        return
    bind_global(
        writer,
        name,
        value,
        expression,
        needs_build=len(writer.source.statements) > statements_before,
    )
    if not writer.catalog.find(value):
        writer.roots[name] = lambda: namespace.get(key)


def import_from_library(writer: BaseWriter, name: str, value: object) -> bool:
    source = writer.source
    home = None if writer.catalog.find(value) else source.home(value)
    if home is None or not callable(value) or "." in home[1]:
        return False
    module, own_name = home
    alias = "" if name == own_name else f" as {name}"
    source.imports[name] = f"from {module.__name__} import {own_name}{alias}"
    source.packages.add(module.__name__.partition(".")[0])
    source.bound[name] = source.scratch[name] = value
    return True


def write_global(writer: BaseWriter, name: str, value: object) -> str:
    package = type(value).__module__.partition(".")[0]
    if package in ("typing", "logging") or type(value).__name__ == "Library":
        raise Refusal(f"the compiled code uses `{name}`, which cannot be written as source")
    return writer.write(value, name, name)


def repeat_scripts_statement(writer: BaseWriter, name: str, key: str, value: object) -> bool:
    """It is meant for a value that cannot be written. `key` is its name in the script."""
    source = writer.source
    if type(value).__module__ == "typing" and hasattr(typing, name):
        source.imports[name] = f"from typing import {name}"
        return True
    statement = writer.catalog.assignment(key)
    if statement is None:
        return False
    quote(writer, statement)
    source.bound[name] = source.scratch[name] = value
    return True


def bind_global(
    writer: BaseWriter, name: str, value: object, expression: str, needs_build: bool
) -> None:
    """Binds the name as a constant at the top of model.py if that is possible, and otherwise within
    build().
    """
    source = writer.source
    source.bound[name] = value
    uses_built_value = any(
        used in source.scratch and used not in source.imports for used in global_names(expression)
    )
    is_constant = not needs_build and not uses_built_value
    if expression == name:  # Writing it has bound it.
        if not writer.catalog.find(value) and (not is_constant or name in writer.roots):
            source.globals.append(name)
        return
    if is_constant:
        source.constants.append(f"{name} = {expression}")
        exec(f"{name} = {expression}", source.scratch)
    else:
        source.run(f"{name} = {expression}")
        source.globals.append(name)
    if isinstance(value, (list, dict, set, collections.deque)):
        writer.remember(value, name)


def quote(writer: BaseWriter, statement: ast.stmt) -> None:
    text = writer.source.text(statement)
    if all(text != quoted for _, quoted in writer.source.definitions):
        writer.source.definitions.append((first_line(statement), text))
        writer.provided.add(getattr(statement, "name", ""))
        for name in global_names(text):
            provide(writer, name)


def add_companions(writer: BaseWriter) -> None:
    """Repeat until nothing is added, which ends because a script has finitely many statements."""
    count = -1
    while count != len(writer.source.definitions):
        count = len(writer.source.definitions)
        code = "\n".join(
            [*(text for _, text in writer.source.definitions), *writer.source.statements]
        )
        own = {
            name
            for name, value in writer.source.bound.items()
            if name not in writer.source.imports and value is not None
        }
        for statement in writer.catalog.companions(
            own, bool(re.search(r"torch\.ops\.(?!aten|prims)", code))
        ):
            quote(writer, statement)
