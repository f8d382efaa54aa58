"""What code around a kernel asks of Triton, and its interpreter has no answer to."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from ..triton_interpreter import NotInterpreted
from .hooks import hooked

PROPERTIES = {  # Those of an A100, but for the number of its processors.
    **{
        "max_shared_mem": 166_912,
        "max_num_regs": 65_536,
        "multiprocessor_count": 4,
        "warpSize": 32,
    },
    **{"sm_clock_rate": 1_410_000, "mem_clock_rate": 1_215_000, "mem_bus_width": 5_120},
}


class StandIn:
    def __getattr__(self, name: str) -> Any:
        raise NotInterpreted(f"only a GPU has {type(self).__name__}.{name}")


class Driver(StandIn):
    utils = types.SimpleNamespace(get_device_properties=lambda device: dict(PROPERTIES))

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)

    def get_active_torch_device(self) -> torch.device:
        return self.device

    def get_current_target(self) -> object:
        return GPUTarget("cuda", 80, 32)

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return 8, 0

    def get_device_interface(self) -> object:
        return torch.cpu

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0


class CompiledKernel(StandIn):
    """What a launch and `warmup` return."""

    n_regs = 32
    n_spills = 0

    def __init__(self, kernel: Any, named: dict[str, object]) -> None:
        self.kernel = kernel
        self.name = kernel.fn.__name__
        self.named = named
        self.metadata = types.SimpleNamespace(
            name=self.name, shared=1024, num_warps=named.get("num_warps", 4)
        )

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: object) -> Callable[..., object]:
        def launch(*args: object, stream: object = None) -> object:
            """Constants that are left out are those of the warm-up."""
            return self.kernel[grid](**{**self.named, **dict(zip(self.kernel.arg_names, args))})

        return launch


def run(
    real: Any, kernel: Any, *args: object, grid: object, warmup: bool, **kwargs: object
) -> CompiledKernel:
    real(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    named = {**dict(zip(kernel.arg_names, args)), **kwargs}
    return CompiledKernel(
        kernel, {name: value for name, value in named.items() if not hasattr(value, "data_ptr")}
    )


def looked_up_late(function: Any) -> Callable[..., object]:
    """The interpreter replaces Triton's functions in their modules, which misses one that was
    imported by name.
    """
    module = sys.modules[function.__module__]
    is_libdevice = function.__module__.endswith("libdevice")
    owner = module if is_libdevice or not hasattr(tl, function.__name__) else tl
    return lambda *args, **kwargs: getattr(owner, function.__name__)(*args, **kwargs)


def is_tritons(value: Any) -> bool:
    if not inspect.isfunction(value):
        return False
    return tl.core.is_builtin(value) or str(value.__module__).endswith(".libdevice")


@contextlib.contextmanager
def standing_in(device: str = "cpu") -> Iterator[None]:
    """A GPU that is there still answers for itself."""
    with contextlib.ExitStack() as stack:

        def patch_language(real: Any, kernel: Any) -> object:
            namespace = kernel.__globals__
            if not str(kernel.__module__).startswith(("torch.", "triton.")):
                for name in [name for name, value in namespace.items() if is_tritons(value)]:
                    stack.callback(namespace.__setitem__, name, namespace[name])
                    namespace[name] = looked_up_late(namespace[name])
            return real(kernel)

        if not torch.cuda.is_available():
            active = "_active" if hasattr(triton.runtime.driver, "_active") else "active"
            stack.enter_context(mock.patch.object(triton.runtime.driver, active, Driver(device)))
        with hooked(
            {
                (interpreter.InterpretedFunction, "run"): run,
                (interpreter, "_patch_lang"): patch_language,
            }
        ):
            yield
