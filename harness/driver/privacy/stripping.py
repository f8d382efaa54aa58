"""Source without its comments, and without what was chosen to be left out of it."""

import ast
import copy
import io
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ...core import syntax
from ...core.private_text import neutral_number
from ..source_text import Edit, apply_edits
from .survey import (
    HOLD_STATE,
    Survey,
    defined_name,
    is_docstring,
    is_main_block,
    last_name,
    numbers_in,
    state_statements,
    text_of,
)

# A script keeps its line numbers, which reasons cite. Only model.py has state that a recording
# wrote.
Role = Literal["script", "model", "module"]


@dataclass(frozen=True)
class Omissions:
    # With the neutral string that stands for each.
    texts: Mapping[str, str] = field(default_factory=dict)
    state: frozenset[str] = frozenset()  # Attributes and keys.
    definitions: frozenset[str] = frozenset()
    numbers: bool = False  # Whether long lists of them get neutral values.
    variables: frozenset[str] = frozenset()  # Of the environment, which a reader will not have.


def neutral_texts(texts: list[str]) -> dict[str, str]:
    """Equal strings stay equal and others stay apart, so lookups and comparisons go as they did."""
    return {text: f"text{number}" for number, text in enumerate(dict.fromkeys(texts), 1)}


def state_holders(tree: ast.Module, found: Survey) -> Iterator[ast.Call | ast.Dict]:
    """Where model.py gives the user's own objects and dicts their contents.

    A library's read theirs unseen.
    """
    own = set()
    for statement in state_statements(tree):
        match statement:
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Call(func=ast.Attribute(attr="__new__")) as made,
            ):
                if made.args and last_name(made.args[0]) in {*found.classes, *HOLD_STATE}:
                    own.add(f"vars({name}).update")
        for node in ast.walk(statement):
            is_own = isinstance(node, ast.Call) and (
                last_name(node.func) in {*found.classes, *HOLD_STATE}
                or ast.unparse(node.func) in own
            )
            if isinstance(node, ast.Dict) or (isinstance(node, ast.Call) and is_own):
                yield node


def assigned_attribute(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Attribute(attr=name)]) if name not in ("forward", "data"):
            return name
    return None


def unread_state(code: str, found: Survey) -> list[str]:
    """The attributes and keys that model.py sets and that no code of the program reads."""
    tree = syntax.parse(code)
    names = [assigned_attribute(statement) for statement in state_statements(tree)]
    for holder in state_holders(tree, found):
        names += (
            map(text_of, holder.keys)
            if isinstance(holder, ast.Dict)
            else (word.arg for word in holder.keywords)
        )
    return [name for name in dict.fromkeys(names) if name and name not in found.read]


def drop_state(tree: ast.Module, found: Survey, names: frozenset[str]) -> None:
    for holder in list(state_holders(tree, found)):
        if isinstance(holder, ast.Dict):
            kept = [
                entry
                for entry in zip(holder.keys, holder.values, strict=True)
                if text_of(entry[0]) not in names
            ]
            holder.keys = [key for key, _ in kept]
            holder.values = [value for _, value in kept]
        elif last_name(holder.func) in found.classes:  # It may require every argument.
            for keyword in holder.keywords:
                keyword.value = ast.Constant(None) if keyword.arg in names else keyword.value
        else:
            holder.keywords = [keyword for keyword in holder.keywords if keyword.arg not in names]


def replace_constants(tree: ast.Module, omitted: Omissions) -> None:
    specs = (
        node.format_spec
        for node in ast.walk(tree)
        if isinstance(node, ast.FormattedValue) and node.format_spec
    )
    in_formats = {id(part) for spec in specs for part in ast.walk(spec)}
    for node in ast.walk(tree):
        text = text_of(node) or ""
        if isinstance(node, ast.Constant) and text in omitted.texts and id(node) not in in_formats:
            neutral = omitted.texts[text]
            node.value = neutral.encode() if isinstance(node.value, bytes) else neutral
        elif (
            isinstance(node, ast.Constant)
            and type(node.value) is int
            and str(node.value) in omitted.texts
        ):
            node.value = neutral_number(omitted.texts[str(node.value)])
        for index, number in enumerate(numbers_in(node) if omitted.numbers else ()):
            number.value = float(index % 2) if isinstance(number.value, float) else index % 2


def variable_read_by(node: ast.AST) -> str | None:
    match node:
        case ast.Subscript(value=owner, slice=name, ctx=ast.Load()) if (
            last_name(owner) == "environ"
        ):
            return text_of(name)
        case ast.Call(func=function, args=[name, *_]) if ast.unparse(function).endswith(
            ("getenv", "environ.get")
        ):
            return text_of(name)
    return None


def variables_read(code: str) -> set[str]:
    return set(filter(None, map(variable_read_by, ast.walk(syntax.parse(code)))))


class WithoutVariables(ast.NodeTransformer):
    """Each of them reads as "1", which serves as a text, a number and a switch."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names

    def visit(self, node: ast.AST) -> ast.AST:
        return (
            ast.Constant("1") if variable_read_by(node) in self.names else self.generic_visit(node)
        )


def changed_expressions(old: ast.AST, new: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The outermost ones. Both trees have the same statements."""
    if isinstance(old, ast.expr) and isinstance(new, ast.expr):
        if ast.dump(old) != ast.dump(new):
            yield old, new
        return
    for pair in zip(ast.iter_child_nodes(old), ast.iter_child_nodes(new), strict=True):
        yield from changed_expressions(*pair)


def dropped_statements(tree: ast.Module, role: Role, omitted: Omissions) -> list[ast.stmt]:
    dropped = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and is_docstring(node)]
    if role != "script":
        dropped += [
            node
            for node in tree.body
            if is_main_block(node) or defined_name(node) in omitted.definitions
        ]
    if role == "model":
        dropped += [
            node for node in state_statements(tree) if assigned_attribute(node) in omitted.state
        ]
    return dropped


def removal(statement: ast.stmt, body: list[ast.stmt], is_last_left: bool, role: Role) -> Edit:
    edit = Edit.of(statement, "")
    first_line = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    start = first_line, statement.col_offset
    others = (other for other in body if other is not statement)
    shares_line = any(
        other.lineno == statement.end_lineno or other.end_lineno == first_line for other in others
    )
    if shares_line:
        return Edit(start, edit.end, "pass")
    padding = "\n" * (edit.end[0] - first_line) if role == "script" else ""
    if is_last_left:
        return Edit(start, edit.end, "pass" + padding)
    return Edit((first_line, 0), (edit.end[0] + 1, 0), padding + "\n" if role == "script" else "")


def removals(tree: ast.Module, role: Role, omitted: Omissions) -> Iterator[Edit]:
    dropped = set(dropped_statements(tree, role, omitted))
    blocks = (
        getattr(node, name, None)
        for node in ast.walk(tree)
        for name in ("body", "orelse", "finalbody")
    )
    for body in (block for block in blocks if isinstance(block, list)):
        empties_it = body is not tree.body and dropped.issuperset(body)
        for statement in dropped.intersection(body):
            yield removal(statement, body, empties_it and statement is body[0], role)


def comments(code: str, keeps_lines: bool) -> Iterator[Edit]:
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        if token.type == tokenize.COMMENT:
            before = token.line[: token.start[1]]
            end = len((before + token.string).encode())
            line = token.start[0]
            stays = keeps_lines or before.strip() or not token.line.endswith("\n")
            yield Edit(
                (line, len(before.rstrip().encode())), (line, end) if stays else (line + 1, 0), ""
            )


def strip(code: str, role: Role, found: Survey, omitted: Omissions) -> str:
    code = apply_edits(code, comments(code, keeps_lines=role == "script"))
    tree = syntax.parse(code)
    changed = copy.deepcopy(tree)
    if role == "model":
        drop_state(changed, found, omitted.state)
    WithoutVariables(omitted.variables).visit(changed)
    replace_constants(changed, omitted)
    edits = list(removals(tree, role, omitted))
    title = tree.body[0] if tree.body and is_docstring(tree.body[0]) else None
    for old, new in changed_expressions(tree, changed):
        edit = Edit.of(old, ast.unparse(new))
        lost_lines = edit.end[0] - edit.start[0]
        if role == "script" and lost_lines:
            edit = Edit.of(old, "(" + edit.text + "\n" * lost_lines + ")")
        if not (isinstance(title, ast.Expr) and old is title.value):
            edits.append(edit)
    stripped = apply_edits(code, edits)
    return stripped if role == "script" else stripped.lstrip("\n")
