"""One compiled call of a script, whose evidence goes into its process's tally."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Protocol

from ...core.call import Args, Kwargs
from ...core.evidence import Evidence, Stage
from ...core.failures import CannotRepeat, in_words
from ...core.jobs import Moment, Tally, WatchScript
from ..live_calls.aside import aside
from ..live_calls.followed_call import FollowedCall
from ..live_calls.live_call import DrawsOfCall, LiveCall, LiveOptions
from ..sides.modes import Modes
from ..torch_private import compiled_functions
from ..torch_private.compiled_object import CompiledObject
from ..torch_private.exported_programs import is_refusal_of_input
from .substitute import run_eager, with_eager_values


class ScriptWatcher(Protocol):
    job: WatchScript
    tally: Tally
    moment: Moment
    options: LiveOptions

    @property
    def is_judging(self) -> bool: ...

    def judging(self) -> contextlib.AbstractContextManager[None]: ...

    def not_reading(self) -> contextlib.AbstractContextManager[None]: ...

    def note(self, evidence: Evidence, place: str) -> None: ...

    def skip(self, place: str, why: str) -> None: ...

    def use_eagers_generator(self) -> None: ...

    def keep_trace(self, live: LiveCall, evidence: Evidence, is_backward: bool) -> None: ...


class ScriptCall(FollowedCall):
    def __init__(self, watcher: ScriptWatcher, subject: CompiledObject, place: str) -> None:
        super().__init__(subject, place, watcher.options)
        self.watcher = watcher
        self.job = watcher.job
        self.is_judged = True
        self.is_examined = False

    @contextlib.contextmanager
    def beside_program(self) -> Iterator[None]:
        """The first run in eager is the one that shows what the call reads."""
        with (
            self.watcher.judging(),
            self.watcher.not_reading() if self.is_examined else contextlib.nullcontext(),
        ):
            yield

    def copy_call(self, subject: CompiledObject, args: Args, kwargs: Kwargs) -> LiveCall:
        why_by_graphs = self.job.why_by_graphs or (
            self.job.traces and "its graphs are to be traced"
        )
        if why_by_graphs and self.can_compare_graphs and not subject.is_part:
            raise CannotRepeat(why_by_graphs)
        return super().copy_call(subject, args, kwargs)

    def skip(self, place: str, why: str) -> None:
        self.is_judged = False
        if self.can_compare_graphs and self.why_by_graphs is None:
            self.watcher.tally.why_by_graphs = why
        self.watcher.skip(place, why)

    def note(self, live: LiveCall, evidence: Evidence, place: str, is_backward: bool) -> None:
        self.watcher.tally.beyond_bundles |= live.is_beyond_bundles
        self.watcher.note(evidence, place)
        self.watcher.keep_trace(live, evidence, is_backward)

    def before_call(self, live: LiveCall) -> None:
        self.is_examined = True
        error = live.case.first.error
        self.watcher.moment.eager_raises = type(error).__name__[:80] if error else None
        context = live.subject.context
        has_own_generator = context is None or compiled_functions.has_own_generator(context)
        if not (live.case.first.random and self.job.compiles and has_own_generator):
            return
        if live.subject.is_part:  # It has been compiled already, so the script has to be run again.
            self.watcher.tally.has_random_graphs = True
        else:
            self.watcher.use_eagers_generator()

    def examine_return(
        self, live: LiveCall, out: object, modes: Modes, streams: str
    ) -> Evidence | None:
        tally = self.watcher.tally
        # A script that sets fallback_random itself asks for eager's very numbers.
        draws = DrawsOfCall(
            must_be_eagers=not (tally.fallback_random or tally.has_random_graphs),
            are_imposed=tally.fallback_random,
        )
        return live.examine_return(live.observe_return(out, modes, streams), draws)

    def examine_exception(self, live: LiveCall, error: Exception, modes: Modes) -> Evidence | None:
        """If both sides raise alike and nothing catches that, the script's ending will show it."""
        if live.subject.is_exported_module and is_refusal_of_input(error):
            return None
        evidence = live.examine_exception(error, modes, caller_may_catch=True)
        return None if evidence.stage is Stage.EAGER else evidence

    def after_call(self, live: LiveCall, out: object) -> object:
        self.watcher.tally.beyond_bundles |= live.is_beyond_bundles
        try:
            with self.beside_program():
                if live.subject.has_own_state and self.job.compiles:
                    aside(live.advance)
                results = (
                    aside(functools.partial(run_eager, live)) if self.job.substitutes else None
                )
        except Exception as error:
            self.skip(self.place, in_words(error))
            return out
        return with_eager_values(live, out, results) if results else out

    def wants_gradients(self, live: LiveCall) -> bool:
        return self.watcher.is_judging and not self.job.substitutes
