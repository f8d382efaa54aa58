"""What the search needs of a program and its candidate."""

from __future__ import annotations

import abc
from collections.abc import Mapping

import torch

from ...core.evidence import Evidence
from ...core.variants import Change
from ..bundles.codec import StoredCall
from ..rewrites.declared import Declared
from ..sides.case import Case
from .inputs import Inputs

STATISTICS = ("running_mean", "running_var")


class Sides(abc.ABC):
    calls: list[StoredCall]  # The given ones.
    reference: object  # The program itself.
    is_hand_written = False
    declared = Declared()
    # The whole numbers among its arguments, by position, if it can be called.
    constructor: Mapping[int, int] = {}
    is_cast = False  # Whether the matrix has chosen its dtype.
    may_die = True  # Whether something outlives this process and reports its death.

    @abc.abstractmethod
    def parameters(self) -> dict[str, torch.Tensor]:
        """Returns the parameters that are all zeros or all ones, and that both sides have."""

    @abc.abstractmethod
    def case(self, inputs: Inputs) -> Case:
        """Nothing runs yet."""

    @abc.abstractmethod
    def examine(self, case: Case, inputs: Inputs) -> Evidence: ...


def compiled_for(change: Change) -> object:
    """Variants for which this is equal can share their compiled code."""
    return (
        change.sizes,
        change.layout,
        change.layout and change.argument,
        change.dtype,
        change.second_call,
    )


def is_all_zeros_or_ones(tensor: torch.Tensor) -> bool:
    return not tensor.any() or bool((tensor == 1).all())


def zeros_and_ones(model: object) -> dict[str, torch.Tensor]:
    """A layer starts with these, and then a kernel that ignores them is right."""
    if not isinstance(model, torch.nn.Module):
        return {}
    statistics = [
        (name, buffer) for name, buffer in model.named_buffers() if name.endswith(STATISTICS)
    ]
    tensors = [
        (name, tensor)
        for name, tensor in (*model.named_parameters(), *statistics)
        if tensor.is_floating_point()
    ]
    return {
        name: tensor for name, tensor in tensors if tensor.numel() and is_all_zeros_or_ones(tensor)
    }
