"""Bringing a record that an earlier version stored to today's shape.

The file itself stays as it is.
"""

from typing import Any

from ...core.evidence import Evidence
from ...core.judge.limitations import limitations_of
from ...core.serial import from_json, to_json
from ...core.variants import Change, FailingVariant, Trials, Variants, Variation
from ...core.verdict import COMPARED, FAILING

Stored = dict[str, Any]
FRESH_VALUES = "new values like the given ones"


def migrated(record: Stored) -> Stored:
    """Raises ValueError where it is no record."""
    evidence = dict(from_json(dict, record.get("evidence", {})))

    if "trials" in evidence:
        variants = evidence.get("variants") or to_json(variants_of_trials(record, evidence))
        evidence["variants"] = {**variants, "trials": evidence.pop("trials")}

    if "script" in evidence:
        script = from_json(dict, evidence["script"])
        evidence["script"] = {"differs_from_copy": script.get("unfaithful"), **script}

    record = {**record, "evidence": evidence}
    if "limitations" not in record and record.get("verdict") in COMPARED:
        record["limitations"] = to_json(limitations_of(from_json(Evidence, evidence)))
    return record


def variants_of_trials(record: Stored, evidence: Stored) -> Variants:
    """Such a record has only counts, and not the verdict on the given input where a trial's is
    worse.
    """
    trials = from_json(Trials, evidence["trials"])
    number = evidence.get("failing_trial") or evidence.get("inconclusive_trial")
    verdict = record.get("verdict", "error")

    given = verdict
    failing = []
    if number:
        given = "inconclusive" if evidence["trials"].get("stored_inconclusive") else "rounding"
    if number and verdict in FAILING:
        failing.append(
            FailingVariant(FRESH_VALUES, verdict, Change(values="fresh", draw=number - 1))
        )

    return Variants(
        given=given,
        tried=trials.run,
        failed=trials.failing,
        refused=0,
        undecided=trials.inconclusive,
        invalid=trials.unusable,
        finished=True,
        seconds=0.0,
        options=Variation(explores=False, trials=trials.run + trials.unusable).options(),
        kinds={"values": trials.run},
        failing=failing,
        refusals=[],
        shown=FRESH_VALUES if number else None,
    )
