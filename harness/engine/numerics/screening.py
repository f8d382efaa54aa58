"""A large result's envelope, at a small part of the time and memory.

The tests of the whole need only sums, which are taken over every element. The test of each element
needs running statistics, which are kept only for the elements that the first replays do not clear
at once, and for a sample.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import Any

import torch

from ...core import policy
from .blocks import BLOCK, blocks, is_large
from .envelope import Envelope, Totals, Whole, rms, unequal, usable_elements
from .tensors import FLOATS


def can_be_screened(value: Any) -> bool:
    """Float64 cannot be screened, since its squares can leave the range of the sums."""
    return isinstance(value, torch.Tensor) and is_large(value) and value.dtype in FLOATS[:3]


class Sums:
    """The figures that the tests of the whole need, a block at a time."""

    def __init__(
        self, eager: torch.Tensor, compiled: torch.Tensor, reference: torch.Tensor | None
    ) -> None:
        self.eager = eager
        self.centre = eager if reference is None else reference
        self.usable: list[torch.Tensor | None] = []  # For each block. None: all of it.
        sums = torch.zeros(6, dtype=torch.float64)
        limit = torch.finfo(eager.dtype).max
        for own, other, centre in blocks(eager, compiled, self.centre):
            own = own.double()
            centre = centre.double()
            ordinary = float(own @ own + centre @ centre) < limit * limit and math.isfinite(
                other.sum()
            )
            usable = None if ordinary else usable_elements(own, other, centre, eager.dtype)
            self.usable.append(usable)
            own, centre = (own, centre) if usable is None else (own[usable], centre[usable])
            parts = (
                own.new_tensor(len(own)),
                own @ own,
                own.abs().sum(),
                own.sum(),
                centre @ centre,
                centre.sum(),
            )
            sums += torch.stack(parts)
        count, squares, sizes, total, self.energy, self.total = sums.tolist()
        self.count = max(count, 1.0)
        size = math.sqrt(squares / self.count)
        deviation = self.deviation(squares, total)
        reference_size = math.sqrt(self.energy / self.count)
        sides = (self.totals(one, 1) for one in (eager, compiled))
        self.whole = Whole(int(count), size, sizes / self.count, deviation, reference_size, *sides)

    def deviation(self, squares: float, total: float) -> float:
        return math.sqrt(max(0.0, squares - total * total / self.count) / max(self.count - 1, 1))

    def totals(self, values: torch.Tensor, gain: float) -> Totals:
        sums = torch.zeros(4, dtype=torch.float64)
        for parts, usable in zip(blocks(values, self.eager, self.centre), self.usable):
            run, eager, centre = (
                part.double() if usable is None else part[usable].double() for part in parts
            )
            error = run - centre
            gap = run.sub_(eager)
            if not math.isfinite(gaps := gap @ gap):
                error = error.nan_to_num_(0.0, 0.0, 0.0)
                gap = gap.nan_to_num_(0.0, 0.0, 0.0)
                gaps = gap @ gap
            sums += torch.stack([gaps, error @ error, error @ centre, error.sum()])
        gaps, errors, along, offset = sums.tolist()
        spread = self.deviation(self.energy + 2 * along + errors, self.total + offset)
        spread = abs(spread - self.deviation(self.energy, self.total))
        sizes = math.sqrt(gaps / self.count), math.sqrt(errors / self.count)
        return Totals(
            gain, *sizes, along / self.energy if self.energy else 0.0, offset / self.count, spread
        )


@dataclass
class PartialEnvelope(Envelope):
    """The envelope of the elements at `places`.

    Its `whole` and its runs are those of all elements.
    """

    doubtful: torch.Tensor | None = None  # Which of them screening did not clear.
    sampled: int = 0  # So many of them, the first, were not chosen for that.

    def over_whole(self, size: float) -> float:
        here = rms(self.usable_part(self.squares / max(self.count, 1)).sqrt())
        everywhere = math.sqrt(
            statistics.fmean(run.from_eager**2 for run in self.runs if run.gain == 1)
        )
        return size * everywhere / here if here else size

    def fair_sample(self, values: torch.Tensor) -> torch.Tensor:
        return values[: self.sampled]

    def count_of(self, unexplained: torch.Tensor) -> int:
        estimate = min(int(unexplained[self.doubtful].sum()) * self.thinning, self.whole.elements)
        return max(estimate, int(unexplained.sum()))


def distances(
    eager: torch.Tensor, compiled: torch.Tensor, replay: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compiled's from eager, and the replay's where that is finite."""
    eager = eager.float()
    return (compiled - eager).abs_(), (replay - eager).abs_().nan_to_num_(0.0, 0.0, 0.0)


def uncleared(distance: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
    """Their places. NaN and infinity are among them."""
    return (
        torch.sub(distance, reach, alpha=policy.SCREENING_FACTOR).clamp_(min=0).nonzero().flatten()
    )


class Screen:
    """Takes replays of natural size until it is first asked for its envelope, and then any."""

    def __init__(
        self,
        eager: torch.Tensor,
        compiled: torch.Tensor,
        reference: torch.Tensor | None,
        margin: float,
    ) -> None:
        self.eager = eager.reshape(-1)
        self.compiled = compiled.reshape(-1)
        self.margin = margin
        self.reference = None if reference is None else reference.reshape(-1)
        self.sums = Sums(self.eager, self.compiled, self.reference)
        self.thinning = 1
        # At `sample`, and at `doubtful`.
        self.replays: list[tuple[torch.Tensor, torch.Tensor, Totals]] = []
        self.made: PartialEnvelope | None = None

    def choose(self, replay: torch.Tensor) -> None:
        """The sample also has each block's largest difference and largest error, since reports name
        the largest.
        """
        generator = torch.Generator().manual_seed(0)
        doubtful = []
        peaks = []
        for number, (eager, compiled, run) in enumerate(blocks(self.eager, self.compiled, replay)):
            places = uncleared(*(gaps := distances(eager, compiled, run)))
            places = places[unequal(eager[places], compiled[places])]
            doubtful.append(places + number * BLOCK)
            peaks += [int(gap.nan_to_num_(0.0).max(0).indices) + number * BLOCK for gap in gaps]
            peaks += (places[~compiled[places].isfinite()][:1] + number * BLOCK).tolist()
        drawn = torch.randint(
            len(self.eager), (policy.SCREENING_SAMPLE,), generator=generator, device="cpu"
        )
        self.sample = torch.cat([drawn, drawn.new_tensor(peaks)]).unique()
        self.doubtful = torch.cat(doubtful)

    def add(self, replay: torch.Tensor, gain: float) -> None:
        replay = replay.reshape(-1)
        totals = self.sums.totals(replay, gain)
        if self.made is not None:
            self.made.add(replay[self.made.places].double(), gain, totals)
            return
        if not self.replays:
            self.choose(replay)
        at = self.doubtful
        kept = uncleared(*distances(self.eager[at], self.compiled[at], values := replay[at]))
        self.replays.append((replay[self.sample], values, totals))
        # Each replay clears far more than half of what is left, unless the result is wrong.
        step = max(
            1, math.ceil(len(kept) / max(policy.SCREENING_SAMPLE, len(replay) >> len(self.replays)))
        )
        self.thinning = self.thinning * step
        kept = kept[::step]
        self.doubtful = at[kept]
        self.replays = [(sample, rest[kept], totals) for sample, rest, totals in self.replays]

    def envelope(self) -> PartialEnvelope | None:
        """None if no replay had the result's form."""
        if self.made is None and self.replays:
            further = ~torch.isin(self.doubtful, self.sample)
            places = torch.cat([self.sample, self.doubtful[further]])
            reference = None if self.reference is None else self.reference[places].double()
            doubtful = torch.cat([torch.isin(self.sample, self.doubtful), further[further]])
            self.made = PartialEnvelope(
                self.eager[places].double(),
                self.compiled[places].double(),
                reference,
                self.eager.dtype,
                torch.zeros_like(places, dtype=torch.bool),
                self.margin,
                places=places,
                doubtful=doubtful,
                sampled=len(self.sample),
                thinning=self.thinning,
            )
            self.made.whole = self.sums.whole
            while self.replays:
                sample, rest, totals = self.replays.pop(0)
                self.made.add(torch.cat([sample, rest[further]]).double(), totals.gain, totals)
        return self.made
