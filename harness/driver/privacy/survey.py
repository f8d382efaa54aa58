"""What a program's source holds that its failure may not need: strings, unread state and unused
definitions.
"""

import ast
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ...core import syntax
from ...core.flags import DECLARATIONS, DECLARED
from ...core.private_text import MANY_NUMBERS, may_be_identifier, may_be_private

NAME = re.compile(r"(--?)?[A-Za-z_][\w.-]{0,39}")
TAKE_A_NAME = (
    "getattr",
    "hasattr",
    "setattr",
    "get",
    "getenv",
    "pop",
    "add_argument",
    "__import__",
)
HOLD_STATE = ("SimpleNamespace", "Namespace", "dict")
TAKE_A_PATTERN = ("einsum", "rearrange", "reduce", "repeat", "pack", "unpack")
PATTERN = re.compile(r"[\w ,.()*]{0,80}(->[\w ,.()]{0,80})?")


def last_name(node: ast.AST) -> str:
    """Returns c for `a.b.c`."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def text_of(node: ast.AST | None) -> str | None:
    if isinstance(node, ast.Constant) and isinstance(node.value, bytes):
        return node.value.decode("latin-1")
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def is_main_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and text_of(node.value) is not None


def numbers_in(node: ast.AST) -> list[ast.Constant]:
    """Returns the numbers of a list that holds nothing else, and is long enough to be data."""
    if not isinstance(node, ast.List):
        return []
    parts = list(ast.walk(node))
    numbers = [
        part
        for part in parts
        if isinstance(part, ast.Constant) and isinstance(part.value, int | float)
    ]
    signs_and_lists = sum(
        isinstance(part, ast.List | ast.Load | ast.UnaryOp | ast.USub) for part in parts
    )
    return (
        numbers
        if len(numbers) > MANY_NUMBERS and len(numbers) + signs_and_lists == len(parts)
        else []
    )


def defined_name(statement: ast.stmt) -> str | None:
    """Returns the name for a statement that does nothing but define it.

    A decorator may register what it is given.
    """
    match statement:
        case ast.FunctionDef(name=name, decorator_list=[]) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def names_read(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Name | ast.Attribute) and not isinstance(part.ctx, ast.Store):
            yield last_name(part)
        elif isinstance(part, ast.AugAssign):
            yield last_name(part.target)
        elif isinstance(part, ast.alias):
            yield part.name


def used_as_names(node: ast.AST) -> Iterator[ast.AST]:
    """The operands by which this node looks something up or chooses a branch."""
    match node:
        case ast.Subscript(slice=key) | ast.MatchValue(value=key):
            yield key
        case ast.Compare(left=left, comparators=others):
            yield from itertools.chain.from_iterable(
                getattr(side, "elts", [side]) for side in (left, *others)
            )
        case ast.Call(func=function, args=arguments) if last_name(function) in TAKE_A_NAME:
            yield from arguments[1:2] if last_name(function).endswith("attr") else arguments[:1]
        case ast.keyword(arg="choices" | "action" | "dest", value=value):
            yield from getattr(value, "elts", [value])


def state_statements(tree: ast.Module) -> list[ast.stmt]:
    """Returns the statements of model.py that hold a recorded program's values,
    and not its logic.
    """
    builds = (
        node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "build"
    )
    statements = [*tree.body, *(statement for build in builds for statement in build.body)]
    return [statement for statement in statements if isinstance(statement, ast.Assign | ast.Expr)]


def used_statements(trees: Iterable[ast.Module], roots: Collection[str]) -> list[ast.stmt]:
    """Ends because each round moves at least one definition."""
    statements = [
        statement for tree in trees for statement in tree.body if not is_main_block(statement)
    ]
    used = [statement for statement in statements if defined_name(statement) is None]
    waiting = [statement for statement in statements if defined_name(statement) is not None]
    names = {*roots, *(name for statement in used for name in names_read(statement))}
    while found := [statement for statement in waiting if defined_name(statement) in names]:
        waiting = [statement for statement in waiting if defined_name(statement) not in names]
        names.update(name for statement in found for name in names_read(statement))
        used += found
    return used


@dataclass(frozen=True)
class Survey:
    # Its identifiers, and the strings that serve as such. They are shown with the code.
    names: frozenset[str]
    read: frozenset[str]  # Those of them that its logic reads.
    texts: tuple[str, ...]  # Its other strings.
    classes: frozenset[str]
    unused: frozenset[str]  # Definitions.
    has_numbers: bool

    def is_private(self, text: str) -> bool:
        return text not in self.names and may_be_private(text)


def nodes_of(statements: Iterable[ast.stmt]) -> list[ast.AST]:
    return [node for statement in statements for node in ast.walk(statement)]


def keys_in(nodes: Iterable[ast.AST]) -> set[str]:
    """The strings that serve as names there."""
    texts = (text_of(operand) for node in nodes for operand in used_as_names(node))
    return {text for text in texts if text and NAME.fullmatch(text)}


def identifiers_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {
        str(getattr(node, field, None)) for node in nodes for field in ("id", "attr", "name", "arg")
    }


def strings_in(nodes: list[ast.AST]) -> list[str]:
    """Each once, and without docstrings. A number that may identify someone counts as one."""
    docstrings = {
        id(node.value) for node in nodes if isinstance(node, ast.Expr) and is_docstring(node)
    }
    texts = (text_of(node) for node in nodes if id(node) not in docstrings)
    numbers = (
        str(node.value)
        for node in nodes
        if isinstance(node, ast.Constant) and may_be_identifier(node.value)
    )
    return list(dict.fromkeys([*filter(None, texts), *numbers]))


def patterns_in(nodes: Iterable[ast.AST]) -> set[str]:
    """Returns the patterns that `einsum` and einops are given, such as "b (h d) -> b h d"."""
    calls = (
        node
        for node in nodes
        if isinstance(node, ast.Call) and last_name(node.func).lower() in TAKE_A_PATTERN
    )
    texts = (text_of(argument) for call in calls for argument in call.args)
    return {text for text in texts if text and PATTERN.fullmatch(text)}


def survey(sources: Mapping[str, str], is_bundle: bool, roots: Collection[str] = ()) -> Survey:
    """`sources` are by file name. `roots` are definitions that something outside them uses."""
    trees = {name: syntax.parse(code) for name, code in sources.items()}
    everything = [statement for tree in trees.values() for statement in tree.body]
    used = everything
    in_state: set[ast.AST] = set()
    if is_bundle:
        used = used_statements(trees.values(), {"build", "DEVICE", "BACKEND", DECLARED, *roots})
        in_state = set(nodes_of(state_statements(trees["model.py"])))
    nodes = nodes_of(used)
    keys = keys_in(node for node in nodes if node not in in_state) | set(DECLARATIONS)
    names = keys | identifiers_in(nodes) | patterns_in(nodes)
    # A dict may be passed with `**`.
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    unused = set(map(defined_name, everything)) - set(map(defined_name, used))
    strings = strings_in(nodes_of(everything))
    texts = tuple(text for text in strings if text not in names and may_be_private(text))
    classes = frozenset(node.name for node in nodes if isinstance(node, ast.ClassDef))
    return Survey(
        names=frozenset(names),
        read=frozenset(keys.union(parameters, *map(names_read, used))),
        texts=texts,
        classes=classes,
        unused=frozenset(filter(None, unused)),
        has_numbers=any(map(numbers_in, nodes)),
    )
