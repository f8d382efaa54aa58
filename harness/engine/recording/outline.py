"""The operators that a bundle calls, for the title of its report."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.overrides import TorchFunctionMode

from ...core.call import Args, Kwargs
from ...core.jobs import Outline, OutlineProgram
from ...core.protocol import Context
from ..bundles.program import Program
from ..bundles.run import Run
from ..numerics.tensors import dtype_name, tensors_in
from ..sides import settings

# Reading an attribute, and making a constant.
LEFT_OUT = ("", "get", "tensor", "as_tensor", "zeros", "ones", "full", "empty")


def operator_name(function: object) -> str:
    name = str(getattr(function, "__name__", "")).partition(".")[0]
    return name.strip("_") if name.startswith("__") else name


class OperatorList(TorchFunctionMode):
    """Lists the operators that return or change a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.names: dict[str, None] = {}
        self.dtypes: dict[str, None] = {}

    def note(self, name: str, operands: list[Any]) -> None:
        if name.removeprefix("new_").removesuffix("_like") not in LEFT_OUT:
            self.names[name] = None
        self.dtypes.update({dtype_name(operand.dtype): None for operand in operands})

    def __torch_function__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name = operator_name(func)
        operands = tensors_in([args, list((kwargs or {}).values())])
        try:
            result = func(*args, **(kwargs or {}))
        except Exception:
            self.note(name, operands)
            raise
        if name == "setitem" or tensors_in(result):
            self.note(name, operands)
        return result


def outline_program(job: OutlineProgram, context: Context) -> Outline:
    settings.apply_shared(job.program.settings)
    program = Program(job.program)
    instance = program.instantiate()
    operators = OperatorList()

    def listed(*args: object, **kwargs: object) -> object:
        with operators:
            return instance.entry(*args, **kwargs)

    with contextlib.suppress(Exception):  # That eager raises may be the very finding.
        Run(program, instance, listed, wanted=()).observe()
    floating = [dtype for dtype in operators.dtypes if "float" in dtype]
    return Outline(list(operators.names), next(iter([*floating, *operators.dtypes]), None))
