"""A whole run with other rounding errors, from its first call on."""

from __future__ import annotations

from typing import Any

from ...core.call import Args, Kwargs
from ..numerics.noise import Noise
from ..numerics.precision import working_precision
from ..numerics.replay import Replay
from .steps import Steps


class RunReplay(Replay):
    """The initial state stays as it is: a last digit could make a sampler draw again."""

    def __init__(self, steps: Steps, device: str) -> None:
        super().__init__(Noise(steps.part.seed, 1), working_precision(device))
        self.steps = steps

    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        has_begun = self.steps.step or self.steps.phase != "data"
        if has_begun and self.steps.is_followed:
            return super().dispatch(func, args, kwargs)
        return func(*args, **kwargs)
