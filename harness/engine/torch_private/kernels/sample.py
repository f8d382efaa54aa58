"""Which programs of a grid were run, where all of them would take Triton's interpreter too long."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from .. import version_counter


class TooSlow(BaseException):
    """No handler of the program's catches this."""


class CannotSample(BaseException):
    """Something depends on the programs that were left out."""


@dataclass
class WrittenElements:
    """The elements of one storage that the sampled programs wrote."""

    tensor: torch.Tensor
    version: int
    elements: Any


@dataclass
class Sample:
    """Only a run's last launch can be sampled.

    The first run chooses the programs, and later ones repeat them.
    """

    is_allowed: bool = True
    is_settled: bool = False
    launch: int | None = None  # Its number in the run.
    programs: list[int] = field(default_factory=list)
    total: int = 0
    written: dict[int, WrittenElements] = field(
        default_factory=dict
    )  # In the latest run, by the address of the storage.

    def written_elements(self, result: torch.Tensor) -> torch.Tensor:
        """Raises CannotSample unless the result is as the launch left it."""
        written = self.written.get(result.untyped_storage().data_ptr())
        if written is None or written.tensor.dtype != result.dtype:
            raise CannotSample
        if version_counter(written.tensor) != written.version:
            raise CannotSample
        elements = torch.from_numpy(written.elements)
        return elements.as_strided(result.shape, result.stride(), result.storage_offset())
