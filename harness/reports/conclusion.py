"""The sentence that a report opens with."""

from collections.abc import Iterable, Sequence

from ..core import policy, script_words
from ..core.devices import INTERPRETER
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


def failures(records: Sequence[Record], ran: list[Record]) -> str:
    failing = [record for record in ran if record.verdict in FAILING]
    clauses = []
    for verdict in ("diverges", "crashes"):
        if found := [record for record in failing if record.verdict == verdict]:
            clauses.append(f"{verdict} on {listing(record.env for record in found)}{scope(found, ran)}")
    # A release is clean only if every combination that fails elsewhere ran there and passed.
    needed = {(*r.combination, r.machine["id"]) for r in failing}
    envs = list(dict.fromkeys(record.env for record in records))
    passed: dict[str, set[tuple[str, ...]]] = {env: set() for env in envs}
    for r in ran:
        if r.verdict in CLEAN:
            passed[r.env].add((*r.combination, r.machine["id"]))
    clean = [env for env in envs if needed <= passed[env]]
    later = envs[envs.index(failing[-1].env) + 1 :]
    if later and all(env in clean for env in later):
        if earlier := [env for env in clean if env not in later]:
            clauses.append(f"clean on {listing(earlier)}, and from {later[0]}")
        else:
            clauses.append(f"clean from {later[0]}")
    elif clean:
        clauses.append(f"clean on {listing(clean)}")
    if all(record.severity == "negligible" for record in failing):
        clauses.append("the difference is negligible in size, though it is not rounding")
    if any(record.confirmed is False for record in failing) and not any(record.confirmed for record in failing):
        clauses.append("flaky: it did not always repeat in a new interpreter")
    return "; ".join(clauses)


def as_close_as_eager(records: list[Record]) -> bool:
    figures = [output.differences for record in records for output in record.evidence.outputs if output.differs]
    return all(
        f and f.eager_error is not None and (f.compiled_error or 0) <= policy.EQUAL_ERROR_FACTOR * f.eager_error
        for f in figures
    )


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
    if (found := record.evidence.comparison) is None:
        return not record.evidence.partly_eager
    if record.evidence.is_of_script and record.evidence.script and record.evidence.script.fallback_random:
        return False  # Without a bundle, inductor's own generator is not tested.
    weak = found.differing_outputs and (found.problems.replays or found.problems.reference)
    return not (weak or found.unobserved or record.evidence.partly_eager)


def not_seen(subject: Subject, records: Sequence[Record]) -> list[str]:
    """Where a run was cut short, its passes claim only what it saw."""
    runs = [run for record in records if (run := record.evidence.script) and run.verdict != "skipped"]
    found = [limit for run in runs for limit in script_words.not_seen(run)][:1]
    if not runs and any(note.startswith(script_words.CALLS_LEFT_OUT) for note in subject.meta.notes):
        found.append("only some of the script's calls were kept and judged")
    if not runs and any(note.startswith(script_words.BUNDLE_DIFFERS) for note in subject.meta.notes):
        found.append("only its bundle was judged, which in eager gives other results than the script")
    return found


def conclude(subject: Subject, records: Sequence[Record]) -> str:
    """Takes records in their stored order, oldest release first."""
    ran = [record for record in records if record.verdict in CLEAN | FAILING]
    unanswered = [record for record in records if record.verdict in INCOMPLETE]
    reported = subject.meta.reported_on.device
    elsewhere = reported is not None and reported not in {record.device for record in ran}
    if not ran:
        first = (unanswered or list(records))[0]
        if undecided := [record for record in records if record.verdict == "inconclusive"]:
            where = f" It was reported on {reported}, which did not run here." * all(
                r.device != reported for r in undecided
            )
            return f"Inconclusive: {undecided[-1].reason}.{where if reported else ''}"
        device = f", neither on {reported}, where it was reported, nor elsewhere" if elsewhere else ""
        return f"No answer: nothing was compared{device} ({first.verdict}: {first.reason})."
    if any(record.verdict in FAILING for record in ran):
        finding = failures(records, ran)
    else:
        finding = no_failure(ran)
        if limits := not_seen(subject, ran):
            finding = f"{limits[0]}; in what was compared, {finding}"
        elif not (elsewhere or unanswered or subject.is_part) and all(map(is_thorough, ran)):
            finding += ", not worth filing"
    if unanswered:
        finding += f"; {count(len(unanswered), 'cell')} gave no answer ({listing(r.verdict for r in unanswered)})"
    if elsewhere and any(record.device == INTERPRETER for record in ran):
        shows = any(record.device == INTERPRETER and record.verdict in FAILING for record in ran)
        limit = "" if shows else ", and no run without it can clear it"
        return f"Reported on {reported}, which did not run here{limit}; on {listing(r.device for r in ran)}, {finding}."
    if elsewhere:
        devices = listing(record.device for record in ran)
        return (
            f"Reported on {reported}, which did not run here, and a {devices} run says nothing about it; "
            f"on {devices}, {finding}."
        )
    return f"{finding[0].upper()}{finding[1:]}."
