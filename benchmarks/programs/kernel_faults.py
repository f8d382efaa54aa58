"""Planting one fault at a time in the source of a kernel file.

Each rule is applied wherever it fits.
"""

import ast
import copy
from collections.abc import Callable, Iterator

Rule = Callable[[ast.AST], Iterator[ast.AST]]  # From a node, what it may be replaced with.
SIZES = {"height": "width", "width": "height", "depth": "width"}


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def is_call(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(names)


def masks(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Call) and any(keyword.arg == "mask" for keyword in node.keywords):
        yield ast.Call(node.func, node.args, [])
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from (node.left, node.right)
    if is_call(node, "tl.where") and ast.unparse(node.args[0]) == "inside":
        yield node.args[1]


def bounds(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.GtE):
        yield ast.Compare(
            node.left,
            [ast.LtE() if isinstance(node.ops[0], ast.Lt) else ast.Gt()],
            node.comparators,
        )
    if is_call(node, ".cdiv"):
        yield expression("{} // {}".format(*map(ast.unparse, node.args)))


def strides(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Name) and node.id == "column_stride":
        yield expression("1")
    if isinstance(node, ast.Name) and node.id == "row_stride":
        yield expression("width")
    if (
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Mult)
        and ast.unparse(node.right) in ("width", "half")
    ):
        yield ast.BinOp(node.left, ast.Mult(), expression("BLOCK"))
    if (
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Mult)
        and ast.unparse(node.right) in SIZES
    ):
        yield ast.BinOp(node.left, ast.Mult(), expression(SIZES[ast.unparse(node.right)]))
    if is_call(node, ".contiguous"):
        yield node.func.value


def initial_values(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Call) and ast.unparse(node) == "float('-inf')":
        yield from map(expression, ("0.0", "-1e4"))
    if isinstance(node, ast.keyword) and node.arg == "other" and ast.unparse(node.value) == "0.0":
        yield ast.keyword("other", expression("1.0"))
    if is_call(node, "tl.full") and ast.unparse(node.args[1]) == "0.0":
        yield ast.Call(node.func, [node.args[0], expression("1.0"), node.args[2]], [])
    if is_call(node, ".new_zeros"):
        yield expression(ast.unparse(node).replace("new_zeros", "new_empty"))


def accumulator_types(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Attribute) and node.attr == "float32":
        yield ast.Attribute(node.value, "float16")


def constants(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Constant) and isinstance(node.value, float) and node.value:
        yield from (ast.Constant(node.value * factor) for factor in (1.001, 0.0))
    if is_call(node, "tl.max") and ast.unparse(node.args[0]) == "x":
        yield expression("0.0")
    if is_call(node, "tl.load") and ast.unparse(node.args[0]).startswith(("weight", "bias")):
        yield expression("1.0" if ast.unparse(node.args[0]).startswith("weight") else "0.0")


RULES: dict[str, Rule] = {
    "masks": masks,
    "bounds": bounds,
    "strides": strides,
    "initial values": initial_values,
    "accumulator types": accumulator_types,
    "constants": constants,
}


def candidates_nodes(tree: ast.Module) -> list[ast.AST]:
    """Those of the kernel and of ModelNew."""
    own = [
        one
        for one in tree.body
        if getattr(one, "decorator_list", None) or getattr(one, "name", "") == "ModelNew"
    ]
    return [node for statement in own for node in ast.walk(statement)]


class Replace(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self.old = old
        self.new = new

    def visit(self, node: ast.AST) -> ast.AST:
        return self.new if node is self.old else self.generic_visit(node)


def planted(source: str) -> Iterator[tuple[str, str, str]]:
    """The kind of each fault, what was changed, and the whole source with it."""
    tree = ast.parse(source)
    for kind, rule in RULES.items():
        for number, node in enumerate(candidates_nodes(tree)):
            for new in rule(node):
                changed = copy.deepcopy(tree)
                changed = Replace(candidates_nodes(changed)[number], new).visit(changed)
                yield (
                    kind,
                    f"line {node.lineno}: {ast.unparse(node)} -> {ast.unparse(new)}",
                    ast.unparse(changed),
                )
