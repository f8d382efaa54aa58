"""Fresh inputs that are distributed like the stored ones, and what became of them."""

from __future__ import annotations

import collections
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..core.evidence import Evidence, Trials
from ..core.judge import judge
from ..core.verdict import CLEAN, FAILING
from ..numerics.tensors import FLOATS, Converter, is_plain
from .codec import StoredCall

FEWEST_DISTINCT = 5


def resample(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draw from the values' own distribution. Masks, offsets and positions have structure, and are kept."""
    flat = values.detach().flatten()
    if flat.is_complex():
        parts = (resample(part, generator) for part in (values.real, values.imag))
        return torch.complex(*parts)
    if flat.dtype == torch.bool or flat.unique().numel() < FEWEST_DISTINCT or not bool(flat.double().isfinite().all()):
        return values
    if flat.dtype not in FLOATS:
        ascending = bool((values[..., 1:] >= values[..., :-1]).all())
        return values if ascending else flat[torch.randperm(flat.numel(), generator=generator)].view(values.shape)
    ordered = flat.double().sort().values
    places = torch.rand(flat.numel(), generator=generator, dtype=torch.float64) * (flat.numel() - 1)
    below = places.long().clamp(max=flat.numel() - 2)
    drawn = torch.lerp(ordered[below], ordered[below + 1], places - below)
    return (drawn if bool(flat.frac().any()) else drawn.round()).to(values.dtype).view(values.shape)


def fresh_calls(calls: list[StoredCall], seed: int) -> list[StoredCall]:
    generator, copy = torch.Generator().manual_seed(seed), Converter("cpu", copy=True)
    done: dict[int, Any] = {}

    def renew(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = make(value)
        return done[id(value)]

    def make(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and is_plain(value) and value.dim():
            fresh = copy(value)
            own = fresh[tuple(slice(1 if stride == 0 else None) for stride in fresh.stride())]
            own.copy_(resample(own.clone(), generator))
            return fresh.requires_grad_(value.requires_grad)
        if type(value) in (list, tuple):
            return type(value)(map(renew, value))
        return {key: renew(item) for key, item in value.items()} if type(value) is dict else value

    return [{**call, "args": renew(call["args"]), "kwargs": renew(call["kwargs"])} for call in calls]


class TrialLog:
    """Counts the trials, and keeps the first that fails or else the first that is inconclusive."""

    def __init__(self, saved_input: Path) -> None:
        self.saved_input = saved_input
        self.counts = collections.Counter[str]()
        self.failing: Evidence | None = None
        self.inconclusive: Evidence | None = None

    def add(self, number: int, evidence: Evidence, calls: list[StoredCall]) -> None:
        verdict, comparison = judge(evidence).verdict, evidence.comparison
        self.counts["run"] += 1
        self.counts["crashing"] += evidence.failure is not None
        self.counts["diverging"] += verdict == "diverges"
        self.counts["inconclusive"] += verdict == "inconclusive"
        self.counts["differing"] += bool(comparison and comparison.differing_outputs)
        self.counts["outside_tolerance"] += bool(comparison and comparison.outside_tolerance)
        if self.failing:
            return
        if evidence.failure or verdict == "diverges":
            self.failing = replace(evidence, failing_trial=number)
        elif verdict == "inconclusive" and not self.inconclusive:
            self.inconclusive = replace(evidence, inconclusive_trial=number)
        else:
            return
        torch.save({"__calls__": calls}, self.saved_input)

    def beside(self, stored: Evidence) -> Evidence:
        """The stored input must not hide a trial with a worse verdict, so that takes its place."""
        verdict = judge(stored).verdict
        counts: dict[str, Any] = dict(self.counts)
        if self.failing and verdict not in FAILING:
            stored = self.failing
        elif self.inconclusive and verdict in CLEAN:
            stored = self.inconclusive
        trials = replace(Trials(stored_inconclusive=verdict == "inconclusive" or None), **counts)
        return replace(stored, trials=trials)
