"""The figures reported for one result."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .. import torch_private
from ..core.evidence import Bounds, Differences, Element, Mismatch, StockChecks, Tolerance
from .envelope import Assessment, Envelope, finite_gap, numbers, rms, unequal
from .resolution import fault_size, resolution, vanishes
from .tensors import dtype_name
from .walk import Label


def figure(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return value.text if isinstance(value, Label) else repr(value)[:200]


def mismatch_of(eager: Any, compiled: Any) -> Mismatch | None:
    """How two results differ in something other than their numbers."""
    if isinstance(eager, torch.Tensor) and isinstance(compiled, torch.Tensor):
        if eager.shape != compiled.shape:
            return Mismatch("shape", str(list(eager.shape)), str(list(compiled.shape)))
        if eager.dtype != compiled.dtype:
            return Mismatch("dtype", dtype_name(eager.dtype), dtype_name(compiled.dtype))
        return None
    if type(eager) is type(compiled) and numbers(eager) is not None and numbers(compiled) is not None:
        return None
    if type(eager) is type(compiled) and repr(eager) == repr(compiled):
        return None
    return Mismatch("value", describe(eager), describe(compiled))


def passes(check: Callable[[], object]) -> bool | None:
    try:
        return check() is not False
    except AssertionError:
        return False
    except Exception:
        return None


def stock_checks(eager: Any, compiled: Any, reference: Any) -> StockChecks | None:
    if not isinstance(eager, torch.Tensor) or not isinstance(compiled, torch.Tensor):
        return None
    usable = isinstance(reference, torch.Tensor) and reference.shape == eager.shape
    close = passes(lambda: torch.testing.assert_close(compiled, eager))
    return StockChecks(close, passes(lambda: torch_private.same(eager, compiled, reference if usable else None)))


def differences(
    eager: torch.Tensor, compiled: torch.Tensor, reference: torch.Tensor | None, tolerance: Tolerance | None
) -> Differences:
    """Takes flat tensors from `numbers`."""
    gap, finite = finite_gap(compiled, eager).abs(), eager.double().nan_to_num(0.0, 0.0, 0.0)
    close = torch.isclose(compiled.double(), eager.double(), equal_nan=True, **vars(tolerance)) if tolerance else None
    return Differences(
        elements=eager.numel(),
        differing=int(unequal(compiled, eager).sum()),
        max_abs=figure(gap.max()) if gap.numel() else 0.0,
        max_rel=figure((gap / eager.abs()).nan_to_num_(0.0, 0.0, 0.0).max()) if gap.numel() else 0.0,
        magnitude=figure(rms(finite)),
        spread=figure(finite.std()) if eager.numel() > 1 else None,
        rms_difference=figure(rms(gap)),
        nan=(int(eager.isnan().sum()), int(compiled.isnan().sum())),
        inf=(int(eager.isinf().sum()), int(compiled.isinf().sum())),
        eager_error=None if reference is None else figure(rms(finite_gap(eager, reference))),
        compiled_error=None if reference is None else figure(rms(finite_gap(compiled, reference))),
        outside_tolerance=None if close is None else int((~close).sum()),
    )


def shown(value: torch.Tensor) -> str:
    number = value.item()
    return str(number) if isinstance(number, int) or not math.isfinite(number) else repr(float(f"{number:.17g}"))


def worst_element(envelope: Envelope, assessment: Assessment, among: torch.Tensor, shape: list[int]) -> Element:
    # Among exact results, whose bound is 0, the largest difference is the worst.
    ratio = assessment.distance.nan_to_num(math.inf, math.inf) / assessment.bound.clamp(min=1e-30)
    flat = int(torch.where(among, ratio, -1.0).argmax())
    index, rest = [], flat // (envelope.eager.numel() // math.prod(shape))  # A complex element is two numbers.
    for size in reversed(shape):
        rest, position = divmod(rest, size)
        index.append(position)
    reference = None if envelope.reference is None else shown(envelope.reference[flat])
    sides = shown(envelope.eager[flat]), shown(envelope.compiled[flat])
    return Element(index[::-1], *sides, reference, figure(assessment.bound[flat]))


def bounds(envelope: Envelope, assessment: Assessment, original: Any, unit: float, scale: float) -> Bounds:
    unexplained, bound = assessment.unexplained, assessment.bound
    differs = unequal(envelope.compiled, envelope.eager)
    among = unexplained if bool(unexplained.any()) else differs & ~envelope.open
    sharpness, suspect = resolution(envelope, assessment, unit, scale)
    return Bounds(
        unexplained=int(unexplained.sum()),
        open=int((differs & envelope.open).sum()),
        bound=figure(bound.max()),
        typical_bound=figure(bound.median()),
        rms_bound=assessment.rms_bound and min(assessment.rms_bound, float(bound.max())),
        aggregate=assessment.aggregate,
        worst=worst_element(envelope, assessment, among, list(getattr(original, "shape", ()))) if among.any() else None,
        size=None if assessment.settled else fault_size(envelope, assessment),
        resolution=sharpness,
        suspect=suspect,
        vanishes=vanishes(envelope),
    )
