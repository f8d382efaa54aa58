"""What an exported script looks at, and the bound that it holds it to.

Both come from the evidence.
"""

import ast
from dataclasses import dataclass, replace
from typing import Literal

from ...core import syntax
from ...core.evidence import Bounds, Differences, Mismatch, Output
from ..errors import NoAnswer
from ..results.record import Record

STATISTICS = {
    "rms": "(actual.double() - reference).square().nanmean().sqrt()",
    "scale": (
        "(((actual.double() - reference) * reference).nansum() / reference.square().nansum()).abs()"
    ),
    "offset": "(actual.double() - reference).nanmean().abs()",
    "spread": "(actual.double().std() - reference.std()).abs()",
}
DEFAULT_ATOL = 1e-5  # Of torch.testing.assert_close,
DEFAULT_ATOL_IN_FLOAT64 = 1e-7  # which is stricter here.
# Rounding on other random inputs is taken to stay within this many times the measured bound.
ROOM_FOR_OTHER_INPUTS = 4


@dataclass(frozen=True)
class Check:
    # "accepted": eager raises and compiled does not. "equal" compares Python values, and "close"
    # numbers.
    kind: Literal["exception", "death", "accepted", "equal", "close", "aggregate"]
    calls: int | None = None  # How many calls it takes. None: all.
    observed: str = "out"  # An expression over out, args, kwargs, model and the program's globals.
    exception: str = ""
    bound: float | None = None  # None: the default tolerances of assert_close.
    index: str = ""
    equal_nan: bool = False
    statistic: str = ""
    needs_float64: bool = False
    may_be_absent: bool = False
    # The expression that reads the global mode which the call leaves changed.
    mode: str | None = None
    # Whether a correct compiler would pass with other random inputs too.
    suits_other_inputs: bool = True

    @property
    def compares(self) -> bool:
        return self.kind in ("equal", "close", "aggregate")


def rounded_up(bound: float) -> float:
    return float(f"{bound * 1.06:.2g}")


def choose_check(record: Record) -> Check:
    if failure := record.evidence.failure:
        return Check("exception", exception=failure.type)
    if record.evidence.death:
        return Check("death", exception=record.failure_key.kind)
    # Maintainers do not accept a comparison of indices, so any other result goes first.
    fault = min(record.evidence.faults, key=lambda output: output.is_index)
    if fault.mismatch is None:
        return check_of_values(fault)
    if check := check_of_mismatch(fault, fault.mismatch):
        return check
    if fault.kind == "mode":
        raise NoAnswer(f"only torch's internals show {fault.path}")
    raise NoAnswer("the fault shows only over many random draws")


def is_literal(text: str) -> bool:
    try:
        ast.literal_eval(syntax.parse_expression(text))
    except (ValueError, SyntaxError):
        return False
    return True


def check_of_mismatch(fault: Output, mismatch: Mismatch) -> Check | None:
    path = fault.path
    equal = Check("equal", fault.call + 1, path)
    if mismatch.other:
        addresses = (f"{tensor}.untyped_storage().data_ptr()" for tensor in (path, mismatch.other))
        return replace(equal, observed=" == ".join(addresses))
    if mismatch.kind == "mode" and path.startswith("torch."):
        return replace(equal, observed="mode", mode=path)
    are_literals = is_literal(mismatch.eager) and is_literal(mismatch.compiled)
    return {
        "exception": replace(equal, kind="accepted", observed="out", exception=mismatch.eager),
        "shape": replace(equal, observed=f"{path}.shape"),
        "dtype": replace(equal, observed=f"{path}.dtype"),
        "traits": replace(equal, observed=f"({path}.device, {path}.layout, {path}.requires_grad)"),
        "value": replace(equal, may_be_absent=not are_literals),
    }.get(mismatch.kind)


def check_of_values(fault: Output) -> Check:
    bounds = fault.bounds
    differences = fault.differences
    assert bounds and differences
    observed = f"{fault.path}.float()" if "float8" in fault.type else fault.path
    check = Check(
        "close",
        fault.call + 1,
        observed,
        equal_nan=differences.nan[0] > 0,
        suits_other_inputs=False,
    )
    if bounds.aggregate and not bounds.unexplained:
        return replace(
            check,
            kind="aggregate",
            bound=rounded_up(bounds.aggregate.bound),
            statistic=STATISTICS[bounds.aggregate.test],
            needs_float64=differences.eager_error is not None,
        )
    if bounds.bound is not None and stands_out(bounds, differences):
        return with_tolerance(check, fault, bounds.bound)
    # The largest bound would cover the fault, so the script looks at one element.
    assert bounds.worst
    return replace(
        check, bound=rounded_up(bounds.worst.bound or 0.0), index=str(bounds.worst.index or "")
    )


def stands_out(bounds: Bounds, differences: Differences) -> bool:
    """Whether one tolerance for all elements can tell the fault from rounding."""
    is_beyond_bound = (differences.max_abs or 0) > 1.2 * (bounds.bound or 0)
    is_large = not differences.alike_finite or is_beyond_bound
    return is_large and not bounds.open


def with_tolerance(check: Check, fault: Output, bound: float) -> Check:
    """The default tolerances, which maintainers ask for, wherever the fault fails them and rounding
    cannot.
    """
    is_floating = "float" in fault.type or "complex" in fault.type
    is_wide = "float64" in fault.type or "complex128" in fault.type
    default = (DEFAULT_ATOL_IN_FLOAT64 if is_wide else DEFAULT_ATOL) if is_floating else 0
    fails_default = fault.checks is not None and fault.checks.assert_close is False
    if fails_default and bound <= default:
        return replace(check, suits_other_inputs=bound * ROOM_FOR_OTHER_INPUTS <= default)
    return replace(
        check, bound=rounded_up(bound) if is_floating else bound, suits_other_inputs=bound == 0
    )
