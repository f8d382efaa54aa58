"""What the judge returns."""

import enum
from dataclasses import dataclass
from typing import Optional

from ..verdict import Severity, Verdict


class Cause(enum.Enum):
    """A fault of the machine, which must not be blamed on the compiler."""

    DISK_FULL = "the disk is full"
    DAMAGED_CACHE = "the compile cache is damaged"
    NO_COMPILER = "there is no working C++ compiler"
    COMPILER_MEMORY = "the C++ compiler ran out of memory"
    INTERRUPTED = "a process of the cell was stopped from outside"
    NO_HEADERS = "Python's C headers are missing (install python3-dev)"
    EXHAUSTED = "the machine ran out of processes or files"
    NO_TRITON = "Triton cannot run here"
    GPU_UNUSABLE = "this build cannot use the GPU with this driver (docs/devices.md)"
    NO_CUDA_TOOLS = "a part of CUDA is not installed"
    GPU_BUSY = "the GPU is busy, or out of memory"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    signature: Optional[str] = None  # Equal for failures of the same kind.
    cause: Optional[Cause] = None
    resolution: Optional[float] = None
    severity: Optional[Severity] = None
