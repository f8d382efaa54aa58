"""comment.md: what `verify` found, ready to paste under the upstream issue."""

from pathlib import Path

from ..core.verdict import CLEAN, FAILING
from ..results.findings import Verification
from ..results.record import Subject
from ..results.store import Store
from . import evidence, templates
from .grid import build_grid, machine_name

CODE_LIMIT = 30_000


def headline(found: Verification) -> str:
    return f"{found.finding.capitalize()} on torch {found.torch}: {found.reason}."


def render_comment(subject: Subject, found: Verification, store: Store, project: Path) -> str:
    failing = [record for record in found.records if record.verdict in FAILING][-1:]
    passed = (record for record in found.records if record.env == found.torch and record.verdict in CLEAN)
    clean = [record for record in passed if record.combination in [other.combination for other in failing]]
    code = store.script(subject).get("script") or subject.code
    machine = found.records[0].machine
    return templates.render(
        "comment.md.j2",
        project,
        subject=subject,
        headline=headline(found),
        grid=build_grid(found.records, 12, 10),
        witnesses=list(map(templates.for_template, failing + clean)),
        facts={record.id: list(evidence.facts(record)) for record in failing + clean},
        machine=machine_name(machine),
        compiler=machine.get("compiler"),
        code=code if len(code) <= CODE_LIMIT else None,
    )
