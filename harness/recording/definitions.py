"""Quoting the script's functions and classes in model.py, with the globals that they use."""

from __future__ import annotations

import ast
import collections
import re
import textwrap
import types
from typing import Any

import torch

from ..core.failures import Refusal
from .catalog import Definition, global_names
from .rewrite import first_line
from .source import spread
from .writer import BaseWriter


def define(writer: BaseWriter, value: Any, definition: Definition, hint: str) -> str:
    """Quote a function or class. One with a closure is quoted inside a function that makes it."""
    node, source = definition.node, writer.source
    own = getattr(node, "name", None)
    defaults = detach_defaults(definition)
    text = source.text(node)
    own = getattr(node, "name", own)
    outer = global_names(f"def _():\n{textwrap.indent(text, ' ')}".replace("nonlocal ", "global "))
    enclosed = [name for name in outer if name in definition.scope and name != own]
    if own and not enclosed and own not in source.bound and (source.is_free(own, value) or own == "build_"):
        source.bound[own] = source.scratch[own] = value
        name = writer.remember(value, own)
        source.definitions.append((first_line(node), text))
    elif not own and not enclosed:
        name = writer.remember(value, source.new_name(hint if hint != "value" else "function", value))
        source.scratch[name] = value
        source.definitions.append((first_line(node), f"{name} = {text}"))
    else:
        name = writer.remember(value, source.new_name(own or "function", value))
        source.scratch[name] = value
        maker = source.new_name(f"make_{name}", None)
        body = f"{text}\nreturn {own}" if own else f"return {text}"
        source.definitions.append(
            (first_line(node), f"def {maker}({', '.join(enclosed)}):\n{textwrap.indent(body, '    ')}")
        )
        given = [writer.write(definition.scope[key], key) for key in models_first(enclosed, definition.scope)]
        keywords = [f"{key}={text}" for key, text in zip(models_first(enclosed, definition.scope), given)]
        source.statements.append(spread(f"{name} = {maker}(", keywords, ")"))
        source.globals.append(name)
        if definition.function is value:
            writer.roots[name] = lambda: value
    for key in models_first([key for key in outer if key not in enclosed and key != own], writer.catalog.namespace):
        provide(writer, key)
    for attribute, values in defaults.items():
        source.statements.append(f"{name}.{attribute} = {writer.write(values, 'default')}")
    return name


def transform(writer: BaseWriter, value: Any, hint: str) -> str:
    _, text, used = writer.catalog.transforms[id(value)]
    given = {name: writer.write(used[name], name) for name in models_first(list(used), used)}
    made = writer.source.text(ast.parse(text, mode="eval"))
    if renamed := {name: text for name, text in given.items() if name != text}:
        made = f"(lambda {', '.join(renamed)}: {made})({', '.join(renamed.values())})"
    name = writer.remember(value, writer.source.new_name(hint, value))
    writer.source.scratch[name] = value
    writer.source.statements.append(f"{name} = {made}")
    return name


def models_first(names: list[str], scope: dict[str, Any]) -> list[str]:
    """So that a parameter is written as a part of its model, and an optimizer after both."""
    ranks = (torch.nn.Module, torch.Tensor, object)
    return sorted(
        names,
        key=lambda name: (
            isinstance(scope.get(name), torch.optim.Optimizer),
            next(i for i, kind in enumerate(ranks) if isinstance(scope.get(name), kind)),
        ),
    )


def detach_defaults(definition: Definition) -> dict[str, Any]:
    """Defaults were worked out when the script defined the function; those that are not literals are set later."""
    function, later = definition.function, {}
    if function is None or getattr(definition.node, "decorator_list", None):
        return {}
    arguments = definition.node.args
    for attribute, nodes in (("__defaults__", arguments.defaults), ("__kwdefaults__", arguments.kw_defaults)):
        if any(isinstance(part, ast.Name) and part.id != "torch" for node in nodes if node for part in ast.walk(node)):
            nodes[:] = [node and ast.Constant(None) for node in nodes]
            later[attribute] = getattr(function, attribute)
    return later


def provide(writer: BaseWriter, name: str) -> None:
    """Give model.py a global that quoted code uses."""
    namespace, source = writer.catalog.namespace, writer.source
    key = "build" if name == "build_" else name
    if name in writer.provided or key not in namespace:
        return
    writer.provided.add(name)
    value = writer.catalog.unwrap(namespace[key])
    if isinstance(value, types.ModuleType):
        source.module(value, name)
        return
    if name == "DEVICE":
        return
    home = None if writer.catalog.find(value) else source.home(value)
    if home and callable(value) and "." not in home[1]:
        source.imports[name] = f"from {home[0].__name__} import {home[1]}" + (f" as {name}" if name != home[1] else "")
        source.packages.add(home[0].__name__.partition(".")[0])
        source.bound[name] = source.scratch[name] = value
        return
    before = len(source.statements)
    try:
        if type(value).__module__.split(".")[0] in ("typing", "logging") or type(value).__name__ == "Library":
            raise Refusal(f"the compiled code uses `{name}`, which cannot be written as source")
        text = writer.write(value, name, name)
    except Refusal:
        if type(value).__module__ == "typing" and hasattr(__import__("typing"), name):
            source.imports[name] = f"from typing import {name}"
            return
        if (statement := writer.catalog.assignment(key)) is None:
            raise
        quote(writer, statement)
        source.bound[name] = source.scratch[name] = value
        return
    source.bound[name] = value
    mentioned = set(global_names(text))
    static = len(source.statements) == before and all(
        key in source.imports or key not in source.scratch for key in mentioned
    )
    if text != name and static:
        source.constants.append(f"{name} = {text}")
        exec(f"{name} = {text}", source.scratch)
    elif text != name:
        source.run(f"{name} = {text}")
    rebound = not static or (text == name and name in writer.roots)
    if rebound and not (text == name and writer.catalog.find(value)):
        source.globals.append(name)
    if text != name and isinstance(value, (list, dict, set, collections.deque)):
        writer.remember(value, name)
    if not writer.catalog.find(value):
        writer.roots[name] = lambda: namespace.get(key)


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
        code = "\n".join([*(text for _, text in writer.source.definitions), *writer.source.statements])
        own = {
            name
            for name, value in writer.source.bound.items()
            if name not in writer.source.imports and value is not None
        }
        for statement in writer.catalog.companions(own, bool(re.search(r"torch\.ops\.(?!aten|prims)", code))):
            quote(writer, statement)
