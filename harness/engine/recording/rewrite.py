"""The edits made to a script's syntax tree: to run it for recording,
and to quote it in model.py.
"""

from __future__ import annotations

import ast
import re
from typing import Any

PLACED = re.compile(r"torch\.(device|Generator)")
LAMBDA_LINES = 1_000_000
# Library calls that make a function of a function. The result has no source, so the call itself is
# quoted.
TRANSFORM = re.compile(
    r"(^|\.)(vmap|grad|grad_and_value|jacrev|jacfwd|hessian|functionalize|disable)$"
    r"|\b(no_grad|enable_grad|inference_mode|autocast)\(.*\)$"
)


def call(name: str, *args: Any) -> ast.Call:
    arguments = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Name(name, ast.Load()), arguments, [])


def first_line(node: Any) -> int:
    """Returns the first line, as a code object reports it."""
    return int(
        min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", []))])
    )


def number_lambdas(tree: ast.AST) -> None:
    """Give each lambda a line of its own, since nothing else tells two on one line apart."""
    for number, node in enumerate(node for node in ast.walk(tree) if isinstance(node, ast.Lambda)):
        node.lineno = node.end_lineno = LAMBDA_LINES + number
        node.col_offset = node.end_col_offset = 0


class ForRecording(ast.NodeTransformer):
    """Lets the script run to its end, and reports what each decorator and transform makes of a
    function.
    """

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        self.generic_visit(node)
        # The test may hold the very call that we are after.
        return ast.copy_location(ast.Expr(node.test), node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        text = (
            ast.unparse(node).replace("__cuda__()", "'cuda'")
            if TRANSFORM.search(ast.unparse(node.func))
            else None
        )
        self.generic_visit(node)
        where = [*node.args, *(keyword.value for keyword in node.keywords)]
        if (
            PLACED.fullmatch(ast.unparse(node.func))
            and len(where) == 1
            and not isinstance(where[0], ast.Starred)
        ):
            literal = getattr(where[0], "value", None) == "cpu"
            return ast.copy_location(call("__placed__", node.func, where[0], literal), node)
        return ast.copy_location(call("__transformed__", node, text), node) if text else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        line = first_line(node)
        count = len(node.decorator_list)
        self.generic_visit(node)
        node.decorator_list = [
            ast.copy_location(
                call("__decorate__", node.name, line, count - index, decorator), decorator
            )
            for index, decorator in enumerate(node.decorator_list)
        ]
        return node


def patched_attributes(tree: ast.Module) -> list[str]:
    """Parts of torch that the script assigns to, other than settings."""
    targets = (
        ast.unparse(target)
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign)
        for target in node.targets
    )
    return [
        name
        for name in targets
        if re.match(r"(torch|F|nn)\.", name) and not re.search(r"config|backends", name)
    ]
