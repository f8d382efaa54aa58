"""One job in one child process: read job.json, note each stage before entering it, write result.json."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import importlib
import json
import os
import re
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROTOCOL = 1
HANDLERS = {
    "cell": "cell.run_cell",
    "describe": "describe.describe",
    "inspect": "describe.inspect_bundle",
    "flags": "describe.list_flags",
    "record": "recording.script.record_script",
    "check": "recording.check.check_recording",
    "literals": "literals.describe_tensors",
    "bisector": "diagnosis.bisector.run_bisector",
    "trace": "diagnosis.tracing.trace_bundle",
    "variant": "diagnosis.variants.write_variant",
    "standalone": "standalone.run_script",
}


class Refusal(Exception):
    """The job's input cannot be used. The message names the cause and the way out."""


class Unavailable(Exception):
    """This release or machine lacks something that the job needs."""


@dataclass
class Job:
    folder: Path
    spec: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.spec[key]

    def enter(self, stage: str) -> None:
        write_atomically(self.folder / "stage", stage)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def describe_error(error: BaseException) -> dict[str, Any]:
    """Name the innermost cause, which identifies a failure better than the wrappers around it."""
    inner = error
    while isinstance(getattr(inner, "inner_exception", None), BaseException):
        inner = inner.inner_exception  # type: ignore[attr-defined]
    frames = traceback.extract_tb(inner.__traceback__ or error.__traceback__)
    ours = str(Path(__file__).parent)
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    text = re.sub(rf'  File "{re.escape(ours)}.*\n(    .*\n)*', "", text)
    return {
        "type": type(inner).__name__,
        "message": str(inner).strip()[:2000],
        "function": theirs[-1].name if theirs else "",
        "traceback": text if len(text) <= 12000 else f"{text[:2000]}\n[...]\n{text[-10000:]}",
    }


def perform(folder: Path) -> None:
    job = Job(folder, json.loads((folder / "job.json").read_text(encoding="utf-8")))
    faulthandler.enable()
    os.environ.update(job.spec.get("environ", {}))
    if job["gpu"]:
        os.environ["CUDA_VISIBLE_DEVICES"] = job["gpu"]
    for name in ("cwd", "tmp"):
        (folder / name).mkdir()
    os.chdir(folder / "cwd")
    result: dict[str, Any]
    try:
        job.enter("start")
        module, _, function = HANDLERS[job["kind"]].rpartition(".")
        handler = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        # Only now: inductor fixes the place of its precompiled headers when it is imported.
        tempfile.tempdir = str(folder / "tmp")
        result = handler(job)
    except Refusal as refusal:
        result = {"refused": str(refusal)}
    except Unavailable as lack:
        result = {"unavailable": str(lack)}
    except BaseException as error:  # SystemExit too: a repro that exits has not passed.
        result = {"failure": describe_error(error)}
    write_atomically(folder / "result.json", json.dumps({"protocol": PROTOCOL, **result}, allow_nan=False))
