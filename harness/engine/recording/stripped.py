"""A bundle's calls without the strings, entries and numbers that its failure does not need."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...core.evidence import Stage
from ...core.jobs import InputContents, ListInput, WriteStripped
from ...core.private_text import MANY_NUMBERS, QUOTED, as_a_key, may_be_identifier, neutral_number
from ...core.protocol import Context
from ..bundles.bundle_case import BundleCase
from ..bundles.codec import StoredCall, calls_of, is_tagged, load_tensor_file, tag_of
from ..bundles.program import Program
from ..numerics.measure import describe
from ..numerics.walk import MODEL_MODULE
from ..sides import settings


def leaves(value: Any) -> Iterator[object]:
    if type(value) in (list, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def is_many_numbers(value: object) -> bool:
    found = list(leaves(value))
    return len(found) > MANY_NUMBERS and all(type(leaf) in (int, float) for leaf in found)


def neutral_numbers(value: Any, index: int = 0) -> object:
    if type(value) in (list, tuple):
        return type(value)(
            neutral_numbers(item, index + number) for number, item in enumerate(value)
        )
    return type(value)(index % 2)


class Stripper:
    """Makes the calls anew with the job's changes, and notes all that could be changed."""

    def __init__(self, job: WriteStripped) -> None:
        self.job = job
        self.texts: dict[str, None] = {}
        self.keys: dict[str, None] = {}
        self.names: set[str] = set()
        self.has_numbers = False
        self.done: dict[int, Any] = {}  # So that what was one object stays one.

    def text(self, text: str) -> str:
        self.texts[text] = None
        return self.job.texts.get(text, text)

    def expression(self, path: str) -> str:
        """A path in the model's state, whose keys are the same strings as in model.py."""
        self.names.update(re.findall(r"\w+", path))
        return QUOTED.sub(lambda quoted: repr(self.text(quoted[0][1:-1])), path)

    def is_kept(self, key: object) -> bool:
        if isinstance(key, str):
            self.keys[key] = None
        return key not in self.job.state

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if may_be_identifier(value):
            self.texts[str(value)] = None
        if type(value) is int and str(value) in self.job.texts:
            return neutral_number(self.job.texts[str(value)])
        if not isinstance(value, (list, tuple, dict)) or isinstance(value, torch.Size):
            return value
        if id(value) not in self.done:
            self.done[id(value)] = self.container(value)
        return self.done[id(value)]

    def container(self, value: Any) -> object:
        if is_tagged(value):
            return self.tagged(value)
        if isinstance(value, dict):
            return type(value)(
                (self(key), self(item)) for key, item in value.items() if self.is_kept(key)
            )
        if is_many_numbers(value):
            self.has_numbers = True
            return neutral_numbers(value) if self.job.numbers else value
        return type(value)(map(self, value))

    def tagged(self, value: dict[str, Any]) -> dict[str, object]:
        made = dict(value)
        module, _, name = value.get("class", "").partition(":")
        self.names.update(name.split("."))
        if tag_of(value) == "state":
            made["path"] = self.expression(value["path"])
        elif tag_of(value) == "bytes":
            made["items"] = list(
                self.text(bytes(value["items"]).decode("latin-1")).encode("latin-1")
            )
        elif tag_of(value) != "int":
            made.update({key: self(value[key]) for key in ("items", "value") if key in value})
        if "fields" in value:  # A library's objects read their fields unseen.
            is_own = module in (MODEL_MODULE, "types", "argparse", *self.job.modules)
            fields = value["fields"].items()
            made["fields"] = {
                key: self(part) for key, part in fields if not is_own or self.is_kept(key)
            }
        return made

    def call(self, call: StoredCall) -> StoredCall:
        made = {
            **call,
            "args": self(call["args"]),
            "kwargs": {key: self(one) for key, one in call["kwargs"].items()},
        }
        if "state" in call:
            changes = call["state"].items()
            kept = (
                (path, one)
                for path, one in changes
                if set(re.findall(r"\w+", path)).isdisjoint(self.job.state)
            )
            made["state"] = {self.expression(path): self(one) for path, one in kept}
        return made


def strings_of_calls(program: Program) -> list[object]:
    """The user's own, without those that say how a value is stored."""
    stripper = Stripper(WriteStripped(program.spec, program.spec.folder, []))
    for call in program.calls:
        stripper.call(call)
    return [as_a_key(text) if text in stripper.keys else text for text in stripper.texts]


def list_input(job: ListInput, context: Context) -> InputContents:
    stripper = Stripper(WriteStripped(job.program, job.program.folder, job.modules))
    calls = calls_of(load_tensor_file(Path(job.program.folder, "input.pt")))
    for call in calls:
        stripper.call(call)
    return InputContents(
        list(stripper.texts), list(stripper.keys), sorted(stripper.names), stripper.has_numbers
    )


def write_stripped(job: WriteStripped, context: Context) -> list[str]:
    calls = calls_of(load_tensor_file(Path(job.original, "input.pt")))
    stripper = Stripper(job)
    kept = calls if job.calls is None else [calls[number] for number in job.calls]
    torch.save(
        {"__calls__": [stripper.call(call) for call in kept]}, Path(job.program.folder, "input.pt")
    )
    settings.apply_shared(job.program.settings)
    context.enter(Stage.EAGER)
    seen = BundleCase(Program(job.program)).plain()
    return [
        describe(value)
        for key, value in seen.values.items()
        if seen.roles[key] == "output" and torch.is_tensor(value)
    ]
