"""The figures reported for one result."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, SupportsFloat

import torch

from ...core.evidence import Bounds, Differences, Element, Mismatch, StockChecks, Tolerance
from .. import torch_private
from .blocks import blocks
from .envelope import Assessment, Envelope, finite_gap, flat, pooled_rms, rms, unequal
from .resolution import fault_size, resolution, vanishes
from .tensors import dtype_name
from .walk import Label


def figure(value: SupportsFloat) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return value.text if isinstance(value, Label) else repr(value)[:200]


def mismatch_of(eager: object, compiled: object) -> Mismatch | None:
    """How two results differ in something other than their numbers."""
    if isinstance(eager, torch.Tensor) and isinstance(compiled, torch.Tensor):
        if eager.shape != compiled.shape:
            return Mismatch("shape", str(list(eager.shape)), str(list(compiled.shape)))
        if eager.dtype != compiled.dtype:
            return Mismatch("dtype", dtype_name(eager.dtype), dtype_name(compiled.dtype))
        return None
    if type(eager) is type(compiled) and flat(eager) is not None and flat(compiled) is not None:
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


def stock_checks(eager: object, compiled: object, reference: object) -> StockChecks | None:
    if not isinstance(eager, torch.Tensor) or not isinstance(compiled, torch.Tensor):
        return None
    if eager.dtype == compiled.dtype and passes(lambda: torch.equal(eager, compiled)):
        return StockChecks(assert_close=True, same=True)
    usable = isinstance(reference, torch.Tensor) and reference.shape == eager.shape
    pairs = blocks(compiled, eager) if eager.shape == compiled.shape else [(compiled, eager)]
    close = passes(lambda: [torch.testing.assert_close(*pair) for pair in pairs])
    return StockChecks(
        close, passes(lambda: torch_private.same(eager, compiled, reference if usable else None))
    )


def block_differences(
    eager: torch.Tensor,
    compiled: torch.Tensor,
    reference: torch.Tensor | None,
    tolerance: Tolerance | None,
) -> dict[str, float]:
    wide = torch.float64 if eager.is_floating_point() else torch.int64
    eager = eager.to(wide)
    compiled = compiled.to(wide)
    gap = (compiled - eager).double().abs_()
    finite = eager.double()
    found = collections.defaultdict[str, float](float)
    if math.isfinite(gap.sum()):
        found["differing"] = int(gap.count_nonzero())
    else:
        gap = gap.nan_to_num_(0.0, 0.0, 0.0)
        finite = finite.nan_to_num(0.0, 0.0, 0.0)
        found["differing"] = int(unequal(compiled, eager).sum())
        for name, side in (("eager", eager), ("compiled", compiled)):
            found[f"{name}_nan"] = int(side.isnan().sum())
            found[f"{name}_inf"] = int(side.isinf().sum())
    found.update(elements=len(gap), magnitude=rms(finite), rms_difference=rms(gap))
    if len(gap):
        found["mean"] = float(finite.mean())
        found["spread"] = rms(finite - found["mean"])
        found["max_abs"] = float(gap.max())
        found["max_rel"] = float(gap.div_(eager).abs_().nan_to_num_(0.0, 0.0, 0.0).max())
    if reference is not None:
        found["eager_error"], found["compiled_error"] = (
            rms(finite_gap(side, reference.to(wide))) for side in (eager, compiled)
        )
    if tolerance:
        close = torch.isclose(compiled.double(), eager.double(), equal_nan=True, **vars(tolerance))
        found["outside"] = int((~close).sum())
    return found


def differences(
    eager: torch.Tensor,
    compiled: torch.Tensor,
    reference: torch.Tensor | None,
    tolerance: Tolerance | None,
) -> Differences:
    """Takes tensors from `flat`."""
    parts = [
        block_differences(own, other, wide, tolerance)
        for own, other, wide in blocks(eager, compiled, reference)
    ]
    count = len(eager)

    def total(name: str) -> int:
        return int(sum(part[name] for part in parts))

    def pooled(size: Callable[[dict[str, float]], float]) -> float:
        return pooled_rms([(size(part), int(part["elements"])) for part in parts])

    mean = sum(part["mean"] * (part["elements"] / max(count, 1)) for part in parts)
    spread = pooled(lambda part: math.hypot(part["spread"], part["mean"] - mean))

    def largest(name: str) -> float | None:
        return figure(max(part[name] for part in parts))

    def root_mean_square(name: str) -> float | None:
        return figure(pooled(itemgetter(name)))

    eager_error = compiled_error = None
    if reference is not None:
        eager_error = root_mean_square("eager_error")
        compiled_error = root_mean_square("compiled_error")
    sample_spread = figure(spread * math.sqrt(count / (count - 1))) if count > 1 else None
    return Differences(
        elements=count,
        differing=total("differing"),
        max_abs=largest("max_abs"),
        max_rel=largest("max_rel"),
        magnitude=root_mean_square("magnitude"),
        spread=sample_spread,
        rms_difference=root_mean_square("rms_difference"),
        nan=(total("eager_nan"), total("compiled_nan")),
        inf=(total("eager_inf"), total("compiled_inf")),
        eager_error=eager_error,
        compiled_error=compiled_error,
        outside_tolerance=total("outside") if tolerance else None,
    )


def shown(value: torch.Tensor) -> str:
    number = value.item()
    return (
        str(number)
        if isinstance(number, int) or not math.isfinite(number)
        else repr(float(f"{number:.17g}"))
    )


def worst_element(
    envelope: Envelope, assessment: Assessment, among: torch.Tensor, original: object
) -> Element:
    # Among exact results, whose bound is 0, the largest difference is the worst.
    ratio = assessment.distance.nan_to_num(math.inf, math.inf) / assessment.bound.clamp(min=1e-30)
    at = int(torch.where(among, ratio, -1.0).argmax())
    shape = getattr(original, "shape", ())
    index = []
    # A complex element is two numbers.
    rest = (
        at // (len(among) // math.prod(shape))
        if envelope.places is None
        else int(envelope.places[at])
    )
    for size in reversed(shape):
        rest, position = divmod(rest, size)
        index.append(position)
    reference = None if envelope.reference is None else shown(envelope.reference[at])
    sides = shown(envelope.eager[at]), shown(envelope.compiled[at])
    return Element(index[::-1], *sides, reference, figure(assessment.bound[at]))


def bounds(
    envelope: Envelope, assessment: Assessment, original: object, unit: float, scale: float
) -> Bounds:
    unexplained = assessment.unexplained
    bound = assessment.bound
    differs = unequal(envelope.compiled, envelope.eager)
    among = unexplained if bool(unexplained.any()) else differs & ~envelope.open
    least_error, suspect = resolution(envelope, assessment, unit, scale)
    largest_bound = float(bound.max())
    typical_bound = envelope.fair_sample(bound).median()
    rms_bound = assessment.rms_bound and min(assessment.rms_bound, largest_bound)
    worst = worst_element(envelope, assessment, among, original) if among.any() else None
    size = None if assessment.settled else fault_size(envelope, assessment)
    return Bounds(
        unexplained=envelope.count_of(unexplained),
        open=int((differs & envelope.open).sum()),
        bound=figure(largest_bound),
        typical_bound=figure(typical_bound),
        rms_bound=rms_bound,
        aggregate=assessment.aggregate,
        worst=worst,
        size=size,
        resolution=least_error,
        suspect=suspect,
        vanishes=vanishes(envelope),
        estimated=envelope.thinning > 1 or None,
    )
