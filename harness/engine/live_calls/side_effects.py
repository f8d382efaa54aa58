"""Keeping the repetitions of a call from doing anything outside their copies.

Python raises an audit event before whatever reaches the system, and any that is not known to be
harmless ends the repetition. The first repetition is also followed function by function, in
`first_run`.
"""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import operator
import os
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

from ...core.failures import CannotRepeat
from ...core.files import WRITING
from .. import torch_private
from ..recording.reads import asker
from ..torch_private.shared_hooks import SharedHooks

HARMLESS_EVENTS = (
    "builtins.id",
    "compile",
    "exec",
    "import",
    "code.",
    "function.",
    "object.",
    "sys.",
    "gc.",
    "marshal.",
    "pickle.",
    "array.",
    "cpython.",
    "time.",
    "glob.",
    "pathlib.",
    "os.listdir",
    "os.scandir",
    "os.walk",
    "ctypes.",
    "socket.gethostname",
)
# They keep caches and start compilers, even for eager code.
COMPILERS = ("torch", "triton", "filelock")


def is_file_being_written(value: object) -> bool:
    if type(value) not in (io.TextIOWrapper, io.BufferedWriter, io.FileIO):
        return False
    assert isinstance(value, io.IOBase)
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


class Repetition(threading.local):
    is_running = False
    refused: str | None = None
    opened: set[object] = set()  # noqa: RUF012  # The names of the files that it has opened to read.


repetition = Repetition()


def refuse(doing: str) -> NoReturn:
    repetition.refused = f"it {doing}"
    raise CannotRepeat(repetition.refused)


def is_programs_doing(frame: types.FrameType) -> bool:
    """An import is made only once, and so is a compile."""
    frames = (outer for outer, _ in traceback.walk_stack(frame))
    is_importing = any(outer.f_code.co_filename.startswith("<frozen importlib") for outer in frames)
    return not is_importing and asker(frame) not in (*COMPILERS, __name__.partition(".")[0])


def hear(event: str, details: tuple[Any, ...]) -> None:
    if not repetition.is_running or event.startswith(HARMLESS_EVENTS):
        return
    if event == "open" and not isinstance(details[0], int) and not details[2] & WRITING:
        repetition.opened.add(details[0])
    elif event == "open" and details[0] == os.devnull:
        return
    elif is_programs_doing(sys._getframe(1)):
        refuse("writes to a file" if event == "open" else f"calls {event}")


def before_saving(target: object) -> None:
    if repetition.is_running and isinstance(target, (str, os.PathLike)):
        refuse("writes to a file")


class AuditHook:
    """An audit hook cannot be removed, so between repetitions this one is a function in C that does
    nothing.

    One in Python would let threads switch within sys.settrace, which then fails on Python 3.11
    under coverage.py.
    """

    __call__ = staticmethod(operator.is_)


@functools.cache
def add_audit_hook() -> None:
    sys.addaudithook(AuditHook())


listening = SharedHooks(lambda: [mock.patch.object(AuditHook, "__call__", staticmethod(hear))])


@contextlib.contextmanager
def without_logging() -> Iterator[None]:
    """Other threads log as they always do."""
    handle = logging.Logger.handle

    def handle_unless_repeating(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not repetition.is_running:
            handle(logger, record)

    with mock.patch.object(logging.Logger, "handle", handle_unless_repeating):
        yield


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    """Raises CannotRepeat before there is one, even if the program catches that."""
    add_audit_hook()
    with listening, without_logging(), torch_private.before_saving(before_saving):
        repetition.is_running = True
        repetition.refused = None
        repetition.opened = set()
        try:
            yield
        finally:
            repetition.is_running = False
            if repetition.refused:
                raise CannotRepeat(repetition.refused)
