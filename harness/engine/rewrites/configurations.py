"""Judging a candidate with each of its autotune configurations, since on a GPU any of them may be
the fastest.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from ...core.evidence import Evidence, Limitation, Rewrite
from ...core.judge import judge
from ...core.judge.failures import has_lost_gpu, is_refusal
from ...core.verdict import CLEAN, FAILING, WORST_FIRST, Verdict
from ...core.words import listing
from ..comparison import Request, examine
from ..torch_private.kernels.tuning import Choice
from .sides import RewriteCandidate, RewriteCase

NAMED = 3
TIMED = (
    "This happens in a first call, where autotuning runs the kernel several times "
    "on the same tensors. "
    "Name those that it updates in `restore_value` or `reset_to_zero`."
)


@dataclass(frozen=True)
class Configured:
    choice: Choice
    evidence: Evidence

    @property
    def verdict(self) -> Verdict:
        return judge(self.evidence).verdict

    @property
    def text(self) -> str:
        return listing(f"{kernel}({settings})" for kernel, settings in self.choice.taken.items())

    def saying(self, text: str) -> Evidence:
        return replace(
            self.evidence, rewrite=replace(self.evidence.rewrite or Rewrite(), configuration=text)
        )


def naming_failures(ran: list[Configured]) -> Evidence:
    failing = [one for one in ran if one.verdict in FAILING]
    if len(ran) == 1:
        return failing[0].saying(f"This is for the autotune configuration {failing[0].text}.")
    if len(failing) == len(ran):
        return failing[0].saying(
            f"It fails with each of the {len(ran)} autotune configurations that were run."
        )
    named = "; ".join(one.text for one in failing[:NAMED])
    of_all = f"{len(failing)} of the {len(ran)} autotune configurations that were run"
    return failing[0].saying(
        f"It fails with {of_all}: {named}{'; ...' if len(failing) > NAMED else ''}."
    )


def worst_of(ran: list[Configured], offered: int) -> Evidence:
    """Autotuning passes over a configuration that Triton rejects."""
    taken = [one for one in ran if not is_refusal(one.evidence)]
    if not taken:
        return ran[0].evidence
    if any(one.verdict in FAILING for one in taken):
        return naming_failures(taken)
    worst = min(taken, key=lambda one: WORST_FIRST.index(one.verdict))
    if worst.verdict not in CLEAN:
        return worst.saying(f"This is for the autotune configuration {worst.text}.")
    if len(taken) == offered:
        return worst.evidence
    why = "The time ran out." if len(ran) < offered else "The others refuse this input."
    text = f"Only {len(taken)} of {offered} autotune configurations were compared. {why}"
    return worst.evidence.limited_by(Limitation("configurations", text))


def examine_configurations(
    case: RewriteCase,
    candidate: RewriteCandidate,
    request: Request,
    seconds: float,
    times_them: bool,
) -> Evidence:
    """Further ones are begun for so many seconds.

    If it `times_them`, it also makes a call as Triton's first is.
    """

    def configured(choice: Choice) -> Configured:
        return Configured(choice, examine(case, candidate.with_choice(choice), request))

    deadline = time.monotonic() + seconds
    ran = [configured(Choice())]
    if not ran[0].choice.taken:
        return ran[0].evidence
    offered = ran[0].choice.offered
    while (
        len(ran) < offered
        and time.monotonic() < deadline
        and not has_lost_gpu(ran[-1].evidence.failure)
    ):
        ran.append(configured(Choice(len(ran))))
    evidence = worst_of(ran, offered)
    if judge(evidence).verdict not in CLEAN or not times_them:
        return evidence
    number = next(one.choice.number for one in ran if one.verdict in CLEAN)
    timed = configured(Choice(number, is_first_call=True))
    return timed.saying(TIMED) if timed.verdict in FAILING else evidence
