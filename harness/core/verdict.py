"""The verdicts."""

from typing import Literal, Optional, get_args

Failing = Literal["crashes", "diverges"]
Incomplete = Literal["error", "timeout", "broken", "uncompiled", "inconclusive"]
Clean = Literal["unstable", "rounding", "identical"]
Verdict = Literal[Failing, Incomplete, "skipped", Clean]
Severity = Literal["negligible", "small", "large"]
WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)
FAILING: frozenset[Verdict] = frozenset(get_args(Failing))
CLEAN: frozenset[Verdict] = frozenset(get_args(Clean))
INCOMPLETE: frozenset[Verdict] = frozenset(get_args(Incomplete))
# Those that have evidence to show.
COMPARED: frozenset[Verdict] = CLEAN | FAILING | {"inconclusive"}
# These may pass, so they are never reused. A repro can be broken by a missing file or a network
# too.
TRANSIENT: frozenset[Verdict] = frozenset({"error", "timeout", "broken"})


def rank_of(verdict: Verdict, resolution: Optional[float]) -> tuple[int, float]:
    """It is least for the worst call.

    Among those that do not fail, that is the one in which most could hide.
    """
    hidden = 0.0 if verdict in FAILING else resolution or 0.0
    return WORST_FIRST.index(verdict), -hidden
