"""`doctor`'s check of the replays, for the caller's own torch. A pass of results that differ rests on it."""

from __future__ import annotations

import functools

import torch

from ..core.evidence import SelfCheck
from ..core.judge import misjudged
from ..core.verdict import Verdict
from ..watching.modes import aside
from .rewrites import RewriteCheck


def net(x: torch.Tensor, factor: float = 1.0) -> torch.Tensor:
    return (x @ x.T).tanh().softmax(1) @ x * factor


def complaint() -> str | None:
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    probes: list[tuple[torch.Tensor, float, Verdict]] = [
        (x, 1 + 2.0**-22, "rounding"),
        (x, 1.0001, "diverges"),
        (x.bfloat16(), 1.02, "diverges"),
    ]
    for values, factor, verdict in probes:
        evidence = RewriteCheck(net, (values,), {}, False, functools.partial(net, factor=factor), False).run()
        if found := misjudged(evidence, verdict):
            return found
    return None


@functools.cache
def failed_checks() -> list[SelfCheck]:
    """Once a process."""
    enabled = torch.backends.mkldnn.enabled  # Without oneDNN, no setting of the caller's makes products coarser.
    torch.backends.mkldnn.enabled = False
    try:
        found = aside(complaint)
    finally:
        torch.backends.mkldnn.enabled = enabled
    return [SelfCheck("replays", False, found)] if found else []
