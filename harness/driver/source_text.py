"""Replacing parts of Python source, found by its syntax tree, and leaving all else as it was
written.
"""

import ast
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

# A line from 1, and a column in bytes of UTF-8, as the syntax tree counts.
Position = tuple[int, int]


@dataclass(frozen=True)
class Edit:
    start: Position
    end: Position
    text: str

    @classmethod
    def of(cls, node: ast.expr | ast.stmt, text: str) -> "Edit":
        assert node.end_lineno is not None and node.end_col_offset is not None
        return cls((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset), text)


def apply_edits(source: str, edits: Iterable[Edit]) -> str:
    """An edit that lies within another is left out."""
    data = source.encode()
    line_starts = [0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]

    def offset(position: Position) -> int:
        return line_starts[position[0] - 1] + position[1]

    parts = []
    done = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, -offset(edit.end))):
        if offset(edit.start) >= done:
            parts += [data[done : offset(edit.start)], edit.text.encode()]
            done = offset(edit.end)
    return b"".join([*parts, data[done:]]).decode()
