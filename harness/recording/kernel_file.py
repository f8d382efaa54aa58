"""Turning a file in KernelBench's form into a bundle."""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from ..core.evidence import Limitation, Stage
from ..core.failures import Refusal, describe_error
from ..core.flags import DECLARED, SOLUTION
from ..core.jobs import ImportKernel
from ..core.protocol import Context
from ..core.python_names import PythonNames
from ..core.words import exception
from ..subjects import without_gpu
from ..subjects.codec import Encoder
from ..subjects.device import seed_everything
from ..torch_private.kernels import standing_in
from .kernel_sizes import KernelSource, scaled_down
from .reads import ReadLog

BUILD = """

def build():
    import torch

    arguments = get_init_inputs()
    torch.manual_seed(0)
    return Model(*arguments)
"""
BUILD_BOTH = """

def build():
    import torch

    global CANDIDATE
    arguments = get_init_inputs()
    torch.manual_seed(0)  # The two get equal weights from equal seeds.
    CANDIDATE = ModelNew(*arguments)
    torch.manual_seed(0)
    return Model(*arguments)
"""


def import_of_solution(text: str) -> str:
    names = ["ModelNew", *([DECLARED] if PythonNames(text).defines(DECLARED) else [])]
    return f"\nfrom {SOLUTION} import {', '.join(names)}\n"


def limitation_of(sizes: dict[int, int]) -> Limitation:
    changes = ", ".join(f"{old:,} to {new:,}" for old, new in sizes.items())
    return Limitation("size", f"Its shapes are too large to judge here, so these sizes were scaled down: {changes}.")


def inputs_of(source: KernelSource, sizes: dict[int, int]) -> object:
    try:
        with standing_in():  # The file may ask Triton's driver where to make its inputs.
            namespace = source.execute(sizes, "cpu")
            seed_everything(0, "cpu")
            return namespace["get_inputs"]()
    except ModuleNotFoundError as error:
        raise Refusal(f"it imports {error.name}, which is not installed. Name its package with --with") from error
    except Exception as error:
        raise Refusal(f"get_inputs() fails with {exception(describe_error(error))}") from error


def import_kernel(job: ImportKernel, context: Context) -> list[Limitation]:
    context.enter(Stage.LOAD)
    sys.path.insert(0, str(Path(job.path).parent))
    sys.dont_write_bytecode = True
    reads = ReadLog(context)
    reads.start()
    reads.follow_torch(torch)
    without_gpu.host_kernels(is_interpreted=False)
    source = KernelSource(job.text, job.path)
    sizes = scaled_down(source, job.most_elements, job.target_elements)
    inputs = inputs_of(source, sizes)
    if not isinstance(inputs, (list, tuple)):
        raise Refusal(f"get_inputs() must return a list of arguments, and returns a {type(inputs).__name__}")
    torch.save(tuple(Encoder(lambda value: None)(list(inputs))), context.path("input.pt"))
    build = BUILD_BOTH if PythonNames(job.text).defines("ModelNew") else BUILD
    if job.solution is not None:
        build = import_of_solution(job.solution) + BUILD_BOTH
    context.path("model.py").write_text(f"{source.with_sizes(sizes).rstrip()}\n{build}", encoding="utf-8")
    return [limitation_of(sizes)] if sizes else []
