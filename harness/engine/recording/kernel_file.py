"""Turning a file in KernelBench's form into a bundle."""

from __future__ import annotations

import contextlib
import importlib.util
import pkgutil
import sys
from pathlib import Path

import torch

from ...core.evidence import Limitation, Stage
from ...core.failures import Refusal, describe_error
from ...core.files import is_installed
from ...core.flags import DECLARED, SOLUTION
from ...core.jobs import ImportKernel
from ...core.protocol import Context
from ...core.python_names import PythonNames
from ...core.words import exception
from .. import torch_private
from ..bundles.codec import Encoder
from ..sides.generators import seed_everything
from ..sides.kernel_host import host_kernels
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


OF_LIBRARY = "\n\nimport triton.runtime.jit  # The candidate has Triton kernels from a library.\n"


def import_of_solution(text: str) -> str:
    names = ["ModelNew", *([DECLARED] if PythonNames(text).defines(DECLARED) else [])]
    return f"\nfrom {SOLUTION} import {', '.join(names)}\n"


def import_if_installed(name: str) -> None:
    """The name may be that of a function, whose module is then imported on the way."""
    with contextlib.suppress(Exception):  # The cell will say what is wrong with it.
        package = importlib.util.find_spec(name.partition(".")[0])
        if package and package.origin and is_installed(package.origin):
            pkgutil.resolve_name(name)


def has_library_with_kernels(text: str) -> bool:
    """Whether a package that it imports defines Triton kernels, which the CPU can run only in the
    interpreter.
    """
    with standing_in():
        for name in sorted(PythonNames(text).imported):
            import_if_installed(name)
    others = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in ("torch", "triton")
    ]
    values = (
        value for module in others for value in list(getattr(module, "__dict__", {}).values())
    )
    return any(map(torch_private.is_triton_kernel, values))


def limitation_of(sizes: dict[int, int]) -> Limitation:
    changes = ", ".join(f"{old:,} to {new:,}" for old, new in sizes.items())
    return Limitation(
        "size",
        f"Its shapes are too large to judge here, so these sizes were scaled down: {changes}.",
    )


def inputs_of(source: KernelSource, sizes: dict[int, int]) -> object:
    try:
        with standing_in():  # The file may ask Triton's driver where to make its inputs.
            namespace = source.execute(sizes, "cpu")
            seed_everything(0, "cpu")
            return namespace["get_inputs"]()
    except ModuleNotFoundError as error:
        raise Refusal(
            f"it imports {error.name}, which is not installed. Name its package with --with"
        ) from error
    except Exception as error:
        raise Refusal(f"get_inputs() fails with {exception(describe_error(error))}") from error


def import_kernel(job: ImportKernel, context: Context) -> list[Limitation]:
    context.enter(Stage.LOAD)
    sys.path.insert(0, str(Path(job.path).parent))
    sys.dont_write_bytecode = True
    reads = ReadLog(context)
    reads.start()
    reads.follow_torch(torch)
    host_kernels(is_interpreted=False)
    source = KernelSource(job.text, job.path)
    sizes = scaled_down(source, job.most_elements, job.target_elements)
    inputs = inputs_of(source, sizes)
    if not isinstance(inputs, (list, tuple)):
        raise Refusal(
            f"get_inputs() must return a list of arguments, and returns a {type(inputs).__name__}"
        )
    torch.save(tuple(Encoder(lambda value: None)(list(inputs))), context.path("input.pt"))
    build = BUILD_BOTH if PythonNames(job.text).defines("ModelNew") else BUILD
    if job.solution is not None:
        build = import_of_solution(job.solution) + BUILD_BOTH
    if build != BUILD and has_library_with_kernels(job.solution or job.text):
        build += OF_LIBRARY
    context.path("model.py").write_text(
        f"{source.with_sizes(sizes).rstrip()}\n{build}", encoding="utf-8"
    )
    return [limitation_of(sizes)] if sizes else []
