"""Keeping the repetitions of a call from writing to the user's files."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .. import torch_private
from ..core.failures import Refusal
from ..core.files import WRITING
from ..recording.reads import asker

CHANGES = ("os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "os.symlink")
PROGRAMS = ("subprocess.Popen", "os.system", "os.posix_spawn")
COMPILERS = ("torch", "triton", "filelock")  # They keep caches and start compilers, even for eager code.
ADVICE = "which each repetition would do again. Move that out of the compiled code, or use `repromatrix run`"


def is_file_being_written(value: object) -> bool:
    if not isinstance(value, (io.TextIOWrapper, io.BufferedWriter, io.FileIO)):
        return False
    return not value.closed and value.writable() and not value.readable()


@functools.cache
def sink(is_text: bool) -> Any:
    """It stays open, as the standard streams do."""
    return open(os.open(os.devnull, os.O_RDWR), "w" if is_text else "wb", closefd=False)


def sink_like(file: object) -> Any:
    """What a copy of the call gets in place of an open file."""
    is_text = isinstance(file, io.TextIOWrapper)
    if sink(is_text).closed:
        sink.cache_clear()
    return sink(is_text)


class Guard(threading.local):
    active = False
    refused: str | None = None


guard = Guard()


def refuse(doing: str) -> None:
    guard.refused = f"it {doing}, {ADVICE}"
    raise Refusal(guard.refused)


def hear(event: str, details: tuple[Any, ...]) -> None:
    if not guard.active:
        return
    opens_to_write = event == "open" and not isinstance(details[0], int) and details[2] & WRITING
    changes_a_file = event in CHANGES or (opens_to_write and details[0] != os.devnull)
    if not changes_a_file and event not in PROGRAMS:
        return
    caller = sys._getframe(1)
    is_import = caller.f_code.co_filename.startswith("<frozen importlib")
    is_compiling = asker(caller) in COMPILERS
    if not is_import and not is_compiling:
        refuse("writes to a file" if changes_a_file else "starts a program")


def before_saving(target: object) -> None:
    if guard.active and isinstance(target, (str, os.PathLike)):
        refuse("writes to a file")


@functools.cache
def listen() -> None:
    """For good, since an audit hook cannot be removed. It does nothing in other threads, or between calls."""
    sys.addaudithook(hear)
    torch_private.before_saving(before_saving).start()
    handle = logging.Handler.handle

    def handle_unless_repeating(handler: logging.Handler, record: logging.LogRecord) -> bool:
        return False if guard.active else handle(handler, record)

    logging.Handler.handle = handle_unless_repeating  # type: ignore[method-assign,assignment]


@contextlib.contextmanager
def without_writes() -> Iterator[None]:
    """Raises Refusal before anything is written, even if the program catches that."""
    listen()
    guard.active = True
    guard.refused = None
    try:
        yield
    finally:
        guard.active = False
        if guard.refused:
            raise Refusal(guard.refused)
