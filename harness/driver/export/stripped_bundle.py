"""A copy of a bundle that holds only what its failure needs, verified by running it."""

import functools
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ...core.jobs import ListInput, WriteStripped
from ...core.private_text import conceal, private_numbers
from ...core.words import count
from ..cells.cell import Cell
from ..config.bundle import NOT_INPUTS, load_bundle, own_files, sources_of, write_meta
from ..errors import NoAnswer
from ..privacy.concealing import public_arguments
from ..privacy.stripping import Omissions, Role, neutral_texts, strip, unread_state, variables_read
from ..privacy.survey import survey
from ..results.record import Record
from ..running.measuring import Measurer
from .search import most_that_keep_failure

Change = tuple[Literal["file", "definition", "state", "numbers", "text", "variable"], str]
TENSOR_FILES = ("input.pt", "sd.pt")
FEW_CALLS = 3  # Up to this many are kept as they are.
SHOWN = 5


@dataclass(frozen=True)
class Stripped:
    cell: Cell
    record: Record | None
    still_holds: tuple[str, ...] = ()  # What it needs of the user's, as parts of a sentence.


def is_same_result(record: Record, other: Record) -> bool:
    return record.failure_key == other.failure_key


def listed_strings(texts: list[str]) -> str:
    more = f" and {len(texts) - SHOWN} more" if len(texts) > SHOWN else ""
    return (
        f"{count(len(texts), 'string')} "
        f"({', '.join(repr(text[:40]) for text in texts[:SHOWN])}{more})"
    )


def must_never_be_written(text: str, variables: dict[str, str]) -> str | None:
    """What it is, if so."""
    for name, value in variables.items():
        if conceal(text, [value]) != text:
            return f"the value of the variable {name}"
    return "a path of this machine" if text.startswith(("/", "~/")) else None


class BundleStripper:
    def __init__(self, measurer: Measurer, cell: Cell, record: Record | None) -> None:
        """Without a record, the copy only has to run as the original does in eager."""
        self.measurer = measurer
        self.cell = cell
        self.record = record
        self.program = measurer.jobs.program(cell)
        self.sources = sources_of(cell.bundle)
        paths = (
            name.removeprefix("original/").removesuffix(".py").removesuffix("/__init__")
            for name in self.sources
        )
        self.modules = [path.replace("/", ".") for path in paths]
        task = measurer.jobs.task(cell, ListInput(self.program, self.modules))
        self.input = measurer.pool.perform(task).value("reading input.pt")
        self.code = survey(self.sources, is_bundle=True, roots=self.input.names)
        numbers = private_numbers(measurer.jobs.options.variables.values())
        self.neutral = neutral_texts(
            [*self.code.texts, *filter(self.code.is_private, self.input.texts), *numbers]
        )
        self.calls: list[int] | None = None
        self.verified: Stripped | None = None

        files = (
            path.relative_to(cell.bundle.folder).as_posix()
            for path in own_files(cell.bundle.folder)
        )
        self.other_files = [
            name for name in files if name not in (*self.sources, *TENSOR_FILES, *NOT_INPUTS)
        ]

    def possible_changes(self) -> list[Change]:
        keys = (key for key in self.input.keys if key not in self.code.read)
        state = dict.fromkeys([*unread_state(self.sources["model.py"], self.code), *keys])
        changes: list[Change] = [("file", name) for name in self.other_files]
        changes += [("definition", name) for name in sorted(self.code.unused)]
        changes += [("state", name) for name in state]
        read = {name for code in self.sources.values() for name in variables_read(code)}
        changes += [
            ("variable", name) for name in self.measurer.jobs.options.variables if name in read
        ]
        if self.code.has_numbers or self.input.has_numbers:
            changes.append(("numbers", ""))
        return [*changes, *(("text", text) for text in self.neutral)]

    def write_files(self, changes: list[Change], omitted: Omissions) -> Path:
        folder = self.measurer.pool.scratch.new_folder("stripped")
        original = Path(self.program.folder)
        for name in (*self.sources, *self.other_files):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, code in self.sources.items():
            role: Role = "model" if name == "model.py" else "module"
            (folder / name).write_text(strip(code, role, self.code, omitted), encoding="utf-8")
        for name in self.other_files:
            if ("file", name) not in changes and not (original / name).is_symlink():
                shutil.copyfile(original / name, folder / name)
        if (original / "sd.pt").exists():
            os.symlink(original / "sd.pt", folder / "sd.pt")
        meta = self.cell.bundle.meta.model_dump(mode="json", exclude_unset=True)
        write_meta(folder, {**meta, "args": public_arguments(self.cell.bundle) or ""})
        return folder

    def write(self, changes: list[Change]) -> tuple[Path, object]:
        """It also returns how the copy runs in eager: the forms of its results, or the kind of its
        failure.
        """

        def chosen(kind: str) -> frozenset[str]:
            return frozenset(name for its_kind, name in changes if its_kind == kind)

        texts = {text: self.neutral[text] for text in chosen("text")}
        omitted = Omissions(
            texts,
            chosen("state"),
            chosen("definition"),
            bool(chosen("numbers")),
            chosen("variable"),
        )
        folder = self.write_files(changes, omitted)
        program = replace(self.program, folder=str(folder), weights_cache=None)
        job = WriteStripped(
            program,
            self.program.folder,
            self.modules,
            texts,
            sorted(omitted.state),
            omitted.numbers,
            self.calls,
        )
        reply = self.measurer.pool.perform(
            replace(self.measurer.jobs.task(self.cell, job), writes=(folder,))
        ).reply
        if not (folder / "input.pt").exists():
            raise NoAnswer("its input.pt could not be written again")
        return folder, reply and (reply.failure.type if reply.failure else reply.answer)

    def cell_in(self, folder: Path) -> Cell:
        return replace(self.cell, bundle=load_bundle(folder, name=self.cell.repro))

    @functools.cached_property
    def original_run(self) -> object:
        return self.write([])[1]

    def runs_alike(self, changes: list[Change]) -> bool:
        return self.write(changes)[1] == self.original_run

    def still_fails(self, changes: list[Change]) -> bool:
        folder, ran = self.write(changes)
        cell = self.cell_in(folder)
        if self.record is None:
            holds = ran == self.original_run
            record = None
        else:
            record = self.measurer.experiment(cell)[0] if isinstance(ran, list) else None
            holds = record is not None and is_same_result(record, self.record)
        if holds:
            self.verified = Stripped(cell, record)
        return holds

    def drop_calls(self) -> None:
        """Of a long run, mostly only the failing call matters, or that and the one which compiled
        first.
        """
        faults = self.record.evidence.faults if self.record else []
        if faults and faults[0].call >= FEW_CALLS:
            for self.calls in ([faults[0].call], [0, faults[0].call], None):
                if self.calls and self.still_fails([]):
                    return

    def run(self) -> Stripped:
        self.drop_calls()
        possible = self.possible_changes()
        made = most_that_keep_failure(possible, self.runs_alike, self.still_fails)
        kept = [change for change in possible if change not in set(made)]
        # Eager may give other forms without one of these, and the failure still show.
        reasons = {
            change: must_never_be_written(change[1], self.measurer.jobs.options.variables)
            for change in kept
        }
        forbidden = [change for change in kept if change[0] == "text" and reasons[change]]
        if forbidden and not self.still_fails([*made, *forbidden]):
            raise NoAnswer(f"the failure needs {reasons[forbidden[0]]}, which is never written")
        if not made and not forbidden and self.calls is None:
            self.verified = Stripped(self.cell_in(self.write([])[0]), self.record)
        assert self.verified
        return replace(
            self.verified,
            still_holds=tuple(described([one for one in kept if one not in forbidden])),
        )


def described(kept: list[Change]) -> list[str]:
    texts = [name for kind, name in kept if kind == "text"]
    files = [name for kind, name in kept if kind == "file"]
    found = [listed_strings(texts)] if texts else []
    if ("numbers", "") in kept:
        found.append("a long list of your numbers")
    found += [f"a use of the variable {name}" for kind, name in kept if kind == "variable"]
    return found + [f"the file {name}" for name in files[:SHOWN]]


def stripped_bundle(measurer: Measurer, cell: Cell, record: Record | None) -> Stripped:
    """Raises NoAnswer where the failure needs something that must not be shared."""
    return BundleStripper(measurer, cell, record and measurer.with_own_names(cell, record)).run()
