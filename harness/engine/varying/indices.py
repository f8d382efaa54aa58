"""Which arguments serve as indices.

It is found by watching, since on a GPU one index out of range ends the process.
"""

from __future__ import annotations

from typing import Any

import torch

from ...core.call import Args, Kwargs
from .. import torch_private
from ..numerics.tensors import digest, is_inexact_type, is_plain, tensors_in
from ..torch_private import DispatchMode
from .arguments import Argument

# As torch's schemas name the parameters that select or count.
INDEX_PARAMETERS = {
    "index",
    "indices",
    "target",
    "offsets",
    "repeats",
    "lengths",
    "sorter",
    "batch_sizes",
    "targets",
    "input_lengths",
    "target_lengths",
    "pivots",
    "LU_pivots",
    "tensor_indices_or_sections",
    "row",
    "col",
}
# These take a count or an index as their first operand, or hand a value to Python.
READ_THEIR_OPERAND = {"_local_scalar_dense", "bincount", "one_hot"}
UNCHECKED = ("_unsafe_index", "_unsafe_masked_index")
CASTS = {"_to_copy", "copy_"}


class IndexFinder(DispatchMode):
    """Follows each argument through the operators.

    A run has copies of them, which are known by their contents.
    """

    def __init__(self, arguments: list[Argument]) -> None:
        super().__init__()
        self.shapes = {argument.given.shape for argument in arguments}
        self.by_digest: dict[str, set[int]] = {}
        for argument in arguments:
            self.by_digest.setdefault(digest(argument.given), set()).add(argument.number)
        self.sources = torch.utils.weak.WeakTensorKeyDictionary()
        self.found: set[int] = set()
        # No error would show that a change has put an index out of range.
        self.unchecked: set[int] = set()

    def sources_of(self, tensor: torch.Tensor) -> set[int]:
        if tensor not in self.sources:
            may_be_argument = is_plain(tensor) and tensor.shape in self.shapes
            self.sources[tensor] = (
                self.by_digest.get(digest(tensor), set()) if may_be_argument else set()
            )
        sources: set[int] = self.sources[tensor]
        return sources

    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        name = func.overloadpacket.__name__
        parameters = [parameter.name for parameter in torch_private.schema(func).arguments]
        operands = [
            (key, one)
            for key, value in [*zip(parameters, args), *kwargs.items()]
            for one in tensors_in(value)
        ]
        is_custom = func.namespace not in ("aten", "prims")
        for key, operand in operands:
            sources = self.sources_of(operand)
            if name.startswith(UNCHECKED):
                self.unchecked |= sources
            selects = key in INDEX_PARAMETERS or name in READ_THEIR_OPERAND or is_custom
            if selects and not is_inexact_type(operand) and operand.dtype != torch.bool:
                self.found |= sources
        result = func(*args, **kwargs)
        for output in tensors_in(result):
            passed_on = [one for _, one in operands if reaches(one, output, name)]
            self.sources[output] = set().union(*map(self.sources_of, passed_on))
        return result


def reaches(operand: torch.Tensor, output: torch.Tensor, operator: str) -> bool:
    """What argmax, sort or a comparison makes of floats is in range, whatever those are."""
    return is_inexact_type(output) or not is_inexact_type(operand) or operator in CASTS
