"""A generated program as plain data, and its source.

Workers make and run them, and the driver reduces them.
"""

import string
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Optional

Role = Literal["view", "value", "write"]
FIRST_LINE = 5  # Of the body, in a program's source.
ALIASED = "aliased inputs"
INPUT_NAMES = ("x", "y", "z", "w")
VALUE_NAMES = [letter for letter in string.ascii_lowercase[:20] if letter not in "fil"]


@dataclass(frozen=True)
class TensorSpec:
    """All that a tensor is made from."""

    shape: list[int]
    dtype: str
    layout: Optional[str] = None  # A key of varying.layouts.LAYOUTS.
    lowest: int = 0  # Of its values.
    seed: int = 0  # For their order.
    values: Optional[list[int]] = None  # Those of an index or a mask, which must stay as they are.
    # An expression over {0}, for one that shares memory with the program's first input.
    view: Optional[str] = None


@dataclass(frozen=True)
class StatementTemplate:
    """Source in which {0}, {1} and so on stand for tensors.

    That of a view or a value is an expression.
    """

    operator: str
    role: Role
    text: str
    # For which it is known to run, if torch has a sample.
    operands: list[TensorSpec] = field(default_factory=list)
    # Those that torch says it takes. Empty: any may be tried.
    dtypes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Statement:
    operator: str
    role: Role
    text: str
    operands: list[str]
    dtype: str  # Of its first operand.
    target: Optional[str] = None  # A write has none.
    result: Optional[TensorSpec] = None  # An input that could stand in for the target.
    is_sampled: bool = False  # From torch's table.

    @property
    def kind(self) -> str:
        """One bug seldom takes every way of writing a common operator,
        as with `x * 1` and `x * y`.
        """
        return f"{self.operator} as {self.role}" if self.is_sampled else self.text

    def source(self, names: dict[str, str]) -> str:
        text = self.text.format(*(names[operand] for operand in self.operands))
        return f"{names[self.target]} = {text}" if self.target else text


@dataclass(frozen=True)
class GeneratedProgram:
    inputs: list[tuple[str, TensorSpec]]
    statements: list[Statement]
    results: list[str]
    backward: bool = False
    # In a second call, every size that is the first number is the second.
    resized: Optional[tuple[int, int]] = None

    @property
    def names(self) -> dict[str, str]:
        """As they are written."""
        inputs = [
            *INPUT_NAMES,
            *(f"x{number}" for number in range(len(INPUT_NAMES), len(self.inputs))),
        ]
        targets = [statement.target for statement in self.statements if statement.target]
        values = [*VALUE_NAMES, *(f"v{number}" for number in range(len(VALUE_NAMES), len(targets)))]
        return {**dict(zip(dict(self.inputs), inputs)), **dict(zip(targets, values))}

    @property
    def source(self) -> str:
        """Returns the source of a model.py."""
        names = self.names
        lines = [statement.source(names) for statement in self.statements]
        if self.results:
            lines.append(f"return {', '.join(names[result] for result in self.results)}")
        parameters = ", ".join(names[name] for name, _ in self.inputs)
        body = textwrap.indent("\n".join(lines), "    ")
        return f"import torch\n\n\ndef f({parameters}):\n{body}\n\n\ndef build():\n    return f\n"

    def statements_at(self, line: int) -> list[Statement]:
        """The one that stands on this line of its source, if any does."""
        on_each_line = [
            statement for statement in self.statements for _ in statement.text.split("\n")
        ]
        return on_each_line[line - FIRST_LINE :][:1] if line >= FIRST_LINE else []

    @property
    def features(self) -> set[str]:
        """What it has that a bug might need.

        A program with all the features of a known cause is not compiled.
        """
        found = {feature for statement in self.statements for feature in features_of(statement)}
        traits = {
            "backward": self.backward,
            "second call": self.resized is not None,
            ALIASED: any(spec.view for _, spec in self.inputs),
            "strided input": any(spec.layout for _, spec in self.inputs),
        }
        return found | {trait for trait, has_it in traits.items() if has_it}

    def has_any_cause(self, causes: Iterable[list[str]]) -> bool:
        """Each cause is the list of the features that it needs."""
        return any(map(self.features.issuperset, causes))


def features_of(statement: Statement) -> set[str]:
    return {
        statement.role,
        statement.operator,
        statement.kind,
        f"{statement.kind} on {statement.dtype}",
    }
