"""Growing a program a statement at a time.

Each is run in eager as it is added, so every program is valid.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...core.programs import GeneratedProgram, Role, Statement, StatementTemplate, TensorSpec
from .. import torch_private
from ..numerics.tensors import dtype_name
from ..varying.layouts import LAYOUTS
from .defined import NotDefined, OnlyDefined, require_defined, require_ordinary
from .tensors import make_tensor, spec_of

# Some sizes lie beyond a vector's width, and leave a remainder.
SHAPES = (
    (4, 4),
    (6, 8),
    (8,),
    (36,),
    (70,),
    (2, 4, 6),
    (3, 35),
    (18, 18),
    (1, 6),
    (2, 3, 4, 4),
    (2, 4, 1, 6),
)
DTYPE_WEIGHTS = {
    "float32": 7,
    "float64": 1,
    "bfloat16": 1,
    "float16": 1,
    "int64": 2,
    "int32": 2,
    "int16": 0.5,
    "int8": 1,
    "uint8": 1.5,
    "bool": 1,
}
LOWEST_VALUES = (-3, -3, 0, 1, 1, 100)
VIEWS_OF_FIRST_INPUT = ("{0}", "{0}[1:]", "{0}.detach()", "{0}.transpose(0, -1)")
# For one program, the weights of our views, values and writes, and of torch's sampled values and
# writes. Wrong results come mostly of views and writes, and torch's operators take several times as
# long to compile.
MIXES = (*[(3, 3, 3, 0.2, 0.3)] * 3, (1, 2, 1, 4, 1), (1, 1, 0.2, 7, 0.5))
LENGTHS = (6, 12)
TRIES = 60
RECENT = 3  # Most statements continue from one of this many latest tensors.


@dataclass(frozen=True)
class Style:
    """What programs must agree on to be compiled as one."""

    backward: bool = False
    second_call: bool = False


class Vocabulary:
    def __init__(self, templates: Sequence[StatementTemplate], wanted: Sequence[str]) -> None:
        def of_role(templates: Sequence[StatementTemplate], role: str) -> list[StatementTemplate]:
            return [template for template in templates if template.role == role]

        self.wanted = set(wanted)
        idioms = [template for template in templates if not template.operands]
        chosen = [one for one in templates if (one.operator in wanted if wanted else one.operands)]
        others = [template for template in chosen if template.role != "write"] or chosen
        self.groups = [*(of_role(idioms, role) for role in ("view", "value", "write")), others]
        self.groups.append(of_role(chosen, "write") or chosen)


class Grower:
    def __init__(self, draw: random.Random, style: Style) -> None:
        self.draw = draw
        self.style = style
        self.dtype = (
            "float32"
            if style.backward
            else draw.choices(list(DTYPE_WEIGHTS), list(DTYPE_WEIGHTS.values()))[0]
        )
        # Of the inputs, also of those that no statement came to use.
        self.specs: dict[str, TensorSpec] = {}
        self.statements: list[Statement] = []
        self.scope: dict[str, Any] = {"torch": torch}
        self.pool: list[str] = []  # The tensors that later statements may use.
        first = self.new_input(draw.choice(SHAPES), self.dtype)
        self.pool.append(first)
        if not style.backward and draw.random() < 0.15:
            alias = replace(self.specs[first], view=draw.choice(VIEWS_OF_FIRST_INPUT))
            self.pool.append(self.add_input(alias))

    def add_input(self, spec: TensorSpec) -> str:
        name = f"input{len(self.specs)}"
        self.specs[name] = spec
        if spec.view:
            self.scope[name] = eval(spec.view.format("input0"), self.scope)
        else:
            self.scope[name] = make_tensor(spec, self.style.backward)
        return name

    def new_input(self, shape: Sequence[int], dtype: str) -> str:
        draw = self.draw
        layout = draw.choice(["transposed", *LAYOUTS]) if draw.random() < 0.3 else None
        lowest = draw.choice(LOWEST_VALUES[:-1] if "float" in dtype else LOWEST_VALUES)
        return self.add_input(TensorSpec(list(shape), dtype, layout, lowest, draw.randrange(100)))

    def like(self, first: str) -> str:
        """Another operand of the same shape."""
        tensor = self.scope[first]
        alike = [name for name in self.pool if self.scope[name].shape == tensor.shape]
        if alike and self.draw.random() < 0.6:
            return self.draw.choice(alike)
        return self.new_input(tensor.shape, dtype_name(tensor.dtype))

    def recent(self) -> str:
        return self.draw.choice(self.pool[-RECENT:] if self.draw.random() < 0.8 else self.pool)

    def operands_of_sample(self, template: StatementTemplate) -> list[str]:
        """Tensors of the sample's own shapes are known to fit together,
        and others are worth a try.
        """
        sample, *others = template.operands
        first = self.recent()
        has_index = any(spec.values is not None for spec in others)
        fits = dtype_name(self.scope[first].dtype) in template.dtypes
        fits &= list(self.scope[first].shape) == sample.shape or not has_index
        if not fits or self.draw.random() < 0.35:
            first = self.new_input(
                sample.shape, self.dtype if self.dtype in template.dtypes else sample.dtype
            )
        dtype = dtype_name(self.scope[first].dtype)

        def other(spec: TensorSpec) -> str:
            if spec.values is not None:
                return self.add_input(spec)
            chosen = self.like(first) if spec.shape == sample.shape else None
            is_of_dtype = chosen is not None and dtype_name(self.scope[chosen].dtype) == dtype
            return chosen if chosen and is_of_dtype else self.new_input(spec.shape, dtype)

        return [first, *map(other, others)]

    def operands(self, template: StatementTemplate) -> list[str]:
        if template.operands:
            return self.operands_of_sample(template)
        first = self.recent()
        return [first, self.like(first)] if "{1}" in template.text else [first]

    def add_write(self, statement: Statement) -> None:
        with OnlyDefined():
            exec(statement.text.format(*statement.operands), self.scope)
        require_ordinary(self.scope[statement.operands[0]])
        self.statements.append(statement)

    def add_value(self, statement: Statement) -> None:
        with OnlyDefined():
            value = eval(statement.text.format(*statement.operands), self.scope)
        text = statement.text
        if isinstance(value, (list, tuple)):
            chosen = self.draw.randrange(len(value))
            text = f"{text}[{chosen}]"
            value = value[chosen]
        require_ordinary(value)
        is_view = torch_private.storage_id(value) == torch_private.storage_id(
            self.scope[statement.operands[0]]
        )
        target = f"value{len(self.statements)}"
        role: Role = "view" if is_view else "value"
        self.statements.append(
            replace(statement, role=role, text=text, target=target, result=spec_of(value))
        )
        self.scope[target] = value
        self.pool.append(target)

    def try_template(self, template: StatementTemplate) -> None:
        with contextlib.suppress(Exception):  # Eager decides what is valid.
            operands = self.operands(template)
            dtype = dtype_name(self.scope[operands[0]].dtype)
            statement = Statement(template.operator, template.role, template.text, operands, dtype)
            statement = replace(statement, is_sampled=bool(template.operands))
            (self.add_write if template.role == "write" else self.add_value)(statement)

    def program(self, statements: list[Statement]) -> GeneratedProgram:
        """It returns whatever no statement reads, and a few of the other values."""
        read: set[str] = set()
        for statement in statements:
            read.update(statement.operands[1:] if statement.role == "write" else statement.operands)
        targets = [statement.target for statement in statements if statement.target]
        results = [name for name in targets if name not in read or self.draw.random() < 0.15]
        used = {"input0", *(name for statement in statements for name in statement.operands)}
        inputs = [(name, spec) for name, spec in self.specs.items() if name in used]
        return GeneratedProgram(inputs, statements, results, self.style.backward)

    def with_second_call(self, program: GeneratedProgram) -> GeneratedProgram:
        sizes = sorted({size for _, spec in program.inputs for size in spec.shape if size > 1})
        for size in self.draw.sample(sizes, len(sizes)):
            resized = replace(program, resized=(size, size + self.draw.choice([1, 2, 6])))
            if is_defined(resized):
                return resized
        return program

    def finish(self) -> GeneratedProgram | None:
        """A statement that failed may have left a change behind, and only now can the backward pass
        be tried.
        """
        for length in range(len(self.statements), 0, -1):
            program = self.program(self.statements[:length])
            if is_defined(program):
                return self.with_second_call(program) if self.style.second_call else program
        return None


def is_defined(program: GeneratedProgram) -> bool:
    try:
        require_defined(program)
    except NotDefined:
        return False
    return True


def grow(seed: str, style: Style, vocabulary: Vocabulary) -> GeneratedProgram | None:
    """The same for the same seed and release."""
    draw = random.Random(seed)
    grower = Grower(draw, style)
    weights = draw.choice(MIXES[-2:] if vocabulary.wanted else MIXES)
    length = draw.randint(*LENGTHS)
    for _ in range(TRIES):
        if len(grower.statements) < length:
            grower.try_template(draw.choice(draw.choices(vocabulary.groups, weights)[0]))
    program = grower.finish()
    wanted = vocabulary.wanted
    if program is None:
        return None
    return program if not wanted or wanted & program.features else None
