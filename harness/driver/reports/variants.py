"""The part of a report that says on which inputs a program fails."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...core import variant_words
from ...core.verdict import FAILING
from ...core.words import sentences
from ..results.record import Record
from . import markdown
from .markdown import Markdown


@dataclass(frozen=True)
class Conditions:
    text: str
    table: Markdown | None


def conditions_of(
    failure: Record | None, records: Sequence[Record], said: str
) -> Conditions | None:
    """Takes the conditions from the failure that the report shows, or else from another of the same
    kind.

    What is `said` is not repeated.
    """
    if failure is None:
        return None
    alike = [record for record in records if record.fails_like(failure)]
    varied = (record.evidence.variants for record in (failure, *reversed(alike)))
    variants = next((one for one in varied if one and one.table), None)
    if variants is None:
        return None
    rows = [
        [row.change, Markdown(f"**{row.verdict}**") if row.verdict in FAILING else row.verdict]
        for row in variants.table
    ]
    given = f"The given input {'fails' if variants.given in FAILING else 'does not fail'}."
    condition = (
        [] if variants.condition and variants.condition in said else [given, variants.condition]
    )
    text = sentences(*condition, variant_words.what_was_refused(variants))
    return Conditions(text, markdown.table(["with", "verdict"], rows))
