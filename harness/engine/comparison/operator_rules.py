"""Whether a custom operator breaks a rule on which compiling relies.

Its failure is then the program's own.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ...core import words
from ...core.call import Args, Kwargs
from ...core.evidence import Evidence
from ...core.failures import describe_error, trouble
from .. import torch_private
from ..numerics.tensors import Converter
from ..sides.case import Case

TORCHS_NAMESPACES = {
    "aten",
    "prim",
    "prims",
    "profiler",
    "c10d",
    "_c10d_functional",
    "quantized",
    "mkldnn",
    "onednn",
}
MOST_CALLS = 4  # Of one operator, that are checked.
# By the test of torch.library.opcheck that shows it.
RULES = {
    "test_schema": "writes to an argument, or returns one, without declaring that in its schema",
    "test_faketensor": (
        "has a fake kernel that gives other shapes, strides or dtypes than its real one"
    ),
}
LACKS_FAKE_KERNEL = (
    "no fake impl",
    "UnsupportedOperatorException",
    "no abstract impl",
    "Meta tensors",
)

KeptOperatorCall = tuple[Any, Args, Kwargs]


class CustomCalls(torch_private.DispatchMode):
    """Keeps a copy of the arguments of each operator that is not torch's own."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[KeptOperatorCall] = []

    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        if (
            func.namespace not in TORCHS_NAMESPACES
            and sum(call[0] is func for call in self.calls) < MOST_CALLS
        ):
            self.calls.append((func, *torch_private.tree_map(copy_of, (args, kwargs))))
        return func(*args, **kwargs)


def copy_of(value: object) -> object:
    return (
        Converter(str(value.device), copy=True)(value) if isinstance(value, torch.Tensor) else value
    )


def rule_broken_by(operator: Any, args: Args, kwargs: Kwargs) -> str | None:
    for test, rule in RULES.items():
        outcome = torch.library.opcheck(
            operator, tuple(args), kwargs, test_utils=test, raise_exception=False
        )[test]
        if not isinstance(outcome, Exception):
            continue
        # Without a fake kernel, the operator only runs in eager.
        if any(sign in f"{type(outcome).__name__} {outcome}" for sign in LACKS_FAKE_KERNEL):
            return None
        found = words.exception(describe_error(outcome))
        return (
            f"The custom operator {operator.name()} {rule}. torch.library.opcheck reports {found}"
        )
    return None


def with_broken_rule(evidence: Evidence, case: Case) -> Evidence:
    """It is meant for evidence of a failure."""
    custom = CustomCalls()
    try:
        case.observe((), custom)
        rule = next(filter(None, (rule_broken_by(*call) for call in custom.calls)), None)
    except Exception as error:  # Not every program runs under a mode.
        trouble(error)
        case.release()
        return evidence
    return replace(evidence, broken_rule=rule)
