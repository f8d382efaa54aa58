"""Kinds of candidate.

Each module here defines CANDIDATE, and a flag set chooses it by name: {candidate: MODULE}.
"""

from __future__ import annotations

import abc
import gc
import importlib
from collections.abc import Callable

from ....core.flags import DEFAULT_CANDIDATE, Settings
from ....core.jobs import RunCell
from ....core.protocol import Context
from ...numerics.observe import Observation
from ...sides.candidate import Candidate
from ...sides.sampler import Sampler
from ..bundle_case import BundleCase, BundleSampler
from ..program import Instance
from ..run import Run


class BundleCandidate(Candidate[BundleCase]):
    """A kind has to say only how it is built, and prove that it ran."""

    def __init__(self, job: RunCell, context: Context) -> None:
        """Raises Unavailable where this build lacks something that the flag set needs."""
        self.job = job
        self.context = context
        self.settings = job.program.settings
        self.folds_weights = bool(self.settings.get("freezing"))
        self.must_draw_as_eager = bool(self.settings.get("fallback_random"))
        self.is_configured = False
        self.built: tuple[Instance, Callable[..., object]] | None = None

    def configure(self, settings: Settings) -> None:
        """Called once eager has run, with whatever flags that called for."""
        self.settings = settings

    @abc.abstractmethod
    def build(self, instance: Instance) -> Callable[..., object]:
        """Return what is called in place of `instance.entry`."""

    def observe(self, run: Run) -> Observation:
        return run.observe()

    def reset(self) -> None:
        """Forget what has been compiled."""

    def prepare(self, case: BundleCase) -> None:
        if not self.is_configured:
            # Inductor's own generator gives other numbers from the same seed.
            imposed = {"fallback_random": True} if case.first.random else {}
            self.configure({**imposed, **self.settings})
            self.uses_eagers_generator = bool(self.settings.get("fallback_random"))
            self.is_configured = True
        if self.built is None:
            instance = case.new_instance()
            self.built = (instance, self.build(instance))

    def run(self, case: BundleCase) -> Observation:
        """What was built serves for the next run too, unless this one may have changed it."""
        assert self.built
        built = self.built
        self.built = None
        seen = self.observe(Run(case.program, *built, follows=case.follows))
        if case.reusable and not seen.stateful:
            self.built = built
        return seen

    def release(self) -> None:
        self.built = None
        self.reset()
        # If a kernel wrote out of bounds, freeing its memory should fail in the stage that ran it.
        gc.collect()

    def recompiled(self) -> BundleCandidate:
        self.release()
        return self

    def sampler(self, case: BundleCase) -> Sampler:
        return BundleSampler(case, self.build, self.observe)


def candidate_for(job: RunCell, context: Context) -> BundleCandidate:
    kind = job.program.settings.get("candidate", DEFAULT_CANDIDATE)
    candidate: BundleCandidate = importlib.import_module(f"{__name__}.{kind}").CANDIDATE(
        job, context
    )
    return candidate
