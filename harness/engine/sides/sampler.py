"""One side, run again and again on one call and from the same state, with other random numbers each
time.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection

from ..numerics.observe import Key, Observation
from ..numerics.walk import Slot

Move = Callable[[list[Slot]], None]  # Changes the inputs and the state just before a call.


class Sampler(abc.ABC):
    cotangent_seed = 0

    @abc.abstractmethod
    def sample(self, seed: int, move: Move | None = None) -> Observation: ...

    @abc.abstractmethod
    def in_float64(self, wanted: Collection[Key]) -> Observation:
        """Eager's results of the same call, with whatever random numbers."""
