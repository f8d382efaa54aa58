"""Letting kernels that were written for a GPU be imported and launched where there is none."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from ...core.files import is_installed
from ..torch_private.kernels import standing_in
from .without_gpu import compile_kernel_file, rewrite_imports

FOR_THE_PROCESS = contextlib.ExitStack()


def may_have_kernels(path: str, text: Callable[[], str]) -> bool:
    """A library's kernels are written for a GPU just as the user's are."""
    is_of_compilers = not {"torch", "triton"}.isdisjoint(
        path.rpartition("-packages/")[2].split("/")[:1]
    )
    return not is_installed(path) or (not is_of_compilers and "@triton.jit" in text())


@functools.cache
def host_kernels(is_interpreted: bool) -> None:
    """It holds for the rest of this process."""
    if is_interpreted:
        FOR_THE_PROCESS.enter_context(standing_in())
    rewrite_imports(compile_kernel_file, may_have_kernels)
