"""Stands around every compiled call of one process, and keeps the worst that it has seen."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch

from .. import torch_private
from ..core import flags
from ..core.evidence import Evidence, Proof, Stage
from ..core.failures import describe_error, in_words
from ..core.files import is_users
from ..core.jobs import Moment, Tally, WatchScript
from ..core.judge import judge
from ..core.verdict import FAILING, WORST_FIRST
from ..numerics.walk import tensor_slots
from ..subjects.candidates.torch_compile import proof_of
from ..subjects.generated import GeneratedCode
from ..subjects.settings import execute
from ..torch_private.entry_points import Function, Subject
from .call import LiveCall
from .gradients import BackwardTap
from .modes import aside, read_modes
from .substitute import with_eager_values

MOST_REASONS = 5
MOST_CALLS = 200  # Of one object from one line.


def users_line() -> str:
    frame: Any = sys._getframe()
    while frame and not is_users(frame.f_globals):
        frame = frame.f_back
    return f", from {frame.f_code.co_filename.rpartition('/')[2][:80]}:{frame.f_lineno}" if frame else ""


def rank(evidence: Evidence) -> tuple[int, float]:
    """Least for the worst. Among passes, that is the one in which most could hide."""
    found = judge(evidence)
    return WORST_FIRST.index(found.verdict), 0 if found.verdict in FAILING else -(found.resolution or 0)


class Log(Protocol):
    tally: Tally
    moment: Moment

    def save(self) -> None: ...
    def mark(self) -> None: ...
    def compiling(self) -> Any: ...


class Watcher:
    def __init__(self, job: WatchScript, log: Log, code: GeneratedCode) -> None:
        self.job, self.log, self.tally, self.moment, self.code = job, log, log.tally, log.moment, code
        self.thread, self.lock = threading.local(), threading.RLock()
        self.seconds, self.judged = 0.0, collections.Counter[str]()
        self.proved: object = None
        self.compared: set[tuple[str, str]] = set()

    @contextlib.contextmanager
    def within(self, stage: Stage) -> Iterator[None]:
        self.moment.stage = self.thread.stage = stage
        self.log.mark()
        try:
            yield
        finally:
            self.moment.stage = self.thread.stage = None
            self.log.mark()

    @property
    def compiles(self) -> bool:
        return self.job.compiles

    def is_idle(self) -> bool:
        stage = getattr(self.thread, "stage", None)
        return stage is Stage.JUDGE or (stage is None and torch_private.backward_pass() is None)

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """torch.compile's, with the flag set laid over them."""
        settings = self.job.settings
        own: flags.Settings = {
            key: settings[key] for key in ("backend", "dynamic", "fullgraph", "mode") if key in settings
        }
        if own and "by" in given:
            self.tally.unavailable = f"the script calls {given['by']}, which takes no {next(iter(own))}"
        merged, options = {**given, **own}, flags.compiler_options(settings)
        if not flags.uses_inductor(own):
            return {key: value for key, value in merged.items() if key not in ("mode", "options")}
        if settings and (merged.get("options") or merged.get("mode")) and (options or "mode" in own):
            laid = {**(torch_private.mode_options(merged.pop("mode", None) or "default") or {})}
            laid.update(merged.get("options") or {})
            merged["options"] = {key: value for key, value in laid.items() if key not in options}
        return merged

    @contextlib.contextmanager
    def compiler(self) -> Iterator[None]:
        with self.within(Stage.COMPILED if self.job.compiles else Stage.EAGER), self.log.compiling():
            if statements := flags.compiler_statements(self.job.settings):
                torch_private.import_compiler()
                execute(statements)
            yield

    def build(self, subject: Subject, inputs: Any, make: Function) -> Any:
        """For the entry points that compile at once."""
        self.arguments({"by": subject.name})
        self.moment.place = f"{subject.name}{users_line()}"
        try:
            with self.compiler():
                return make()
        except Exception as error:
            with contextlib.suppress(Exception):
                if inputs is not None:  # An exported program has run in eager already.
                    aside(lambda: subject.eager(*inputs))
                self.note(Evidence(Stage.COMPILED, failure=describe_error(error)), self.moment.place)
            raise

    def count_compiled(self) -> None:
        self.moment.compiled += 1
        self.log.mark()

    def wrap(self, subject: Subject, compiled: Function) -> Function:
        self.count_compiled()

        def eager(*args: Any, **kwargs: Any) -> Any:
            return subject.eager(*subject.arguments(args), **kwargs)

        @functools.wraps(compiled, updated=["__dict__"] if subject.by_dynamo else [])
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return compiled(*args, **kwargs)
            stage = getattr(self.thread, "stage", None)
            function = compiled if (self.job.compiles and stage is not Stage.JUDGE) or subject.eager is None else eager
            if stage is not None or torch_private.backward_pass() is not None:
                return function(*args, **kwargs)  # Part of another call, or a checkpoint's repetition of one.
            with self.lock:
                return self.call(subject, function, args, kwargs)

        return watched

    def judging(self, place: str, work: Callable[[], Any]) -> Any:
        """None where the work could not be done. No failure of ours may reach the program."""

        def marked() -> Any:
            self.thread.stage = Stage.JUDGE
            return work()

        started = time.monotonic()
        try:
            with self.within(Stage.JUDGE):
                return aside(marked)
        except Exception as error:
            self.skip(place, in_words(error))
            return None
        finally:
            self.seconds += time.monotonic() - started

    def skip(self, place: str, why: str) -> None:
        known = self.tally.unjudged
        if len(known) < MOST_REASONS and not any(reason.endswith(why) for reason in known):
            known.append(f"{place}: {why}")
            self.log.save()

    def note(self, evidence: Evidence | None, place: str) -> None:
        if evidence is None:
            return
        evidence, tally = replace(evidence, place=place), self.tally
        if evidence.eager:
            tally.devices = sorted({*tally.devices, *evidence.eager.devices})
        if tally.worst is None or rank(evidence) < rank(tally.worst):
            tally.worst = evidence
        self.log.save()

    def wants_more(self) -> bool:
        found = self.tally.worst and judge(self.tally.worst).verdict in FAILING
        return self.job.judges and not found and self.seconds < self.job.seconds

    def prepare(self, subject: Subject, place: str, args: Any, kwargs: dict[str, Any]) -> LiveCall | None:
        if not self.wants_more() or self.judged[place.partition("(")[2]] >= MOST_CALLS:
            return None
        if subject.eager is None:
            self.skip(place, "this process did not compile it as it now is, so it has no eager side")
        elif mode := torch_private.foreign_modes():
            self.skip(place, f"it is called under {mode}")
        else:
            modes = read_modes()
            live: LiveCall | None = self.judging(
                place, lambda: LiveCall(subject, args, kwargs, modes, self.job.tolerance, self.compared)
            )
            return live
        return None

    def call(self, subject: Subject, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        self.moment.calls += 1
        place = self.moment.place = f"compiled call {self.moment.calls} ({subject.name[:80]}{users_line()})"
        live = self.prepare(subject, place, args, kwargs)
        if live and live.first.random and self.job.compiles:
            self.use_eagers_generator()
        tap = BackwardTap(live.sources) if live and live.sources and not torch.is_inference_mode_enabled() else None
        try:
            with self.compiler():
                out = function(*args, **kwargs)
        except Exception as error:
            if live:
                self.raised(live, place, error)
            raise
        finally:
            self.prove(subject)
        if live and live.raised:
            self.raised(live, place, None)
        elif live:
            modes = read_modes()
            if found := self.judging(place, lambda: [live.judge_results(out, modes)]):
                self.count(place)
                self.note(found[0], place)
                if subject.hides_state and self.job.compiles:
                    self.judging(place, live.advance)
                if self.job.substitutes:
                    return with_eager_values(live, out, functools.partial(self.judging, place))
                if tap:
                    ends = {slot.path: slot.value for slot in tensor_slots(live.reached)}
                    tap.attach(ends, functools.partial(self.after_backward, live, tap, place))
                    live.forget_original()
        return out

    def count(self, place: str) -> None:
        self.judged[place.partition("(")[2]] += 1
        self.moment.judged += 1
        self.log.mark()

    def use_eagers_generator(self) -> None:
        """Inductor's own gives other numbers from the same seed."""
        torch_private.import_compiler()
        if "fallback_random" not in self.job.settings and not getattr(*torch_private.config_owner("fallback_random")):
            execute(flags.compiler_statements({"fallback_random": True}))
            self.tally.fallback_random = True

    def raised(self, live: LiveCall, place: str, error: Exception | None) -> None:
        modes = read_modes()
        self.note(self.judging(place, lambda: live.judge_exception(error, modes)), place)
        self.count(place)

    def after_backward(self, live: LiveCall, tap: BackwardTap, place: str) -> None:
        def work() -> Evidence | None:
            cotangents, gradients = tap.cotangents(), tap.gradients()
            return live.judge_gradients(cotangents, gradients) if cotangents and gradients else None

        place = f"the backward pass of {place}"
        if getattr(self.thread, "stage", None) is not None or not self.lock.acquire(blocking=False):
            self.skip(place, "it runs within another compiled call")
            return
        try:
            self.note(self.judging(place, work) if self.wants_more() else None, place)
        finally:
            self.lock.release()

    def prove(self, subject: Subject) -> None:
        """A script may clear dynamo's counters, so what they once showed is kept."""
        counted = torch_private.compile_counters() if subject.by_dynamo and self.job.compiles else None
        proof, tally = proof_of(counted) if counted else Proof(), self.tally
        if (tally.proof is None or tally.proof.lacking or not proof.lacking) and (proof, counted) != self.proved:
            self.proved, tally.proof, tally.compilation = (
                (proof, counted),
                proof,
                counted and self.code.summary(counted),
            )
            self.log.save()

    def finish(self) -> None:
        if self.job.judges and torch_private.compiled_autograd_ran():
            self.skip("a backward pass", "compiled autograd leaves no hook by which to follow its gradients")
