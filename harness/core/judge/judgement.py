"""What the judge returns."""

import enum
from dataclasses import dataclass, replace
from typing import Optional

from ..evidence import Limitation
from ..verdict import Severity, Verdict, rank_of
from ..words import sentences


class Cause(enum.Enum):
    """A fault of the machine, which must not be blamed on the compiler."""

    DISK_FULL = "the disk is full"
    DAMAGED_CACHE = "the compile cache is damaged"
    NO_COMPILER = "there is no working C++ compiler"
    COMPILER_MEMORY = "the C++ compiler ran out of memory"
    INTERRUPTED = "one of the processes was stopped from outside"
    NO_HEADERS = "Python's C headers are missing (install python3-dev)"
    EXHAUSTED = "the machine ran out of processes or files"
    NO_TRITON = "Triton cannot run here"
    GPU_UNUSABLE = "this build of torch cannot use the GPU with this driver"
    NO_CUDA_TOOLS = "a part of CUDA is not installed"
    NO_NINJA = "ninja, which builds extensions, is not installed (pass --with ninja)"
    NO_LAUNCHER = (
        "Triton cannot build its launcher, which needs a C compiler, "
        "Python's headers and libcuda.so"
    )
    GPU_BUSY = "the GPU is busy, or out of memory"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    cause: Optional[Cause] = None
    resolution: Optional[float] = None
    severity: Optional[Severity] = None
    limitations: tuple[Limitation, ...] = ()

    @property
    def rank(self) -> tuple[int, float]:
        return rank_of(self.verdict, self.resolution)

    def followed_by(self, *texts: Optional[str]) -> "Judgement":
        return replace(self, reason=sentences(self.reason, *texts))

    def preceded_by(self, *texts: Optional[str]) -> "Judgement":
        return replace(self, reason=sentences(*texts, self.reason))
