"""What an exported script looks at, and the bound that it holds it to. Both come from the evidence."""

from dataclasses import dataclass, replace
from typing import Literal

from ..core.evidence import Mismatch, Output
from ..errors import NoAnswer
from ..results.record import Record

FORMS = {
    "shape": "tuple(result.shape)",
    "dtype": "result.dtype",
    "traits": "(result.device, result.layout, result.requires_grad)",
    "value": "result if isinstance(result, (int, float, str, type(None))) else type(result).__name__",
}
STATISTICS = {
    "rms": "error.square().mean().sqrt()",
    "scale": "((error * reference).sum() / reference.square().sum()).abs()",
    "offset": "error.mean().abs()",
    "spread": "(compiled.double().std() - reference.std()).abs()",
}


@dataclass(frozen=True)
class Check:
    kind: Literal["exception", "death", "accepted", "form", "elements", "aggregate"]
    calls: int | None = None  # How many calls it takes. None: all.
    path: str = "out"
    label: str = "out"
    form: str = "result"
    bound: float = 0.0
    index: str = ""
    statistic: str = ""
    exception: str = ""
    centre: str = "eager"
    exact: bool = False  # 64-bit integers, which a comparison in float64 would round.
    may_be_absent: bool = False
    mode: str | None = None  # The expression that reads the global mode which the call leaves changed.


def rounded_up(bound: float) -> float:
    return float(f"{bound * 1.06:.2g}")


def choose_check(record: Record) -> Check:
    if failure := record.evidence.failure:
        return Check("exception", exception=failure.type)
    if record.evidence.death:
        return Check("death", exception=record.signature or "")
    # Maintainers do not accept a comparison of indices, so any other result goes first.
    fault = min(record.evidence.faults, key=lambda output: output.is_index)
    if fault.mismatch is None:
        return check_of_values(fault)
    if check := check_of_mismatch(fault, fault.mismatch):
        return check
    if fault.kind == "mode":
        raise NoAnswer(f"{record.id}: no script was written, since only torch's internals show {fault.path}.")
    raise NoAnswer(f"{record.id}: no script was written, since the fault shows only over many random draws.")


def check_of_mismatch(fault: Output, mismatch: Mismatch) -> Check | None:
    calls = fault.call + 1
    path = fault.path
    if mismatch.other:
        shares = f"result.untyped_storage().data_ptr() == {mismatch.other}.untyped_storage().data_ptr()"
        return Check("form", calls, path, f"{path} shares memory with {mismatch.other}", shares)
    if mismatch.kind == "exception":
        return Check("accepted", calls, exception=mismatch.eager)
    if mismatch.kind == "mode" and path.startswith("torch."):
        return Check("form", calls, "mode", f"afterwards, {path}", mode=path)
    if mismatch.kind in FORMS:
        label = f"{mismatch.kind} of {path}"
        return Check("form", calls, path, label, FORMS[mismatch.kind], may_be_absent=mismatch.kind == "value")
    return None


def check_of_values(fault: Output) -> Check:
    bounds = fault.bounds
    differences = fault.differences
    assert bounds and differences
    check = Check("elements", fault.call + 1, fault.path, fault.path)
    if bounds.aggregate and not bounds.unexplained:
        return replace(
            check,
            kind="aggregate",
            bound=rounded_up(bounds.aggregate.bound),
            statistic=STATISTICS[bounds.aggregate.test],
            centre="eager" if differences.eager_error is None else "float64",
        )
    assert bounds.worst
    is_plain = not differences.alike_finite or (differences.max_abs or 0) > 1.2 * (bounds.bound or 0)
    if bounds.bound is not None and not bounds.open and is_plain:
        check = replace(check, bound=bounds.bound if "int" in fault.type else rounded_up(bounds.bound))
    else:  # The largest bound would cover the fault, so the script looks at the element where it is plainest.
        check = replace(check, bound=bounds.worst.bound or 0.0, index=str(bounds.worst.index or ""))
    return replace(check, exact=not check.bound and "int64" in fault.type)
