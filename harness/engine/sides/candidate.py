"""The side that should equal eager."""

from __future__ import annotations

import abc
import contextlib
from typing import Generic

from ...core.evidence import Evidence, Failure, Output
from ..numerics.observe import Observation
from .case import C, Case
from .sampler import Sampler


class Candidate(abc.ABC, Generic[C]):
    """Runs the calls of a case of type C in its own way, and proves that it really did."""

    is_rewrite = False  # It is another program, and not this one compiled.
    has_implied_gradients = False  # They are compared although nobody has asked.
    folds_weights = False  # As freezing does.
    # Its user asked for eager's very random numbers, so other ones are a fault.
    must_draw_as_eager = False
    uses_eagers_generator = False

    def prepare(self, case: C) -> None:
        """Build what `run` needs. A failure here is not the compiler's."""

    @abc.abstractmethod
    def run(self, case: C) -> Observation: ...

    @abc.abstractmethod
    def evidence(self, failure: Failure | None) -> Evidence:
        """What it knows of its runs so far. Without a `proof`, there is no pass."""

    def release(self) -> None:
        """Free what was built, before judging needs the memory."""

    def recompiled(self) -> Candidate[C] | None:
        """One that can run the case in float64, if there may be one."""
        return None

    def own_generator(self) -> contextlib.AbstractContextManager[Candidate[C] | None]:
        """One that draws random numbers as it would for a user.

        None where it has none of its own to test.
        """
        return contextlib.nullcontext()

    def sampler(self, case: C) -> Sampler:
        """Only one that `own_generator` gave is asked for it."""
        raise NotImplementedError

    def as_case(self, seen: Observation) -> Case | None:
        """A rewrite that gave these results, as a reference in its turn, so that its own rounding
        can be replayed.
        """
        return None

    def other_faults(self, case: C) -> list[Output]:
        """Returns the faults that no value shows. It is asked only where the values have none."""
        return []
