"""One generated program, written as a bundle and examined as any bundle is."""

from __future__ import annotations

import warnings
from dataclasses import replace

import torch

from ...core.evidence import Evidence, Stage
from ...core.failures import Refusal
from ...core.jobs import ExamineProgram, ProgramSpec, RunCell
from ...core.protocol import Context
from ..generating.defined import NotDefined, require_defined, require_differentiable
from ..generating.screen import keep_kernels_in_job
from ..generating.tensors import make_calls
from .cell import run_cell


def examine_program(job: ExamineProgram, context: Context) -> Evidence:
    program = job.program
    warnings.simplefilter("ignore")
    context.enter(Stage.EAGER)
    try:
        require_defined(program)
        if program.backward:
            require_differentiable(program)
    except NotDefined as reason:
        raise Refusal(str(reason)) from reason
    folder = context.path("bundle")
    folder.mkdir()
    (folder / "model.py").write_text(program.source)
    torch.save(
        {"__calls__": [{"args": arguments} for arguments in make_calls(program)]},
        folder / "input.pt",
    )
    keep_kernels_in_job(context)
    spec = ProgramSpec(
        str(folder),
        job.device,
        settings=job.settings,
        grad="backward" if program.backward else "none",
    )
    # No other job has its program.
    return run_cell(RunCell(spec, losses=False), replace(context, shared=None))
