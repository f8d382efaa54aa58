"""The one function that turns evidence into a verdict.

It is pure, and whatever did not run is never a pass.
"""

from dataclasses import replace
from typing import Optional

from .. import script_words
from ..evidence import Evidence
from ..verdict import CLEAN, COMPARED, Verdict
from .judgement import Cause, Judgement
from .limitations import limitations_of
from .runs import judge_run
from .scripts import judge_script, remark_on_check

__all__ = ["Cause", "Judgement", "judge", "misjudged"]

# The other kinds of limitation take nothing from a failure.
BEAR_ON_FAILURES = ("bound", "device", "python", "recording")


def judge(evidence: Evidence, cast: bool = False) -> Judgement:
    """`cast` says whether the dtype axis changed the repro."""
    judgement = judge_what_ran(evidence, cast)
    limitations = limitations_of(evidence) if judgement.verdict in COMPARED else []
    said = [
        one.text
        for one in limitations
        if judgement.verdict in CLEAN or one.kind in BEAR_ON_FAILURES
    ]
    return replace(judgement.followed_by(*said), limitations=tuple(limitations))


def judge_what_ran(evidence: Evidence, cast: bool) -> Judgement:
    script = evidence.script
    if script is None:
        # That makes a whole sentence of a worker's phrase.
        return judge_run(evidence, cast).followed_by()
    if evidence.is_of_script:
        return judge_script(evidence, script)
    judgement = judge_run(evidence, cast)
    as_given = evidence.variants.given if evidence.variants else judgement.verdict
    return judgement.followed_by(
        *script_words.beside_bundle(script, as_given, remark_on_check(script))
    )


def misjudged(evidence: Evidence, verdict: Verdict) -> Optional[str]:
    """What is amiss, for a program whose verdict is known."""
    judgement = judge(evidence)
    if judgement.verdict != verdict:
        return f"a program that should be {verdict} is {judgement.verdict}: {judgement.reason}"
    if evidence.comparison and evidence.comparison.problems.first:
        return f"a replay or the float64 run failed: {evidence.comparison.problems.first}"
    return None
