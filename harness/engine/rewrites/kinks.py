"""Where an input lies exactly on a kink or a tie, as 0 does for ReLU, a kernel may give the
gradient of either side.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

from ..numerics.envelope import finite_rms
from ..numerics.observe import Key
from ..numerics.tensors import is_plain
from ..numerics.walk import Slot, tensor_slots
from .sides import RewriteCase

STEP = 1e-10  # Relative, in float64.
JUMP = 1e-4  # No smooth gradient moves by this share in such a step.
DIRECTIONS = 4  # Each is taken forwards and backwards.


def nudge(seed: int, sign: int, slots: list[Slot]) -> None:
    generator = torch.Generator().manual_seed(seed)
    for tensor in (slot.value.data for slot in tensor_slots(slots) if is_plain(slot.value)):
        if tensor.dtype == torch.float64 and 0 not in tensor.stride():
            direction = torch.randn(tensor.shape, generator=generator, dtype=torch.float64).to(
                tensor.device
            )
            tensor += sign * STEP * (finite_rms(tensor) or 1.0) * direction


def kinks_of(case: RewriteCase, keys: list[Key]) -> dict[Key, torch.Tensor]:
    """The elements of these gradients that jump when the inputs move a little."""
    centre = case.observe(keys, wide=True).values
    kinks = {key: torch.zeros_like(value, dtype=torch.bool) for key, value in centre.items()}
    for seed in range(DIRECTIONS):
        for sign in (1, -1):
            moved = (
                replace(case, move=functools.partial(nudge, seed, sign))
                .observe(keys, wide=True)
                .values
            )
            for key, value in centre.items():
                kinks[key] |= (moved[key] - value).abs() > JUMP * (value.abs() + finite_rms(value))
    return {key: elements for key, elements in kinks.items() if elements.any()}
