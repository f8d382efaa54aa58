"""Cutting source, for a failure that vanishes once its program is traced."""

import ast
from collections.abc import Collection, Iterator

from ...core import syntax

COMPOUND = (ast.FunctionDef, ast.ClassDef, ast.For, ast.While, ast.If, ast.With, ast.Try)


def statements(tree: ast.Module) -> list[ast.stmt]:
    """Returns the statements that may go, in the order they are written.

    Imports and returns stay.
    """
    fixed = (ast.Import, ast.ImportFrom, ast.Return, ast.Pass, ast.Global, ast.Nonlocal)
    found = (
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and not isinstance(node, fixed)
    )
    return sorted(
        (n for n in found if getattr(n, "name", "") != "build"),
        key=lambda node: (node.lineno, node.col_offset),
    )


def count_statements(code: str) -> int:
    return sum(not isinstance(node, COMPOUND) for node in statements(syntax.parse(code)))


def without(code: str, numbers: Collection[int]) -> str:
    tree = syntax.parse(code)
    gone = {id(node) for number, node in enumerate(statements(tree)) if number in numbers}
    for node in list(ast.walk(tree)):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, name, None), list) and block:
                block[:] = [part for part in block if id(part) not in gone]
                if not block and name == "body":
                    block.append(ast.Pass())
    return ast.unparse(tree) + "\n"


def operands(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        parts = [
            *node.args[:1],
            *(
                part
                for part in receiver
                if ast.unparse(part).split(".")[0] not in ("torch", "F", "nn", "self")
            ),
        ]
    else:
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    return [part for part in parts if not isinstance(part, ast.Constant | ast.Starred)]


class Replace(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self.old = old
        self.new = new

    def visit(self, node: ast.AST) -> ast.AST:
        return self.new if node is self.old else self.generic_visit(node)


def operations(tree: ast.AST) -> list[ast.AST]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp)]


def simplifications(code: str) -> Iterator[str]:
    """The code with one operation replaced by one of its operands."""
    for number, operation in enumerate(operations(syntax.parse(code))):
        for choice in range(len(operands(operation))):
            tree = syntax.parse(code)
            target = operations(tree)[number]
            yield ast.unparse(Replace(target, operands(target)[choice]).visit(tree)) + "\n"
