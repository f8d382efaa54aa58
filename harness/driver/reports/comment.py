"""comment.md: what `verify` found, ready to paste under the upstream issue."""

from collections.abc import Sequence
from pathlib import Path

from ...core.verdict import CLEAN, FAILING
from ...core.words import count, listing, sentences
from ..environments.releases import PATCHED, Release
from ..results.findings import Status, Verification
from ..results.record import Subject
from ..results.store import Store
from . import evidence, markdown, templates
from .grid import build_grid, machine_name
from .summary import overall

CODE_LIMIT = 30_000
MOST_ROWS = 100
MOST_NOTES = 15
HEADLINES: dict[Status, str] = {
    "fixed": "This is fixed in torch {}.",
    "still failing": "This still fails on torch {}.",
    "back again": "This bug is back in torch {}.",
    "new failure": "This has a new failure on torch {}.",
    "could not tell": "It could not be decided whether this is fixed in torch {}.",
    "no bug": "This passes on torch {}.",
}
# What a patch does, in the table and in the headline.
EFFECTS: dict[Status, tuple[str, str]] = {
    "new failure": ("broken by the patch", "The patch breaks {}."),
    "fixed": ("fixed by the patch", "The patch fixes {}."),
    "still failing": ("still fails", "It does not fix {}."),
    "could not tell": ("could not tell", "For {}, its effect could not be decided."),
    "no bug": ("still passes", "It leaves {} passing."),
}


def headline(found: Verification) -> str:
    return sentences(HEADLINES[found.finding].format(found.torch), found.reason)


def render_comment(subject: Subject, found: Verification, store: Store, project: Path) -> str:
    failing = [record for record in found.records if record.verdict in FAILING][-1:]
    passed = (
        record for record in found.records if record.env == found.torch and record.verdict in CLEAN
    )
    clean = [
        record
        for record in passed
        if record.combination in [other.combination for other in failing]
    ]
    code = store.script(subject).get("script") or subject.code
    machine = found.records[0].machine
    witnesses = failing + clean
    facts = {record.id: list(evidence.facts(record)) for record in witnesses}
    return templates.render(
        "comment.md.j2",
        project,
        subject=subject,
        headline=headline(found),
        grid=build_grid(found.records, 12, 10),
        witnesses=list(map(templates.for_template, witnesses)),
        facts=facts,
        machine=machine_name(machine),
        compiler=machine.get("compiler"),
        code=code if len(code) <= CODE_LIMIT else None,
    )


def patch_headline(release: Release, found: Sequence[Verification]) -> str:
    texts = []
    for finding, (_, text) in EFFECTS.items():
        if names := [one.repro for one in found if one.finding == finding]:
            texts.append(
                text.format(listing(names) if len(names) <= 3 else count(len(names), "repro"))
            )
    texts[0] = (
        texts[0].replace("It ", "The patch ", 1).replace(", its effect", ", the patch's effect", 1)
    )
    return sentences(*texts, f"This is on torch {release.unpatched.name}.")


def patch_row(release: Release, found: Verification) -> list[str]:
    without = [record for record in found.records if record.env != release.name]
    patched = [record for record in found.records if record.env == release.name]
    devices = listing(record.device for record in found.records if record.verdict != "skipped")
    return [found.repro, devices, overall(without), overall(patched), EFFECTS[found.finding][0]]


def scripts_of(subjects: Sequence[Subject], store: Store) -> list[tuple[str, str, str | None]]:
    """Returns as many scripts as fit. One that fails only with some patch is not this comment's."""
    scripts = []
    room = CODE_LIMIT
    for subject in subjects:
        finding = store.script(subject)
        script = finding.get("script")
        if script and len(script) <= room and PATCHED not in finding.get("failing", ""):
            scripts.append((subject.name, script, finding.get("output")))
            room -= len(script)
    return scripts[:MOST_NOTES]


def render_patch_comment(
    release: Release, results: Sequence[tuple[Subject, Verification]], store: Store, project: Path
) -> str:
    assert release.patch
    results = sorted(results, key=lambda result: list(EFFECTS).index(result[1].finding))
    found = [verification for _, verification in results]
    noted = [
        one
        for one in found
        if one.finding not in ("no bug", "still failing") or one.status or len(found) == 1
    ]
    header = ["repro", "device", "without the patch", "with the patch", "effect"]
    machine = found[0].records[0].machine
    rows = [patch_row(release, one) for one in found[:MOST_ROWS]]
    notes = [f"{one.repro}: {one.reason}" for one in noted[:MOST_NOTES]]
    with_script = [subject for subject, one in results if one.finding == "fixed" or len(found) == 1]
    return templates.render(
        "patch.md.j2",
        project,
        headline=patch_headline(release, found),
        table=markdown.table(header, rows),
        notes=notes,
        torch=release.unpatched.name,
        digest=release.patch.digest,
        left_out=release.patch.left_out[:MOST_ROWS],
        changes_headers=bool(release.patch.headers),
        machine=machine_name(machine),
        compiler=machine.get("compiler"),
        scripts=scripts_of(with_script, store),
    )
