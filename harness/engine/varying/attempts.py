"""Judging one variant after another, each only once, and writing down which is running in case it
kills the process.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ...core.evidence import Evidence, Raised, Stage, Undecidable
from ...core.failure_key import FailureKey
from ...core.failures import Refusal, Unavailable, describe_error
from ...core.jobs import Attempt
from ...core.judge import judge
from ...core.judge.failures import ends_its_job, is_refusal
from ...core.serial import to_json
from ...core.variants import Change, Variation
from ...core.verdict import CLEAN, FAILING, Verdict
from ..numerics.observe import Observation
from ..numerics.rules.asserting import TryOnCpuFirst
from ..numerics.tensors import is_castable
from ..sides.case import Case
from ..torch_private import DispatchMode
from . import validity
from .arguments import Argument, arguments_of
from .describing import describe
from .indices import IndexFinder
from .inputs import Inputs, NotApplicable, make_inputs
from .sides import Sides
from .values import NOT_FINITE

VariantOutcome = Literal["passed", "failed", "refused", "undecided", "invalid"]


class AttemptLog:
    def __init__(self, path: Path | None, earlier: Sequence[Attempt] = ()) -> None:
        self.path = path
        self.known = {repr(attempt.change): attempt for attempt in earlier}

    def write(self, attempt: Attempt) -> None:
        if self.path:
            with self.path.open("a") as file:
                file.write(json.dumps(to_json(attempt)) + "\n")

    def once(self, change: Change, run: Callable[[], Evidence | None]) -> Evidence | None:
        if repr(change) not in self.known:
            self.write(Attempt(change))
            self.known[repr(change)] = Attempt(change, True, run())
            self.write(self.known[repr(change)])
            if self.path and change != Change() and ends_its_job(self.known[repr(change)]):
                os._exit(1)  # The driver goes on in a new process, which can use the GPU again.
        return self.known[repr(change)].evidence


@dataclass(frozen=True)
class Tried:
    change: Change
    text: str
    outcome: VariantOutcome
    evidence: Evidence
    verdict: Verdict

    @property
    def was_stopped(self) -> bool:
        """Says whether it was stopped by a fault of the machine, or because the candidate hangs."""
        hangs = self.verdict == "timeout" and self.evidence.stage is Stage.COMPILED
        return hangs or judge(self.evidence).cause is not None

    @property
    def key(self) -> FailureKey:
        return FailureKey.of(self.verdict, self.evidence)


class Attempts:
    def __init__(
        self, sides: Sides, variation: Variation, log: AttemptLog, enter: Callable[[Stage], None]
    ) -> None:
        self.sides = sides
        self.seed = variation.seed
        self.log = log
        self.enter = enter
        self.tried: dict[str, Tried] = {}
        self.seconds: dict[str, float] = {}
        self.parameters = sides.parameters()
        self.arguments = list(arguments_of(sides.calls[0], sides.reference, variation))
        self.is_given_finite = True
        self.is_on_gpu = False
        self.arguments = self.with_indices_marked(self.arguments)

    def with_indices_marked(self, arguments: list[Argument]) -> list[Argument]:
        finder = IndexFinder(arguments)
        try:
            seen = self.sides.case(Inputs(Change(), self.sides.calls)).observe(None, finder)
        except Exception:
            # Not every program runs under a mode. Any of its integers may be an index, then.
            return [replace(one, is_index=not is_castable(one.given)) for one in arguments]
        self.is_given_finite = validity.is_finite(seen)
        self.is_on_gpu = bool(seen.devices - {"cpu"})
        marked = [replace(one, is_index=one.number in finder.found) for one in arguments]
        return [
            replace(one, is_pinned=True) if one.number in finder.unchecked else one
            for one in marked
        ]

    def inputs(self, change: Change) -> Inputs:
        return make_inputs(self.sides.calls, self.arguments, self.parameters, change, self.seed)

    def runs_in_eager(self, change: Change, mode: DispatchMode | None = None) -> bool:
        if earlier := self.log.known.get(repr(change)):
            return earlier.evidence is not None and earlier.evidence.stage is not Stage.EAGER
        self.log.write(Attempt(change))
        self.enter(Stage.EAGER)
        case = None
        try:
            case = self.sides.case(self.inputs(change))
            case.observe((), mode)
        except Exception:
            if case:
                case.release()
            return False
        return True

    def is_defined(self, change: Change, case: Case) -> bool:
        """No kernel is held to torch's use of NaN, unless its own input has it give one."""
        seen = case.first
        if seen.error:
            return False
        if validity.is_extreme(change):
            with contextlib.suppress(Exception):  # Not every program runs in float64.
                return validity.is_finite(seen) and validity.agrees_with_float64(case)
            return False
        must_be_finite = validity.may_overflow(change) or (
            self.sides.is_hand_written and self.is_given_finite
        )
        return validity.is_ordinary(change) or not must_be_finite or validity.is_finite(seen)

    def rests_on_nan(self, change: Change, seen: Observation, evidence: Evidence) -> bool:
        if validity.is_ordinary(change) or not evidence.faults:
            return False
        has_nan = change.values in NOT_FINITE or not validity.is_finite(seen)
        return has_nan and all(map(validity.is_undefined_beside_nan, evidence.faults))

    def examine(self, change: Change) -> Evidence | None:
        self.enter(Stage.EAGER)
        if self.is_on_gpu and not self.runs_in_eager(change, TryOnCpuFirst()):
            return None
        try:
            inputs = self.inputs(change)
            case = self.sides.case(inputs)
            is_defined = self.is_defined(change, case)
        except (NotApplicable, Refusal):
            return None
        if not is_defined:
            return None
        try:
            evidence = self.sides.examine(case, inputs)
        except (Refusal, Unavailable) as obstacle:
            return Evidence(result=Undecidable(str(obstacle)))
        except Exception as error:
            return Evidence(Stage.JUDGE, Raised(describe_error(error)))
        return None if self.rests_on_nan(change, case.first, evidence) else evidence

    def outcome_of(self, change: Change, evidence: Evidence, verdict: Verdict) -> VariantOutcome:
        if verdict == "broken":  # The reference killed the process.
            return "invalid"
        if self.sides.is_hand_written and change != Change():
            raises = evidence.failure is not None and evidence.stage is Stage.COMPILED
            may_be_unsupported = change.is_empty or change.dtype
            if is_refusal(evidence) or (raises and may_be_unsupported):
                return "refused"
            if verdict == "diverges" and validity.is_beyond_kernels_promise(change, evidence):
                return "undecided"
        if (
            verdict == "diverges"
            and not validity.is_ordinary(change)
            and validity.is_slight(change, evidence)
        ):
            return "undecided"
        if verdict in FAILING:
            return "failed"
        return "passed" if verdict in CLEAN and not evidence.partly_eager else "undecided"

    def classify(self, change: Change, evidence: Evidence | None) -> Tried:
        text = describe(change, self.arguments)
        if evidence is None:
            return Tried(change, text, "invalid", Evidence(), "broken")
        verdict = judge(evidence).verdict
        return Tried(change, text, self.outcome_of(change, evidence, verdict), evidence, verdict)

    def attempt(self, change: Change) -> Tried:
        key = repr(change)
        if key not in self.tried:
            started = time.monotonic()
            self.tried[key] = self.classify(
                change, self.log.once(change, lambda: self.examine(change))
            )
            self.seconds[key] = time.monotonic() - started
        return self.tried[key]
