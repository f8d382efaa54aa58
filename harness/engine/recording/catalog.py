"""The definitions in a script, and the way from a live function or class back to its own."""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import dis
import re
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import torch_private
from .placement import Placement
from .rewrite import first_line

# Top-level statements that give a definition properties which its own text does not show.
COMPANION = re.compile(
    r"\bregister_\w+|allow_in_graph|disallow_in_graph|\blibrary\b|\.define\(|\.impl\(|\bimpl\("
)


@dataclass
class Definition:
    node: Any  # A copy, which may be edited.
    scope: dict[str, Any]  # What it can see of the functions around it.
    function: types.FunctionType | None = None


def cell_values(function: Any) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def global_names(source: str) -> list[str]:
    """The names that a piece of code takes from outside itself."""

    def visit(code: types.CodeType) -> Iterator[str]:
        own = set()
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_NAME":
                own.add(instruction.argval)
            elif instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL") or (
                instruction.opname in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
                and instruction.argval not in own
            ):
                yield instruction.argval
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from visit(constant)

    names = visit(compile(source, "<definition>", "exec", dont_inherit=True))
    return [name for name in dict.fromkeys(names) if not name.startswith("__")]


def as_decorated(value: Any) -> tuple[object, object, int, dict[str, Any]]:
    """It is meant for a value whose decorators were not seen at work.

    A Triton kernel keeps the function that each was given.
    """
    inner = value
    level = 0
    while torch_private.is_triton_kernel(inner):
        inner = inner.fn
        level += 1
    return value, inner, level, {}


@dataclass
class Catalog:
    tree: ast.Module
    namespace: dict[str, Any]
    # Our stand-ins, with what each wraps.
    compiled: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    decorated: dict[int, tuple[Any, Any, int, dict[str, Any]]] = field(default_factory=dict)
    compile_decorators: set[tuple[str, int, int]] = field(default_factory=set)
    classes: dict[int, tuple[type, int, dict[str, Any]]] = field(default_factory=dict)
    transforms: dict[int, tuple[Any, str, dict[str, Any]]] = field(default_factory=dict)
    placement: Placement = field(default_factory=Placement)

    def __post_init__(self) -> None:
        kinds = (ast.FunctionDef, ast.Lambda, ast.ClassDef)
        self.nodes: dict[tuple[str, int], list[Any]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, kinds):
                self.nodes.setdefault(
                    (getattr(node, "name", "<lambda>"), first_line(node)), []
                ).append(node)

    def unwrap(self, value: Any) -> Any:
        while id(value) in self.compiled:
            value = self.compiled[id(value)][1]
        return value

    def enclosing(self, frame: types.FrameType) -> dict[str, object]:
        return {} if frame.f_locals is self.namespace else dict(frame.f_locals)

    def decorate(
        self, name: str, line: int, level: int, decorator: Any
    ) -> Callable[[object], object]:
        scope = self.enclosing(sys._getframe(1))

        def apply(inner: Any) -> object:
            result = decorator(inner)
            if id(result) in self.compiled:
                self.compile_decorators.add((name, line, level))
            else:
                bare = self.unwrap(inner)
                raw = (
                    self.decorated[id(bare)][1]
                    if level > 1 and id(bare) in self.decorated
                    else bare
                )
                self.decorated[id(result)] = (result, raw, level, scope)
            return result

        return apply

    def transformed(self, result: object, text: str) -> object:
        """Note the call that made a function, with what its names stood for: `f = vmap(f)` rebinds
        one.
        """
        if isinstance(result, types.FunctionType):
            visible = {**self.namespace, **sys._getframe(1).f_locals}
            used = {name: visible[name] for name in global_names(text) if name in visible}
            self.transforms.setdefault(id(result), (result, text, used))
        return result

    def build_class(self, body: Any, *args: Any, **kwargs: object) -> object:
        made = builtins.__build_class__(body, *args, **kwargs)
        self.classes[id(made)] = (
            made,
            body.__code__.co_firstlineno,
            self.enclosing(sys._getframe(1)),
        )
        return made

    def quote(self, node: Any) -> Any:
        """A copy without the decorators that compile."""
        node = copy.deepcopy(node)
        for part in ast.walk(node):
            if isinstance(part, (ast.FunctionDef, ast.ClassDef)):
                line = first_line(part)
                count = len(part.decorator_list)
                part.decorator_list = [
                    decorator
                    for index, decorator in enumerate(part.decorator_list)
                    if (part.name, line, count - index) not in self.compile_decorators
                    and not ast.unparse(decorator).startswith("torch.compile(")
                    and ast.unparse(decorator) != "torch.compile"
                ]
        return node

    def find(self, value: object) -> Definition | None:
        if isinstance(value, type):
            return self.find_class(value)
        _, raw, level, scope = self.decorated.get(id(value)) or as_decorated(value)
        if not isinstance(raw, types.FunctionType) or raw.__globals__ is not self.namespace:
            return None
        nodes = self.nodes.get((raw.__code__.co_name, raw.__code__.co_firstlineno), [])
        if len(nodes) != 1 or level > len(getattr(nodes[0], "decorator_list", ())):
            return None
        node = self.quote(nodes[0])
        if isinstance(node, ast.FunctionDef):
            above = {
                ast.dump(decorator)
                for decorator in nodes[0].decorator_list[: len(nodes[0].decorator_list) - level]
            }
            node.decorator_list = [
                decorator for decorator in node.decorator_list if ast.dump(decorator) not in above
            ]
        return Definition(node, {**scope, **cell_values(raw)}, raw)

    def find_class(self, cls: type) -> Definition | None:
        if cls.__module__ != self.namespace.get("__name__"):
            return None
        _, line, scope = self.classes.get(id(cls), (cls, None, {}))
        named = [
            nodes[0]
            for (name, first), nodes in self.nodes.items()
            if name == cls.__name__ and line in (None, first)
        ]
        if len(named) != 1 or not isinstance(named[0], ast.ClassDef):
            return None
        for method in map(self.unwrap, vars(cls).values()):
            method = getattr(method, "__func__", method)
            if isinstance(method, types.FunctionType) and method.__globals__ is self.namespace:
                scope = {**scope, **cell_values(method)}
        return Definition(self.quote(named[0]), scope)

    def assignment(self, name: str) -> ast.stmt | None:
        """The one top-level statement that gives this global its value, if there is just one."""
        found = [
            node
            for node in self.tree.body
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name
        ]
        return copy.deepcopy(found[0]) if len(found) == 1 else None

    def companions(self, names: set[str], uses_operators: bool) -> Iterator[ast.stmt]:
        for node in self.tree.body:
            heads = [node] if isinstance(node, ast.Expr) else getattr(node, "decorator_list", [])
            text = " ".join(map(ast.unparse, heads))
            if not COMPANION.search(text) or re.search(
                r"hook|register_(buffer|parameter|backend)", text
            ):
                continue
            if (
                names & set(global_names(" ".join(f"({ast.unparse(head)});" for head in heads)))
                or uses_operators
            ):
                yield self.quote(node)

    def dotted_imports(self) -> list[str]:
        imports = (node for node in ast.walk(self.tree) if isinstance(node, ast.Import))
        aliases = [alias for node in imports for alias in node.names]
        return [alias.name for alias in aliases if "." in alias.name and not alias.asname]
