"""Doing our own work beside a running program, so that it notices nothing."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import enum
import io
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar
from unittest import mock

import torch

from ...core.failures import describe_error
from ...core.judge.failures import has_lost_gpu
from ..sides.device import require_no_capture
from ..sides.generators import RandomState
from .threads import has_other_threads

T = TypeVar("T")


class Side(enum.Enum):
    """What a call of a compiled function runs, while a thread is within a call that is being
    judged.
    """

    EAGER = "eager"
    COMPILED = "compiled"


class ThreadState(threading.local):
    side: Side | None = None  # None between calls.


this_thread = ThreadState()
judging_lock = threading.RLock()  # A program's variables may point at copies while it is held.


@contextlib.contextmanager
def on_side(side: Side) -> Iterator[None]:
    before = this_thread.side
    this_thread.side = side
    try:
        yield
    finally:
        this_thread.side = before


def own_random_state() -> RandomState:
    """Python's and NumPy's generators are left alone where another thread may be
    drawing from them.
    """
    return RandomState.of_torch() if has_other_threads() else RandomState.of_all()


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Without warnings, and with the random generators put back afterwards."""
    state = own_random_state()
    try:
        # The device's own autograd thread may be the one that is waiting.
        with warnings.catch_warnings(), torch.autograd.set_multithreading_enabled(False):
            warnings.simplefilter("ignore")
            yield
    finally:
        try:
            state.restore()
        except RuntimeError as error:  # It must not hide the finding that a kernel has done that.
            if not has_lost_gpu(describe_error(error)):
                raise


class OthersOutput:
    """A standard stream that leads nowhere for one thread."""

    def __init__(self, stream: object) -> None:
        self.stream = stream
        self.silent_thread = threading.get_ident()
        self.nowhere = io.StringIO()

    def __getattr__(self, name: str) -> object:
        is_silent = threading.get_ident() == self.silent_thread
        return getattr(self.nowhere if is_silent else self.stream, name)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in ("stdout", "stderr"):
            replacement = OthersOutput(getattr(sys, name))
            # A new logging handler may have kept it.
            stack.callback(setattr, replacement, "silent_thread", None)
            stack.enter_context(mock.patch.object(sys, name, replacement))
        yield


def aside(work: Callable[[], T]) -> T:
    """Do it in a new thread and wait.

    That has none of the caller's modes and hooks, and can leave none behind.
    """
    require_no_capture()
    result: Future[T] = Future()
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            on_card = contextlib.nullcontext() if card is None else torch.cuda.device(card)
            with unnoticed(), silenced(), on_card, on_side(Side.EAGER):
                found = work()
            result.set_result(found)
        except BaseException as error:
            result.set_exception(error)

    if card is not None:
        torch.cuda.synchronize()
    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True)
    try:
        thread.start()
        wait([result])
        thread.join()  # Or the next call might take it for one of the job's.
    except BaseException:  # The program's variables point at copies until that thread has unwound.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
        if thread.is_alive():
            thread.join()
        raise
    return result.result()
