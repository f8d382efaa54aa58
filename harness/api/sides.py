"""The two sides of a `check`. Each runs on fresh copies of the call, and never on the caller's own objects."""

from __future__ import annotations

import abc
import contextlib
import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from .. import torch_private
from ..core.evidence import Comparison, Evidence, Stage
from ..core.failures import Refusal, describe_error
from ..core.jobs import LISTED
from ..numerics.compare import Comparer
from ..numerics.observe import Key, Observation, unsteady_keys
from ..numerics.precision import Precision
from ..numerics.walk import Slot, tensor_slots
from ..subjects.device import seed_everything, synchronize
from ..subjects.generator import Move, Sampler
from ..subjects.run import cotangent
from ..torch_private.entry_points import Subject
from ..watching.call import EagerCall, describe_run, precision_of
from ..watching.modes import Modes, RandomState, in_modes, read_modes, silenced, unnoticed, with_gradients
from ..watching.snapshot import Call, Snapshot
from .routing import on_side


class Side(EagerCall, Sampler):
    """With `backward`, the gradients for seeded cotangents are observed too."""

    def __init__(self, snapshot: Snapshot, modes: Modes, random: RandomState, backward: bool) -> None:
        super().__init__(Subject(None, ""), snapshot, modes, random)
        call = snapshot.original
        self.paths, self.backward = call.paths(call.inputs() + call.state()), backward
        self.stage = Stage.EAGER
        self.build: Callable[[Any], Any] = lambda target: target
        self.widened = False
        self.move: Move | None = None

    def changed(self, **fields: Any) -> Side:
        other = copy.copy(self)
        vars(other).update(fields)
        return other

    def invoke(self, call: Call) -> Any:
        out = self.build(call.target)(*call.args, **call.kwargs)
        synchronize("cuda" if torch.cuda.is_initialized() else "cpu")
        return out

    def observe(self, wanted: Collection[Key] | None, mode: Any = None, wide: bool = False) -> Observation:
        wide = wide or self.widened
        guard = self.guarded() if self.stage is Stage.EAGER else contextlib.nullcontext()
        with self.snapshot.copy(torch.float64 if wide else None) as call, on_side(self.stage), guard:
            if self.move:
                self.move(call.inputs() + call.state())
            observer = self.observer(call, wanted, mode)
            reached = tensor_slots(self.run(observer, mode, wide)[1])
            ends = [slot for slot in reached if slot.path.startswith("out") and slot.value.requires_grad]
            leaves = {path: leaf for n, path in self.paths.items() if (leaf := call.leaves[n]).requires_grad}
            if self.backward and ends and leaves:
                cotangents = [cotangent(slot.value, slot.path, self.cotangent_seed) for slot in ends]
                with mode or contextlib.nullcontext():
                    found = torch.autograd.grad(
                        [s.value for s in ends], [*leaves.values()], cotangents, allow_unused=True
                    )
                for path, gradient in zip(leaves, found):
                    observer.keep(0, Slot(f"{path}.grad", gradient, None), "gradient")
            return observer.seen

    def autocasts(self) -> list[torch.dtype]:
        return [] if self.widened else super().autocasts()

    def sample(self, seed: int, move: Move | None = None) -> Observation:
        seed_everything(seed, "cuda" if torch.cuda.is_initialized() else "cpu")
        return self.changed(random=RandomState(), move=move).plain()


class Check(abc.ABC):
    """What every kind of candidate has in common: the eager side, and what becomes of a failure."""

    def __init__(self, program: Any, args: Any, kwargs: dict[str, Any], backward: bool) -> None:
        self.program, self.args, self.kwargs, self.backward = program, args, kwargs, backward
        self.modes = with_gradients(read_modes()) if backward else read_modes()
        self.random = RandomState()
        self.snapshot: Snapshot | None = None

    @abc.abstractmethod
    def eager_side(self, snapshot: Snapshot) -> Side: ...

    @abc.abstractmethod
    def run_candidate(self, first: Observation) -> Observation: ...

    @abc.abstractmethod
    def failed(self, evidence: Evidence) -> Evidence:
        """Add what is known of the candidate's failure."""

    @abc.abstractmethod
    def compare(self, first: Observation, other: Observation, evidence: Evidence) -> Evidence: ...

    def against_eager(
        self, first: Observation, other: Observation, listed: int = LISTED, freezing: bool = False
    ) -> tuple[Comparison, Precision]:
        """Equal results need no second run of eager, and nothing measured."""
        differs = bool(unsteady_keys(first, other))
        precision = precision_of(first, freezing) if differs else Precision()
        eager = first, self.eager.plain() if differs else first
        return Comparer(self.eager, eager, other, precision).run(listed, differs), precision

    def run(self) -> Evidence:
        """Raises Refusal where the call cannot be judged. It stays in the caller's thread, as CUDA graphs need."""
        if mode := torch_private.foreign_modes():
            raise Refusal(f"it is called under {mode}")
        with unnoticed(), in_modes(with_gradients(self.modes, plain=True)):
            self.snapshot = Snapshot(self.program, self.args, self.kwargs)
            self.eager = self.eager_side(self.snapshot)
            try:
                first = self.eager.plain()
            except Refusal:
                raise
            except Exception as error:
                return Evidence(Stage.EAGER, failure=describe_error(error))
            if self.backward and "gradient" not in first.roles.values():
                return Evidence(refused="backward=True, but no result has a gradient that both sides can give")
            evidence = Evidence(Stage.DONE, eager=describe_run(first))
            try:
                other = self.run_candidate(first)
            except Refusal:
                raise
            except Exception as error:
                return self.failed(replace(evidence, stage=Stage.COMPILED, failure=describe_error(error)))
            with silenced():
                return self.compare(first, other, evidence)
