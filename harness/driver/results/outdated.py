"""Removing what an older run left beside a newer verdict. A file that its user has edited stays."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ...core.verdict import FAILING
from .record import Record, Subject
from .store import FINDINGS, Store

SCRIPT_FILES = ("repro.py", "repro_tensors.pt")


def remove_own(store: Store, paths: Iterable[Path]) -> None:
    """Removes these files, with the alternatives that were written because the user
    had the name.
    """
    for path in paths:
        for own in (path, *path.parent.glob(f"{path.stem}.new*{path.suffix}")):
            store.own.remove(own)


def remove_findings(store: Store, subject: Subject, records: Sequence[Record]) -> None:
    folder = store.of(subject.name)
    fails = any(record.verdict in FAILING for record in records)
    for kind in FINDINGS:
        needs_failure = kind in ("script", "minimize")
        if store.finding(subject, kind) is None or (needs_failure and not fails):
            (folder / f"{kind}.json").unlink(missing_ok=True)

    script = store.own.place_for(folder / "repro.py")
    if script.is_file() and script.read_text(encoding="utf-8", errors="replace") != store.script(
        subject
    ).get("script"):
        remove_own(store, (folder / name for name in SCRIPT_FILES))
    if not store.script(subject).get("loads_file"):
        remove_own(store, [folder / "repro_tensors.pt"])
    if store.finding(subject, "minimize") is None and not fails:
        remove_own(store, [folder / "minimal"])


def remove_outdated(store: Store, subject: Subject, records: Sequence[Record]) -> None:
    """`records` are the repro's current ones."""
    folder = store.of(subject.name)
    remove_findings(store, subject, records)

    current = {store.code_path(record) for record in records if record.verdict in FAILING}
    for code in set((folder / "code").glob("*.????????.py")) - current:
        code.unlink(missing_ok=True)

    varied = (record.evidence.variants for record in records if record.evidence.variants)
    shown = {folder / str(variant.bundle) for variants in varied for variant in variants.failing}
    remove_own(
        store, [folder / "trial_input.pt", *(set((folder / "variants").glob("[!.]*")) - shown)]
    )
