"""What became of a cell's variants, in whole sentences."""

from typing import Optional

from .variants import Trials, Variants
from .verdict import FAILING
from .words import count, listing, sentences

NAMED_REFUSALS = 3


def what_was_tried(variants: Variants) -> str:
    if not variants.tried:
        return "No variant of the input was tried."
    kinds = ", ".join(f"{number:,} of {kind}" for kind, number in variants.kinds.items())
    were = "was" if variants.tried == 1 else "were"
    failed = f"{variants.failed:,}" if variants.failed else "none"
    return (
        f"{count(variants.tried, 'variant')} of the input {were} tried ({kinds}), "
        f"and {failed} failed."
    )


def what_was_refused(variants: Variants) -> Optional[str]:
    if not variants.refused:
        return None
    examples = listing(
        f"{row.change} ({row.message})" for row in variants.refusals[:NAMED_REFUSALS]
    )
    return f"The candidate refused {variants.refused:,}, such as {examples}."


def summary(variants: Variants) -> str:
    return sentences(
        what_was_tried(variants),
        what_was_refused(variants),
        f"{variants.undecided:,} could not be decided, and say nothing either way."
        if variants.undecided
        else None,
    )


def rate(trials: Optional[Trials]) -> Optional[str]:
    if trials and trials.failing:
        return f"Of {trials.run} inputs drawn like the given one, {trials.failing} fail."
    if trials and trials.inconclusive:
        return (
            f"Of {trials.run} inputs drawn like the given one, "
            f"{trials.inconclusive} could not be decided."
        )
    return None


def opening(variants: Optional[Variants]) -> Optional[str]:
    """What goes before the reason, where that is about a variant."""
    if variants is None or variants.shown is None:
        return None
    if not variants.failed:
        return sentences(rate(variants.trials), f"This is for the variant with {variants.shown}.")
    given = "could not be decided" if variants.given == "inconclusive" else "passes"
    return sentences(f"The given input {given}.", rate(variants.trials), variants.condition)


def ending(variants: Optional[Variants]) -> Optional[str]:
    """What goes after the reason."""
    if variants is None:
        return None
    if variants.given in FAILING:
        return variants.condition
    return None if variants.failed else summary(variants)
