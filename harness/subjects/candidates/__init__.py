"""Kinds of candidate. Each module here defines CANDIDATE, and a flag set chooses it by name: {candidate: MODULE}."""

from __future__ import annotations

import abc
import importlib
from collections.abc import Callable
from typing import Any

from ...core.evidence import Evidence, Failure
from ...core.flags import DEFAULT_CANDIDATE, Settings
from ...core.jobs import RunCell
from ...core.protocol import Context
from ...numerics.observe import Observation
from ..program import Instance
from ..run import Run


class Candidate(abc.ABC):
    """Builds the side that should equal eager, and proves that it really ran."""

    def __init__(self, job: RunCell, context: Context) -> None:
        """Raises Unavailable where this build lacks something that the flag set needs."""
        self.job, self.context, self.settings = job, context, job.program.settings

    def prepare(self, settings: Settings) -> None:
        """Called once eager has run, with whatever flags that called for."""
        self.settings = settings

    @abc.abstractmethod
    def build(self, instance: Instance) -> Callable[..., Any]:
        """Return what is called in place of `instance.entry`."""

    def observe(self, run: Run) -> Observation:
        return run.observe()

    @abc.abstractmethod
    def evidence(self, failure: Failure | None) -> Evidence:
        """What it knows of its runs so far. Without a `proof`, the cell cannot pass."""

    def use_own_generator(self) -> bool:
        """From now on, draw random numbers as it would for a user. False where it has drawn so all along."""
        return False

    def release(self) -> None:  # noqa: B027
        """Free what was built, before judging needs the memory."""


def candidate_for(job: RunCell, context: Context) -> Candidate:
    module = importlib.import_module(f"{__name__}.{job.program.settings.get('candidate', DEFAULT_CANDIDATE)}")
    made: Candidate = module.CANDIDATE(job, context)
    return made
