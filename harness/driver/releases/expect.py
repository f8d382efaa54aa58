"""Recording what a run found as repro.yaml's `expected`."""

import itertools
import json
from collections.abc import Sequence

from packaging.version import Version

from ...core.files import write_atomically
from ...core.verdict import CLEAN, FAILING
from ..cells.cell import matches
from ..config import document
from ..config.bundle import Bundle, settings_file
from ..config.editing import with_list_edited
from ..config.schema import Expectation, ReproFile, validate
from ..errors import InputError
from ..files import read_text
from ..results.record import Record

Rule = dict[str, str]


def failing_verdict(record: Record) -> str | None:
    return record.verdict if record.verdict in FAILING else None


def ranges(records: Sequence[Record]) -> list[Rule]:
    """Returns the rules for one combination.

    A failure is taken to last until the next release that was run.
    """
    by_release = sorted(
        {record.torch: record for record in records}.values(),
        key=lambda record: Version(record.torch),
    )
    runs = [list(run) for _, run in itertools.groupby(by_release, failing_verdict)]
    rules: list[Rule] = []
    for run, following in itertools.zip_longest(runs, runs[1:]):
        if run[0].verdict in FAILING:
            end = f",<{following[0].torch}" if following else ""
            rules.append({"torch": f">={run[0].torch}{end}", "verdict": run[0].verdict})
    return rules


def rules_for(records: Sequence[Record]) -> list[Rule]:
    """An axis is named only where it makes a difference."""
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        if record.verdict in CLEAN | FAILING:
            groups.setdefault(record.combination, []).append(record)
    found = {combination: ranges(group) for combination, group in groups.items()}
    choices = (kept for size in range(4) for kept in itertools.combinations(range(3), size))

    def decides(axes: tuple[int, ...]) -> bool:
        by_value = {
            tuple(combination[axis] for axis in axes): own for combination, own in found.items()
        }
        return all(
            by_value[tuple(combination[axis] for axis in axes)] == own
            for combination, own in found.items()
        )

    kept = next(filter(decides, choices))
    names = ("devices", "dtypes", "flags")
    rules: list[Rule] = []
    for combination, own in found.items():
        axes = {names[index]: combination[index] for index in kept}
        rules += [{"torch": rule["torch"], **axes, **rule} for rule in own]
    return list({repr(rule): rule for rule in rules}.values())


def contradicts(rule: Expectation, records: Sequence[Record]) -> bool:
    ran = (
        record for record in records if record.verdict in CLEAN | FAILING and matches(rule, record)
    )
    return any(r.verdict != rule.verdict and not {r.verdict, rule.verdict} <= CLEAN for r in ran)


def as_line(rule: Rule) -> str:
    """Anything that YAML could take for a number or a boolean is quoted."""
    entries = []
    for key, value in rule.items():
        is_plain_word = key in ("devices", "dtypes", "verdict")
        entries.append(f"{key}: {value if is_plain_word else json.dumps(value)}")
    return "{" + ", ".join(entries) + "}"


def record_expected(bundle: Bundle, records: Sequence[Record]) -> tuple[list[str], list[str]]:
    """Rules that the results do not contradict stay. Returns those added and removed."""
    old = bundle.meta.expected
    kept = [rule for rule in old if not contradicts(rule, records)]
    failures = [record for record in records if record.verdict in FAILING]
    uncovered = any(not any(matches(rule, record) for rule in kept) for record in failures)
    added = [
        rule
        for rule in rules_for(records)
        if uncovered and Expectation.model_validate(rule) not in kept
    ]
    if not added and kept == old:
        return [], []
    path = settings_file(bundle.folder) or bundle.folder / "repro.yaml"
    text = (
        document.without_tabs(read_text(path, document.SIZE_LIMIT), str(path))
        if path.exists()
        else ""
    )
    wanted = bundle.meta.model_copy(
        update={"expected": [*kept, *map(Expectation.model_validate, added)]}
    )
    dropped = [index for index, rule in enumerate(old) if rule not in kept]
    try:
        text = with_list_edited(text, "expected", dropped, list(map(as_line, added)))
        intact = (
            validate(ReproFile, document.parse(text, str(path))).model_dump() == wanted.model_dump()
        )
    except InputError:
        intact = False
    if not intact:
        rules = json.dumps(wanted.model_dump(exclude_none=True)["expected"])
        raise InputError(
            f"{path}: it cannot be edited safely, so it was left alone. Put this in it:\n"
            f"expected: {rules}"
        )
    write_atomically(path, text)
    removed = (rule.model_dump(exclude_none=True) for rule in old if rule not in kept)
    return list(map(json.dumps, added)), list(map(json.dumps, removed))
