"""Operators that check their operands on a GPU, where a failed check ends the context and every later replay."""

from __future__ import annotations

import re

import torch

from ..tensors import substitute
from .base import Call

ASSERTING = re.compile(
    r"index|gather|scatter|take|^put|embedding|nll_loss|margin_loss|binary_cross_entropy$|one_hot|unpool|assert"
    r"|multinomial|bernoulli|poisson|repeat_interleave"
)


def try_on_cpu(call: Call) -> None:
    """Raise here what a perturbed or poisoned operand would trip there."""
    if not ASSERTING.search(call.op.name):
        return
    bound = substitute(call.bound, {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in call.tensors})
    try:
        with torch.random.fork_rng([]):
            call.op.func(**{name: None if name == "generator" else value for name, value in bound.items()})
    except RuntimeError as error:
        if not isinstance(error, NotImplementedError) and "not implemented" not in str(error):
            raise
