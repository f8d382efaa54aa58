"""Patches that let many cells share one process's start-up and one cache. None changes the code
that torch generates.

A job that asks for stock torch gets none of them, so no confirmed failure can be their doing.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import inspect
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...core.files import ISA_PROBE_MARKS, locked
from . import has_config, optional

CODECACHE = "torch._inductor.codecache"
COMPILER = "torch._inductor.compile_fx"
COMMON_LAYERS = (
    "activation",
    "batchnorm",
    "container",
    "conv",
    "dropout",
    "linear",
    "normalization",
    "pooling",
)
VECTOR_KERNEL = """#include <torch/csrc/inductor/cpp_prefix.h>
extern "C" void kernel(float* out) { at::vec::Vectorized<float>(0).store(out); }
"""


def toolchain_folder() -> Path:
    """Specific to the torch build, CPU, compiler and environment."""
    return Path(os.environ["REPROMATRIX_TOOLCHAIN"])


def remembered(key: str, compute: Callable[[], Any], valid: Callable[[object], bool] = bool) -> Any:
    """Only successes are kept, so a probe that a kill or a full disk spoiled cannot lower the ISA
    for good.
    """
    path = toolchain_folder() / hashlib.sha256(key.encode()).hexdigest()[:24]
    with locked(path.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError):
            if valid(value := json.loads(path.read_text())):
                return value
        if valid(value := compute()):
            path.write_text(json.dumps(value))
        return value


def isa_module() -> Any:
    newer = "torch._inductor.cpu_vec_isa"
    return importlib.import_module(newer if optional(newer, "VecISA") else CODECACHE)


def remember_isa_probes() -> None:
    isa = getattr(isa_module(), "VecISA", None)
    if isa is None:
        return
    name = "check_build" if hasattr(isa, "check_build") else "__bool__"
    probe = getattr(isa, name)

    def check(self: Any, *code: str) -> bool:
        def twice() -> object:  # Torch takes a probe that was killed for an ISA that is missing.
            return probe(self, *code) or probe(self, *code)

        works = bool(remembered(f"{self}{self.build_arch_flags()}{code}", twice))
        (toolchain_folder() / ISA_PROBE_MARKS[not works]).touch()
        return works

    setattr(isa, name, check)


def probe_only_the_widest_isa() -> None:
    """torch tries out every vector ISA, seconds each, and then takes the first that works unless
    told otherwise.
    """
    module = isa_module()
    every: Any = getattr(module, "valid_vec_isa_list", None)
    if not hasattr(every, "__wrapped__") or not hasattr(module, "supported_vec_isa_list"):
        return

    @functools.cache
    def widest() -> list[object]:
        supported = module.supported_vec_isa_list
        try:
            for isa in supported:
                module.supported_vec_isa_list = [isa]
                if valid := list(every.__wrapped__()):
                    return valid
            return []
        finally:
            module.supported_vec_isa_list = supported

    def needed() -> Any:
        chosen = torch._inductor.config.cpp.simdlen is not None or os.environ.get(
            "ATEN_CPU_CAPABILITY"
        )
        return every() if chosen else widest()

    needed.cache_clear = every.cache_clear
    module.valid_vec_isa_list = needed


@functools.cache
def remember_precompiled_header() -> None:
    """torch finds its header again by preprocessing and hashing it."""
    codecache: Any = importlib.import_module(CODECACHE)
    precompile = getattr(codecache, "_precompile_header", None)
    if precompile is None:
        return

    def header(name: str, command: str, **options: object) -> object:
        def build() -> Any:
            return precompile(name, command, **options)

        return remembered(name + command, build, lambda path: Path(f"{path}.gch").exists())

    header.cache_clear = getattr(precompile, "cache_clear", lambda: None)
    codecache._precompile_header = header


def remember_source_hash() -> None:
    """For its cache keys, torch reads and hashes all of its Python sources."""
    torch_key = optional(CODECACHE, "torch_key")
    if hasattr(torch_key, "set"):
        key = bytes.fromhex(remembered("torch_key", lambda: torch_key().hex()))
        # It refuses if it has just worked the key out.
        with contextlib.suppress(AssertionError, RuntimeError):
            torch_key.set(key)


def skip_triton_hash() -> None:
    """Cache keys also hash all of Triton.

    Without a GPU they take the value that they have in CPU builds.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        for module in (CODECACHE, "torch._inductor.runtime.triton_compat"):
            if optional(module, "triton_key"):
                vars(importlib.import_module(module))["triton_key"] = lambda: None


def skip_guard_timing() -> None:
    """After each compile, dynamo flushes the CPU's caches to time its guards.

    The figure is only logged.
    """
    if optional("torch._dynamo.guards", "profile_guard_manager"):
        vars(importlib.import_module("torch._dynamo.guards"))["profile_guard_manager"] = (
            lambda *arguments: 0.0
        )


@functools.cache
def install() -> None:
    """Do once for each build what torch repeats in every process."""
    remember_isa_probes()
    probe_only_the_widest_isa()
    remember_precompiled_header()
    remember_source_hash()
    skip_triton_hash()
    skip_guard_timing()


def keep_graph_caches_in(folder: Path) -> None:
    """Give this process its own FX and AOTAutograd caches and AOTInductor builds, leaving compiled
    kernels shared.

    Those caches stay on, as users have them, but their keys miss things that change the answer
    (thread count, monkeypatches), so no cell may be served another's graph. Kernels are keyed by
    source. AOTInductor names its files after the graph alone, though they hold the weights, and
    rewrites them in place.
    """

    def place(name: str) -> str:
        # A script that moves torch's cache, as fresh_inductor_cache() does, counts on empty graph
        # caches.
        moved = hashlib.sha256(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "").encode()).hexdigest()[
            :8
        ]
        return str(folder / moved / name)

    for module, name in (
        ("torch._inductor.codecache", "FxGraphCache"),
        ("torch._functorch._aot_autograd.autograd_cache", "AOTAutogradCache"),
    ):
        cache = optional(module, name)
        if cache is not None and hasattr(cache, "_get_tmp_dir"):
            cache._get_tmp_dir = staticmethod(functools.partial(place, name))
    if split := optional(CODECACHE, "split_aot_inductor_output_path"):

        @functools.wraps(split)
        def build_path(path: str) -> tuple[str, str]:
            # A forked child's folder replaces its parent's.
            directory, name = inspect.unwrap(split)(path)
            return place(directory), name

        vars(importlib.import_module(CODECACHE))["split_aot_inductor_output_path"] = build_path


def report_generated_code(receive: Callable[[str], Callable[[], None] | None]) -> None:
    """Pass on the source of each module that inductor generates from now on, before it runs.

    If `receive` returns a function, that is called whenever the module is about to run.
    """
    lowering = importlib.import_module("torch._inductor.graph").GraphLowering
    original = lowering.compile_to_module

    def compile_to_module(self: object, *args: object, **kwargs: object) -> object:
        module = original(self, *args, **kwargs)
        with contextlib.suppress(OSError, TypeError, AttributeError):
            if announce := receive(Path(module.__file__).read_text(encoding="utf-8")):
                call = module.call

                def announced(*inputs: object) -> object:
                    announce()
                    return call(*inputs)

                module.call = announced
        return module

    lowering.compile_to_module = compile_to_module


def load_ahead() -> None:
    """What many compiles load on first use: a part of sympy, and dynamo's index of each layer's
    source file.
    """
    optional("sympy.physics.units", "Quantity")
    lookup = optional("torch._dynamo.funcname_cache", "get_funcname")
    for name in COMMON_LAYERS if lookup else ():
        lookup(importlib.import_module(f"torch.nn.modules.{name}").__file__, 1)


def lacks_precompiled_header() -> bool:
    uses_one = optional(CODECACHE, "_precompile_header") and has_config("cpp.vec_isa_ok")
    return bool(uses_one) and not any(toolchain_folder().glob("*/precompiled_headers/*.gch"))


def precompile_header_unprobed() -> None:
    """Precompiles the header for the ISA that the probe will almost surely choose.

    Leaves this process unfit for anything else.
    """
    importlib.import_module("torch._inductor.config").cpp.vec_isa_ok = True
    # That option leaves out extensions such as VNNI.
    isa_module().VecISA.check_build = lambda self, code: True
    remember_precompiled_header()
    optional(CODECACHE, "CppPythonBindingsCodeCache").load_pybinding_async(
        ["float*"], VECTOR_KERNEL
    )
