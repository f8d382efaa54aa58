"""The one function that turns evidence into a verdict. It is pure, and whatever did not run is never a pass."""

from typing import Optional

from .. import script_words
from ..evidence import Evidence
from ..verdict import Verdict
from .judgement import Cause, Judgement
from .runs import judge_run
from .scripts import judge_script, remark_on_check

__all__ = ["Cause", "Judgement", "judge", "misjudged"]


def judge(evidence: Evidence, cast: bool = False) -> Judgement:
    """`cast` says whether the dtype axis changed the repro."""
    script = evidence.script
    if script is None:
        return judge_run(evidence, cast).followed_by()  # That makes a whole sentence of a worker's phrase.
    if evidence.is_of_script:
        return judge_script(evidence, script)
    judgement = judge_run(evidence, cast)
    as_given = evidence.variants.given if evidence.variants else judgement.verdict
    return judgement.followed_by(*script_words.beside_bundle(script, as_given, remark_on_check(script)))


def misjudged(evidence: Evidence, verdict: Verdict) -> Optional[str]:
    """What is amiss, for a program whose verdict is known."""
    judgement = judge(evidence)
    if judgement.verdict != verdict:
        return f"a program that should be {verdict} is {judgement.verdict}: {judgement.reason}"
    if evidence.comparison and evidence.comparison.problems.first:
        return f"a replay or the float64 run failed: {evidence.comparison.problems.first}"
    return None
