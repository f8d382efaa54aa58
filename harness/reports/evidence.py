"""One cell's evidence, and the reasons why others did not run, ready for a template."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from ..core import words
from ..core.evidence import Output, ScriptRun
from ..core.script_words import ended
from ..core.verdict import CLEAN, COMPARED, FAILING
from ..results.record import Record
from . import markdown
from .losses import loss_note, loss_table
from .markdown import Markdown

CHECK = {True: "passes", False: "fails", None: "n/a"}


@dataclass(frozen=True)
class CellSection:
    id: str
    verdict: str
    reason: str
    table: Markdown | None
    facts: list[str]
    losses: Markdown | None = None
    losses_note: str = ""


def output_row(output: Output, when: str, tolerance: bool) -> list[str]:
    figures, found = ["n/a"] * 4, output.differences
    if found:
        counts = (("NaN", found.nan), ("Inf", found.inf))
        special = [f"{name} {eager:,}/{compiled:,}" for name, (eager, compiled) in counts if eager or compiled]
        errors = f"{words.number(found.eager_error)} / {words.number(found.compiled_error)}"
        differing = ", ".join([f"{found.differing:,} of {found.elements:,}", *special])
        figures = [differing, words.number(found.max_abs), words.number(found.max_rel)]
        figures.append("n/a" if found.eager_error is None else errors)
    return [
        markdown.join([markdown.code(output.path, 80), *([when] if when else [])]),
        output.mismatch.kind if output.mismatch else figures[0],
        *figures[1:],
        *(CHECK[check] for check in (vars(output.checks).values() if output.checks else (None, None))),
        *([f"{(found and found.outside_tolerance) or 0:,} outside"] if tolerance else []),
    ]


def script_facts(script: ScriptRun) -> list[str]:
    if script.verdict == "skipped":
        return [f"The script was not run as written: {script.reason}."]
    calls = f"{script.judged:,} of its {words.count(script.calls, 'compiled call')} judged"
    found = [f"As written, with {calls}, the script {ended(script.unwatched or script.ending)}."]
    found += [f"With the compiler off it {ended(script.without_compiler)}."] if script.without_compiler else []
    found += [f"Its own verdict is {script.verdict}: {script.reason}."] if script.verdict not in (None, *CLEAN) else []
    found += [f"Not judged: {reason}." for reason in script.unjudged[:2]]
    found += [f"No bundle holds all of it: {script.unrecorded}."] if script.unrecorded else []
    return found + ["It was written for CUDA, and the device was changed to cpu."] * script.device_changed


def facts(record: Record) -> list[str]:
    evidence, found = record.evidence, []
    if made := evidence.compilation:
        counts = ((made.graphs, "graph"), (made.graph_breaks, "graph break"), (made.kernels, "generated kernel"))
        calls = f"; library calls: {', '.join(made.library_calls)}" if made.library_calls else ""
        found.append(f"Compiled: {', '.join(words.count(*pair) for pair in counts)}{calls}.")
    if evidence.comparison and evidence.comparison.replays:
        found.append(f"Rounding measured with {words.count(evidence.comparison.replays, 'replay')}.")
    if record.severity:
        found.append(f"Severity: {record.severity}.")
    if record.resolution:
        found.append(
            f"Resolution: an error of {words.share(record.resolution)} of a whole result would not have passed."
        )
    if evidence.eager and evidence.eager.is_training:
        found.append(f"Each of {evidence.eager.calls} training steps was judged from eager's state before it.")
    if evidence.comparison and not evidence.comparison.eager_repeats:
        found.append("Eager differs from itself between runs.")
    if evidence.eager and evidence.eager.fallback_random:
        found.append("Run with fallback_random=True and equal random state.")
    if evidence.eager and (tf32 := evidence.eager.tf32):
        found.append(f"TF32 on both sides: {', '.join(name + (' on' if on else ' off') for name, on in tf32.items())}.")
    found += script_facts(evidence.script) if evidence.script else []
    if trials := evidence.trials:
        outside = f", {trials.outside_tolerance} are outside the tolerance" if evidence.tolerance else ""
        text = f"Of {trials.run} trials on fresh inputs, {trials.differing} differ{outside}, "
        text += f"{trials.diverging} diverge and {trials.crashing} crash."
        text += f" {trials.inconclusive} could not be decided." if trials.inconclusive else ""
        text += f" Eager refused {trials.unusable} more." if trials.unusable else ""
        saved = (
            " The first such input, drawn from the values of the stored one, is saved as trial_input.pt; make it the"
            " bundle's input.pt to work on it."
        )
        found.append(text + saved if evidence.failing_trial or evidence.inconclusive_trial else text)
    return found


def describe(record: Record, most_outputs: int) -> CellSection:
    evidence, tolerance = record.evidence, record.evidence.tolerance
    header = ["result", "differing", "max abs", "max rel", "RMS error against float64, eager / compiled"]
    header += [markdown.code("assert_close"), markdown.code("same")]
    header += [f"rtol {words.number(tolerance.rtol)}, atol {words.number(tolerance.atol)}"] if tolerance else []
    rows = [
        output_row(output, words.when(output, evidence.eager), bool(tolerance))
        for output in evidence.outputs[:most_outputs]
    ]
    more = max(evidence.comparison.observed - len(rows), 0) if evidence.comparison else 0
    notes = [*facts(record), *([f"{words.count(more, 'further result')} compared."] if rows and more else [])]
    table, losses = markdown.table(header, rows) if rows else None, evidence.losses if most_outputs else None
    curves = (loss_table(losses), loss_note(losses)) if losses else ()
    return CellSection(record.id, record.verdict, record.reason, table, notes, *curves)


def representatives(records: Sequence[Record]) -> list[Record]:
    """One cell for each kind of failure; with none, one for each device and dtype. The newest release speaks."""
    newest_first = sorted(records, key=lambda record: record.release_order, reverse=True)
    chosen: dict[object, Record] = {}
    for record in sorted(newest_first, key=lambda record: not record.confirmed):
        if record.verdict in FAILING:
            chosen.setdefault(record.signature, record)
    for record in (
        []
        if chosen
        else sorted(newest_first, key=lambda record: (record.verdict != "inconclusive", record.verdict == "identical"))
    ):
        if record.verdict in COMPARED:
            chosen.setdefault((record.device, record.dtype), record)
    return list(chosen.values())


def not_run(records: Sequence[Record]) -> list[str]:
    groups: dict[tuple[str, str], list[Record]] = collections.defaultdict(list)
    for record in records:
        if record.verdict not in COMPARED:
            groups[record.verdict, record.reason].append(record)
    return [
        f"{found[0].id if len(found) == 1 else words.count(len(found), 'cell')}, {verdict}: {reason}"
        for (verdict, reason), found in sorted(groups.items(), key=lambda item: item[0][0] == "skipped")
    ]


def error_log(record: Record) -> str:
    if record.evidence.failure:
        return record.evidence.failure.traceback
    if record.evidence.death:
        return record.evidence.death.log
    failure = record.evidence.script and record.evidence.script.ending.failure
    return failure.traceback if failure else ""
