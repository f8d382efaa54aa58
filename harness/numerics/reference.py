"""Eager in float64, hard-coded casts included."""

from __future__ import annotations

import collections
from typing import Any

import torch

from .. import torch_private
from .facts import ProgramFacts, constant_compared
from .precision import Precision
from .rules import classify
from .rules.base import Call
from .rules.random import Draw
from .tensors import WIDEST, substitute


class Widen(torch_private.DispatchMode):
    """Keeps the meaning of the narrow program: its random draws, and the constants that it compares with."""

    def __init__(self, facts: ProgramFacts | None) -> None:
        super().__init__()
        self.facts = facts or ProgramFacts()
        self.drawn: collections.Counter[str] = collections.Counter()
        self.compared = 0

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = Call(classify(func), args, kwargs, Precision())
        if constant_compared(call) and self.compared < len(self.facts.compared_as):
            rounded = torch.as_tensor(args[1], dtype=torch.float64).to(self.facts.compared_as[self.compared]).double()
            self.compared += 1
            if bool(rounded.isfinite()):
                call.bound[call.op.arguments[1]] = rounded if isinstance(args[1], torch.Tensor) else rounded.item()

        def widened(tensors_too: bool) -> dict[str, Any]:
            kept = {id(tensor) for tensor in call.mutated}
            narrow = [t for t in call.tensors if tensors_too and t.dtype in WIDEST and id(t) not in kept]
            bound = substitute(call.bound, {id(tensor): tensor.to(WIDEST[tensor.dtype]) for tensor in narrow})
            return {name: WIDEST.get(v, v) if isinstance(v, torch.dtype) else v for name, v in bound.items()}

        result = call.rule.run_in_float64(call, widened)
        if isinstance(call.rule, Draw):
            draws, number = self.facts.draws[call.op.name], self.drawn[call.op.name]
            self.drawn[call.op.name] += 1
            if number < len(draws):
                return call.rule.redraw(widened(True), result, draws[number])
        return result
