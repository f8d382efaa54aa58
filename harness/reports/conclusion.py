"""The sentence that a report opens with."""

from collections.abc import Iterable, Sequence

from ..core import reasons, script_words
from ..core.judge.doubt import is_as_accurate_as_eager
from ..core.verdict import CLEAN, COMPARED, FAILING, INCOMPLETE
from ..core.words import count, listing, release_listing, sentences
from ..results.record import Record, Subject

NOT_WORTH_FILING = "This is not worth filing."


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
    return [env for env in envs if needed <= combinations(record for record in passed if record.env == env)]


def failures(records: Sequence[Record], ran: list[Record]) -> list[str]:
    failing = [record for record in ran if record.verdict in FAILING]
    clauses = []
    for verdict, verb in (("diverges", "diverges from eager"), ("crashes", "crashes")):
        if found := [record for record in failing if record.verdict == verdict]:
            releases = release_listing(record.env for record in found)
            clauses.append(f"{verb} on torch {releases}{scope(found, ran)}")
    texts = [f"The compiled program {', and '.join(clauses)}."]
    if clean := clean_releases(list(dict.fromkeys(record.env for record in records)), ran):
        texts.append(f"It passes on {release_listing(clean)}.")
    confirmations = {record.confirmed for record in failing}
    if False in confirmations and True not in confirmations:
        texts.append("The failure is flaky: it did not always show again in a new process.")
    return texts


def as_close_as_eager(records: list[Record]) -> bool:
    figures = [output.differences for record in records for output in record.evidence.outputs if output.differs]
    return all(differences and is_as_accurate_as_eager(differences) for differences in figures)


def no_failure(ran: list[Record]) -> str:
    verdicts = {record.verdict for record in ran}
    if "rounding" in verdicts:
        is_close = as_close_as_eager([record for record in ran if record.verdict == "rounding"])
        accuracy = ", and is about as close to float64 as eager is" if is_close else ""
        return f"The compiled program differs from eager only by rounding{accuracy}."
    if any(record.evidence.comparison and record.evidence.comparison.unobserved for record in ran):
        return "There is no difference in what could be compared, but that was not everything."
    if "unstable" in verdicts:
        return "The compiled program differs from eager only where the result is undefined."
    return "The compiled results are bitwise equal to eager's."


def is_thorough(record: Record) -> bool:
    evidence = record.evidence
    comparison = evidence.comparison
    if evidence.partly_eager:
        return False
    if comparison is None:
        return True
    script = evidence.script if evidence.is_of_script else None
    has_untested_generator = script and script.fallback_random and not script.tested_generator
    has_weaker_check = comparison.differing_outputs and (comparison.problems.replays or comparison.problems.reference)
    return not (has_untested_generator or has_weaker_check or comparison.unobserved)


def not_seen(subject: Subject, records: Sequence[Record]) -> list[str]:
    """Where a run was cut short, its passes claim only what it saw."""
    runs = [run for record in records if (run := record.evidence.script) and run.verdict != "skipped"]
    found = [limit for run in runs for limit in script_words.not_seen(run)][:1]
    if not runs and any(note.startswith(script_words.CALLS_LEFT_OUT) for note in subject.meta.notes):
        found.append("Only some of the script's calls were recorded and compared.")
    if not runs and any(note.startswith(script_words.BUNDLE_DIFFERS) for note in subject.meta.notes):
        found.append(
            "Only a recording of the script was compared, and in eager that gives other results than the script."
        )
    return found


def nothing_decided(records: Sequence[Record]) -> list[str]:
    if undecided := [record for record in records if record.verdict == "inconclusive"]:
        return ["The result is inconclusive.", undecided[-1].reason]
    first = next((record for record in records if record.verdict in INCOMPLETE), records[0])
    return [f"Nothing was compared (the verdict is {first.verdict}).", first.reason]


def passes(subject: Subject, ran: list[Record], is_whole: bool) -> list[str]:
    """`is_whole` says that every cell answered, on the device of the report."""
    if limits := not_seen(subject, ran):
        return [limits[0], "Nothing is wrong in what was compared.", no_failure(ran)]
    is_patched = any("patch" in record.environment for record in ran)
    is_settled = is_whole and not subject.is_part and not is_patched and all(map(is_thorough, ran))
    return [no_failure(ran), NOT_WORTH_FILING] if is_settled else [no_failure(ran)]


def missing_device(subject: Subject, records: Sequence[Record]) -> str | None:
    """The device that the problem was reported on, if nothing was compared on it."""
    reported = subject.meta.reported_on.device
    return reported if all(reported not in record.devices for record in records if record.verdict in COMPARED) else None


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
    text = conclusion_of(subject, records)
    if not all(record.evidence.rewrite for record in records):
        return text
    return reasons.of_rewrite(text.removesuffix(NOT_WORTH_FILING).strip())


def conclusion_of(subject: Subject, records: Sequence[Record]) -> str:
    ran = [record for record in records if record.verdict in CLEAN | FAILING]
    unanswered = [record for record in records if record.verdict in INCOMPLETE]
    missing = missing_device(subject, records)
    elsewhere = missing and on_other_devices(missing, ran)
    if not ran:
        return sentences(*nothing_decided(records), elsewhere)
    verdicts = listing(record.verdict for record in unanswered)
    gaps = f"{count(len(unanswered), 'combination')} gave no answer ({verdicts})." if unanswered else None
    if any(record.verdict in FAILING for record in ran):
        return sentences(*failures(records, ran), elsewhere, gaps)
    return sentences(elsewhere, *passes(subject, ran, is_whole=not missing and not unanswered), gaps)
