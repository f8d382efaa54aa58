"""One call under `watch`. The job's own call is made as it would have been, and no failure of ours reaches it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from .. import torch_private
from ..core import words
from ..core.evidence import Evidence, Proof, Stage
from ..core.failures import Refusal, describe_error, in_words
from ..core.verdict import FAILING, WORST_FIRST
from ..numerics.observe import unsteady_keys
from ..numerics.walk import tensor_slots
from ..torch_private import compiled_functions
from ..torch_private.compiled_functions import CompiledFunction, graphs_compiled
from ..torch_private.entry_points import Subject
from ..watching.call import LiveCall, generators
from ..watching.gradients import BackwardPass, BackwardTap
from ..watching.modes import Modes, aside, read_modes, silenced, unnoticed
from ..watching.snapshot import Snapshot
from . import routing
from .compiled import with_toolchain
from .result import Result, result_of
from .saving import BEYOND_BUNDLES, KeptCall

T = TypeVar("T")
OTHER_DRAWS = (
    "it draws other random numbers than eager. To decide it, pass the call to `check`, or set "
    "torch._inductor.config.fallback_random"
)


def rank(result: Result) -> tuple[int, float]:
    return WORST_FIRST.index(result.verdict), -(result.resolution or 0)


class WatchedCall:
    def __init__(
        self, function: CompiledFunction, place: str, report: Callable[[Result], None], is_open: Callable[[], bool]
    ) -> None:
        self.function, self.place, self.report, self.is_open = function, place, report, is_open
        self.arguments = compiled_functions.compile_arguments(function.context)
        self.worst: Result | None = None
        self.drew_otherwise = False

    def note(self, result: Result) -> None:
        if self.worst is None or rank(result) < rank(self.worst):
            self.worst = replace(result, _call="")
            self.report(result)

    def judging(self, work: Callable[[], T]) -> T | None:
        """None where the work could not be done, which is then noted."""

        def in_eager() -> T:
            with routing.on_side(Stage.EAGER):
                return work()

        try:
            return aside(in_eager)
        except Exception as error:
            self.note(Result("inconclusive", f"it could not be judged: {in_words(error)}", place=self.place))
            return None

    def run(self, args: Any, kwargs: dict[str, Any], memory: float, held: Callable[[Snapshot], None]) -> Any:
        modes, foreign, graphs = read_modes(), torch_private.foreign_modes(), graphs_compiled()

        def prepare() -> LiveCall:
            if foreign:
                raise Refusal(f"it is called under {foreign}")
            live = LiveCall(Subject(self.function.eager, ""), args, kwargs, modes, None, set(), memory)
            live.freezing = bool(self.arguments.get("options", {}).get("freezing"))
            return live

        live = self.judging(prepare)
        tap = BackwardTap(live.sources) if live and live.sources and not torch.is_inference_mode_enabled() else None
        try:
            out = self.function.compiled(*args, **kwargs)
        except Exception as error:
            # Where eager raises too, the compiler's own refusal to trace that is as good.
            if live and not (live.raised and type(error).__module__.startswith("torch._dynamo")):
                self.conclude(live, functools.partial(live.judge_exception, error, read_modes()), False)
            raise
        finally:
            self.made_graph = graphs_compiled() > graphs
            self.function.made_graph |= self.made_graph
        if live:
            self.conclude(live, functools.partial(self.judge_results, live, out, read_modes(), generators()), False)
        if (
            live
            and tap
            and self.worst
            and self.worst.verdict not in FAILING
            and hasattr(live, "reached")
            and not self.drew_otherwise
        ):
            ends = {slot.path: slot.value for slot in tensor_slots(live.reached)}
            tap.attach(ends, functools.partial(self.after_backward, live))
            live.forget_original()
            held(live.snapshot)
            if torch_private.has_compiled_autograd():
                reason = "compiled autograd leaves no hook by which to follow its gradients"
                self.note(Result("inconclusive", reason, place=f"the backward pass of {self.place}"))
        return out

    def judge_results(self, live: LiveCall, out: Any, modes: Modes, drawn: str) -> Evidence | None:
        if live.raised:
            raise Refusal(f"on a copy of the call, eager raises {words.exception(describe_error(live.raised))}")
        own = compiled_functions.has_own_generator(self.function.context)
        if live.first.random and (own or live.first.streams != [drawn]):
            raise Refusal(OTHER_DRAWS)
        evidence = live.judge_results(out, modes, not compiled_functions.is_inductor(self.function.context))
        self.drew_otherwise = bool(evidence and evidence.generator)
        return evidence

    def is_faithful(self, live: LiveCall) -> bool:
        """Whether eager gives on the original what it gave on the copy. It is tried only if it changes nothing."""
        changes = {*live.first.roles.values(), *live.observer.seen.roles.values()} - {"output"}
        if changes or live.raised:
            return True
        with unnoticed(), silenced(), routing.on_side(Stage.EAGER):
            try:
                live.eager.run(observer := live.eager.observer(live.snapshot.original, None))
            except Exception:
                return False
        return not unsteady_keys(live.first, observer.seen)

    def proof(self) -> Proof:
        if compiled_functions.is_compiler_off() or not self.function.has_graph():
            return Proof(lacking="dynamo has compiled no graph of it, so nothing was compared")
        if not self.made_graph and self.function.is_at_limit():
            return Proof(lacking="dynamo has hit its recompile limit, so this call may have run in eager")
        return Proof()

    def conclude(self, live: LiveCall, work: Callable[[], Evidence | None], backward: bool) -> None:
        def judged() -> tuple[Evidence, Result] | None:
            if (evidence := work()) is None:
                return None
            place = f"the backward pass of {self.place}" if backward else self.place
            if evidence.comparison and not evidence.comparison.differing_outputs:
                evidence = replace(evidence, proof=self.proof())
            result = result_of(with_toolchain(evidence), place, "")
            if result.verdict in FAILING:
                kept = KeptCall(live.snapshot, live.eager.modes, live.eager.random, backward, self.arguments)
                result = replace(result, _call=BEYOND_BUNDLES if live.is_beyond_bundles else kept)
            return evidence, result

        if (found := self.judging(judged)) is None:
            return
        evidence, result = found
        steady = evidence.comparison and evidence.comparison.eager_repeats
        if result.verdict == "diverges" and steady and not backward and not self.is_faithful(live):
            reason = "eager gives other results on a copy of the call than on the call itself, so copies prove nothing"
            result = Result("inconclusive", reason, place=self.place)
        self.note(result)

    def after_backward(self, live: LiveCall, read: Callable[[], BackwardPass]) -> None:
        if not self.is_open():
            return
        # On a GPU this is the device's own thread, and the one that holds the lock may be waiting for it.
        if routing.thread.side is not None or not routing.judging.acquire(blocking=False):
            self.note(Result("inconclusive", "its backward pass runs within another compiled call", place=self.place))
            return
        try:
            self.conclude(live, lambda: live.judge_gradients(read()), True)
        finally:
            routing.judging.release()
