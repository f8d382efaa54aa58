"""How a job and its answer travel: as files in the job's folder, since the process may die at any
moment.
"""

import json
import os
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Optional

from . import jobs
from .evidence import Failure, Stage
from .files import write_atomically
from .jobs import A, Job
from .serial import Json, from_json, to_json

PROTOCOL = 5
STAGE_WIDTH = max(len(stage.value) for stage in Stage)


@dataclass(frozen=True)
class DownloadCache:
    variable: str  # That names it.
    users: str  # The user's own, which is only read.
    ours: str  # What earlier jobs have downloaded.
    part: str  # The folder within both that holds the models.


@dataclass(frozen=True)
class FileAccess:
    """What a job's private view of the files needs to know."""

    # Besides the job's folder, only writes to these are real.
    writable: list[str] = field(default_factory=list)
    read_only: list[str] = field(default_factory=list)
    project: Optional[str] = None  # The folder of the script, if the job runs one.
    likely_places: list[str] = field(default_factory=list)  # For its other writes.
    # What repromatrix itself has added to the user's folder.
    hidden: list[str] = field(default_factory=list)
    downloads: list[DownloadCache] = field(default_factory=list)


@dataclass(frozen=True)
class Context:
    """Where and how a job runs."""

    folder: str
    build: str = ""  # Identifies the environment.
    gpu: Optional[str] = None
    shared: Optional[str] = None  # A folder for work that the jobs of one command have in common.
    stock: bool = True  # Leave torch exactly as it was installed.
    environ: dict[str, str] = field(default_factory=dict)
    files: Optional[FileAccess] = None  # None: it gets no private view.

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    @property
    def view(self) -> Path:
        """Holds what the job has written to its private view."""
        return self.path("view")

    @property
    def downloads(self) -> Path:
        return self.path("downloads")

    @property
    def temporary_link(self) -> Path:
        """A short name for the job's temporary folder.

        Sockets are made there, and their paths hold 107 bytes.
        """
        return Path("/tmp", f"repromatrix-{Path(self.folder).name}")

    @property
    def temporary_folder(self) -> Path:
        return self.temporary_link if self.temporary_link.exists() else self.path("tmp")

    def enter(self, stage: Stage) -> None:
        """One short write in place is whole or absent after any death, and far quicker than
        replacing the file.
        """
        with open(
            os.open(self.path("stage"), os.O_WRONLY | os.O_CREAT, 0o644), "wb", buffering=0
        ) as file:
            file.write(stage.value.ljust(STAGE_WIDTH).encode())


@dataclass(frozen=True)
class Reply(Generic[A]):
    answer: Optional[A] = None
    refused: Optional[str] = None
    unavailable: Optional[str] = None
    failure: Optional[Failure] = None


def send(path: Path, message: Json) -> None:
    write_atomically(path, json.dumps({"protocol": PROTOCOL, **message}, allow_nan=False))


def receive(path: Path) -> Any:
    """The two ends differ if repromatrix is upgraded during a run, or between a login node and a
    compute node.
    """
    message = from_json(dict, json.loads(path.read_bytes()))
    if message.get("protocol") != PROTOCOL:
        raise ValueError(f"it is in protocol {message.get('protocol')}, not {PROTOCOL}")
    return message


def write_job(job: Job[Any], context: Context) -> None:
    send(
        context.path("job.json"),
        {"kind": type(job).__name__, "job": to_json(job), "context": to_json(context)},
    )


def read_job(folder: Path) -> tuple[Job[Any], Context]:
    message = receive(folder / "job.json")
    return from_json(getattr(jobs, message["kind"]), message["job"]), from_json(
        Context, message["context"]
    )


def write_reply(folder: Path, reply: Reply[Any]) -> None:
    send(folder / "result.json", to_json(reply))


def read_reply(folder: Path, job: Job[A]) -> Optional[Reply[A]]:
    """None where the process left none.

    Raises ValueError for one that is not this job's kind of answer.
    """
    if not (folder / "result.json").exists():
        return None
    message = receive(folder / "result.json")
    (kind,) = typing.get_args(type(job).__orig_bases__[0])  # type: ignore[attr-defined]
    answer = from_json(kind, message["answer"]) if "answer" in message else None
    failure = from_json(Failure, message["failure"]) if "failure" in message else None
    return Reply(answer, message.get("refused"), message.get("unavailable"), failure)
