"""One result's envelope: how far the replays move it, and whether compiled stays within that."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core.evidence import Aggregate, AggregateTest
from .noise import spacing, unit_roundoff

LIMIT = 6.0  # Standard deviations of the replays that one element may be off by.
RMS_LIMIT = 1.25  # Times the largest RMS error of any replay.
WIDE_MARGIN = 3.0  # On both limits where nothing is narrower than float32, whose kernels vary more than noise does.
JUMP = 2.0  # An amplified replay this far beyond proportion has crossed a discontinuity.
FEWEST_FOR_AGGREGATE = 64
FEWEST_FOR_STRAYS = 8  # Replays after which a further one shows how far an innocent run leaves the envelope.
STRAY_LIMIT = 1.5
FEWEST_FOR_SPREAD = 16  # Elements, and replays.
OVERFLOWED = 32  # Roundoffs between eager and float64 that mark an element as reached by an overflow.


def numbers(value: Any) -> torch.Tensor | None:
    """A result as a flat real tensor, or None if it is not numeric."""
    if isinstance(value, (bool, int, float, complex)):
        if isinstance(value, int) and abs(value) >= 1 << 63:
            return None
        value = torch.tensor(value, dtype={float: torch.float64, complex: torch.complex128}.get(type(value)))
    if not isinstance(value, torch.Tensor):
        return None
    if value.is_complex():
        value = torch.view_as_real(value)
    return value.reshape(-1).to(torch.float64 if value.is_floating_point() else torch.int64)


def real_dtype(value: Any) -> torch.dtype | None:
    if isinstance(value, (float, complex)):
        return torch.float64
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.real.dtype if value.is_complex() else value.dtype
    return None


def unequal(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left != right) & ~(left.isnan() & right.isnan())


def finite_gap(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left - right).double().nan_to_num_(0.0, 0.0, 0.0)


def rms(values: torch.Tensor) -> float:
    if not values.numel():
        return 0.0
    norm = float(values.norm())
    if not 1e-140 < norm < 1e140 and (largest := float(values.abs().max())) > 0:
        norm = largest * float((values / largest).norm())
    return norm / math.sqrt(values.numel())


def finite_rms(value: Any) -> float:
    """Leaving out masks of finfo.min too. 0 for what is not a floating tensor."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return 0.0
    wide = value.double()
    return rms(wide[wide.abs() < min(torch.finfo(value.dtype).max, 1e30)])


@dataclass(frozen=True)
class Totals:
    """How one run differs as a whole."""

    gain: float
    from_eager: float
    from_reference: float
    scale: float  # The part of its error that is proportional to the result.
    offset: float
    spread: float  # How far its standard deviation is from the reference's.


@dataclass
class Assessment:
    unexplained: torch.Tensor
    bound: torch.Tensor
    distance: torch.Tensor
    aggregate: Aggregate | None = None
    rms_bound: float | None = None
    scale_bound: float = math.inf  # The least scaling that the tests of the whole would catch.

    @property
    def settled(self) -> bool:
        return self.aggregate is None and not bool(self.unexplained.any())


@dataclass
class Envelope:
    eager: torch.Tensor
    compiled: torch.Tensor
    reference: torch.Tensor | None
    dtype: torch.dtype | None  # None for integers and booleans.
    open: torch.Tensor  # Elements that the program leaves undefined.
    margin: float = 1.0
    overflow_unit: float = 0.0  # The narrowest type's roundoff where eager overflowed on the way, else 0.
    runs: list[Totals] = field(default_factory=list)
    count: int = 0
    most_strays: int = 0
    farthest_stray: float = 0.0

    def __post_init__(self) -> None:
        self.low, self.high = self.eager.clone(), self.eager.clone()
        self.sum = torch.zeros_like(self.eager, dtype=torch.float64)
        self.squares = torch.zeros_like(self.sum)
        self.matched = torch.zeros_like(self.open)  # Some replay gave exactly compiled's value.
        self.varied = torch.zeros_like(self.open)
        usable = self.eager.isfinite() & self.compiled.isfinite() & ~self.open
        if self.reference is not None and self.dtype is not None:
            # A mask of finfo.min is another number in float64, but means the same.
            extreme = self.eager.abs() == torch.finfo(self.dtype).max
            self.reference = torch.where(extreme, self.eager, self.reference)
            usable &= self.reference.isfinite() & ~extreme
            if self.overflow_unit:  # Only the elements that it reached are left out of the tests of the whole.
                usable &= (self.eager - self.reference).abs() <= OVERFLOWED * self.overflow_unit * (
                    self.reference.abs() + self.reference.abs().nanmedian()
                )
        self.usable = None if bool(usable.all()) else usable

    def usable_part(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.usable is None else values[self.usable]

    def totals(self, values: torch.Tensor, gain: float) -> Totals:
        centre = self.eager if self.reference is None else self.reference
        error, base = self.usable_part(finite_gap(values, centre)), self.usable_part(centre)
        energy = float(base @ base)
        scale = float(error @ base) / energy if 0 < energy < math.inf else 0.0
        offset = float(error.mean()) if error.numel() else 0.0
        spread = abs(float((base + error).std() - base.std())) if error.numel() > 1 else 0.0
        return Totals(gain, rms(self.usable_part(finite_gap(values, self.eager))), rms(error), scale, offset, spread)

    def add(self, replay: torch.Tensor, gain: float) -> None:
        # Amplified noise can leave a function's domain where rounding never would, so its NaNs excuse nothing.
        self.matched |= ~unequal(replay, self.compiled) & (replay.isfinite() | (gain == 1))
        self.varied |= unequal(replay, self.eager)
        if self.dtype is not None:
            self.runs.append(self.totals(replay, gain))
            replay = torch.where(replay.isfinite(), replay, self.eager)
            if gain == 1 and self.count >= FEWEST_FOR_STRAYS:
                self.note_strays(replay)
        torch.minimum(self.low, replay, out=self.low)
        torch.maximum(self.high, replay, out=self.high)
        if gain == 1 and self.dtype is not None:
            gap = finite_gap(replay, self.eager)
            self.sum += gap
            self.squares.addcmul_(gap, gap)
            self.count += 1

    def deviation(self) -> torch.Tensor:
        squares = (self.squares - self.sum.square() / max(self.count, 1)).clamp_(min=0)
        return (squares / max(self.count - 1, 1)).sqrt_().nan_to_num_(0, 0)

    def note_strays(self, replay: torch.Tensor) -> None:
        """Among millions of elements, some meet a rare jump (a ReLU that flips) that no earlier replay met."""
        assert self.dtype is not None
        gap = finite_gap(replay, self.eager).abs_()
        bound = LIMIT * self.margin * self.deviation() + spacing(self.eager.nan_to_num(0.0, 0.0, 0.0), self.dtype)
        strays = gap[((replay < self.low) | (replay > self.high)) & (gap > bound) & ~self.open]
        if strays.numel():
            self.most_strays = max(self.most_strays, strays.numel())
            self.farthest_stray = max(self.farthest_stray, float(strays.max()))

    def assess(self) -> Assessment:
        overflow_unit = self.overflow_unit
        differs = unequal(self.compiled, self.eager) & ~self.open & ~self.matched
        inside = (self.low <= self.compiled) & (self.compiled <= self.high)
        distance = (self.compiled.double() - self.eager.double()).abs()
        reach = torch.maximum(finite_gap(self.high, self.eager), finite_gap(self.eager, self.low))
        if self.dtype is None:
            if self.reference is not None:
                inside |= (self.compiled == self.reference) & (self.varied | bool(overflow_unit))
            return Assessment(differs & ~inside, reach, distance)

        mean = self.sum / max(self.count, 1)
        deviation = self.deviation()
        spread = rms(self.usable_part(deviation))
        bound = LIMIT * self.margin * deviation
        if bool(self.varied.any()):  # An exact result has no envelope, not even one unit in the last place.
            bound += spacing(self.eager.nan_to_num(0.0, 0.0, 0.0), self.dtype)
        near = torch.fmin(distance, (self.compiled - self.eager - mean).abs()) <= bound
        if self.reference is not None:
            # Agreeing with float64 excuses only a result that rounding can move at all.
            slack = bound + 2 * LIMIT * overflow_unit * self.reference.abs()
            movable = self.varied | ~self.eager.isfinite() | bool(overflow_unit)
            near |= movable & ((self.compiled - self.reference).abs() <= slack) & self.reference.isfinite()
            beyond = self.reference.abs() + bound > torch.finfo(self.dtype).max
            edge = beyond & (self.eager.abs() < torch.finfo(self.dtype).max)
            near |= edge & self.compiled.isinf() & (self.compiled.sign() == self.reference.sign())
        result = Assessment(differs & ~inside & ~near, torch.maximum(bound, reach), distance)
        # Compiled may stray as often, and about as far, as an innocent replay did from those before it.
        strays, farthest = result.unexplained, STRAY_LIMIT * self.farthest_stray
        if 0 < int(strays.sum()) <= self.most_strays and bool((distance[strays] <= farthest).all()):
            result = Assessment(torch.zeros_like(strays), result.bound.masked_fill(strays, farthest), distance)
        elements = self.usable_part(self.eager).numel()
        if self.runs and elements >= FEWEST_FOR_AGGREGATE:
            result.aggregate, result.rms_bound = self.aggregate(spread)
            eager, size = self.totals(self.eager, 1), rms(self.usable_part(self.eager))
            if size:  # What is no worse than eager is not tested further.
                result.scale_bound = max(self.bound_on("scale", 1.0) + abs(eager.scale), eager.from_reference / size)
        if min(elements, self.count) >= FEWEST_FOR_SPREAD:
            result.aggregate = result.aggregate or self.other_spread()
        return result

    def natural(self, measure: str) -> list[float]:
        """Each replay's figure at natural size. A jump is as large whatever set it off, so it is not scaled."""
        typical = statistics.median(run.from_eager for run in self.runs if run.gain == 1)
        return [
            abs(getattr(run, measure)) / (1 if run.from_eager > JUMP * run.gain * typical else run.gain)
            for run in self.runs
        ]

    def bound_on(self, measure: AggregateTest, size: float) -> float:
        assert self.dtype is not None
        # Rounding to nearest is not quite unbiased, and a kernel's constants are rounded too.
        floor = unit_roundoff(self.dtype) * (1 if torch.finfo(self.dtype).bits <= 16 else 4) * size
        return LIMIT * self.margin * math.sqrt(statistics.fmean(one * one for one in self.natural(measure))) + floor

    def other_spread(self) -> Aggregate | None:
        """However chaotic a program is, its results keep their range. Zeros, a constant or another range do not."""
        runs = [self.totals(self.eager, 1), *(run for run in self.runs if run.gain == 1)]
        bound = max(3 * max(run.spread for run in runs), float(self.usable_part(self.eager).std()) / 2)
        value = self.totals(self.compiled, 1).spread
        return Aggregate("spread", value, bound) if value > bound > 0 else None

    def aggregate(self, spread: float) -> tuple[Aggregate | None, float]:
        """Catch an error that is within bounds everywhere, but too large or too one-sided as a whole."""
        assert self.dtype is not None
        compiled, eager = self.totals(self.compiled, 1), self.totals(self.eager, 1)
        limit = RMS_LIMIT * self.margin * max(*self.natural("from_reference"), eager.from_reference)
        if self.reference is not None and compiled.from_reference <= min(eager.from_reference, limit) and spread:
            return None, limit  # No worse than eager.
        if compiled.from_reference > limit:
            return Aggregate("rms", compiled.from_reference, limit), limit
        # Where float64 is far from both sides it says nothing, and eager is the only yardstick.
        apart = RMS_LIMIT * self.margin * max(*self.natural("from_eager"), 2 * spread)
        if compiled.from_eager > apart and eager.from_reference > LIMIT * spread:
            return Aggregate("rms", compiled.from_eager, apart), limit
        sizes: dict[AggregateTest, float] = {"scale": 1.0, "offset": float(self.usable_part(self.eager).abs().mean())}
        for measure, size in sizes.items():
            samples, bound = self.natural(measure), self.bound_on(measure, size)
            value = getattr(compiled, measure)
            if min(abs(value), abs(value - getattr(eager, measure))) > max(bound, *samples):
                return Aggregate(measure, value, bound), limit
        return None, limit

    def assess_without_replays(self, unit: float) -> Assessment:
        """A rule of thumb: eager's own error against float64 if that ran, else a multiple of the roundoff."""
        differs = unequal(self.compiled, self.eager) & ~self.open
        distance = (self.compiled.double() - self.eager.double()).abs()
        if self.dtype is None:
            explained = differs & False if self.reference is None else self.compiled == self.reference
            return Assessment(differs & ~explained, torch.zeros_like(distance), distance)
        size = self.eager.abs().nan_to_num(0.0, 0.0, 0.0)
        if self.reference is None:
            bound = (16 if unit > 1e-5 else 256) * unit * (size + rms(size))
        else:
            error = finite_gap(self.eager, self.reference).abs()
            bound = 2 * error + 2 * LIMIT * (rms(error) + unit * size)
        result = Assessment(differs & ~(distance <= bound), bound, distance)
        if self.reference is not None and unit > 1e-5 and self.usable_part(size).numel() >= FEWEST_FOR_AGGREGATE:
            # In 16 bits, both sides' errors come from rounding the same intermediates.
            own = max(self.totals(self.eager, 1).from_reference, unit * rms(self.usable_part(size)) / 2)
            value = self.totals(self.compiled, 1).from_reference
            result.aggregate = Aggregate("rms", value, LIMIT * own) if value > LIMIT * own else None
        return result
