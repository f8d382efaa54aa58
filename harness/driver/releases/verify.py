"""Whether a known bug is fixed in a release.

A fix counts only where the bug shows on this same machine.
"""

import contextlib
import itertools
from collections.abc import Sequence

from packaging.version import InvalidVersion, Version

from ...core.verdict import CLEAN, FAILING
from ...core.words import sentence
from .. import errors
from ..cells.cell import Cell
from ..environments.releases import Release
from ..results.expectations import declared
from ..results.findings import Status, Verification
from ..results.record import Record
from . import search
from .probing import Prober, why_untestable

MOST_TRIES = 3  # Older releases on which to look for the bug.


def reported_release(cell: Cell, older: Sequence[Release]) -> list[Release]:
    """The release that the report names; for a nightly, the ones around it."""
    with contextlib.suppress(InvalidVersion):
        named = Version(cell.bundle.meta.reported_on.torch or "")
        minor = [
            release
            for release in older
            if Version(release.version).release[:2] == named.release[:2]
        ]
        exact = [release for release in minor if release.version == named.base_version]
        before = (
            [release for release in older if Version(release.version) < named][-1:]
            if named.is_prerelease
            else []
        )
        return [*(exact or minor[-1:]), *before]
    return []


class Verifier:
    def __init__(
        self, prober: Prober, target: Release, offered: Sequence[Release], since: Sequence[Release]
    ) -> None:
        self.prober = prober
        self.target = target
        older = {release for release in offered if release.order < target.order}
        self.older = sorted(older | (set(since) - {target}), key=lambda release: release.order)
        self.cell = prober.combinations[0]
        self.expected = self.cell.bundle.meta.expected
        self.declared_failing = [r for r in self.older if self.declared_on(r) & FAILING]
        newest_first = list(
            {Version(r.version).release[:2]: r for r in self.declared_failing}.values()
        )[::-1]
        # Rules for other combinations than these say nothing of where the reported bug is.
        self.documented = bool(self.declared_failing) or any(self.declared_on(target))
        reported = [] if self.documented else reported_release(self.cell, self.older)
        # An open-ended range says nothing of where the bug ended, so its start is tried too.
        self.suspects = list(
            dict.fromkeys(since or [*newest_first[: MOST_TRIES - 1], *newest_first[-1:], *reported])
        )

    def declared_on(self, release: Release) -> set[str | None]:
        return {declared(self.expected, cell) for cell in self.prober.cells(release)}

    def result(
        self,
        finding: Status,
        reason: str,
        status: int = 0,
        clean: Release | None = None,
        failing: Release | None = None,
    ) -> Verification:
        ran = sorted(
            itertools.chain.from_iterable(self.prober.records.values()),
            key=lambda record: record.order,
        )
        ends = (release.name if release else None for release in (failing, clean))
        return Verification(
            self.cell.repro,
            self.target.name,
            finding,
            sentence(reason),
            status,
            next(ends),
            next(ends),
            ran,
        )

    def unsure(self, reason: str) -> Verification:
        return self.result("could not tell", reason, errors.INCOMPLETE)

    def verify(self) -> Verification:
        state = self.prober([self.target])[0]
        records = self.prober.records[self.target]
        if state not in (None, search.CLEAN):
            return self.failing()
        device = self.cell.bundle.meta.reported_on.device
        if device and not any(
            device in record.devices for record in records if record.verdict in CLEAN
        ):
            return self.unsure(f"it was reported on {device}, which did not run here")
        if state is None:
            return self.unsure(
                f"torch {self.target.name} could not be tested. {why_untestable(records)}"
            )
        if not self.suspects:
            if self.declared_on(self.target) & FAILING:
                return self.unsure(
                    "repro.yaml declares a failure here, but it does not show on this machine"
                )
            if not self.documented and self.cell.bundle.meta.source:
                return self.unsure("no release is known to fail. Name one with --since")
            return self.result(
                "no bug", f"it passes on {self.target.name}, and no older release is known to fail"
            )
        return self.fixed()

    def reproduced_on(self) -> Release | None:
        return next(
            (r for r in self.suspects if self.prober([r])[0] not in (None, search.CLEAN)), None
        )

    def fixed(self) -> Verification:
        failing = self.reproduced_on()
        if failing is None:
            return self.unsure(
                f"the bug does not show on {' or '.join(r.name for r in self.suspects)} "
                "on this machine either"
            )
        if not self.prober.confirm(failing):
            return self.unsure(f"the failure on {failing.name} is flaky, so a pass proves nothing")
        if self.prober.state(self.target) is None:
            return self.unsure(
                f"{self.target.name} skips the combination that fails on {failing.name}"
            )
        order = [
            failing,
            *(release for release in self.older if release.order > failing.order),
            self.target,
        ]
        states = search.search(order, [*order[:2], self.target], self.prober, self.prober.is_cheap)
        last = search.boundaries(order, states)[-1]
        gap = (
            f" ({', '.join(r.name for r in last.untested)} could not be tested)"
            if last.untested
            else ""
        )
        reason = f"it last fails on {last.before.name}, and first passes on {last.after.name}{gap}"
        return self.result("fixed", reason, failing=last.before, clean=last.after)

    def failing(self) -> Verification:
        repeats = self.prober.confirm(self.target)
        pairs = zip(self.prober.cells(self.target), self.prober.records[self.target], strict=True)
        failures = [(cell, record) for cell, record in pairs if record.verdict in FAILING]
        surprises = [
            record for cell, record in failures if declared(self.expected, cell) != record.verdict
        ]
        what = (surprises or [failures[0][1]])[0]
        reason = (
            f"it {what.verdict} on {self.target.name}{'' if repeats else ', though not every time'}"
        )
        if not surprises:
            return self.result(
                "still failing", f"{reason}, as repro.yaml declares", failing=self.target
            )
        return self.undeclared_failure(what, reason)

    def clean_after(self, earlier: Release) -> Release | None:
        """Of the releases between that and the target which should pass, the first and the last are
        tried.
        """
        later = [release for release in self.older if release.order > earlier.order]
        should_pass = [release for release in later if not self.declared_on(release) & FAILING]
        for release in dict.fromkeys(should_pass[:1] + should_pass[-1:]):
            if self.prober([release])[0] == search.CLEAN:
                return release
        return None

    def undeclared_failure(self, failure: Record, reason: str) -> Verification:
        earlier = self.reproduced_on()
        same = earlier and any(
            record.fails_like(failure) for record in self.prober.records[earlier]
        )
        if earlier is None or not same:
            unlike = f", unlike the known failure on {earlier.name}" if earlier else ""
            return self.result("new failure", reason + unlike, errors.FINDING, failing=self.target)
        clean = self.clean_after(earlier)
        if clean is None:
            reason += f" as on {earlier.name}, which repro.yaml does not declare"
            return self.result("still failing", reason, errors.FINDING, failing=self.target)
        reason += f" as on {earlier.name}, although {clean.name} passed"
        return self.result("back again", reason, errors.FINDING, failing=self.target, clean=clean)
