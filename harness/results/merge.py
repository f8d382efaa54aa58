"""Joining results from shards and from other machines. Only JSON and text are read."""

from collections.abc import Sequence
from pathlib import Path

from ..core.verdict import CLEAN, FAILING
from ..errors import InputError
from .record import Record, Subject
from .store import FINDINGS, Store


def worth(record: Record) -> tuple[bool, bool, float]:
    """An answer beats none, and a failure is never overwritten by a pass of the very same build."""
    return record.verdict in CLEAN | FAILING, record.verdict in FAILING, record.finished


def supersedes(new: Record, old: Record) -> bool:
    if new.key and old.key and new.key != old.key:
        return (worth(new)[0], new.finished) >= (worth(old)[0], old.finished)
    return worth(new) >= worth(old)


def merge(sources: Sequence[Path], target: Store) -> int:
    """Return how many records were taken. Nothing is written unless all sources agree on what they ran."""
    found: list[tuple[Store, Subject, list[Record]]] = []
    problems = []
    for store in (target, *(Store(folder, target.warn) for folder in sources)):
        subjects = store.subjects()
        if store is not target and not subjects and not (store.folder / ".repromatrix").is_dir():
            problems.append(f"{store.folder}: there are no results here.")
        found += [(store, subject, store.records(subject)) for subject in subjects]
    first: dict[tuple[str, ...], tuple[object, Path]] = {}
    for store, subject, records in found:
        facts: dict[tuple[str, ...], object] = {(subject.name,): subject.digest}
        facts.update({(subject.name, record.flags): record.flag_set for record in records})
        for key, value in facts.items():
            known, where = first.setdefault(key, (value, store.folder))
            if known != value:
                what = f'the flag set "{key[1]}" of {key[0]}' if key[1:] else f"the bundle {key[0]}"
                problems.append(f"{what} is not the same in {where} and {store.folder}. Run both from the same files.")
    if problems:
        raise InputError(*dict.fromkeys(problems))
    taken = 0
    for store, subject, records in (entry for entry in found if entry[0] is not target):
        target.save_subject(subject)
        for kind in FINDINGS:
            if (finding := store.finding(subject, kind)) and not target.finding(subject, kind):
                target.save_finding(subject, kind, finding)
        for record in records:
            old = target.find(record.id, record.machine["id"])
            if old is None or supersedes(record, old):
                target.save(record)
                taken += 1
                if (code := store.code_path(record)).is_file() and not code.is_symlink():
                    target.save_code(record, code.read_text(errors="replace"))
        for record in {store.versions_path(record): record for record in records}.values():
            if versions := store.versions(record):
                target.save_versions(record, versions)
    return taken
