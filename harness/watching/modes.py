"""What surrounds a call: torch's modes and the random generators."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import io
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

from .. import torch_private

T = TypeVar("T")
DEVICES = ("cpu", "cuda")
KERNELS = ("flash_sdp", "mem_efficient_sdp", "math_sdp")
Modes = dict[str, Any]  # By the expression that reads each.
READERS = {
    expression: compile(expression, "<mode>", "eval")
    for expression in (
        *(f"torch.{name}()" for name in ("is_grad_enabled", "is_inference_mode_enabled", "get_default_dtype")),
        *(f"torch.{name}()" for name in ("are_deterministic_algorithms_enabled", "get_default_device")),
        *(f"torch.{name}({device!r})" for name in ("is_autocast_enabled", "get_autocast_dtype") for device in DEVICES),
        *(f"torch.backends.cuda.{name}_enabled()" for name in KERNELS),
    )
}


def read_modes() -> Modes:
    modes = {expression: eval(code, {"torch": torch}) for expression, code in READERS.items()}
    return {**modes, "the torch function or dispatch mode": torch_private.foreign_modes()}


def autocasts(modes: Modes) -> dict[str, torch.dtype]:
    enabled = (device for device in DEVICES if modes[f"torch.is_autocast_enabled({device!r})"])
    return {device: modes[f"torch.get_autocast_dtype({device!r})"] for device in enabled}


def with_gradients(modes: Modes, plain: bool = False) -> Modes:
    """`plain` is also without autocast and on the CPU, as the judge's own arithmetic needs."""
    found = {**modes, "torch.is_grad_enabled()": True, "torch.is_inference_mode_enabled()": False}
    if plain:
        found.update({f"torch.is_autocast_enabled({device!r})": False for device in DEVICES})
        found["torch.get_default_device()"] = torch.device("cpu")
    return found


def set_shared(modes: Modes) -> None:
    """Those that all threads share."""
    torch.set_default_dtype(modes["torch.get_default_dtype()"])
    if (deterministic := modes["torch.are_deterministic_algorithms_enabled()"]) != read_modes()[
        "torch.are_deterministic_algorithms_enabled()"
    ]:
        torch.use_deterministic_algorithms(deterministic, warn_only=True)
    for name in KERNELS:
        getattr(torch.backends.cuda, f"enable_{name}")(modes[f"torch.backends.cuda.{name}_enabled()"])


@contextlib.contextmanager
def in_modes(modes: Modes, wide: bool = False) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(set_shared, read_modes())
        set_shared({**modes, "torch.get_default_dtype()": torch.float64} if wide else modes)
        stack.enter_context(torch.inference_mode(modes["torch.is_inference_mode_enabled()"]))
        stack.enter_context(torch.set_grad_enabled(modes["torch.is_grad_enabled()"]))
        for device in DEVICES:
            enabled, dtype = device in autocasts(modes) and not wide, modes[f"torch.get_autocast_dtype({device!r})"]
            stack.enter_context(torch.autocast(device, dtype, enabled))
        if (device := modes["torch.get_default_device()"]) != torch.get_default_device():
            stack.enter_context(device)
        yield


class RandomState:
    def __init__(self) -> None:
        self.python, self.cpu = random.getstate(), torch.get_rng_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
        self.numpy = sys.modules["numpy"].random.get_state() if "numpy.random" in sys.modules else None

    def restore(self) -> None:
        random.setstate(self.python)
        torch.set_rng_state(self.cpu)
        if self.cuda is not None:
            torch.cuda.set_rng_state_all(self.cuda)
        if self.numpy is not None:
            sys.modules["numpy"].random.set_state(self.numpy)


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Without warnings, and with the random generators put back afterwards."""
    state = RandomState()
    try:
        # The device's own autograd thread may be the one that is waiting.
        with warnings.catch_warnings(), torch.autograd.set_multithreading_enabled(False):
            warnings.simplefilter("ignore")
            yield
    finally:
        state.restore()


def silenced() -> Any:
    return contextlib.redirect_stdout(io.StringIO())


def aside(work: Callable[[], T]) -> T:
    """Do it in a new thread and wait. That has none of the caller's modes and hooks, and can leave none behind."""
    result: Future[T] = Future()
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            with unnoticed(), silenced(), contextlib.nullcontext() if card is None else torch.cuda.device(card):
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
    except BaseException:  # The program's variables point at copies until that thread has unwound.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
        if thread.is_alive():
            thread.join()
        raise
    return result.result()
