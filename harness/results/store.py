"""The results folder.

    <repro>/repro.json          what reports need to know of the bundle
    <repro>/cells/*.json        one record for each cell and machine
    <repro>/code/*.py           generated code of failing cells
    <repro>/<finding>.json      what export, bisect, explain and minimize found
    .repromatrix/               collect_env for each environment and machine

Every file is written beside its place and renamed, so readers, and other runs, see whole files only.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..config import names
from ..config.schema import ReproFile
from ..errors import InputError
from ..files import checksum, digest_of, read_json, read_json_with_bytes, to_json, write_atomically, write_json
from .privacy import scrub, scrub_values
from .record import FORMAT, Record, Subject, parse_version

FINDINGS = ("script", "bisect", "explain", "minimize")
TABLES = ("machine", "flag_set", "settings", "environment")
SEAL = ', "checksum": '


@functools.cache
def record_reader() -> TypeAdapter[Record]:
    return TypeAdapter(Record)


def versioned(stored: dict[str, Any] | None, path: Path) -> dict[str, Any] | None:
    version = stored.get("format") if stored else None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path}: written in format {version}, and this repromatrix reads up to {FORMAT}. "
            "Upgrade repromatrix, or choose another folder with --results."
        )
    return stored if version == FORMAT else None


def read_versioned(path: Path) -> dict[str, Any] | None:
    return versioned(read_json(path), path)


def write_sealed(path: Path, value: dict[str, Any]) -> None:
    """With a checksum, which catches damage that leaves valid JSON."""
    text = to_json(value)
    write_atomically(path, f'{text[:-1]}{SEAL}"{checksum(text)}"}}\n')


def read_sealed(path: Path) -> dict[str, Any] | None:
    """A file laid out as `write_sealed` does is checked as text. Any other layout has to be serialised again."""
    parsed, data = read_json_with_bytes(path)
    if (stored := versioned(parsed, path)) is None:
        return None
    seal = stored.pop("checksum", None)
    body, _, end = data.decode(errors="replace").rpartition(SEAL)
    as_written = end == f'"{seal}"}}\n' and seal == checksum(body + "}")
    return stored if as_written or seal == digest_of(stored) else None


def read_record(path: Path) -> Record | None:
    """None where the file is damaged."""
    if (stored := read_sealed(path)) is None:
        return None
    try:
        record = record_reader().validate_python(stored)
        for name in (record.repro, record.env, record.flags, record.machine["id"]):
            names.label(name)
        parse_version(record.torch)
        return record if record.dtype in names.DTYPES and record.device in names.DEVICES else None
    except (ValueError, KeyError):
        return None


def stamp(path: Path) -> object:
    """Changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def in_stored_order(value: Any) -> Any:
    return {key: in_stored_order(value[key]) for key in sorted(value)} if isinstance(value, dict) else value


class Store:
    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda text: None) -> None:
        self.folder, self.warn = folder, warn
        self.seen: dict[str, tuple[object, Record | None]] = {}  # So that reports need not read a run's records again.

    def open(self) -> None:
        try:
            (self.folder / ".repromatrix").mkdir(parents=True, exist_ok=True)
            (self.folder / ".repromatrix" / "results").touch()  # Empty folders do not survive being archived.
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(
                f"{self.folder}: cannot hold results ({error.strerror}). Choose another with --results."
            ) from error

    def of(self, repro: str) -> Path:
        return self.folder / names.label(repro)

    def path(self, cell_id: str, machine: str) -> Path:
        repro, _, rest = cell_id.partition("/")
        readable = re.sub(r"[^A-Za-z0-9.+-]+", "_", rest)[:80]
        return self.folder / f"{names.label(repro)}/cells/{readable}.{digest_of(rest, machine)[:8]}.json"

    def save(self, record: Record) -> Record:
        tables = {name: in_stored_order(getattr(record, name)) for name in TABLES}
        record = replace(record, reason=scrub(record.reason), evidence=scrub_values(record.evidence), **tables)
        path = self.path(record.id, record.machine["id"])
        write_sealed(path, record.to_json())
        self.seen[str(path)] = stamp(path), record
        return record

    def read(self, path: Path) -> Record | None:
        if (now := stamp(path)) is None:
            return None
        if self.seen.get(str(path), [None])[0] != now:
            self.seen[str(path)] = now, read_record(path)
        return self.seen[str(path)][1]

    def find(self, cell_id: str, machine: str) -> Record | None:
        record = self.read(self.path(cell_id, machine))
        return record if record and record.id == cell_id else None

    def save_subject(self, subject: Subject) -> None:
        self.open()
        write_json(self.of(subject.name) / "repro.json", scrub_values(subject.to_json()))

    def subject(self, repro: str) -> Subject | None:
        stored = read_versioned(self.of(repro) / "repro.json")
        try:
            assert stored is not None
            texts = [str(stored[key]) for key in ("digest", "argument", "code")]
            return Subject(
                repro, texts[0], texts[1], texts[2], list(stored["files"]), ReproFile.model_validate(stored["meta"])
            )
        except (AssertionError, KeyError, TypeError, ValueError):
            self.warn(f"{self.of(repro) / 'repro.json'} is damaged, so {repro} is left out. Run it again.")
            return None

    def subjects(self) -> list[Subject]:
        found = (self.subject(path.parent.name) for path in sorted(self.folder.glob("[!.]*/repro.json")))
        return [subject for subject in found if subject]

    def records(self, subject: Subject) -> list[Record]:
        """Those of the bundle as it now is, under each flag set as it was last defined."""
        records = []
        for path in (self.of(subject.name) / "cells").glob("*.json"):
            record = self.read(path)
            if record is None or record.repro != subject.name:
                self.warn(f"{path} is damaged and was left out. Running its cell again replaces it.")
            elif record.bundle == subject.digest:
                records.append(record)
        latest = {record.flags: record.flag_set for record in sorted(records, key=lambda record: record.finished)}
        ran = {record.id for record in records if record.verdict != "skipped"}
        current = (r for r in records if r.flag_set == latest[r.flags] and (r.verdict != "skipped" or r.id not in ran))
        return sorted(current, key=lambda record: record.order)

    def code_path(self, record: Record) -> Path:
        return self.of(record.repro) / "code" / self.path(record.id, record.machine["id"]).with_suffix(".py").name

    def save_code(self, record: Record, code: str) -> None:
        write_atomically(self.code_path(record), scrub(code))

    def save_trial_input(self, repro: str, saved: Path) -> None:
        if saved.is_file() and not saved.is_symlink():
            write_atomically(self.of(repro) / saved.name, saved.read_bytes())

    def save_finding(self, subject: Subject, kind: str, finding: dict[str, Any]) -> None:
        write_json(
            self.of(subject.name) / f"{kind}.json",
            {"format": FORMAT, "bundle": subject.digest, **scrub_values(finding)},
        )

    def finding(self, subject: Subject, kind: str) -> dict[str, Any] | None:
        stored = read_versioned(self.of(subject.name) / f"{kind}.json")
        return stored if stored and stored.get("bundle") == subject.digest else None

    def versions_path(self, record: Record) -> Path:
        return self.folder / ".repromatrix" / f"{digest_of(record.environment, record.machine['id'])}.json"

    def save_versions(self, record: Record, text: str) -> None:
        write_json(self.versions_path(record), {"format": FORMAT, "collect_env": scrub(text)})

    def versions(self, record: Record) -> str | None:
        stored = read_versioned(self.versions_path(record))
        return str(stored["collect_env"]) if stored and "collect_env" in stored else None
