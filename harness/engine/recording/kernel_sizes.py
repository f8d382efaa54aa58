"""Scaling down the shapes of a file in KernelBench's form, by halving the numbers that they are
made from.

Equal numbers are halved together, so that sizes which must match still do. Each step is tried on
the meta device, where a tensor takes no memory, and is kept if the reference still runs and has
less to compute.
"""

from __future__ import annotations

import ast
from typing import Any

import torch

from ...core import syntax
from ..numerics.tensors import tensors_in
from ..numerics.work import Work
from ..sides import without_gpu
from ..torch_private.kernels import standing_in

MAKE_INPUTS = ("get_inputs", "get_init_inputs")
SMALLEST_SIZE = 4
# A number that shrinks the work by less than this is no size, or not one that matters.
LEAST_GAIN = 0.98
# Times the target. Larger steps are taken from there, since each runs the whole reference.
FAR_TOO_LARGE = 256


def names_bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    nodes = list(ast.walk(statement))
    imported = {
        (node.asname or node.name).partition(".")[0]
        for node in nodes
        if isinstance(node, ast.alias)
    }
    defined = {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    assigned = {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    return imported | defined | assigned


def names_read(statement: ast.stmt) -> set[str]:
    return {
        node.id
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }


def needed_for(tree: ast.Module, names: set[str]) -> list[ast.stmt]:
    """The statements that define these names, and all that those use.

    Building the kernels may well need a GPU.
    """
    statements = [
        one for one in tree.body if not (isinstance(one, ast.If) and "__name__" in names_read(one))
    ]
    while True:
        chosen = [one for one in statements if names_bound(one) & names]
        used = names.union(*map(names_read, chosen))
        if used == names:
            return chosen
        names = used


def is_setting(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith(
        "torch.set_default_dtype("
    )


class KernelSource:
    def __init__(self, text: str, path: str) -> None:
        self.text = text
        self.path = path
        statements = needed_for(syntax.parse(text), set(MAKE_INPUTS))
        own = [one for one in statements if not isinstance(one, ast.ClassDef)]
        constants = [
            node for one in own for node in ast.walk(one) if isinstance(node, ast.Constant)
        ]
        exponents = {id(exponent_of(node)) for one in own for node in ast.walk(one)}
        self.numbers: list[Any] = [node for node in constants if type(node.value) is int]
        self.exponents = {node.value for node in self.numbers if id(node) in exponents}

    def with_sizes(self, sizes: dict[int, int]) -> str:
        lines = [line.encode() for line in self.text.split("\n")]  # A node's columns count bytes.
        for node in sorted(self.numbers, key=lambda node: -node.col_offset):
            if node.value in sizes:
                line = lines[node.lineno - 1]
                new = str(sizes[node.value]).encode()
                lines[node.lineno - 1] = line[: node.col_offset] + new + line[node.end_col_offset :]
        return b"\n".join(lines).decode()

    def execute(self, sizes: dict[int, int], device: str) -> dict[str, Any]:
        """Executes only the reference and its inputs."""
        tree = syntax.parse(self.with_sizes(sizes), self.path)
        needed = needed_for(tree, {"Model", "*", "torch", *MAKE_INPUTS})
        tree.body = [
            one for one in tree.body if one in needed or is_setting(one) or is_future_import(one)
        ]
        namespace = {"__name__": __name__, "__file__": self.path, **without_gpu.NAMES}
        exec(without_gpu.compile_for(tree, self.path, device), namespace)
        return namespace


def exponent_of(node: ast.AST) -> ast.expr | None:
    return (
        node.right
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Pow, ast.LShift))
        else None
    )


def is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def elements(source: KernelSource, sizes: dict[int, int], runs_forward: bool) -> int | None:
    """Of its inputs, its weights and all that it computes. None where that fails."""
    work = Work()
    try:
        with torch.device("meta"), torch.no_grad(), standing_in("meta"):
            namespace = source.execute(sizes, "meta")
            model = namespace["Model"](*namespace["get_init_inputs"]())
            inputs = namespace["get_inputs"]()
            if runs_forward:
                with work:
                    model(*inputs)
    except Exception:
        return None
    return work.total + sum(
        tensor.numel() for tensor in (*tensors_in(list(inputs)), *model.parameters())
    )


def smaller(number: int, divisor: int, is_exponent: bool) -> int:
    """An odd size stays odd."""
    return number - divisor // 2 if is_exponent else (number // divisor) | (number & 1)


def scaled_down(source: KernelSource, most: int, target: int) -> dict[int, int]:
    """The new value of each number that changes.

    Each round shrinks a number or gives one up, so it ends.
    """
    # It does not where it reads a tensor's values.
    runs_forward = elements(source, {}, True) is not None
    total = elements(source, {}, runs_forward)
    if total is None or total <= most:
        return {}
    sizes = {node.value: node.value for node in source.numbers if node.value >= 2 * SMALLEST_SIZE}
    free = set(sizes)

    def magnitude(number: int) -> int:
        return int(2 ** sizes[number] if number in source.exponents else sizes[number])

    while free and total > target:
        number = max(sorted(free), key=magnitude)
        divisor = 4 if total > FAR_TOO_LARGE * target and magnitude(number) >= FAR_TOO_LARGE else 2
        changed = {**sizes, number: smaller(sizes[number], divisor, number in source.exponents)}
        less = elements(source, changed, runs_forward) if changed[number] >= SMALLEST_SIZE else None
        if less is not None and less < LEAST_GAIN * total:
            sizes = changed
            total = less
        else:
            free.remove(number)
    return {old: new for old, new in sizes.items() if old != new}
