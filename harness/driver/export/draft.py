"""All that a script is written from, and the parts of it that a failure may not need."""

import functools
from dataclasses import dataclass
from typing import Literal

from ...core import devices
from ...core.jobs import Spelled
from ..cells.cell import Cell
from ..results.record import Record
from .check import Check
from .model_source import ModelSource, split_model

# "fresh state" builds the model and its inputs anew for each side, and "fresh globals" the globals
# of model.py.
Precaution = Literal["one thread", "grad mode", "fresh globals", "fresh state", "seed"]
# The names that the script's own statements bind, at its top level and in its function.
OUTER_NAMES = frozenset(
    {"run", "main", "expected", "actual", "reference", "error", "cotangent", "restore", "saved"}
)
INNER_NAMES = frozenset(
    {"model", "fn", "compiled", "use_compile", "out", "previous_out", "mode", "dtype", "result"}
)
OWN_NAMES = (
    OUTER_NAMES
    | INNER_NAMES
    | {"args", "kwargs", "self", "torch", "os", "sys", "unittest", "DEVICE"}
)


@dataclass(frozen=True)
class Draft:
    cell: Cell
    record: Record  # Of the very tensors that the script makes.
    check: Check
    spelled: Spelled
    saved_name: str | None = None
    omitted: frozenset[Precaution] = frozenset()
    compiles: bool = True  # Otherwise both sides are eager, and the script has to pass.

    @functools.cached_property
    def model(self) -> ModelSource:
        return split_model(self.cell.bundle.code, INNER_NAMES)

    @property
    def device(self) -> str:
        return devices.torch_device(self.cell.device)

    @property
    def is_random(self) -> bool:
        """Whether the program itself draws random numbers."""
        return bool(self.record.evidence.eager and self.record.evidence.eager.random)

    @property
    def resets(self) -> dict[str, list[str]]:
        return {} if "fresh globals" in self.omitted else self.model.resets

    @property
    def is_seeded(self) -> bool:
        return (self.spelled.draws or self.is_random) and "seed" not in self.omitted

    @property
    def has_new_inputs_each_time(self) -> bool:
        return self.spelled.draws and not self.is_seeded

    def name(self, wanted: str) -> str:
        """Ours give way to the model's."""
        while wanted in self.model.names:
            wanted += "_"
        return wanted


def device_expression(cell: Cell) -> str | None:
    """A script for Triton's interpreter names its device once,
    so that it is easily moved to a GPU.
    """
    if cell.device == devices.INTERPRETER:
        return "DEVICE"
    return None if cell.device == "cpu" else f'"{devices.torch_device(cell.device)}"'
