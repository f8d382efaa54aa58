"""Running a hand-written candidate so that an access outside its tensors is a finding, and harms
nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ..live_calls.call_case import CallCase
from ..live_calls.guard import Guard, NeedsCompiler, guarding
from ..numerics.observe import Observation
from ..torch_private.kernels import checked_kernels


@contextlib.contextmanager
def without_compiled_calls() -> Iterator[None]:
    guarding.is_on = True
    try:
        yield
    finally:
        guarding.is_on = False


class GuardedRun:
    def __init__(self, case: CallCase) -> None:
        self.case = case
        self.has_failed_operator = False  # One of torch's own has raised.

    def with_guard_bytes(self) -> Observation | None:
        """None if it fails.

        A guard must never be what makes it fail: its memory cannot grow, for one.
        """
        guard = Guard()
        try:
            with without_compiled_calls():
                seen = replace(self.case, move=guard.move_inputs).observe(None, guard)
        except (Exception, NeedsCompiler):
            self.has_failed_operator = guard.has_failed_operator
            overrun = guard.overrun()
            return Observation(overrun=overrun) if overrun else None
        return replace(seen, overrun=guard.overrun(), narrow_sums=guard.narrow_sums)

    def observe(self) -> Observation:
        with checked_kernels() as checks:
            seen = self.with_guard_bytes() or self.case.plain()
        if checks is None:
            return seen
        overrun = checks.overrun or seen.overrun
        return replace(
            seen, overrun=overrun, kernel_sums=checks.narrow_sums, ran_kernels=checks.launches > 0
        )
