"""Eager in float64, hard-coded casts included."""

from __future__ import annotations

import collections
import functools

import torch

from ...core.call import Args, Kwargs
from .. import torch_private
from .facts import ProgramFacts, constant_compared
from .precision import Precision
from .rules import classify
from .rules.asserting import try_on_cpu
from .rules.base import Kind, OperatorCall
from .rules.random import RandomDraw
from .tensors import WIDEST, substitute

INEXACT_KINDS = (Kind.ROUNDED, Kind.POINTWISE, Kind.COMPOUND)


def widened(call: OperatorCall, tensors_too: bool) -> dict[str, object]:
    """The call's arguments in float64, except for the tensors that it writes to."""
    kept = {id(tensor) for tensor in call.mutated}
    narrow = [
        tensor
        for tensor in call.tensors
        if tensors_too and tensor.dtype in WIDEST and id(tensor) not in kept
    ]
    bound = substitute(
        call.bound, {id(tensor): tensor.to(WIDEST[tensor.dtype]) for tensor in narrow}
    )
    return {
        name: WIDEST.get(value, value) if isinstance(value, torch.dtype) else value
        for name, value in bound.items()
    }


class Widen(torch_private.DispatchMode):
    """Keeps the meaning of the narrow program: its random draws, and the constants that it compares
    with.
    """

    def __init__(self, facts: ProgramFacts | None) -> None:
        super().__init__()
        self.facts = facts or ProgramFacts()
        self.drawn: collections.Counter[str] = collections.Counter()
        self.compared = 0

    def dispatch(self, func: object, args: Args, kwargs: Kwargs) -> object:
        call = OperatorCall(classify(func), args, kwargs, Precision())
        if call.kind in INEXACT_KINDS and call.operands:
            self.facts.rounds = True
        if constant_compared(call) and self.compared < len(self.facts.compared_as):
            self.round_constant(call, args[1])
        try_on_cpu(func, args, kwargs)
        result = call.rule.run_in_float64(call, functools.partial(widened, call))
        if isinstance(call.rule, RandomDraw):
            draws = self.facts.draws[call.op.name]
            number = self.drawn[call.op.name]
            self.drawn[call.op.name] += 1
            if number < len(draws):
                return call.rule.redraw(widened(call, tensors_too=True), result, draws[number])
        return result

    def round_constant(self, call: OperatorCall, constant: torch.Tensor | float) -> None:
        narrow_type = self.facts.compared_as[self.compared]
        self.compared += 1
        rounded = torch.as_tensor(constant, dtype=torch.float64).to(narrow_type).double()
        if bool(rounded.isfinite()):
            call.bound[call.op.arguments[1]] = (
                rounded if isinstance(constant, torch.Tensor) else rounded.item()
            )
