"""The sentence that a report opens with."""

from collections.abc import Iterable, Sequence

from ..core import script_words
from ..core.devices import INTERPRETER
from ..core.judge.doubt import is_as_accurate_as_eager
from ..core.verdict import CLEAN, FAILING, INCOMPLETE
from ..core.words import count
from ..results.record import Record, Subject

SHOWN = 4


def listing(items: Iterable[str]) -> str:
    unique = list(dict.fromkeys(items))
    if len(unique) > SHOWN:
        return f"{', '.join(unique[: SHOWN - 1])} and {len(unique) - SHOWN + 1} more"
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


def scope(failing: list[Record], ran: list[Record]) -> str:
    """The axis values that the failure needs, among those tried where it shows."""
    envs = {record.env for record in failing}
    tried = [record for record in ran if record.env in envs]
    phrases = []
    for axis, partial in (("device", "on {}"), ("dtype", "in {}"), ("flags", "with flags {}")):
        hit, every = ([getattr(record, axis) for record in records] for records in (failing, tried))
        if set(hit) != set(every):
            phrases.append(partial.format(listing(hit)))
        elif axis == "dtype" and len(set(every)) > 1:
            phrases.append("in every dtype")
    return "".join(f" {phrase}" for phrase in phrases)


def clean_releases(envs: list[str], ran: list[Record]) -> list[str]:
    """A release is clean only if every combination that fails elsewhere ran there and passed."""

    def combinations(records: Iterable[Record]) -> set[tuple[str, ...]]:
        return {(*record.combination, record.machine["id"]) for record in records}

    needed = combinations(record for record in ran if record.verdict in FAILING)
    passed = [record for record in ran if record.verdict in CLEAN]
    return [env for env in envs if needed <= combinations(record for record in passed if record.env == env)]


def where_clean(records: Sequence[Record], ran: list[Record], last_failing: str) -> str | None:
    envs = list(dict.fromkeys(record.env for record in records))
    clean = clean_releases(envs, ran)
    later = envs[envs.index(last_failing) + 1 :]
    if not later or not set(later) <= set(clean):
        return f"clean on {listing(clean)}" if clean else None
    earlier = [env for env in clean if env not in later]
    return f"clean on {listing(earlier)}, and from {later[0]}" if earlier else f"clean from {later[0]}"


def failures(records: Sequence[Record], ran: list[Record]) -> str:
    failing = [record for record in ran if record.verdict in FAILING]
    clauses = []
    for verdict in ("diverges", "crashes"):
        if found := [record for record in failing if record.verdict == verdict]:
            clauses.append(f"{verdict} on {listing(record.env for record in found)}{scope(found, ran)}")
    if clean := where_clean(records, ran, failing[-1].env):
        clauses.append(clean)
    if all(record.severity == "negligible" for record in failing):
        clauses.append("the difference is negligible in size, though it is not rounding")
    confirmations = {record.confirmed for record in failing}
    if False in confirmations and True not in confirmations:
        clauses.append("flaky: it did not always repeat in a new interpreter")
    return "; ".join(clauses)


def as_close_as_eager(records: list[Record]) -> bool:
    figures = [output.differences for record in records for output in record.evidence.outputs if output.differs]
    return all(differences and is_as_accurate_as_eager(differences) for differences in figures)


def no_failure(ran: list[Record]) -> str:
    verdicts = {record.verdict for record in ran}
    if "rounding" in verdicts:
        close = as_close_as_eager([record for record in ran if record.verdict == "rounding"])
        return (
            "rounding only: compiled "
            f"{'is as close to float64 as eager' if close else 'stays within the rounding of the program itself'}"
        )
    if any(record.evidence.comparison and record.evidence.comparison.unobserved for record in ran):
        return "no difference in what could be observed, which was not everything"
    if "unstable" in verdicts:
        return "differs only where the program leaves the result open"
    return "no difference: compiled is bitwise equal to eager"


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
        found.append("only some of the script's calls were kept and judged")
    if not runs and any(note.startswith(script_words.BUNDLE_DIFFERS) for note in subject.meta.notes):
        found.append("only its bundle was judged, which in eager gives other results than the script")
    return found


def nothing_decided(records: Sequence[Record], reported: str | None) -> str:
    if undecided := [record for record in records if record.verdict == "inconclusive"]:
        sentence = f"Inconclusive: {undecided[-1].reason}."
        if reported and all(record.device != reported for record in undecided):
            sentence += f" It was reported on {reported}, which did not run here."
        return sentence
    first = next((record for record in records if record.verdict in INCOMPLETE), records[0])
    where = f", neither on {reported}, where it was reported, nor elsewhere" if reported else ""
    return f"No answer: nothing was compared{where} ({first.verdict}: {first.reason})."


def passes(subject: Subject, ran: list[Record], is_whole: bool) -> str:
    """`is_whole` says that every cell answered, on the device of the report."""
    finding = no_failure(ran)
    if limits := not_seen(subject, ran):
        return f"{limits[0]}; in what was compared, {finding}"
    is_settled = is_whole and not subject.is_part and all(map(is_thorough, ran))
    return f"{finding}, not worth filing" if is_settled else finding


def on_other_devices(reported: str, ran: list[Record], finding: str) -> str:
    devices = listing(record.device for record in ran)
    interpreted = [record for record in ran if record.device == INTERPRETER]
    if not interpreted:
        limit = f", and a {devices} run says nothing about it"
    elif any(record.verdict in FAILING for record in interpreted):
        limit = ""
    else:
        limit = ", and no run without it can clear it"
    return f"Reported on {reported}, which did not run here{limit}; on {devices}, {finding}."


def conclude(subject: Subject, records: Sequence[Record]) -> str:
    """Takes records in their stored order, oldest release first."""
    ran = [record for record in records if record.verdict in CLEAN | FAILING]
    unanswered = [record for record in records if record.verdict in INCOMPLETE]
    reported = subject.meta.reported_on.device
    if not ran:
        return nothing_decided(records, reported)
    ran_elsewhere = reported is not None and all(record.device != reported for record in ran)
    if any(record.verdict in FAILING for record in ran):
        finding = failures(records, ran)
    else:
        finding = passes(subject, ran, is_whole=not ran_elsewhere and not unanswered)
    if unanswered:
        verdicts = listing(record.verdict for record in unanswered)
        finding += f"; {count(len(unanswered), 'cell')} gave no answer ({verdicts})"
    if reported and ran_elsewhere:
        return on_other_devices(reported, ran, finding)
    return f"{finding[0].upper()}{finding[1:]}."
