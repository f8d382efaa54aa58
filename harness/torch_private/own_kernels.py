"""Repairs Triton's interpreter for as long as a check lasts, in a process that is the user's."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator

from ..core.failures import Refusal
from . import INTERPRETER, inductor_is_interpreted, optional


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0") not in ("", "0") and "triton" in sys.modules


@contextlib.contextmanager
def restored(owner: object) -> Iterator[None]:
    before = dict(vars(owner))
    try:
        yield
    finally:
        for name in vars(owner).keys() - before.keys():
            delattr(owner, name)
        for name, value in before.items():
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)


@contextlib.contextmanager
def repaired_interpreter() -> Iterator[None]:
    """Only how kernels compute. Inductor's choice of code for the CPU stays as the user has it."""
    if not optional("triton.runtime.interpreter", "interpreter_semantic"):
        raise Refusal("Triton's interpreter miscomputes some types, and is repaired only from Triton 3.4 on")
    repairs = importlib.import_module(INTERPRETER)
    with contextlib.ExitStack() as stack:
        if not inductor_is_interpreted():
            for owner in repairs.repaired_objects():
                stack.enter_context(restored(owner))
            repairs.repair_kernels()
        yield
