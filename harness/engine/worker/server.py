"""The parent process: forks one supervised child a job.

Requests arrive on stdin and replies leave on the original stdout, one JSON object a line. A job is
a folder holding job.json; the child leaves `stage`, `log` and result.json there. The parent stays
single-threaded and never runs a user's code, which is what makes forking it safe.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import json
import os
import resource
import select
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from .. import file_view

LOG_LIMIT = 4 << 20
LOG_KEPT = 64 << 10
# Elsewhere, each look at the memory starts a process.
POLL_SECONDS = 0.02 if sys.platform == "linux" else 0.2
PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Child:
    folder: Path
    deadline: float
    memory_limit: int
    killed_for: str | None = None


def kill_group(pid: int) -> None:
    # The leader may be gone while its compilers live on, and a new child may not lead a group yet.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def resident_bytes(pid: int) -> int:
    try:
        if sys.platform == "linux":
            return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()
        return int(subprocess.check_output(["/bin/ps", "-o", "rss=", "-p", str(pid)])) * 1024
    except (OSError, ValueError, subprocess.CalledProcessError):  # It has just ended.
        return 0


def own_children() -> list[int]:
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(entry.name))
    return found


def trim_log(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.stat().st_size > LOG_LIMIT:
            with path.open("r+b") as log:
                log.seek(-LOG_KEPT, os.SEEK_END)
                tail = log.read(LOG_KEPT)
                log.seek(0)
                log.truncate()
                log.write(b"[earlier output dropped]\n" + tail)


class Server:
    def __init__(self) -> None:
        self.requests = os.dup(0)
        self.replies = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        # Only this process holds the write end, so it closes however this process dies.
        self.lifeline, self.lifeline_held = os.pipe()
        self.children: dict[int, Child] = {}
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def serve(self) -> None:
        pending = b""
        while True:
            if select.select([self.requests], [], [], POLL_SECONDS if self.children else None)[0]:
                chunk = os.read(self.requests, 65536)
                if not chunk:
                    return
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    self.handle(json.loads(line))
            self.supervise()

    def reply(self, **message: object) -> None:
        os.write(self.replies, json.dumps(message).encode() + b"\n")

    def handle(self, request: dict[str, Any]) -> None:
        if request["do"] == "warm":
            # Nearly all that importing torch allocates lives on, so collections only cost time.
            gc.disable()
            importlib.import_module("torch")
            if request["compiler"]:
                from . import warmup

                warmup.warm_up(compile_once=request["compile"])
            gc.collect()
            gc.freeze()
            gc.enable()
            self.reply(id=request["id"])
            return
        sys.stdout.flush()
        sys.stderr.flush()
        folder = Path(request["id"])
        pid = os.fork()
        if pid == 0:
            self.become_child(folder)
        self.children[pid] = Child(folder, time.monotonic() + request["timeout"], request["memory"])

    def become_child(self, folder: Path) -> NoReturn:
        status = 70
        try:
            os.setsid()
            for descriptor in (self.requests, self.replies, self.lifeline_held):
                os.close(descriptor)
            log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            watcher = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=self.lifeline)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with contextlib.suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")
            from . import jobs

            jobs.perform(folder)
            del watcher
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            with contextlib.suppress(Exception):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(status)

    def supervise(self) -> None:
        for pid, child in list(self.children.items()):
            ended, status, usage = os.wait4(pid, os.WNOHANG)
            if ended:
                kill_group(pid)
                del self.children[pid]
                self.end_orphans()
                peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                code = os.waitstatus_to_exitcode(status)
                self.reply(
                    id=str(child.folder), status=code, killed_for=child.killed_for, peak_memory=peak
                )
                continue
            trim_log(child.folder / "log")
            if time.monotonic() > child.deadline:
                child.killed_for = child.killed_for or "time"
            elif resident_bytes(pid) > child.memory_limit:
                child.killed_for = child.killed_for or "memory"
            if child.killed_for:
                kill_group(pid)

    def end_orphans(self) -> None:
        """End adopted processes: those that left their job's group and outlived it."""
        while True:
            orphans = [
                pid
                for pid in own_children()
                if pid not in self.children and not self.in_live_job(pid)
            ]
            if not orphans:
                return
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def in_live_job(self, pid: int) -> bool:
        try:
            return os.getpgid(pid) in self.children
        except ProcessLookupError:
            return True

    def close(self) -> None:
        for pid in self.children:
            kill_group(pid)
        self.children.clear()
        self.end_orphans()


def main() -> None:
    # Once for all jobs, and while this process is small enough to fork quickly.
    file_view.overlays_work()
    server = Server()
    try:
        server.serve()
    finally:
        server.close()
    os._exit(0)  # Unloading torch takes most of a second and saves nothing.
