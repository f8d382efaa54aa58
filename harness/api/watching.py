"""`watch`: judging the compiled calls of a running job, which goes on with its own results."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..core.call import Args, Kwargs
from ..core.verdict import FAILING
from ..engine.live_calls import routing
from ..engine.live_calls.compiling import Recompiles
from ..engine.live_calls.live_call import LiveOptions
from ..engine.scripts.watcher import users_line
from ..engine.torch_private.compiled_functions import CompiledFunction, graphs_compiled
from ..engine.torch_private.entry_points import name_of
from .result import Result, free_folder
from .watched_call import PendingCalls, WatchedCall

log = logging.getLogger("repromatrix")


class Watch:
    """`results` has one Result for each call that was judged, or should have been.

    `calls` counts them all.
    """

    def __init__(self, every: int, memory: float, save: Path | None) -> None:
        self.results: list[Result] = []
        self.calls = 0
        self._every = every
        self._memory = memory
        self._save = save
        self._recompiles = Recompiles()
        self._counts = collections.Counter[str]()
        self._pending = PendingCalls()
        self._kept: set[str] = set()

    def __repr__(self) -> str:
        counts = collections.Counter(result.verdict for result in self.results)
        verdicts = "".join(f", {count:,} {verdict}" for verdict, count in counts.most_common())
        return f"{len(self.results):,} of {self.calls:,} compiled calls judged{verdicts}"

    def _call(self, function: CompiledFunction, args: Args, kwargs: Kwargs) -> object:
        line = f"{name_of(function.eager)[:80]}{users_line()}"
        graphs = graphs_compiled()
        self.calls += 1
        self._counts[line] += 1
        if (self._counts[line] - 1) % self._every:
            try:
                return function.compiled(*args, **kwargs)
            finally:
                function.made_graph |= graphs_compiled() > graphs
        index: list[int] = []

        def report(result: Result) -> None:
            """It is called again for the backward pass, if that is the worse."""
            if not index:
                index.append(len(self.results))
                self.results.append(result)
            self.results[index[0]] = self._keep(result)

        room = self._memory - sum(copy.size for copy in self._pending.copies)
        options = LiveOptions(recompiles=self._recompiles, memory=room)
        call = WatchedCall(
            function, f"compiled call {self.calls} ({line})", options, report, self._pending
        )
        return call.make(args, kwargs)

    def _keep(self, result: Result) -> Result:
        """Copies are large, so only the first finding of each kind holds on to one."""
        if result.verdict not in FAILING or result.verdict in self._kept:
            return replace(
                result, _call="watch keeps a copy only of the first call that diverges or crashes"
            )
        self._kept.add(result.verdict)
        if result.verdict == "diverges":
            log.warning("repromatrix: %s diverges: %s", result.place, result.reason)
            try:
                if self._save:
                    log.warning("repromatrix: saved it in %s", result.save(self._save))
            except (RuntimeError, OSError) as error:
                log.warning("repromatrix: %s", error)
        return result


@contextlib.contextmanager
def watching(seen: Watch) -> Iterator[Watch]:
    with routing.diversion:
        routing.receivers.append(receiver := seen._call)  # noqa: SLF001
        try:
            yield seen
        finally:
            seen._pending.is_open = False  # noqa: SLF001
            with contextlib.suppress(ValueError):  # A forked child has none.
                routing.receivers.remove(receiver)


def watch(
    *, every: int = 1, memory: float = 4e9, save: str | os.PathLike[str] | None = None
) -> contextlib.AbstractContextManager[Watch]:
    """Judge the calls of compiled functions and modules that are made inside the block, and their
    backward passes.

    Of the calls from one line, the first is judged and then each `every`th. A call whose judging
    would take more than `memory` bytes is `inconclusive`. The first call that diverges is written
    to the folder `save` as a bundle.
    """
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise TypeError(f"every must be a whole number from 1 on, not {every!r}")
    if isinstance(memory, bool) or not isinstance(memory, (int, float)) or not memory > 0:
        raise TypeError(f"memory must be a number of bytes, such as 8e9, not {memory!r}")
    if save is not None and not isinstance(save, (str, os.PathLike)):
        raise TypeError(f"save must be the path of a folder, not {save!r}")
    return watching(Watch(every, memory, None if save is None else free_folder(save)))
