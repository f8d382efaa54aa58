"""`check(..., vary=...)`: what the caller can ask for, and progress while it lasts."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..core.failures import Refusal
from ..core.variants import DEFAULT_SECONDS, Variation
from ..core.words import count
from ..engine.bundles.codec import StoredCall
from ..engine.varying.arguments import arguments_of
from ..engine.varying.attempts import AttemptLog

PROGRESS_SECONDS = 15


@dataclass(frozen=True)
class Vary:
    """How to vary the input. Arguments go by the names that the program's signature gives them."""

    budget: float = DEFAULT_SECONDS
    seed: int = 0
    pin: Sequence[str] = ()
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)


def variation_of(vary: object) -> Variation | None:
    if isinstance(vary, bool):
        return Variation() if vary else None
    if not isinstance(vary, Vary):
        raise TypeError(
            f"vary must be True, False or a repromatrix.Vary, not this {type(vary).__name__}"
        )
    if not 0 < vary.budget < math.inf:
        raise TypeError(f"the budget must be a positive number of seconds, not {vary.budget!r}")
    for name, (low, high) in vary.bounds.items():
        if not low <= high:
            raise TypeError(f"the bounds of {name} must be (lowest, highest), not {(low, high)!r}")
    pinned = [vary.pin] if isinstance(vary.pin, str) else list(vary.pin)
    return Variation(seconds=vary.budget, seed=vary.seed, pinned=pinned, bounds=dict(vary.bounds))


def require_arguments(call: StoredCall, program: object, variation: Variation) -> None:
    try:
        list(arguments_of(call, program, variation))
    except Refusal as refusal:
        raise TypeError(str(refusal)) from None


@contextlib.contextmanager
def progress(place: str, log: AttemptLog) -> Iterator[None]:
    """On stderr, once it has taken a while."""
    done = threading.Event()
    started = time.monotonic()

    def report() -> None:
        while not done.wait(PROGRESS_SECONDS):
            so_far = (
                f"{count(len(log.known) - 1, 'variant')} so far, " if len(log.known) > 1 else ""
            )
            print(
                f"Still checking {place}: {so_far}{time.monotonic() - started:.0f} s ...",
                file=sys.stderr,
            )

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
