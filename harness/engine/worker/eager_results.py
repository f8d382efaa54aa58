"""Handing eager's results from one release to another, which compares them with its own."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...core.evidence import Evidence, Stage
from ...core.jobs import EAGER_RESULTS, CompareEagerResults, ProgramSpec, SaveEagerResults
from ...core.protocol import Context
from ..bundles.bundle_case import BundleCase
from ..bundles.program import Program
from ..comparison import Request, examine
from ..live_calls.live_call import KnownResults
from ..recording.stripped import strings_of_calls
from ..sides import device
from ..sides.settings import apply_shared


def run_in_eager(program: ProgramSpec, context: Context) -> BundleCase:
    device.prepare(program.device)
    apply_shared(program.settings)
    case = BundleCase(Program(program), strings_of_calls)
    case.load()
    context.enter(Stage.EAGER)
    case.run_twice()
    return case


def save_eager_results(job: SaveEagerResults, context: Context) -> None:
    torch.save(run_in_eager(job.program, context).first, context.path(EAGER_RESULTS))


def compare_eager_results(job: CompareEagerResults, context: Context) -> Evidence:
    case = run_in_eager(job.program, context)
    other = torch.load(job.path, weights_only=False)
    # Releases have other modes to begin with.
    seen = replace(other, modes=case.first.modes)
    evidence = examine(case, KnownResults(seen), Request(enter=context.enter))
    context.enter(Stage.DONE)
    return evidence
