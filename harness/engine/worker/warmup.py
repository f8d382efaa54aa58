"""What the parent does once, so that no cell has to."""

from __future__ import annotations

import gc
import os
import tempfile
import traceback
from pathlib import Path

import torch

from ...core import devices
from .. import torch_private
from ..bundles.candidates import torch_compile
from ..torch_private import shortcuts
from . import cell

__all__ = ["cell", "torch_compile", "warm_up"]


def sample(image: torch.Tensor, kernel: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Touches enough of inductor to load its lazy imports and pattern tables,
    in a single kernel.
    """
    return (torch.conv2d(image, kernel).flatten(1) @ weight).abs().sum(1)


def compile_sample(interprets: bool) -> None:
    with tempfile.TemporaryDirectory(dir=os.getcwd()) as folder, torch.no_grad():
        shortcuts.keep_graph_caches_in(Path(folder))
        try:
            if interprets:
                torch_private.interpret_triton()
            torch.compile(sample)(
                torch.ones(2, 1, 8, 8), torch.ones(1, 1, 1, 1), torch.ones(64, 32)
            )
        except Exception:
            traceback.print_exc()  # Each cell meets the same trouble, and reports it.


def build_header_ahead() -> int | None:
    """Fork a process that precompiles the header while this one probes the ISA and loads the
    pattern tables.

    The two take about equally long. A wrong guess builds a header under another key, which nobody
    uses.
    """
    if not shortcuts.lacks_precompiled_header():
        return None
    pid = os.fork()
    if pid == 0:
        try:
            shortcuts.precompile_header_unprobed()
        finally:
            os._exit(0)
    return pid


def warm_up(compile_once: bool) -> None:
    # A parent that has used several threads, or run a backward pass, hangs or breaks its children.
    torch.set_num_threads(1)
    interprets = devices.INTERPRETS in os.environ
    helper = build_header_ahead() if compile_once and not interprets else None
    torch_private.import_compiler()
    gc.freeze()
    if compile_once:  # Otherwise torch stays as it was installed, and each child chooses.
        shortcuts.install()
        shortcuts.load_ahead()
        compile_sample(interprets)
        torch.compiler.reset()
    if helper:
        os.waitpid(helper, 0)
