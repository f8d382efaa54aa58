"""Compiling many programs as one, and picking out those whose results are not plainly eager's.

It gives no verdict. Whatever it picks out is examined alone, as a bundle.
"""

from __future__ import annotations

import gc
import json
import os
import re
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...core import devices, flags
from ...core.jobs import Screened, ScreenPrograms
from ...core.programs import GeneratedProgram, StatementTemplate
from ...core.protocol import Context
from ...core.serial import from_json, to_json
from .. import torch_private
from ..bundles.candidates.torch_compile import YOUNG_OBJECTS_WHILE_COMPILING
from ..numerics.tensors import tensors_in
from ..sides import device
from ..sides.settings import apply_shared, execute
from ..torch_private import shortcuts
from ..torch_private.joint_build import build_kernels_jointly
from .defined import gradients, load
from .grow import Style, Vocabulary, grow
from .tensors import make_calls

BATCH_SIZE = 8
GRAPH_CACHES = ("fx_graph_cache", "functorch.enable_autograd_cache")
# By the batch's number.
STYLES = (*[Style()] * 3, Style(backward=True), *[Style()] * 3, Style(second_call=True))
MOST_SUSPECTS = 3  # Then the job ends, so that the next can avoid their causes.
Seen = list[torch.Tensor]  # A call's results, its arguments afterwards, and their gradients.


def batch_of(job: ScreenPrograms, number: int, vocabulary: Vocabulary) -> list[GeneratedProgram]:
    style = STYLES[number % len(STYLES)]
    grown = (grow(f"{job.seed}/{number}/{place}", style, vocabulary) for place in range(BATCH_SIZE))
    return [one for one in grown if one and not one.has_any_cause(job.avoided)]


def sharing(tensors: Seen) -> list[int]:
    storages = list(map(torch_private.storage_id, tensors))
    return list(map(storages.index, storages))


def is_close(eager: torch.Tensor, compiled: torch.Tensor) -> bool:
    if (eager.shape, eager.dtype) != (compiled.shape, compiled.dtype):
        return False
    is_equal = bool(torch.equal(eager, compiled))
    if is_equal or not eager.is_floating_point():
        return is_equal
    tolerance = 0.03 if eager.element_size() == 2 else 1e-3
    return bool((eager - compiled).abs().max() <= tolerance * (eager.abs().max() + 0.01))


def looks_alike(eager: Seen, compiled: Seen) -> bool:
    return (
        len(eager) == len(compiled)
        and all(map(is_close, eager, compiled))
        and sharing(eager) == sharing(compiled)
    )


def as_one(programs: Sequence[GeneratedProgram]) -> Callable[..., Any]:
    functions = [load(program, f"program{number}.py") for number, program in enumerate(programs)]

    def batch(arguments: list[list[torch.Tensor]]) -> list[object]:
        return [function(*own) for function, own in zip(functions, arguments)]

    return batch


def observe(
    function: Callable[..., Any], programs: Sequence[GeneratedProgram], on: str
) -> list[Seen]:
    """Returns the results for each program, over all calls."""
    calls = [make_calls(program, on) for program in programs]
    seen: list[Seen] = [[] for _ in programs]
    for number in range(max(map(len, calls))):
        arguments = [
            own[number] if number < len(own) else make_calls(one, on)[0]
            for own, one in zip(calls, programs)
        ]
        results = list(map(tensors_in, function(arguments)))
        found = iter(
            gradients(tensors_in(results), tensors_in(arguments)) if programs[0].backward else ()
        )
        for own, returned, given in zip(seen, results, arguments):
            own += [*returned, *given, *(next(found).clone() for one in given if one.requires_grad)]
    return seen


def suspects_among(
    programs: Sequence[GeneratedProgram], job: ScreenPrograms
) -> list[GeneratedProgram]:
    if not programs:
        return []
    on = devices.torch_device(job.device)
    function = as_one(programs)
    # One graph break would have each program compiled by itself. It raises instead, and that
    # program is taken out.
    compile_call = flags.compile_call({**job.settings, "fullgraph": True}, "fn")
    torch.compiler.reset()
    try:
        compiled = observe(eval(compile_call, {"torch": torch, "fn": function}), programs, on)
        eager = observe(function, programs, on)
    except Exception as error:
        return suspects_after(error, programs, job)
    return [
        program for program, *sides in zip(programs, eager, compiled) if not looks_alike(*sides)
    ]


def suspects_after(
    error: Exception, programs: Sequence[GeneratedProgram], job: ScreenPrograms
) -> list[GeneratedProgram]:
    """Where the exception does not say whose it is, the batch is halved."""
    named = set(map(int, re.findall(r'File "program(\d+)\.py"', str(error))))
    if len(programs) == 1 or len(named) == 1:
        place = min(named, default=0)
        return [programs[place], *suspects_among([*programs[:place], *programs[place + 1 :]], job)]
    half = len(programs) // 2
    return suspects_among(programs[:half], job) + suspects_among(programs[half:], job)


def keep_kernels_in_job(context: Context) -> None:
    """No generated program comes twice, so its kernels would only fill the shared cache."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(context.path("kernels"))


def prepare_compiler(job: ScreenPrograms, context: Context) -> None:
    warnings.simplefilter("ignore")
    device.prepare(job.device)
    torch_private.import_compiler()
    shortcuts.install()
    keep_kernels_in_job(context)
    apply_shared(job.settings)
    execute(flags.compiler_statements(job.settings))
    build_kernels_jointly()
    execute(
        flags.compiler_statements(
            {key: False for key in GRAPH_CACHES if torch_private.has_config(key)}
        )
    )
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS_WHILE_COMPILING)


def screen_programs(job: ScreenPrograms, context: Context) -> None:
    deadline = time.monotonic() + job.seconds
    prepare_compiler(job, context)
    templates = from_json(list[StatementTemplate], json.loads(Path(job.templates).read_bytes()))
    vocabulary = Vocabulary(templates, job.operators)
    found = 0
    with context.path("screened").open("a", buffering=1) as log:
        for number in job.batches:
            programs = batch_of(job, number, vocabulary)
            sizes = len(programs), sum(len(program.statements) for program in programs)
            print(json.dumps(to_json(Screened(number, False, *sizes, programs))), file=log)
            suspects = suspects_among(programs, job)
            print(json.dumps(to_json(Screened(number, True, *sizes, suspects))), file=log)
            found += len(suspects)
            if found >= MOST_SUSPECTS or time.monotonic() > deadline:
                return
