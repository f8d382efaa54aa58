"""What makes two failures the same. Minimising keeps it, and grouping starts from it."""

import re
from dataclasses import dataclass

from . import words
from .evidence import Evidence, Failure, Output
from .verdict import Verdict

TORCHS_FRAME = re.compile(r'(?m)^  File "[^"]*/torch/[^"]*", line \d+, in (\S+)')
INNERMOST_FRAMES = 2


@dataclass(frozen=True)
class FailureKey:
    """It says nothing of names, shapes or values, which a smaller program has other ones of."""

    verdict: Verdict
    kind: str  # Of the mismatch, or how the compiled side ends.
    in_gradient: bool = False  # Cutting a program turns results into inputs and state into arguments, but not this.
    frames: tuple[str, ...] = ()  # For an exception, the innermost functions.

    def __str__(self) -> str:
        """As it is stored."""
        return " ".join([self.verdict, self.kind, *(["in a gradient"] if self.in_gradient else []), *self.frames])

    @classmethod
    def of_fault(cls, fault: Output) -> "FailureKey":
        if fault.mismatch and fault.kind == "exception":
            return cls("diverges", f"eager raises {fault.mismatch.eager}")
        return cls("diverges", fault.kind, in_gradient=fault.role == "gradient")

    @classmethod
    def of(cls, verdict: Verdict, evidence: Evidence) -> "FailureKey":
        """Of a run's first fault, or of its crash."""
        if verdict == "diverges" and evidence.faults:
            return cls.of_fault(evidence.faults[0])
        if verdict == "crashes" and evidence.failure:
            return cls(verdict, f"raises {evidence.failure.type}", frames=innermost_frames(evidence.failure))
        if verdict == "crashes" and evidence.death:
            return cls(verdict, words.exit_of(evidence.death.status))
        return cls(verdict, "")


def innermost_frames(failure: Failure) -> tuple[str, ...]:
    """Torch's own innermost functions, and the innermost of all."""
    return (*TORCHS_FRAME.findall(failure.traceback)[-INNERMOST_FRAMES:], failure.function)
