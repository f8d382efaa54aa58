"""One call under `watch`. The job's own call is made as it would have been, and no failure of ours reaches it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from .. import torch_private
from ..comparison import examine
from ..core.evidence import Evidence, Proof, Stage
from ..core.failures import Refusal, in_words
from ..core.verdict import FAILING, WORST_FIRST
from ..numerics.observe import Observation
from ..subjects.device import device_in_use, synchronize
from ..subjects.modes import Modes, read_modes
from ..torch_private import compiled_functions
from ..torch_private.compiled_functions import CompiledFunction, graphs_compiled
from ..torch_private.entry_points import CompiledObject
from ..watching import routing
from ..watching.aside import aside, this_thread
from ..watching.call_case import generators
from ..watching.compiling import blames_toolchain
from ..watching.gradients import BackwardPass, BackwardTap
from ..watching.live_call import DrawsOfCall, LiveCall, LiveOptions
from ..watching.snapshot import Snapshot
from .copies import copies_are_true
from .result import Result, result_of
from .saving import BEYOND_BUNDLES, LOST_WITH_GPU, KeptCall

T = TypeVar("T")
OTHER_DRAWS = (
    "it draws other random numbers than eager. To decide it, pass the call to `check`, or set "
    "torch._inductor.config.fallback_random"
)
UNTRUE_COPIES = "eager gives other results on a copy of the call than on the call itself, so no copy can be used"


def rank(result: Result) -> tuple[int, float]:
    return WORST_FIRST.index(result.verdict), -(result.resolution or 0)


class WatchedCall:
    def __init__(
        self, function: CompiledFunction, place: str, report: Callable[[Result], None], is_open: Callable[[], bool]
    ) -> None:
        self.function = function
        self.place = place
        self.report = report
        self.is_open = is_open
        self.worst: Result | None = None
        self.made_graph = False
        self.can_follow_gradients = True

    def note(self, result: Result) -> None:
        if self.worst is None or rank(result) < rank(self.worst):
            self.worst = replace(result, _call="")
            self.report(result)

    def note_unjudged(self, reason: str, place: str) -> None:
        self.note(result_of(Evidence(cannot_judge=reason), place, ""))

    def judging(self, work: Callable[[], T]) -> T | None:
        """None where the work could not be done, which is then noted."""
        try:
            return aside(work)
        except Exception as error:
            self.can_follow_gradients = False
            self.note_unjudged(f"it could not be judged: {in_words(error)}", self.place)
            return None

    def prepare(self, args: Sequence[object], kwargs: dict[str, object], options: LiveOptions) -> LiveCall | None:
        if foreign := torch_private.foreign_modes():
            self.note_unjudged(f"it could not be judged: it is called under {foreign}", self.place)
            return None
        subject = CompiledObject(self.function.eager, "", context=self.function.context)
        return self.judging(functools.partial(LiveCall, subject, args, kwargs, read_modes(), options))

    def call_compiled(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        graphs = graphs_compiled()
        try:
            return self.function.compiled(*args, **kwargs)
        finally:
            self.made_graph = graphs_compiled() > graphs
            self.function.made_graph |= self.made_graph

    def run(
        self, args: Sequence[object], kwargs: dict[str, object], options: LiveOptions, hold: Callable[[Snapshot], None]
    ) -> object:
        """`hold` is given the copy of a call that is kept for its backward pass."""
        live = self.prepare(args, kwargs, options)
        if live is None:
            return self.call_compiled(args, kwargs)
        tap = live.tap()
        try:
            out = self.call_compiled(args, kwargs)
            synchronize(device_in_use())
        except Exception as error:
            if evidence := live.lost_gpu(error):
                self.note(result_of(evidence, self.place, LOST_WITH_GPU))
                raise
            # Where eager raises too, the compiler's own refusal to trace that is as good.
            is_dynamos = type(error).__module__.startswith("torch._dynamo")
            self.conclude(live, functools.partial(live.examine_exception, error, read_modes(), not is_dynamos))
            raise
        self.conclude(live, functools.partial(self.examine_return, live, out, read_modes(), generators()))
        has_failed = self.worst is not None and self.worst.verdict in FAILING
        if tap and self.can_follow_gradients and not has_failed and not live.eager_raises:
            self.follow_gradients(live, tap)
            hold(live.snapshot)
        return out

    def follow_gradients(self, live: LiveCall, tap: BackwardTap) -> None:
        live.follow_gradients(tap, functools.partial(self.after_backward, live))
        if torch_private.has_compiled_autograd():
            reason = "its gradients cannot be observed under compiled autograd"
            self.note_unjudged(reason, f"the backward pass of {self.place}")

    def examine_return(self, live: LiveCall, out: object, modes: Modes, streams: str) -> Evidence | None:
        seen = live.observe_return(out, modes, streams)
        eager = live.case.first
        context = self.function.context
        if eager.random and compiled_functions.has_own_generator(context):
            self.can_follow_gradients = False
            return examine_new_compile(live, seen)
        # Another thread of the job may have drawn numbers too, so a count that differs is no fault.
        must_be_eagers = compiled_functions.is_inductor(context) and eager.streams == seen.streams
        evidence = live.examine_return(seen, DrawsOfCall(must_be_eagers))
        self.can_follow_gradients = not (evidence and evidence.generator)
        return evidence

    def proof(self) -> Proof:
        if compiled_functions.is_compiler_off() or not self.function.has_graph():
            return Proof(lacking="dynamo has compiled no graph of it, so nothing was compared")
        if not self.made_graph and self.function.is_at_limit():
            return Proof(lacking="dynamo has hit its recompile limit, so this call may have run in eager")
        return Proof()

    def result(self, live: LiveCall, evidence: Evidence, is_backward: bool) -> Result:
        if evidence.comparison and not evidence.comparison.differing_outputs:
            evidence = replace(evidence, proof=self.proof())
        if evidence.failure and evidence.stage is Stage.COMPILED:
            evidence = replace(evidence, toolchain_broken=blames_toolchain(evidence.failure))
        result = result_of(evidence, f"the backward pass of {self.place}" if is_backward else self.place, "")
        if result.verdict not in FAILING:
            return result
        if live.is_beyond_bundles:
            return replace(result, _call=BEYOND_BUNDLES)
        has_gradients = is_backward or any(fault.role == "gradient" for fault in evidence.faults)
        arguments = compiled_functions.compile_arguments(self.function.context)
        return replace(result, _call=KeptCall(live.case.snapshot, live.case, has_gradients, arguments))

    def conclude(self, live: LiveCall, work: Callable[[], Evidence | None], is_backward: bool = False) -> None:
        def judged() -> tuple[Evidence, Result] | None:
            evidence = work()
            return (evidence, self.result(live, evidence, is_backward)) if evidence else None

        outcome = self.judging(judged)
        if outcome is None:
            return
        evidence, result = outcome
        eager_repeats = evidence.comparison is not None and evidence.comparison.eager_repeats
        if result.verdict == "diverges" and eager_repeats and not is_backward and not copies_are_true(live):
            self.note_unjudged(UNTRUE_COPIES, self.place)
        else:
            self.note(result)

    def after_backward(self, live: LiveCall, read: Callable[[], BackwardPass]) -> None:
        if not self.is_open():
            return
        # On a GPU this is the device's own thread, and the one that holds the lock may be waiting for it.
        if this_thread.side is not None or not routing.judging.acquire(blocking=False):
            self.note_unjudged("its backward pass runs within another compiled call", self.place)
            return
        try:
            self.conclude(live, lambda: live.examine_backward(read()), is_backward=True)
        finally:
            routing.judging.release()


def examine_new_compile(live: LiveCall, jobs_results: Observation) -> Evidence:
    """Eager cannot have inductor's own random numbers, so a new compile stands in if it repeats the job's results."""
    live.require_room(live.case.first, jobs_results)
    afresh = live.compile_afresh(live.kind, has_own_generator=True)
    if afresh is None or not afresh.repeats(live.case, jobs_results):
        raise Refusal(OTHER_DRAWS)
    return examine(live.case.with_all_gradients(), afresh, live.options.request)
