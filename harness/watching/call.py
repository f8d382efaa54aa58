"""One live call: eager on copies of it, what the compiled call did to the original, and their comparison."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import torch_private
from ..core.devices import INTERPRETER, INTERPRETS
from ..core.evidence import Comparison, EagerRun, Evidence, GeneratorTest, Mismatch, Output, Proof, Stage, Tolerance
from ..core.failures import Refusal, describe_error
from ..numerics import answer
from ..numerics.compare import Comparer
from ..numerics.envelope import finite_rms
from ..numerics.observe import Key, Observation, unsteady_keys
from ..numerics.precision import Precision, tf32_state, working_precision
from ..numerics.tensors import dense
from ..numerics.walk import Slot, gradient_slots, tangent_slots, tensor_slots, walk
from ..subjects.device import seed_everything
from ..subjects.draw_order import follow_from_another_order
from ..subjects.eager import Eager, plain_control_flow, steps_seen_by
from ..subjects.generator import follow_from_other_draws
from ..subjects.observer import Observer
from ..subjects.run import cotangent, random_state
from ..torch_private.entry_points import Subject
from .gradients import BackwardPass, Source, cotangent_name, gradient_name, repeat_passes
from .modes import Modes, RandomState, autocasts, in_modes, read_modes
from .side_effects import without_writes
from .snapshot import COPIES, Call, Snapshot, require_memory

BYTES_TO_JUDGE = 140  # One element of a result that differs, at worst: a full envelope and its temporaries.


class NoCollectives(torch_private.DispatchMode):
    """Other ranks do not repeat a call when this one does, so a collective would wait for ever."""

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "c10d" in func.namespace:
            raise Refusal("it communicates with other ranks, so no rank can repeat it alone. Try it with one rank")
        return func(*args, **kwargs)


def has_other_ranks() -> bool:
    distributed = torch.distributed
    return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)


def generators() -> str:
    return random_state("cuda" if torch.cuda.is_initialized() else "cpu")


def describe_run(seen: Observation) -> EagerRun:
    tf32 = tf32_state() if "cuda" in seen.devices else None
    return EagerRun(
        1, sorted(seen.dtypes), sorted(seen.devices), seen.random, seen.random, tf32, answer.summarise(seen)
    )


def precision_of(seen: Observation, freezing: bool = False) -> Precision:
    device = min(seen.devices - {"cpu", "meta"}, default=INTERPRETER if INTERPRETS in os.environ else "cpu")
    return working_precision(device, freezing or torch_private.is_freezing())


@dataclass
class CallObserver(Observer):
    call: Call
    subject: Subject
    wanted: Collection[Key] | None = None
    step_of: Any = None
    seen: Observation = field(default_factory=Observation)

    def state(self) -> list[Slot]:
        return [] if self.subject.hides_state else self.call.state()

    def inputs(self) -> list[Slot]:
        slots = self.call.inputs()
        return slots + gradient_slots(slots) + tangent_slots(slots)

    def results(self, out: Any) -> list[Slot]:
        slots = list(walk(self.subject.results(out), "out"))
        return slots + tangent_slots(slots)

    def before(self) -> None:
        self.given, self.held = self.inputs(), self.state()
        self.marks = self.fingerprints(self.given), self.fingerprints(self.held)
        for slot in tensor_slots(self.given) if self.wanted is None else ():
            self.seen.scale = max(self.seen.scale, finite_rms(dense(slot.value)))

    def after(self, out: Any) -> list[Slot]:
        """Returns all that the caller can now reach."""
        if isinstance(out, types.GeneratorType):
            raise Refusal("it returns a generator, which runs only later")
        results = self.results(out)
        for slot in results:
            self.keep(0, slot, "output")
        inputs, state = self.inputs(), self.state()
        changed = self.keep_changed(0, inputs, self.marks[0], "input")
        changed |= self.keep_changed(0, state, self.marks[1], "state")
        self.keep_memory(0, self.given + state + results, results + inputs + state, changed)
        return results + inputs + state


class EagerCall(Eager):
    """With backward passes, only the gradients of the last are observed."""

    def __init__(self, subject: Subject, snapshot: Snapshot, modes: Modes, random: RandomState) -> None:
        self.subject, self.snapshot, self.modes, self.random = subject, snapshot, modes, random
        self.may_write = False  # True in a private view of the files.
        self.passes: list[BackwardPass] = []
        self.sources: dict[int, str] = {}  # The paths of the snapshot's tensors.
        self.left = modes  # As the latest run left them.
        self.raised: Exception | None = None

    def invoke(self, call: Call) -> Any:
        return call.target(*call.args, **call.kwargs)

    def observer(self, call: Call, wanted: Collection[Key] | None, mode: Any = None) -> CallObserver:
        return CallObserver(call, self.subject, wanted, steps_seen_by(mode))

    def run(self, observer: CallObserver, mode: Any = None, wide: bool = False) -> tuple[Any, list[Slot]]:
        observer.before()
        self.random.restore()
        drawn, self.raised = generators(), None
        with contextlib.ExitStack() as stack:
            stack.enter_context(in_modes(self.modes, wide))
            if mode is not None:
                stack.enter_context(plain_control_flow({}))
                stack.enter_context(mode)
            try:
                out = self.invoke(observer.call)
            except Exception as error:
                self.raised = error
                raise
            finally:
                self.left = read_modes()
        observer.seen.streams = [generators()]
        observer.seen.random = observer.seen.streams != [drawn]
        return out, observer.after(out)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Against what a repetition must not do."""
        collectives = NoCollectives() if has_other_ranks() else contextlib.nullcontext()
        writes = contextlib.nullcontext() if self.may_write else without_writes()
        with collectives, writes:
            yield

    def observe(self, wanted: Collection[Key] | None, mode: Any = None, wide: bool = False) -> Observation:
        with self.snapshot.copy(torch.float64 if wide else None) as call, self.guarded():
            forward = self.observer(call, () if self.passes else wanted, mode)
            reached = {slot.path: slot.value for slot in self.run(forward, mode, wide)[1]}
            if not self.passes:
                return forward.seen
            with mode or contextlib.nullcontext():
                gradients = repeat_passes(self.passes, reached, call.leaves)
            return self.of_gradients(gradients, wanted)

    def path_of(self, source: Source) -> str:
        return source if isinstance(source, str) else self.sources[source]

    def of_gradients(self, gradients: dict[Source, Any], wanted: Collection[Key] | None = None) -> Observation:
        observer = CallObserver(Call(None, (), {}, [], {}), self.subject, wanted)
        for source, gradient in gradients.items():
            observer.keep(0, Slot(f"{self.path_of(source)}.grad", gradient, None), "gradient", copy=wanted is None)
        return observer.seen

    def with_seed(self, seed: int) -> Observation:
        seed_everything(seed, "cuda" if torch.cuda.is_initialized() else "cpu")
        other = copy.copy(self)
        other.random = RandomState()
        return other.plain()

    def initial(self, wanted: Collection[Key]) -> dict[Key, Any]:
        with self.snapshot.copy() as call:
            observer = self.observer(call, wanted)
            observer.before()
            observer.after(())
            return observer.seen.values

    def autocasts(self) -> list[torch.dtype]:
        return list(autocasts(self.modes).values())


def mismatches(found: list[tuple[str, Mismatch]]) -> Evidence:
    outputs = [Output(0, path, "state", True, False, mismatch, None, None) for path, mismatch in found]
    return Evidence(comparison=Comparison(outputs, len(found), len(found), len(found), 0, None, None))


class LiveCall:
    """Every method works on the side: see `aside`. They raise Refusal where the call cannot be judged."""

    def __init__(
        self,
        subject: Subject,
        args: Any,
        kwargs: dict[str, Any],
        modes: Modes,
        tolerance: Tolerance | None,
        compared: set[tuple[str, str]],
        memory: float = math.inf,
        may_write: bool = False,
    ) -> None:
        """Before the compiled call. `compared` holds the pairs of results that have been judged before."""
        self.tolerance, self.compared, self.memory = tolerance, compared, memory
        self.freezing = False  # Whether the call's own options ask for it.
        self.snapshot = Snapshot(subject.eager, subject.arguments(args), kwargs, memory)
        if has_other_ranks() and not self.snapshot.all_plain:
            raise Refusal("its tensors may be spread over several ranks. Try it with one rank")
        self.eager = EagerCall(subject, self.snapshot, modes, RandomState())
        self.eager.may_write = may_write
        self.observer = CallObserver(self.snapshot.original, subject)
        self.observer.before()
        self.first, self.raised = Observation(), None
        try:
            self.first = self.eager.plain()
        except Exception as error:
            if isinstance(error, Refusal) or error is not self.eager.raised:
                raise
            self.raised = error
        self.left = self.eager.left
        tensors = self.snapshot.original.leaves
        self.sources = {number: tensor for number, tensor in tensors.items() if tensor.requires_grad}
        self.eager.sources = self.snapshot.original.paths(self.observer.given + self.observer.held)
        self.graph_passes: list[BackwardPass] = []  # Those so far that a later one may differentiate.

    @property
    def is_beyond_bundles(self) -> bool:
        """Whether it has forward-mode or higher-order derivatives, which no bundle holds."""
        return bool(self.snapshot.tangents or self.graph_passes)

    def described(self, found: Evidence) -> Evidence:
        return replace(found, eager=describe_run(self.first), proof=Proof(), stage=found.stage or Stage.DONE)

    def mode_mismatches(self, modes: Modes) -> list[tuple[str, Mismatch]]:
        changed = (name for name, value in modes.items() if value != self.left[name])
        return [(f"afterwards, {name}", Mismatch("value", str(self.left[name]), str(modes[name]))) for name in changed]

    def judge_exception(self, error: Exception | None, modes: Modes) -> Evidence | None:
        """For a call that raised on either side. None where both did alike."""
        if self.raised is None:
            assert error is not None
            call = self.snapshot.original
            failure = describe_error(error, call.target, call.args, call.kwargs)
            return self.described(Evidence(Stage.COMPILED, failure=failure))
        found = self.mode_mismatches(modes)
        if not isinstance(error, type(self.raised)):
            compiled = type(error).__name__ if error else ""
            found.append(("the call", Mismatch("exception", type(self.raised).__name__, compiled)))
        return self.described(mismatches(found)) if found else None

    def judge_results(self, out: Any, modes: Modes, may_draw_otherwise: bool = False) -> Evidence | None:
        self.observer.seen.streams = [generators()]
        self.reached = self.observer.after(out)
        if found := self.mode_mismatches(modes):
            return self.described(mismatches(found))
        seen = self.observer.seen
        seen = seen if self.eager.subject.has_autograd else seen.outside_autograd(self.first)
        evidence = self.compare(self.first, seen)
        if evidence and evidence.faults and may_draw_otherwise and self.drew_otherwise(evidence.faults, seen):
            return replace(evidence, generator=GeneratorTest(0, None, other_draws=True))
        return evidence

    def drew_otherwise(self, faults: list[Output], seen: Observation) -> bool:
        if not self.first.random:
            return False
        other_numbers = follow_from_other_draws(faults, self.eager.with_seed, self.first, seen)
        return other_numbers or follow_from_another_order(faults, self.eager, self.first, seen)

    def advance(self) -> None:
        """Where compiled keeps state of its own, eager's has to follow it from call to call."""
        with self.snapshot.copy() as call:
            self.eager.run(CallObserver(call, self.eager.subject, ()))
            self.eager.subject.eager = call.target

    def forget_original(self) -> None:
        """The program's graph is about to hold this object, which must not hold that graph in turn."""
        del self.observer, self.reached, self.sources, self.snapshot.original

    def judge_gradients(self, backward: BackwardPass) -> Evidence | None:
        if not backward.cotangents or not backward.gradients:
            return None
        self.eager.passes = [*self.graph_passes, backward]
        if backward.creates_graph:
            self.graph_passes.append(backward)
        first = replace(self.eager.plain(), dtypes=self.first.dtypes, scale=self.first.scale)
        evidence = self.compare(first, self.eager.of_gradients(backward.gradients))
        if backward.creates_graph and not (evidence and evidence.faults) and (lost := self.lost_graphs(backward)):
            return self.described(mismatches(lost))
        return evidence

    def lost_graphs(self, backward: BackwardPass) -> list[tuple[str, Mismatch]]:
        """The gradients that compiled gives as constants, although eager's have derivatives of their own."""
        constants = {
            source: gradient
            for source, gradient in backward.gradients.items()
            if gradient is not None and source not in backward.differentiable
        }
        variables = [cotangent_name(backward.number, path) for path in backward.variable_cotangents]
        asked: list[Source] = [*self.snapshot.requiring_grad, *variables]
        lost = []
        for source, gradient in constants.items():
            name = gradient_name(backward.number, source)
            probe = BackwardPass(0, {name: cotangent(gradient, name, 0)}, dict.fromkeys(asked))
            self.eager.passes = [*self.graph_passes, probe]
            derivatives = self.eager.plain().values.values()
            if any(derivative is not None and derivative.any() for derivative in derivatives):
                lost.append((f"{self.eager.path_of(source)}.grad", Mismatch("graph", "a graph", "no graph")))
                break  # Each costs a run of eager, and one shows it.
        return lost

    def compare(self, first: Observation, compiled: Observation) -> Evidence | None:
        """None for results that were judged before, as in a timing loop."""
        if (pair := (first.digest(), compiled.digest())) in self.compared:
            return None
        differs = bool(unsteady_keys(first, compiled))
        if differs:
            elements = sum(value.numel() for value in first.values.values() if isinstance(value, torch.Tensor))
            require_memory(COPIES * self.snapshot.size + BYTES_TO_JUDGE * elements, self.memory)
        precision = precision_of(self.first, self.freezing) if differs else Precision()
        again = self.eager.plain() if differs else first
        comparer = Comparer(self.eager, (first, again), compiled, precision, self.tolerance)
        comparison = comparer.run(measured=differs)
        self.compared.add(pair)
        return self.described(Evidence(comparison=comparison))
