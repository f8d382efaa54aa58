"""Running a hand-written candidate so that an access outside its tensors is a finding, and harms nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..numerics.observe import Observation
from ..torch_private.own_kernels import is_interpreting
from .call_case import CallCase
from .guard import Guard, NeedsCompiler, guarding


def checked_kernels() -> contextlib.AbstractContextManager[Any]:
    """Gives None where no kernel is interpreted."""
    if not is_interpreting():
        return contextlib.nullcontext()
    from ..torch_private import kernel_checks  # It imports triton, which need not be installed.

    return kernel_checks.checked_kernels()


@contextlib.contextmanager
def without_compiled_calls() -> Iterator[None]:
    guarding.is_on = True
    try:
        yield
    finally:
        guarding.is_on = False


def run_with_guard_bytes(case: CallCase) -> Observation:
    guard = Guard()
    try:
        with without_compiled_calls():
            seen = replace(case, move=guard.move_inputs).observe(None, guard)
    except (Exception, NeedsCompiler):  # A guard must never be what makes it fail: its memory cannot grow, for one.
        overrun = guard.overrun()
        return Observation(overrun=overrun) if overrun else case.plain()
    return replace(seen, overrun=guard.overrun(), narrow_sums=guard.narrow_sums)


def run_guarded(case: CallCase) -> Observation:
    with checked_kernels() as checks:
        seen = run_with_guard_bytes(case)
    if checks is None:
        return seen
    narrow_sums = {**seen.narrow_sums, **checks.narrow_sums}
    overrun = checks.overrun or seen.overrun
    return replace(seen, overrun=overrun, narrow_sums=narrow_sums, ran_kernels=checks.launches > 0)
