"""`doctor`'s check of the replays, for the caller's own torch.

A pass of results that differ rests on it.
"""

from __future__ import annotations

import functools

import torch

from ..core.evidence import SelfCheck
from ..core.judge import misjudged
from ..core.verdict import Verdict
from ..engine.comparison import Request, examine
from ..engine.live_calls.aside import aside
from ..engine.live_calls.call_case import case_of_call
from ..engine.rewrites.sides import against_rewrite
from ..engine.sides.modes import read_modes


def net(x: torch.Tensor, factor: float = 1.0) -> torch.Tensor:
    return (x @ x.T).tanh().softmax(1) @ x * factor


def net_in_float64(x: torch.Tensor) -> torch.Tensor:
    """Its results near zero are many ulp from those of `net`, so only replays can pass it."""
    return net(x.double()).to(x.dtype)


def complaint() -> str | None:
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    probes: list[tuple[torch.Tensor, object, Verdict]] = [
        (x, net_in_float64, "rounding"),
        (x, functools.partial(net, factor=1.0001), "diverges"),
        (x.bfloat16(), functools.partial(net, factor=1.02), "diverges"),
    ]
    for values, rewrite, verdict in probes:
        case = case_of_call(net, (values,), {}, read_modes())
        evidence = examine(*against_rewrite(case, rewrite, replays_it=False), Request())
        if found := misjudged(evidence, verdict):
            return found
    return None


@functools.cache
def failed_checks() -> list[SelfCheck]:
    """Runs the checks once a process."""
    # Without oneDNN, no setting of the caller's makes products coarser.
    enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        found = aside(complaint)
    finally:
        torch.backends.mkldnn.enabled = enabled
    return [SelfCheck("replays", False, found)] if found else []
