"""A training run's loss curves, as a table."""

from ...core.evidence import Losses
from ...core.words import number
from . import markdown
from .markdown import Markdown

ROWS = 12


def is_outside(losses: Losses, step: int) -> bool:
    eager = losses.eager[step]
    compiled = losses.compiled[step]
    band = losses.band[step]
    if eager is None or compiled is None:
        return eager != compiled
    return band is not None and abs(compiled - eager) > band


def loss_table(losses: Losses) -> Markdown:
    """Evenly spaced steps, the last, and the first outside the band."""
    steps = range(len(losses.eager))
    shown = {
        *steps[:: -(-len(steps) // ROWS)],
        steps[-1],
        *[step for step in steps if is_outside(losses, step)][:1],
    }
    rows = []
    for step in sorted(shown):
        eager = losses.eager[step]
        compiled = losses.compiled[step]
        band = losses.band[step]
        gap = "n/a" if eager is None or compiled is None else number(compiled - eager)
        both = ("not finite" if loss is None else number(loss, 8) for loss in (eager, compiled))
        marked = Markdown(f"**{gap}**") if is_outside(losses, step) else gap
        rows.append([step, *both, marked, "unknown" if band is None else f"±{number(band)}"])
    return markdown.table(
        ["step", "eager's loss", "compiled loss", "difference", "what rounding explains"], rows
    )


def loss_note(losses: Losses) -> str:
    outside = [step for step in range(len(losses.eager)) if is_outside(losses, step)]
    where = (
        f"first differs by more than rounding at step {outside[0]}"
        if outside
        else "differs by no more than rounding"
    )
    if losses.free:
        return f"The loss ({losses.path}), with each side going on from its own state, {where}."
    text = (
        f"The loss ({losses.path}) {where}. The optimizer ran outside the compiled code, "
        "so both sides have eager's "
    )
    return f"{text}weights at each step, and a wrong gradient cannot show in these curves."
