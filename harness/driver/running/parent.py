"""The driver's end of one worker parent."""

import contextlib
import enum
import json
import subprocess
import threading
import time
from concurrent.futures import Future
from concurrent.futures import TimeoutError as Overdue
from dataclasses import dataclass
from pathlib import Path

from ...core.evidence import Limit
from ...core.serial import Json, from_json
from ..errors import MachineError
from ..processes import Supervised

WARM_UP_SECONDS = 1200
LOG_TAIL = 6000


def tail(path: Path, size: int = LOG_TAIL) -> str:
    try:
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - size))
            return log.read(size).decode(errors="replace").strip()
    except OSError:
        return ""


class Warmth(enum.IntEnum):
    """What a parent has done before it forks."""

    COLD = 0
    TORCH = 1  # It has imported torch, which does not start CUDA. Importing the compiler may.
    COMPILER = 2
    COMPILED = 3  # It has also compiled once.


class ParentLost(MachineError):
    """It died or hangs, which need not be the fault of the job that noticed."""


@dataclass(frozen=True)
class Ended:
    status: int
    killed_for: Limit | None
    peak_memory: int


class Parent:
    def __init__(
        self, command: list[str], variables: dict[str, str], folder: Path, caches: tuple[Path, ...]
    ) -> None:
        self.caches = caches  # Its jobs write to these.
        self.log = folder / "log"
        with self.log.open("wb") as log:
            self.process = Supervised(
                command,
                grace=1,
                env=variables,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.waiting: dict[str, Future[Json]] = {}
        self.lock = threading.Lock()
        self.warming = threading.Lock()
        self.alive = True
        self.warmth = Warmth.COLD
        self.users = 0
        self.last_used = time.monotonic()
        self.reader = threading.Thread(target=self.read_replies, daemon=True)
        self.reader.start()

    def read_replies(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as replies:
            for line in replies:
                # Something in the interpreter's start-up may print before the worker takes stdout
                # over.
                with contextlib.suppress(ValueError, KeyError, TypeError), self.lock:
                    reply = json.loads(line)
                    self.waiting.pop(reply["id"]).set_result(reply)
        with self.lock:
            self.alive = False
            for future in self.waiting.values():
                future.set_exception(self.death())
            self.waiting.clear()

    def death(self) -> ParentLost:
        last = tail(self.log).splitlines()[-1:]
        return ParentLost(
            f"the worker's parent process died{''.join(f' (last output: {line})' for line in last)}"
        )

    def ask(self, request: Json, patience: float) -> Json:
        future: Future[Json] = Future()
        assert self.process.stdin is not None
        with self.lock:
            if not self.alive:
                raise self.death()
            self.waiting[str(request["id"])] = future
            with contextlib.suppress(OSError, ValueError):  # The reader notices the death.
                self.process.stdin.write(json.dumps(request).encode() + b"\n")
                self.process.stdin.flush()
        try:
            return future.result(patience)
        except Overdue:
            self.process.end()
            raise ParentLost("the worker's parent process stopped answering") from None

    def warm(self, warmth: Warmth) -> None:
        with self.warming:
            if self.warmth < warmth:
                steps = {
                    "compiler": warmth >= Warmth.COMPILER,
                    "compile": warmth >= Warmth.COMPILED,
                }
                self.ask({"id": "warm", "do": "warm", **steps}, WARM_UP_SECONDS)
                self.warmth = warmth

    def fork(self, folder: Path, timeout: float, memory: int) -> Ended:
        request: Json = {"id": str(folder), "do": "fork", "timeout": timeout, "memory": memory}
        return from_json(Ended, self.ask(request, timeout + WARM_UP_SECONDS))

    def close(self) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        self.reader.join(1)
        self.process.end()
        self.reader.join(5)
