"""Torch's global modes: reading them, and making a call in the ones that another call had."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import torch_private

# By the expression that reads each, which is also how reports and scripts name it.
Modes = dict[str, Any]

GRAD = "torch.is_grad_enabled()"
INFERENCE = "torch.is_inference_mode_enabled()"
DEFAULT_DTYPE = "torch.get_default_dtype()"
DEFAULT_DEVICE = "torch.get_default_device()"
DETERMINISTIC = "torch.are_deterministic_algorithms_enabled()"
AUTOCAST = {device: f"torch.is_autocast_enabled({device!r})" for device in ("cpu", "cuda")}
AUTOCAST_DTYPE = {device: f"torch.get_autocast_dtype({device!r})" for device in AUTOCAST}
ATTENTION_KERNELS = {
    name: f"torch.backends.cuda.{name}_enabled()"
    for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
}
FOREIGN = "the torch function or dispatch mode"

SETTERS: dict[str, Callable[[Any], object]] = {
    GRAD: torch.set_grad_enabled,
    DEFAULT_DTYPE: torch.set_default_dtype,
    DETERMINISTIC: functools.partial(torch.use_deterministic_algorithms, warn_only=True),
    **{
        mode: functools.partial(torch.set_autocast_enabled, device)
        for device, mode in AUTOCAST.items()
    },
    **{
        mode: functools.partial(torch.set_autocast_dtype, device)
        for device, mode in AUTOCAST_DTYPE.items()
    },
    **{
        mode: getattr(torch.backends.cuda, f"enable_{name}")
        for name, mode in ATTENTION_KERNELS.items()
    },
}
READERS = {mode: compile(mode, "<mode>", "eval") for mode in (*SETTERS, INFERENCE, DEFAULT_DEVICE)}


def read_mode(mode: str) -> object:
    return eval(READERS[mode], {"torch": torch})


def read_modes() -> Modes:
    modes = {mode: read_mode(mode) for mode in READERS}
    modes[FOREIGN] = torch_private.foreign_modes()
    return modes


def set_modes(modes: Modes) -> None:
    """Sets the modes that need no context manager."""
    for mode, set_mode in SETTERS.items():
        if read_mode(mode) != modes[mode]:
            set_mode(modes[mode])


def autocasts(modes: Modes) -> dict[str, torch.dtype]:
    return {
        device: modes[AUTOCAST_DTYPE[device]] for device, mode in AUTOCAST.items() if modes[mode]
    }


def with_gradients(modes: Modes) -> Modes:
    return {**modes, GRAD: True, INFERENCE: False}


def without_autocast(modes: Modes) -> Modes:
    return {**modes, **dict.fromkeys(AUTOCAST.values(), False)}


def for_judging(modes: Modes) -> Modes:
    """Returns the modes as the judge's own arithmetic needs them."""
    return {**without_autocast(with_gradients(modes)), DEFAULT_DEVICE: torch.device("cpu")}


def in_float64(modes: Modes) -> Modes:
    return {**without_autocast(modes), DEFAULT_DTYPE: torch.float64}


@contextlib.contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    """Afterwards they are as before, even if the program has changed one."""
    before = read_modes()
    with contextlib.ExitStack() as stack:
        stack.callback(set_modes, before)
        if modes[INFERENCE] != before[INFERENCE]:
            stack.enter_context(torch.inference_mode(modes[INFERENCE]))
        for device, dtype in autocasts(modes).items():
            stack.enter_context(torch.autocast(device, dtype))
        if modes[DEFAULT_DEVICE] != before[DEFAULT_DEVICE]:
            stack.enter_context(modes[DEFAULT_DEVICE])
        set_modes(modes)
        yield
