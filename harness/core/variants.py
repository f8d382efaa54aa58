"""Generated inputs: what is asked for, how one differs from the given input, and what became of
them all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Optional

from .serial import Json, to_json
from .verdict import Verdict

DEFAULT_SECONDS = 60.0
VariantKind = Literal["values", "parameters", "calls", "sizes", "layouts", "dtypes"]
# The number of a tensor among the arguments, and one of its dimensions.
Dimension = tuple[int, int]


# In place of a tensor's number. The dimension is then a position among its arguments.
IN_CONSTRUCTOR = -1


@dataclass(frozen=True)
class Resize:
    dimensions: list[Dimension]  # They are equal, and change together.
    given: int
    size: int
    is_broadcast: bool = False  # The dimensions that equal these stay as they are.

    @property
    def is_of_constructor(self) -> bool:
        return any(number == IN_CONSTRUCTOR for number, _ in self.dimensions)


@dataclass(frozen=True)
class Change:
    """With the seed, it says how to make one variant.

    Without any part, it stands for the given input.
    """

    values: Optional[str] = None  # The name of a pattern.
    scale: Optional[float] = None  # About how large its values are.
    layout: Optional[str] = None
    # The one tensor that gets the values or the layout. Otherwise all do.
    argument: Optional[int] = None
    sizes: list[Resize] = field(default_factory=list)
    dtype: Optional[str] = None
    parameters: bool = False  # Those that are all zeros or all ones become random.
    second_call: bool = False  # The given input goes first.
    draw: int = 0  # Tells apart variants that differ only in their random numbers.
    base: list[Resize] = field(default_factory=list)  # A large input is first cut to these sizes.

    @property
    def kind(self) -> VariantKind:
        parts: dict[VariantKind, object] = {
            "calls": self.second_call,
            "dtypes": self.dtype,
            "layouts": self.layout,
            "sizes": self.sizes,
            "parameters": self.parameters,
            "values": self.values,
        }
        return next(
            (kind for kind, part in parts.items() if part), "sizes" if self.base else "values"
        )

    @property
    def is_like_given(self) -> bool:
        """Whether it only has new values from the distribution of the given ones."""
        return self == Change(values="fresh", draw=self.draw)

    @property
    def is_empty(self) -> bool:
        return any(resize.size == 0 for resize in self.sizes)


@dataclass(frozen=True)
class Variation:
    """Which inputs are judged beside the given one."""

    explores: bool = True  # Try variants of every kind, for as long as there is time.
    trials: int = 0  # Judge this many inputs that are like the given one, whatever becomes of them.
    changes: list[Change] = field(default_factory=list)  # Judge these too.
    seconds: float = DEFAULT_SECONDS
    seed: int = 0
    pinned: list[str] = field(default_factory=list)  # The names of arguments that stay as they are.
    # The lowest and highest value, by name.
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)

    def options(self) -> list[str]:
        """That ask `run` for it."""
        options = ["--vary"] if self.explores else []
        defaults = Variation()
        numbers = {"trials": "trials", "budget": "seconds", "seed": "seed"}
        for option, name in numbers.items():
            if getattr(self, name) != getattr(defaults, name):
                options.append(f"--{option}={getattr(self, name):.12g}")
        options += [f"--pin={name}" for name in self.pinned]
        return options + [
            f"--bound={name}={low:.12g}:{high:.12g}" for name, (low, high) in self.bounds.items()
        ]


@dataclass(frozen=True)
class VariantRow:
    change: str
    verdict: Verdict


@dataclass(frozen=True)
class RefusedVariant:
    change: str
    message: str


@dataclass(frozen=True)
class FailingVariant:
    change: str
    verdict: Verdict
    recipe: Change
    bundle: Optional[str] = None  # Within the repro's folder of the results.


@dataclass(frozen=True)
class Trials:
    """Counts over the variants that --trials asks for, which are drawn like the given input."""

    run: int = 0
    differing: int = 0
    diverging: int = 0
    crashing: int = 0
    unusable: int = 0
    inconclusive: int = 0
    outside_tolerance: int = 0
    new_graphs: int = 0

    @property
    def failing(self) -> int:
        return self.diverging + self.crashing


@dataclass(frozen=True)
class Variants:
    given: Verdict  # On the given input.
    tried: int
    failed: int
    refused: int
    undecided: int
    # The reference raises on these, or leaves the result undefined. They do not count as tried.
    invalid: int
    finished: bool  # False where the time ran out.
    seconds: float
    options: list[str]  # That ask for these variants again.
    kinds: dict[str, int]  # How many of each were tried.
    failing: list[FailingVariant]  # One for each kind of failure.
    refusals: list[RefusedVariant]  # The first of each kind.
    condition: Optional[str] = None  # When it fails, in words.
    table: list[VariantRow] = field(default_factory=list)
    # The change whose evidence the cell has, in place of the given input's.
    shown: Optional[str] = None
    trials: Optional[Trials] = None


def variants_to_json(variants: Variants, path_of: Callable[[Optional[str]], Optional[str]]) -> Json:
    """Returns the variants as callers get them. `path_of` says where a saved bundle is."""
    failing = [
        {"change": one.change, "verdict": one.verdict, "bundle": path_of(one.bundle)}
        for one in variants.failing
    ]
    return {"condition": None, "shown": None, **to_json(variants), "failing": failing}
