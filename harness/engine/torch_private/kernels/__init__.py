"""Hand-written Triton kernels.

The modules that import triton, which need not be installed, are reached from here.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ....core.failures import Refusal
from .. import INTERPRETER, inductor_is_interpreted, optional
from .hooks import Hooks, hooked
from .sample import Sample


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
    """It is meant for a process that is the user's.

    Inductor's choice of code for the CPU stays as it is.
    """
    if not optional("triton.runtime.interpreter", "interpreter_semantic"):
        raise Refusal(
            "Triton's interpreter miscomputes some types, and is repaired only from Triton 3.4 on"
        )
    repairs = importlib.import_module(INTERPRETER)
    with contextlib.ExitStack() as stack:
        if not inductor_is_interpreted():
            for owner in repairs.repaired_objects():
                stack.enter_context(restored(owner))
            repairs.repair_kernels()
        yield


def standing_in(device: str = "cpu") -> contextlib.AbstractContextManager[None]:
    """For a GPU's driver, and for the kernels that it would compile."""
    if not optional("triton.runtime.interpreter", "interpreter_semantic"):
        return contextlib.nullcontext()
    from . import stand_ins

    return stand_ins.standing_in(device)


def checked_kernels() -> contextlib.AbstractContextManager[Any]:
    """Gives None where no kernel is interpreted."""
    if not is_interpreting():
        return contextlib.nullcontext()
    from . import checks

    return checks.checked_kernels()


@contextlib.contextmanager
def sampled_kernels(sample: Sample) -> Iterator[None]:
    """Raises TooSlow or CannotSample."""
    if not is_interpreting():
        yield
        return
    from . import sampling

    with hooked(sampling.SampledRun(sample).hooks()), sampling.without_limits():
        yield
    sample.is_settled = True


def noisy_kernels(noise: Any) -> contextlib.AbstractContextManager[None]:
    if not is_interpreting():
        return contextlib.nullcontext()
    from . import rounding

    return hooked(rounding.RandomRounding(noise).hooks())


def before_each_launch(
    notice: Callable[[list[object]], None],
) -> contextlib.AbstractContextManager[None]:
    """It works on a GPU too. `notice` gets the arguments."""
    jit = sys.modules.get("triton.runtime.jit")

    def with_grid(real: Any, kernel: object, grid: object) -> Callable[..., object]:
        def launch(*args: object, **kwargs: object) -> object:
            notice([getattr(value, "base", value) for value in (*args, *kwargs.values())])
            return real(kernel, grid)(*args, **kwargs)

        return launch

    hooks: Hooks = {(jit.KernelInterface, "__getitem__"): with_grid} if jit else {}
    return hooked(hooks)
