"""The verdicts."""

from typing import Literal, get_args

Verdict = Literal[
    "crashes", "diverges", "error", "timeout", "broken", "uncompiled", "skipped", "unstable", "rounding", "identical"
]
WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)
FAILING: frozenset[Verdict] = frozenset({"crashes", "diverges"})
CLEAN: frozenset[Verdict] = frozenset({"identical", "rounding", "unstable"})
INCOMPLETE: frozenset[Verdict] = frozenset({"error", "timeout", "broken", "uncompiled"})
# These may pass, so they are never reused. A repro can be broken by a missing file or a network too.
TRANSIENT: frozenset[Verdict] = frozenset({"error", "timeout", "broken"})
