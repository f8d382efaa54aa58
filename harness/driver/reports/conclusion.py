"""The sentence that a report opens with."""

from collections.abc import Iterable, Sequence

from ...core.judge.doubt import is_as_accurate_as_eager
from ...core.judge.limitations import in_order
from ...core.side_names import names_for
from ...core.verdict import CLEAN, COMPARED, FAILING, INCOMPLETE
from ...core.words import count, listing, release_listing, sentences
from ..results.record import Record, Subject

NAMED_LIMITATIONS = 3


def scope(failing: list[Record], ran: list[Record]) -> str:
    """The axis values that the failure needs, among those tried where it shows."""
    envs = {record.env for record in failing}
    tried = [record for record in ran if record.env in envs]
    phrases = []
    for axis, partial in (("device", "on {}"), ("dtype", "in {}"), ("flags", "with the flags {}")):
        hit, every = ([getattr(record, axis) for record in records] for records in (failing, tried))
        if set(hit) != set(every):
            phrases.append(partial.format(listing(hit)))
        elif axis == "dtype" and len(set(every)) > 1:
            phrases.append("in every dtype that was run")
    return "".join(f" {phrase}" for phrase in phrases)


def clean_releases(envs: list[str], ran: list[Record]) -> list[str]:
    """A release is clean only if every combination that fails elsewhere ran there and passed."""

    def combinations(records: Iterable[Record]) -> set[tuple[str, ...]]:
        return {(*record.combination, record.machine["id"]) for record in records}

    needed = combinations(record for record in ran if record.verdict in FAILING)
    passed = [record for record in ran if record.verdict in CLEAN]
    return [
        env
        for env in envs
        if needed <= combinations(record for record in passed if record.env == env)
    ]


def failures(records: Sequence[Record], ran: list[Record]) -> list[str]:
    failing = [record for record in ran if record.verdict in FAILING]
    sides = names_for(*(record.evidence for record in records))
    clauses = []
    for verdict, verb in (("diverges", f"diverges from {sides.reference}"), ("crashes", "crashes")):
        if found := [record for record in failing if record.verdict == verdict]:
            releases = release_listing(record.env for record in found)
            clauses.append(f"{verb} on torch {releases}{scope(found, ran)}")
    texts = [f"{sides.candidate} {', and '.join(clauses)}."]
    if clean := clean_releases(list(dict.fromkeys(record.env for record in records)), ran):
        texts.append(f"It passes on {release_listing(clean)}.")
    confirmations = {record.confirmed for record in failing}
    if False in confirmations and True not in confirmations:
        texts.append("The failure is flaky: it did not always show again in a new process.")
    return texts


def as_close_as_eager(records: list[Record]) -> bool:
    figures = [
        output.differences
        for record in records
        for output in record.evidence.outputs
        if output.differs
    ]
    return all(differences and is_as_accurate_as_eager(differences) for differences in figures)


def extent(ran: list[Record]) -> str:
    """What was run, as the end of a sentence."""
    calls = {record.evidence.compared_calls for record in ran}
    varied = [record.evidence.variants for record in ran if record.evidence.variants]
    if tried := min((variants.tried for variants in varied), default=0):
        return f"for the given input and {count(tried, 'variant')} of it"
    if len(calls) == 1 and (number := calls.pop()) > 1:
        return f"in {number:,} calls, for these shapes and dtypes"
    return "for these shapes and dtypes"


def agreement(ran: list[Record], sides: str) -> str:
    verdicts = {record.verdict for record in ran}
    if "rounding" in verdicts:
        is_close = as_close_as_eager([record for record in ran if record.verdict == "rounding"])
        accuracy = ", and are about equally close to float64" if is_close else ""
        return f"{sides} agree within rounding {extent(ran)}{accuracy}."
    if any(
        record.verdict == "unstable" and record.evidence.comparison.differing_outputs
        for record in ran
        if record.evidence.comparison
    ):
        return f"{sides} differ only where the result is undefined, {extent(ran)}."
    return f"{sides} agree bit for bit {extent(ran)}."


def limitations_in(records: Sequence[Record]) -> list[str]:
    """One of each kind, in the words of the newest release that has it."""
    by_kind = {one.kind: one for record in records for one in reversed(record.limitations)}
    return [one.text for one in in_order(by_kind.values())]


def nothing_decided(records: Sequence[Record]) -> list[str]:
    if undecided := [record for record in records if record.verdict == "inconclusive"]:
        return ["The result is inconclusive.", undecided[-1].reason]
    first = next((record for record in records if record.verdict in INCOMPLETE), records[0])
    return [f"Nothing was compared (the verdict is {first.verdict}).", first.reason]


def passes(ran: list[Record]) -> list[str]:
    """What was not compared goes first, so that nobody reads the pass as one of the
    whole program.
    """
    sides = names_for(*(record.evidence for record in ran)).both
    limitations = limitations_in(ran)
    if not limitations:
        return [agreement(ran, sides)]
    unnamed = len(limitations) - NAMED_LIMITATIONS
    more = [f"The report lists {count(unnamed, 'more limitation')}."] if unnamed > 0 else []
    return [
        *limitations[:NAMED_LIMITATIONS],
        *more,
        f"In what was compared, {agreement(ran, sides)}",
    ]


def missing_device(subject: Subject, records: Sequence[Record]) -> str | None:
    """The device that the problem was reported on, if nothing was compared on it."""
    reported = subject.meta.reported_on.device
    return (
        reported
        if all(reported not in record.devices for record in records if record.verdict in COMPARED)
        else None
    )


def on_other_devices(reported: str, ran: list[Record]) -> str:
    missing = f"It was reported on {reported}, which did not run here."
    if not ran:
        return missing
    devices = listing(record.device for record in ran)
    if any(record.verdict in FAILING for record in ran):
        return f"{missing} These results are from {devices}."
    return f"{missing} These results are from {devices}, and cannot rule out a bug on {reported}."


def conclude(subject: Subject, records: Sequence[Record]) -> str:
    """Takes records in their stored order, oldest release first."""
    ran = [record for record in records if record.verdict in CLEAN | FAILING]
    unanswered = [record for record in records if record.verdict in INCOMPLETE]
    missing = missing_device(subject, records)
    elsewhere = missing and on_other_devices(missing, ran)
    if not ran:
        return sentences(*nothing_decided(records), elsewhere)
    verdicts = listing(record.verdict for record in unanswered)
    gaps = (
        f"{count(len(unanswered), 'combination')} gave no answer ({verdicts})."
        if unanswered
        else None
    )
    if any(record.verdict in FAILING for record in ran):
        return sentences(*failures(records, ran), elsewhere, gaps)
    return sentences(elsewhere, *passes(ran), gaps)
