"""Parsing Python source, from any thread."""

import ast
import os
import threading
from typing import Literal

# Early releases of Python 3.11 and 3.12 raise SystemError where two threads build a tree at once
# (cpython#106905).
parsing = threading.Lock()
os.register_at_fork(
    before=parsing.acquire, after_in_parent=parsing.release, after_in_child=parsing.release
)


def tree_of(source: str, path: str, mode: Literal["exec", "eval"]) -> ast.AST:
    with parsing:
        return ast.parse(source, path, mode)  # noqa: TID251


def parse(source: str, path: str = "<unknown>") -> ast.Module:
    tree = tree_of(source, path, "exec")
    assert isinstance(tree, ast.Module)
    return tree


def parse_expression(source: str) -> ast.expr:
    tree = tree_of(source, "<unknown>", "eval")
    assert isinstance(tree, ast.Expression)
    return tree.body
