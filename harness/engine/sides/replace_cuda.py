"""Putting another device wherever source names the GPU."""

from __future__ import annotations

import ast
import re

from ...core import syntax

CUDA = re.compile(r"cuda(:\d+)?")


class ReplaceCuda(ast.NodeTransformer):
    """Puts an expression wherever the code names the GPU."""

    def __init__(self, device: str) -> None:
        self.device = device

    def stand_in(self, node: ast.expr) -> ast.expr:
        expression = syntax.parse_expression(self.device)
        for part in ast.walk(expression):
            ast.copy_location(part, node)
        return expression

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return (
            self.stand_in(node)
            if isinstance(node.value, str) and CUDA.fullmatch(node.value)
            else node
        )

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        names_card = len(node.values) == 2 and getattr(node.values[0], "value", None) == "cuda:"
        return self.stand_in(node) if names_card else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`device == "cuda"` guards code that needs a real GPU, so it keeps its meaning."""
        sides = [
            side if isinstance(side, (ast.Constant, ast.Tuple, ast.List)) else self.visit(side)
            for side in (node.left, *node.comparators)
        ]
        node.left, *node.comparators = sides
        return node

    def visit_MatchValue(self, node: ast.AST) -> ast.AST:
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name.endswith("cuda.amp.autocast"):
            node.func = syntax.parse_expression("torch.autocast")
            if node.args:
                node.keywords.append(ast.keyword("enabled", node.args[0]))
            node.args = [self.stand_in(node)]
        elif isinstance(node.func, ast.Attribute) and node.func.attr == "cuda":
            node.args = [self.stand_in(node)]
            node.func.attr = "to"
            node.keywords = []
        autocasts = (
            name.endswith("autocast") and len(node.args) < 2 and self.device in ast.unparse(node)
        )
        if autocasts and not any(keyword.arg in ("dtype", None) for keyword in node.keywords):
            # The CPU's is bfloat16.
            half = "__import__('torch').float16" if "(" in self.device else "torch.float16"
            node.keywords.append(ast.keyword("dtype", syntax.parse_expression(half)))
        return node
