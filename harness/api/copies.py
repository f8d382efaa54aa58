"""Whether the copies of a watched call stand for the call itself.

Only then can they show that it is wrong.
"""

from __future__ import annotations

from ..engine.comparison import Request, examine
from ..engine.live_calls.aside import Side, aside, on_side, silenced, unnoticed
from ..engine.live_calls.call_case import CallCase, ProgramRaised
from ..engine.live_calls.live_call import KnownResults, LiveCall
from ..engine.numerics.observe import Observation


def copies_are_true(live: LiveCall) -> bool:
    """Whether eager does on the original what it did on the copy.

    It is tried only where that changes nothing.
    """
    on_copy = live.case.first
    compiled = live.observer.seen
    if compiled.error:
        return True
    if live.snapshot.has_open_files or {*on_copy.roles.values(), *compiled.roles.values()} - {
        "output"
    }:
        return not live.eager_raises
    try:
        on_original = run_on_original(live)
        return not live.eager_raises and aside(lambda: agrees_where_defined(live.case, on_original))
    except ProgramRaised as raised:
        return type(raised.seen.error) is type(on_copy.error)
    except Exception:
        return False


def run_on_original(live: LiveCall) -> Observation:
    observer = live.case.observer(live.snapshot.original, None)
    with unnoticed(), silenced(), on_side(Side.EAGER), live.case.guarded():
        observer.before()
        observer.after(live.case.call_target(observer))
    return observer.seen


def agrees_where_defined(case: CallCase, on_original: Observation) -> bool:
    """Two runs may find the same bytes in uninitialised memory, and the third others."""
    comparison = examine(case, KnownResults(on_original), Request(tests_generator=False)).comparison
    if comparison is None or comparison.faulty_outputs:
        return False
    return comparison.differing_outputs == comparison.open_outputs
