"""What an exported script looks at, and the bound that it holds it to. Both come from the evidence."""

from dataclasses import dataclass
from typing import Literal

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
    kind: Literal["exception", "death", "form", "elements", "aggregate"]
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


def rounded_up(bound: float) -> float:
    return float(f"{bound * 1.06:.2g}")


def choose_check(record: Record) -> Check:
    if failure := record.evidence.failure:
        return Check("exception", exception=failure.type)
    if record.evidence.death:
        return Check("death", exception=record.signature or "")
    # Maintainers do not accept a comparison of indices, so any other result goes first.
    fault = min(record.evidence.faults, key=lambda output: output.is_index)
    calls, path, bounds, found = fault.call + 1, fault.path, fault.bounds, fault.differences
    if (mismatch := fault.mismatch) and mismatch.other:
        shares = f"result.untyped_storage().data_ptr() == {mismatch.other}.untyped_storage().data_ptr()"
        return Check("form", calls, path, f"{path} shares memory with {mismatch.other}", shares)
    if mismatch and mismatch.kind not in FORMS:
        raise NoAnswer(f"{record.id}: no script was written, since the fault shows only over many random draws.")
    if mismatch:
        label = f"{mismatch.kind} of {path}"
        return Check("form", calls, path, label, FORMS[mismatch.kind], may_be_absent=mismatch.kind == "value")
    assert bounds and found
    if (whole := bounds.aggregate) and not bounds.unexplained:
        centre, bound = "eager" if found.eager_error is None else "float64", rounded_up(whole.bound)
        return Check("aggregate", calls, path, path, bound=bound, statistic=STATISTICS[whole.test], centre=centre)
    assert bounds.worst
    plain = not found.alike_finite or (found.max_abs or 0) > 1.2 * (bounds.bound or 0)
    if bounds.bound is not None and not bounds.open and plain:
        bound, index = bounds.bound if "int" in fault.type else rounded_up(bounds.bound), ""
    else:  # The largest bound would cover the fault, so the script looks at the element where it is plainest.
        bound, index = bounds.worst.bound or 0.0, str(bounds.worst.index or "")
    return Check("elements", calls, path, path, bound=bound, index=index, exact=not bound and "int64" in fault.type)
