"""The verdicts."""

from typing import Literal, get_args

Failing = Literal["crashes", "diverges"]
Incomplete = Literal["error", "timeout", "broken", "uncompiled", "inconclusive"]
Clean = Literal["unstable", "rounding", "identical"]
Verdict = Literal[Failing, Incomplete, "skipped", Clean]
Severity = Literal["negligible", "small", "large"]
WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)
FAILING: frozenset[Verdict] = frozenset(get_args(Failing))
CLEAN: frozenset[Verdict] = frozenset(get_args(Clean))
INCOMPLETE: frozenset[Verdict] = frozenset(get_args(Incomplete))
COMPARED: frozenset[Verdict] = CLEAN | FAILING | {"inconclusive"}  # Those that have evidence to show.
# These may pass, so they are never reused. A repro can be broken by a missing file or a network too.
TRANSIENT: frozenset[Verdict] = frozenset({"error", "timeout", "broken"})
