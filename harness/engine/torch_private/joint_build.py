"""Building all C++ kernels of a graph in one run of the compiler, with torch's own command line.

A run costs half a second before it reads the first line of a kernel, which is several times what
most kernels add. Kernels built together cannot be shared through the cache, so this suits only
programs that never come twice.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

INCLUDE = re.compile(r"(?m)^#include .*\n")
INTEGERS = ("int64_t", "long")


def joined(kernels: Sequence[tuple[Sequence[str], str]]) -> str:
    """The entry point takes a kernel's number, and its pointers and sizes as an array."""
    includes = dict.fromkeys(line for _, source in kernels for line in INCLUDE.findall(source))
    parts = list(includes)
    calls = []
    for number, (types, source) in enumerate(kernels):
        body = INCLUDE.sub("", source).replace('extern "C"', "__attribute__((noinline)) static")
        parts.append(f"namespace part{number} {{\n{body}\n}}\n")
        arguments = ", ".join(f"({kind}) given[{place}]" for place, kind in enumerate(types))
        calls.append(f"    if (number == {number}) part{number}::kernel({arguments});\n")
    return "".join(
        [*parts, 'extern "C" void kernel(int64_t number, const int64_t* given) {\n', *calls, "}\n"]
    )


class JointBuild:
    """It gathers kernels until the first of them is called."""

    def __init__(self) -> None:
        self.kernels: list[tuple[Sequence[str], str]] = []
        self.entry: Callable[..., None] | None = None
        self.is_closed = False

    def call(self, number: int, *arguments: Any) -> None:
        if self.entry is None:
            self.is_closed = True
            cache = importlib.import_module("torch._inductor.codecache").CppPythonBindingsCodeCache
            self.entry = cache.load_pybinding(["int64_t", "const int64_t*"], joined(self.kernels))
        given = [one.data_ptr() if isinstance(one, torch.Tensor) else one for one in arguments]
        self.entry(number, torch.tensor(given, dtype=torch.int64))

    def add(self, types: Sequence[str], source: str) -> Callable[..., None]:
        number = len(self.kernels)
        self.kernels.append((types, source))
        return lambda *arguments: self.call(number, *arguments)


def build_kernels_jointly() -> None:
    """It holds for the rest of this process."""
    compiler = importlib.import_module("torch._inductor.async_compile").AsyncCompile
    build_alone = compiler.cpp_pybinding
    builds = [JointBuild()]

    def cpp_pybinding(self: object, types: Sequence[str], source: str) -> object:
        if not all(kind.endswith("*") or kind.removeprefix("const ") in INTEGERS for kind in types):
            return build_alone(self, types, source)
        if builds[0].is_closed:
            builds[0] = JointBuild()
        return builds[0].add(types, source)

    compiler.cpp_pybinding = cpp_pybinding
