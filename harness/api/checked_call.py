"""The one call that `check` was given: examining it and its variants, and keeping what `save`
needs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import torch

from ..core import flags, words
from ..core.evidence import Evidence, Refused, RunConditions, Stage
from ..core.failures import Refusal
from ..core.judge import judge
from ..core.judge.failures import has_lost_gpu
from ..core.variants import Change, Variation
from ..core.verdict import CLEAN
from ..engine import torch_private
from ..engine.bundles.codec import StoredCall
from ..engine.bundles.program import UNTIL_REPLAY
from ..engine.comparison import Request, examine
from ..engine.comparison.request import go_on
from ..engine.live_calls.aside import silenced
from ..engine.live_calls.call_case import CallCase, case_of_call
from ..engine.live_calls.compiling import CompileAfresh, CompileArguments, uses_cuda_graphs
from ..engine.live_calls.modules_apart import with_modules_apart
from ..engine.live_calls.snapshot import Snapshot
from ..engine.rewrites.declared import Declared
from ..engine.sides.device import device_in_use
from ..engine.sides.modes import Modes
from ..engine.torch_private.compiled_functions import (
    compile_arguments,
    compiles,
    context_of,
    has_own_generator,
    is_compiled_part,
)
from ..engine.torch_private.kernels import is_interpreting
from ..engine.varying.attempts import AttemptLog
from ..engine.varying.hand_written_sides import HandWrittenSides
from ..engine.varying.inputs import Inputs
from ..engine.varying.live_sides import CompiledSides, LiveSides
from ..engine.varying.search import Search, can_be_varied
from .saving import BEYOND_BUNDLES, LOST_WITH_GPU, KeptCall, KeptSides

NEEDS_TRITON = "\nimport triton  # On the CPU, the candidate runs in its interpreter.\n"


def compiled_with(value: object) -> CompileArguments | None:
    """The arguments with which it has been compiled already, if it has."""
    parts = torch_private.compiled_parts(value) if isinstance(value, torch.nn.Module) else [value]
    return next(
        (compile_arguments(context) for context in map(context_of, parts) if compiles(context)),
        None,
    )


def compile_candidate(arguments: CompileArguments) -> CompileAfresh:
    is_inductor = flags.uses_inductor(arguments)
    context = context_of(torch.compile(lambda: None, **arguments))
    return CompileAfresh(
        arguments, is_inductor, is_inductor and bool(context) and has_own_generator(context)
    )


def examine_call(case: CallCase, examine_it: Callable[[Request], Evidence]) -> Evidence:
    """What each side prints is shown once."""
    if (
        case.seeded_backward
        and not case.first.error
        and "gradient" not in case.first.roles.values()
    ):
        return Evidence(
            result=Refused("backward=True, but no result has a gradient that both sides can give")
        )
    with contextlib.ExitStack() as stack:

        def enter(stage: Stage) -> None:
            if stage is Stage.JUDGE:
                stack.enter_context(silenced())

        return examine_it(Request(enter=enter)).under(
            RunConditions(interpreted=is_interpreting() or None)
        )


def has_compiled_parts(candidate: object) -> bool:
    return any(map(is_compiled_part, Snapshot(candidate, (), {}, keeps_compiled=True).kept))


@dataclass
class CheckedCall:
    """One call of `check`."""

    program: object
    candidate: object
    call: StoredCall
    modes: Modes
    backward: bool | None  # None: only where a hand-written candidate has gradients.
    declared: Declared
    options: CompileArguments
    log: AttemptLog
    kept: KeptCall | str = "the call could not be copied"  # Or why it is not.

    def examine_given(self) -> Evidence:
        case = case_of_call(
            self.program, self.call["args"], self.call["kwargs"], self.modes, bool(self.backward)
        )
        self.keep(case, Inputs(Change(), [self.call]))
        first = self.examine_case(case)
        if not self.has_cuda_graphs() or judge(first).verdict not in CLEAN:
            return first
        return self.examine_replay(replace(case, earlier_calls=UNTIL_REPLAY - 1))

    def examine_compiled(self, case: CallCase, request: Request) -> Evidence:
        evidence = examine(case, compile_candidate(self.options), request)
        return with_modules_apart(evidence, case, self.options)

    def examine_case(self, case: CallCase) -> Evidence:
        sides = self.sides
        if not isinstance(sides, HandWrittenSides):
            return examine_call(case, functools.partial(self.examine_compiled, case))
        given = Inputs(Change(), [self.call])
        with mock.patch.object(sides, "earlier_calls", case.earlier_calls):
            shared = sides.case(given)
            return examine_call(shared, functools.partial(sides.examine_with, shared, given))

    def has_cuda_graphs(self) -> bool:
        arguments = self.options if self.candidate is None else compiled_with(self.candidate)
        return device_in_use() == "cuda" and arguments is not None and uses_cuda_graphs(arguments)

    def examine_replay(self, case: CallCase) -> Evidence:
        with silenced():
            if error := case.first.error:
                reason = (
                    f"a CUDA graph is replayed only in call {UNTIL_REPLAY}, "
                    "and eager cannot be called so often"
                )
                raise Refusal(f"{reason}: {words.exception(case.describe_failure(error))}")
            return self.examine_case(case)

    @functools.cached_property
    def sides(self) -> LiveSides:
        common = (
            self.program,
            [self.call],
            self.modes,
            bool(self.backward),
            Request(tests_generator=False),
        )
        sides = (
            CompiledSides(compile_candidate(self.options), *common)
            if self.candidate is None
            else HandWrittenSides(self.candidate, self.declared, self.backward is None, *common)
        )
        sides.may_die = False
        return sides

    def keep(self, case: CallCase, inputs: Inputs) -> None:
        backward = bool(self.backward)
        is_compiled_program = torch_private.unwrapped(self.candidate) is self.program
        options = compiled_with(self.candidate) if is_compiled_program else None
        if case.snapshot.tangents:
            self.kept = BEYOND_BUNDLES
        elif self.candidate is None or options is not None:
            is_given = inputs.change == Change()
            snapshot = case.snapshot if is_given else self.sides.snapshot([self.program], inputs)
            self.kept = (KeptCall if is_given else KeptSides)(
                snapshot, case, backward, options or self.options
            )
        elif has_compiled_parts(self.candidate):
            self.kept = "a part of the candidate is compiled, and its source would not say so"
        else:
            self.kept = KeptSides(
                self.sides.snapshot(self.sides.programs(), inputs), case, backward, {}
            )
            self.kept.appendix = self.declared.source() + (
                NEEDS_TRITON if is_interpreting() else ""
            )

    def examine(self, variation: Variation | None) -> Evidence:
        given = self.log.once(Change(), self.examine_given)
        assert given
        if has_lost_gpu(given.failure):
            self.kept = LOST_WITH_GPU
            return given
        if variation is None or not can_be_varied(given):
            return given
        with contextlib.closing(self.sides), silenced():
            search = Search(self.sides, variation, self.log, go_on)
            evidence = search.run()
            shown = search.shown()
            if any(
                has_lost_gpu(tried.evidence.failure) for tried in search.attempts.tried.values()
            ):
                self.kept = LOST_WITH_GPU
            elif shown is not search.given and shown.verdict not in CLEAN:
                inputs = search.attempts.inputs(shown.change)
                self.keep(self.sides.case(inputs), inputs)
        return evidence
