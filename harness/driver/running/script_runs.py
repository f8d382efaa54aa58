"""The ways in which a script is run as it was written. The fields are those of `WatchScript`."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ...core.jobs import Tally


@dataclass(frozen=True)
class Way:
    compiles: bool = True
    judges: bool = True
    substitutes: bool = False
    other_random_numbers: bool = False
    traces: bool = False


JUDGED = Way()
UNWATCHED = Way(judges=False)
EAGER = Way(compiles=False, judges=False)
EAGER_AGAINST_ITS_COPY = Way(compiles=False)
EAGER_WITH_OTHER_RANDOM_NUMBERS = Way(compiles=False, judges=False, other_random_numbers=True)
WITH_EAGERS_VALUES = Way(substitutes=True)
TRACED = Way(traces=True)


@dataclass(frozen=True)
class KnownCalls:
    """What one run has met and could not judge, since judging it has to begin before the call."""

    new_graphs: list[str] = field(default_factory=list)
    transforms: list[str] = field(default_factory=list)
    has_random_graphs: bool = False
    why_by_graphs: str | None = None

    @classmethod
    def of(cls, tallies: Collection[Tally]) -> "KnownCalls":
        new_graphs = [place for tally in tallies for place in tally.new_graphs]
        transforms = [line for tally in tallies for line in tally.transforms]
        reasons = [tally.why_by_graphs for tally in tallies if tally.why_by_graphs]
        has_random_graphs = any(tally.has_random_graphs for tally in tallies)
        return cls(new_graphs, transforms, has_random_graphs, reasons[0] if reasons else None)


NOTHING_KNOWN = KnownCalls()
