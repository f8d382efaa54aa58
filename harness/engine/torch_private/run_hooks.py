"""The places at which a whole run is followed: backward passes, batches and autograd's nodes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._guards import TracingContext
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import outside_modes, untraced_call

Wrapper = Callable[..., Any]  # Is given torch's own function, and then its arguments.


def around_backward_passes(wrapper: Wrapper) -> None:
    """The wrapper's first further argument is the tuple of tensors that the pass starts from."""
    real = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = lambda *args, **kwargs: wrapper(real, *args, **kwargs)


def after_each_batch(listener: Callable[[object], None]) -> None:
    real = _BaseDataLoaderIter.__next__

    def next_batch(iterator: object) -> object:
        batch = real(iterator)
        listener(batch)
        return batch

    _BaseDataLoaderIter.__next__ = next_batch


def is_being_traced() -> bool:
    """Says whether a compiler or torch.export is running the program, on stand-ins for tensors."""
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or TracingContext.try_get() is not None


def running_node() -> Any:
    """Returns the node of autograd whose backward formula this thread is in, or None."""
    return torch._C._current_autograd_node()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Neither autograd nor any mode sees what is done inside."""
    with torch._C.DisableTorchFunction(), outside_modes(), torch.no_grad():
        yield


def untraced(function: Callable[..., Any], *args: object) -> Any:
    """Within a compiled call, dynamo would compile our own functions too."""
    return untraced_call()(function, *args) if "torch._dynamo" in sys.modules else function(*args)


def without_wrappers(name: str) -> str:
    """Returns a submodule's name as it would be if nothing were compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
