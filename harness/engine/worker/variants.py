"""A cell's given input and its variants, in a job that any of them may kill."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ...core.evidence import Evidence, Stage
from ...core.jobs import RunCell
from ...core.protocol import Context
from ...core.variants import Change
from ..bundles.codec import StoredCall
from ..varying.attempts import AttemptLog
from ..varying.inputs import Inputs
from ..varying.search import Search, can_be_varied
from ..varying.sides import Sides


def with_variants(
    job: RunCell,
    context: Context,
    examine_given: Callable[[], Evidence],
    make_sides: Callable[[], tuple[Sides, Callable[[Inputs], list[StoredCall]]]],
) -> Evidence:
    """Beside the sides, `make_sides` gives the function that turns a variant into the calls of an
    input.pt.
    """
    if job.variation is None:
        return examine_given()
    log = AttemptLog(context.path("attempts"), job.earlier)
    given = log.once(Change(), examine_given)
    assert given
    if not can_be_varied(given):
        return given
    try:
        sides, stored_calls = make_sides()
        search = Search(sides, job.variation, log, context.enter, job.spent)
        evidence = search.run()
    finally:  # An exception here is ours, whichever side ran last.
        context.enter(Stage.JUDGE)
    for number, tried in enumerate(search.failures()):
        calls = stored_calls(search.attempts.inputs(tried.change))
        torch.save({"__calls__": calls}, context.path(f"variant{number}.pt"))
    return evidence
