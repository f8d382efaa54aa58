"""Deciding module by module what rounding hides in a deep 16-bit program as a whole.

Float64 has shown by then that the whole program's logic is right. Each kind of module is compiled
by itself and judged on the inputs that it had in eager, which shows the same of the 16-bit kernels.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch

from ...core import flags, policy
from ...core.call import Args, Kwargs
from ...core.evidence import Compared, Evidence, ModulesApart
from ...core.failures import in_words
from ...core.judge import judge
from ...core.judge.doubt import Doubt, doubt
from ...core.verdict import CLEAN
from .. import torch_private
from ..comparison import Request, examine
from ..numerics.observe import kind_of_call
from ..sides.case import Case
from ..sides.modes import GRAD, Modes, read_modes
from .call_case import case_of_call
from .compiling import CompileAfresh, CompileArguments


@dataclass
class ModuleCall:
    module: torch.nn.Module
    args: Args
    kwargs: Kwargs
    modes: Modes
    within: list[ModuleCall] = field(default_factory=list)

    @property
    def size(self) -> int:
        return 1 + sum(call.size for call in self.within)

    @property
    def kind(self) -> object:
        """Calls of one kind get the same kernels."""
        return repr(self.module), self.module.training, kind_of_call(self.args, self.kwargs)


def as_leaf(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def module_calls(case: Case) -> list[ModuleCall]:
    """Runs the case in eager, and returns its outermost calls of modules."""
    outermost: list[ModuleCall] = []
    open_lists = [outermost]
    thread = threading.get_ident()
    real = torch.nn.Module.__call__

    def noted(module: torch.nn.Module, *args: Any, **kwargs: Any) -> object:
        if threading.get_ident() != thread or torch_private.backward_pass() is not None:
            return real(module, *args, **kwargs)
        own_args, own_kwargs = torch_private.tree_map(as_leaf, (args, kwargs))
        call = ModuleCall(module, own_args, own_kwargs, read_modes())
        open_lists[-1].append(call)
        open_lists.append(call.within)
        try:
            return real(module, *args, **kwargs)
        finally:
            open_lists.pop()

    with mock.patch.object(torch.nn.Module, "__call__", noted):
        case.plain(())
    return outermost


def parts_among(calls: list[ModuleCall], largest: float) -> Iterator[ModuleCall]:
    for call in calls:
        if call.size <= largest:
            yield call
        else:
            yield from parts_among(call.within, largest)


def kinds_of_parts(case: Case) -> list[ModuleCall]:
    calls = module_calls(case)
    # A case of several calls repeats its model, which is no part of itself.
    total = sum(call.size for call in calls) / case.calls
    parts = parts_among(calls, policy.LARGEST_PART * total)
    return list({part.kind: part for part in parts}.values())


def examine_part(part: ModuleCall, arguments: CompileArguments) -> Evidence:
    case = case_of_call(part.module, part.args, part.kwargs, part.modes, bool(part.modes[GRAD]))
    candidate = CompileAfresh(arguments, flags.uses_inductor(arguments), has_own_generator=False)
    return examine(case, candidate, Request(for_report=True))


def is_too_deep(compared: Compared) -> bool:
    is_narrow = any("float16" in dtype for dtype in compared.eager.dtypes)
    logic_is_right = compared.wide is not None and compared.wide.outcome == "agrees"
    is_hidden = any(doubt(output) is Doubt.BEYOND_HELP for output in compared.comparison.outputs)
    return is_narrow and logic_is_right and is_hidden and not compared.faults


def judge_parts(
    compared: Compared, parts: list[ModuleCall], arguments: CompileArguments
) -> Compared:
    """A module that computes nothing, such as a view, has nothing to compile."""
    resolutions = []
    for part in parts:
        found = examine_part(part, arguments)
        judgement = judge(found)
        name = type(part.module).__name__
        if judgement.verdict == "diverges" and found.compared:
            return replace(found.compared, modules=ModulesApart(len(parts), failing=name))
        if judgement.verdict in CLEAN:
            resolutions.append(judgement.resolution or 0.0)
        elif judgement.verdict != "uncompiled":
            problem = f"the verdict on `{name}` by itself is {judgement.verdict}"
            return replace(compared, modules=ModulesApart(len(parts), problem=problem))
    if not resolutions:
        return compared
    return replace(compared, modules=ModulesApart(len(resolutions), resolution=max(resolutions)))


def with_modules_apart(evidence: Evidence, case: Case, arguments: CompileArguments) -> Evidence:
    """Where a module diverges, its comparison takes the place of the whole's."""
    compared = evidence.compared
    if compared is None or not is_too_deep(compared):
        return evidence
    try:
        parts = kinds_of_parts(case)
        if len(parts) > policy.MOST_PARTS:
            problem = f"it has more than {policy.MOST_PARTS} kinds of them"
            compared = replace(compared, modules=ModulesApart(len(parts), problem=problem))
        else:
            compared = judge_parts(compared, parts, arguments)
    except Exception as error:
        compared = replace(compared, modules=ModulesApart(0, problem=in_words(error)))
    return replace(evidence, result=compared)
