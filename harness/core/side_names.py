"""What the two sides of a comparison are called in a sentence."""

from dataclasses import dataclass

from .evidence import Evidence


@dataclass(frozen=True)
class SideNames:
    reference: str
    candidate: str
    candidates: str  # It stands between "the" and a noun.
    in_candidate: str
    both: str


COMPILED = SideNames(
    "eager", "the compiled program", "compiled", "when compiled", "compiled and eager"
)
HAND_WRITTEN = SideNames(
    "the reference",
    "the candidate",
    "candidate's",
    "in the candidate",
    "the candidate and the reference",
)


def names_for(*evidence: Evidence) -> SideNames:
    return HAND_WRITTEN if all(one.rewrite for one in evidence) else COMPILED
