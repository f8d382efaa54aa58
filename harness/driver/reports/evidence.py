"""One cell's evidence, and the reasons why others did not run, ready for a template."""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...core import variant_words, words
from ...core.evidence import (
    Comparison,
    Compilation,
    EagerRun,
    Evidence,
    Output,
    ScriptRun,
    StockChecks,
)
from ...core.script_words import ended
from ...core.variants import Trials
from ...core.verdict import CLEAN, COMPARED, FAILING
from ..results.record import Record
from . import markdown
from .losses import loss_note, loss_table
from .markdown import Markdown

CHECK = {True: "passes", False: "fails", None: "n/a"}


@dataclass(frozen=True)
class CellSection:
    id: str
    where: str
    verdict: str
    reason: str
    table: Markdown | None
    facts: list[str]
    losses: Markdown | None = None
    losses_note: str = ""


def output_row(output: Output, when: str, tolerance: bool) -> list[str]:
    figures = ["n/a"] * 4
    found = output.differences
    if found:
        counts = (("NaN", found.nan), ("Inf", found.inf))
        special = [
            f"{name}: {eager:,} in eager and {compiled:,} compiled"
            for name, (eager, compiled) in counts
            if eager or compiled
        ]
        errors = f"{words.number(found.eager_error)} / {words.number(found.compiled_error)}"
        differing = ", ".join([f"{found.differing:,} of {found.elements:,}", *special])
        figures = [differing, words.number(found.max_abs), words.number(found.max_rel)]
        figures.append("n/a" if found.eager_error is None else errors)
    name = markdown.join([markdown.code(output.path, 80), *([when] if when else [])])
    first = f"different {output.mismatch.kind}" if output.mismatch else figures[0]
    checks = output.checks or StockChecks(None, None)
    row = [name, first, *figures[1:], CHECK[checks.assert_close], CHECK[checks.same]]
    outside = found.outside_tolerance if found else None
    return [*row, f"{outside or 0:,} outside"] if tolerance else row


def script_facts(script: ScriptRun) -> Iterator[str]:
    if script.verdict == "skipped":
        yield words.sentences("The script was not run as written.", script.reason)
        return
    calls = (
        f"Of its {words.count(script.calls, 'compiled call')}, {script.judged:,} could be compared."
    )
    yield words.sentences(
        f"Run as written, the script {ended(script.unwatched or script.ending)}", calls
    )
    if script.without_compiler:
        yield words.sentence(f"Without torch.compile it {ended(script.without_compiler)}")
    if script.verdict not in (None, *CLEAN):
        yield words.sentences(
            f'The verdict on that run is "{script.verdict}".',
            None if script.verdict in FAILING else script.reason,
        )
    for reason in script.unjudged[:2]:
        yield words.sentence(f"This was not compared: {reason}")
    if script.unrecorded:
        yield words.sentence(f"The script could not be recorded in full: {script.unrecorded}")
    if script.device_changed:
        yield "It was written for CUDA, and the device was changed to cpu."


def compilation_fact(made: Compilation) -> str:
    counts = (
        (made.graphs, "graph"),
        (made.graph_breaks, "graph break"),
        (made.kernels, "generated kernel"),
    )
    calls = (
        f"The generated code calls {', '.join(made.library_calls)}." if made.library_calls else None
    )
    return words.sentences(
        f"Compiling gave {words.listing(words.count(*pair) for pair in counts)}", calls
    )


def check_facts(record: Record) -> Iterator[str]:
    comparison = record.evidence.comparison
    if comparison and comparison.replays:
        yield (
            f"To measure rounding, eager was run {comparison.replays:,} more times with "
            "random rounding errors."
        )
    if record.resolution and record.verdict not in FAILING:
        yield (
            f"A relative error of {words.share(record.resolution)} in a whole result "
            "would have been detected."
        )


def eager_facts(eager: EagerRun, comparison: Comparison | None) -> Iterator[str]:
    if eager.is_training:
        yield (
            f"Each of {eager.calls} training steps was compared starting from "
            "eager's state before it."
        )
    if comparison and not comparison.eager_repeats:
        yield "Eager differs from itself between runs."
    if eager.fallback_random:
        yield "Both sides had the same random state, and fallback_random=True was set."
    if eager.tf32:
        switches = (f"{name} {'on' if is_on else 'off'}" for name, is_on in eager.tf32.items())
        yield f"Both sides had the same TF32 settings: {', '.join(switches)}."


def trials_fact(trials: Trials, evidence: Evidence) -> str:
    outside = (
        f", {trials.outside_tolerance} are outside the tolerance"
        if evidence.conditions.tolerance
        else ""
    )
    text = f"Of {trials.run} trials on fresh inputs, {trials.differing} differ{outside}, "
    text += f"{trials.diverging} diverge and {trials.crashing} crash."
    if trials.inconclusive:
        text += f" {trials.inconclusive} could not be decided."
    if trials.unusable:
        text += f" Eager refused {trials.unusable} more."
    return text


def facts(record: Record) -> Iterator[str]:
    evidence = record.evidence
    # Only what compiled to its end is counted.
    if evidence.compilation and not (evidence.failure or evidence.death):
        yield compilation_fact(evidence.compilation)
    yield from check_facts(record)
    if evidence.eager:
        yield from eager_facts(evidence.eager, evidence.comparison)
    if evidence.script:
        yield from script_facts(evidence.script)
    if evidence.variants and evidence.variants.trials:
        yield trials_fact(evidence.variants.trials, evidence)
    elif evidence.variants and record.verdict in FAILING:  # A pass says it in its reason.
        yield variant_words.what_was_tried(evidence.variants)


def where(record: Record) -> str:
    dtype = [] if record.dtype == "native" else [record.dtype]
    flags = [] if record.flags == "default" else [f"the flags {record.flags}"]
    return ", ".join([f"torch {record.env}", record.device, *dtype, *flags])


def describe(record: Record, most_outputs: int) -> CellSection:
    evidence = record.evidence
    tolerance = record.evidence.conditions.tolerance
    header = [
        "result",
        "elements that differ",
        "largest absolute difference",
        "largest relative difference",
        "RMS error against float64, eager / compiled",
    ]
    header += [markdown.code("assert_close"), markdown.code("torch._dynamo.utils.same")]
    header += (
        [f"rtol {words.number(tolerance.rtol)}, atol {words.number(tolerance.atol)}"]
        if tolerance
        else []
    )
    rows = [
        output_row(output, words.when(output, evidence.eager), bool(tolerance))
        for output in evidence.outputs[:most_outputs]
    ]
    more = max(evidence.comparison.observed - len(rows), 0) if evidence.comparison else 0
    notes = [
        *facts(record),
        *([f"The table leaves out {words.count(more, 'more result')}."] if rows and more else []),
    ]
    table = markdown.table(header, rows) if rows else None
    losses = evidence.compared.losses if evidence.compared and most_outputs else None
    curves = (loss_table(losses), loss_note(losses)) if losses else ()
    return CellSection(
        record.id, where(record), record.verdict, record.reason, table, notes, *curves
    )


def representatives(records: Sequence[Record]) -> list[Record]:
    """One cell for each kind of failure; with none, one for each device and dtype.

    The newest release speaks.
    """
    newest_first = sorted(records, key=lambda record: record.release_order, reverse=True)
    failing = [record for record in newest_first if record.verdict in FAILING]
    chosen: dict[object, Record] = {}
    for record in sorted(failing, key=lambda record: not record.confirmed):
        chosen.setdefault(record.failure_key.across_releases, record)
    if chosen:
        return list(chosen.values())
    compared = [record for record in newest_first if record.verdict in COMPARED]
    for record in sorted(
        compared,
        key=lambda record: (record.verdict != "inconclusive", record.verdict == "identical"),
    ):
        chosen.setdefault((record.device, record.dtype), record)
    return list(chosen.values())


def not_run(records: Sequence[Record], name: Callable[[Record], str] = where) -> list[str]:
    groups: dict[tuple[str, str], list[Record]] = collections.defaultdict(list)
    for record in records:
        if record.verdict not in COMPARED:
            groups[record.verdict, record.reason].append(record)
    lines = []
    skipped_last = sorted(groups.items(), key=lambda item: item[0][0] == "skipped")
    for (verdict, reason), found in skipped_last:
        which = name(found[0]) if len(found) == 1 else words.count(len(found), "combination")
        lines.append(f"{which} ({verdict}). {words.sentence(reason)}")
    return lines


def error_log(record: Record) -> str:
    if record.evidence.failure:
        return record.evidence.failure.traceback
    if record.evidence.death:
        return record.evidence.death.log
    failure = record.evidence.script and record.evidence.script.ending.failure
    return failure.traceback if failure else ""
