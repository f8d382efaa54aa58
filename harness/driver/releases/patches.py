"""What a patch does to one repro: the same cells without it and with it, on the same machine."""

from dataclasses import dataclass

from ...core.verdict import CLEAN, FAILING
from ...core.words import sentences
from .. import errors
from ..environments.releases import Release
from ..results.findings import Status, Verification
from ..results.record import Record
from .diff import eager_change


@dataclass(frozen=True)
class CellPair:
    without: Record
    patched: Record

    @property
    def breaks(self) -> bool:
        """A failure of another kind counts too.

        So does an error in eager, which a patch can also change.
        """
        if self.without.verdict in CLEAN | FAILING and self.patched.verdict == "broken":
            return True
        is_same_failure = self.without.fails_like(self.patched)
        return (
            self.patched.verdict in FAILING
            and self.without.verdict in CLEAN | FAILING
            and not is_same_failure
        )

    @property
    def changes_eager(self) -> bool:
        return eager_change(self.without, self.patched)[0] == "changed"

    @property
    def doubt(self) -> str | None:
        """Why the two runs say nothing about the patch."""
        if self.without.verdict == self.patched.verdict == "skipped":
            return None
        for record, side in ((self.without, "Without"), (self.patched, "With")):
            if record.verdict not in CLEAN | FAILING:
                return sentences(
                    f"{side} the patch, the verdict is {record.verdict}", record.reason
                )
            if record.confirmed is False:
                return f"{side} the patch, the failure is flaky, so one run proves nothing."
        return (
            self.doubt_about_fix()
            if self.without.verdict in FAILING and self.patched.verdict in CLEAN
            else None
        )

    def doubt_about_fix(self) -> str | None:
        if self.patched.evidence.partly_eager and not self.without.evidence.partly_eager:
            return "It passes with the patch, but part of the program then runs in eager."
        if self.patched.evidence.layers_in_eager > self.without.evidence.layers_in_eager:
            return "It passes with the patch, but more of the program then runs in eager."
        if unvaried := [one.text for one in self.patched.limitations if one.kind == "variants"]:
            return sentences(
                "The given input passes with the patch, but --vary gave no answer", *unvaried
            )
        if self.changes_eager:
            return (
                "It passes with the patch, but the patch also changes eager's result, "
                "which is the reference."
            )
        return None


def effect_of_patch(pairs: list[CellPair], is_named: bool) -> tuple[Status, str, int]:
    """The finding, its reason and the exit status.

    The patch is meant to fix a repro that was named.
    """
    failing = [pair for pair in pairs if pair.without.verdict in FAILING]
    for pair in pairs:
        if pair.breaks and pair.patched.confirmed is not False:
            before = (
                "It passes without the patch, and fails"
                if pair.without.verdict in CLEAN
                else "It fails in another way"
            )
            return (
                "new failure",
                sentences(f"{before} with the patch", pair.patched.reason),
                errors.FINDING,
            )
    if remaining := [pair for pair in failing if pair.patched.verdict in FAILING]:
        part = (
            f" in {len(remaining)} of the {len(failing)} cells that failed"
            if len(remaining) < len(failing)
            else ""
        )
        reason = sentences(f"It still fails with the patch{part}", remaining[0].patched.reason)
        return "still failing", reason, errors.FINDING if is_named else 0
    if doubt := next(filter(None, (pair.doubt for pair in pairs)), None):
        return "could not tell", doubt, errors.INCOMPLETE
    if failing:
        limitations = [limitation.text for limitation in failing[0].patched.limitations]
        reason = sentences(
            "It passes with the patch, and fails as follows without it", failing[0].without.reason
        )
        return "fixed", sentences(reason, *(text for text in limitations if text not in reason)), 0
    return effect_without_failure(pairs, is_named)


def effect_without_failure(pairs: list[CellPair], is_named: bool) -> tuple[Status, str, int]:
    if all(pair.without.verdict == "skipped" for pair in pairs):
        return (
            "could not tell",
            sentences("Nothing was run", pairs[0].without.reason),
            errors.INCOMPLETE,
        )
    if any(pair.changes_eager for pair in pairs):
        return (
            "could not tell",
            "It passes both ways, but the patch changes eager's result.",
            errors.INCOMPLETE,
        )
    if is_named:
        return (
            "could not tell",
            "It does not fail here without the patch, so there is nothing to fix.",
            errors.INCOMPLETE,
        )
    return "no bug", "It passes with the patch and without it.", 0


def verify_patch(
    release: Release, pairs: list[CellPair], is_named: bool, reported_on: str | None
) -> Verification:
    finding, reason, status = effect_of_patch(pairs, is_named)
    devices = {pair.patched.device for pair in pairs if pair.patched.verdict in CLEAN}
    if finding == "fixed" and reported_on and reported_on not in devices:
        reason += (
            f" That is on {' and '.join(sorted(devices))}. It was reported on {reported_on}, "
            "which did not run here."
        )
    records = [record for pair in pairs for record in (pair.without, pair.patched)]
    records.sort(key=lambda record: record.order)
    return Verification(
        pairs[0].without.repro, release.name, finding, reason, status, records=records
    )
