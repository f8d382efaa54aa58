"""Joining results from shards and from other machines. Only JSON and text are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.verdict import CLEAN, FAILING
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


@dataclass(frozen=True)
class StoredRepro:
    store: Store
    subject: Subject
    records: list[Record]


def repros_in(store: Store) -> list[StoredRepro]:
    return [StoredRepro(store, subject, store.records(subject)) for subject in store.subjects()]


def disagreements(repros: list[StoredRepro]) -> Iterator[str]:
    """Where two folders have one name for different things."""
    first: dict[str, tuple[object, Path]] = {}
    for repro in repros:
        name = repro.subject.name
        definitions: dict[str, object] = {f"the bundle {name}": repro.subject.digest}
        definitions.update(
            {
                f'the flag set "{record.flags}" of {name}': record.flag_set
                for record in repro.records
            }
        )
        for what, definition in definitions.items():
            known, where = first.setdefault(what, (definition, repro.store.folder))
            if known != definition:
                yield (
                    f"{what} is not the same in {where} and {repro.store.folder}. "
                    "Run both from the same files."
                )


def take_record(record: Record, source: Store, target: Store) -> bool:
    old = target.find(record.id, record.machine["id"])
    if old is not None and not supersedes(record, old):
        return False
    target.save(record)
    code = source.code_path(record)
    if code.is_file() and not code.is_symlink():
        target.save_code(record, code.read_text(errors="replace"))
    return True


def take_repro(repro: StoredRepro, target: Store) -> int:
    source = repro.store
    target.save_subject(repro.subject)
    for kind in FINDINGS:
        finding = source.finding(repro.subject, kind)
        if finding and not target.finding(repro.subject, kind):
            target.save_finding(repro.subject, kind, finding)
    taken = sum(take_record(record, source, target) for record in repro.records)
    for record in {source.versions_path(record): record for record in repro.records}.values():
        if versions := source.versions(record):
            target.save_versions(record, versions)
    return taken


def merge(sources: Sequence[Path], target: Store) -> int:
    """Return how many records were taken.

    Nothing is written unless all sources agree on what they ran.
    """
    present = repros_in(target)
    offered = []
    problems = []
    for folder in sources:
        store = Store(folder, target.warn)
        repros = repros_in(store)
        if not repros and not (store.folder / ".repromatrix").is_dir():
            problems.append(f"{store.folder}: there are no results here.")
        offered += repros
    problems += disagreements(present + offered)
    if problems:
        raise InputError(*dict.fromkeys(problems))
    return sum(take_repro(repro, target) for repro in offered)
