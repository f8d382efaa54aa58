"""The states of the random generators: seeding them, reading them and putting them back."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..numerics.tensors import digest


def seed_everything(seed: int, device: str | None = None) -> None:
    """With a device, no other card is touched: in `capture`, those are the user's."""
    random.seed(seed)
    if device is None:
        torch.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
    if device not in (None, "cpu"):
        getattr(torch, str(device)).manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


@dataclass(frozen=True, eq=False)
class RandomState:
    cpu: torch.Tensor
    cards: list[torch.Tensor]  # Empty until CUDA is in use.
    python: Any = None
    numpy: Any = None

    @classmethod
    def of_torch(cls) -> RandomState:
        cards = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return cls(torch.get_rng_state(), cards)

    @classmethod
    def of_all(cls) -> RandomState:
        """Reads torch's generators, with Python's and NumPy's generators too."""
        of_torch = cls.of_torch()
        numpy = sys.modules.get("numpy.random")
        return cls(
            of_torch.cpu, of_torch.cards, random.getstate(), numpy.get_state() if numpy else None
        )

    def restore(self) -> None:
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.cards:
            torch.cuda.set_rng_state_all(self.cards)

    def has_torch_drawn_since(self) -> bool:
        now = RandomState.of_torch()
        return not all(map(torch.equal, [self.cpu, *self.cards], [now.cpu, *now.cards]))


@contextlib.contextmanager
def kept_random_state() -> Iterator[None]:
    state = RandomState.of_all()
    try:
        yield
    finally:
        state.restore()


def position_of_generators(device: str) -> str:
    """A digest of torch's generator for the CPU, and of those for this device."""
    state = RandomState.of_torch()
    of_device = state.cards if device == "cuda" else []
    if device not in ("cpu", "cuda"):
        of_device = [getattr(torch, device).get_rng_state()]
    return "".join(map(digest, [state.cpu, *of_device]))
