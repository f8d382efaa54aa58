"""The stage, the settings and the operation behind one cell's verdict."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..config.flags import LADDER
from ..errors import ReproMatrixError
from ..execution.pool import work_through
from ..releases.probing import really_compiled
from ..results.record import Record
from ..verdicts import words
from ..verdicts.verdict import CLEAN, FAILING
from .experiments import Experiments, same_failure, with_settings
from .locate import locate_failure
from .rounding import locate_rounding
from .settings import SettingSearch, spelled


def climb(experiments: Experiments, shows: Callable[[Record], bool]) -> tuple[str, dict[str, str]]:
    """The first stage at which it shows, and each backend's verdict."""
    cell, own = experiments.cell, experiments.cell.settings.get("backend", "inductor")
    below = list(LADDER)[: list(LADDER).index(own)] if own in LADDER else list(LADDER)[:-1]
    tried = [with_settings(cell, {**cell.settings, "backend": backend}) for backend in below]
    records = dict(zip(below, work_through(tried, experiments.run, experiments.lab.jobs), strict=True))
    first = next((backend for backend, record in records.items() if shows(record)), own)
    return LADDER.get(first, "inductor"), {
        **{backend: r.verdict for backend, r in records.items()},
        own: experiments.record.verdict,
    }


def ask_bisector(experiments: Experiments) -> dict[str, Any]:
    evidence, cell = experiments.record.evidence, experiments.cell
    failure = {"status": evidence.get("status"), "exception": evidence.get("failure", {}).get("type")}
    # It swaps the backend, and only inductor takes a mode.
    task = experiments.runner.task(cell, "bisector", failure=failure, mode_as_options=True, trials=0)
    try:
        found = experiments.lab.perform(replace(task, isolate=False)).value("torch's bisector gave no answer")
    except ReproMatrixError as error:
        return {"text": f"{error}."}
    blamed = " / ".join(
        filter(None, (found["backend"], found["subsystem"], found["detail"] != found["subsystem"] and found["detail"]))
    )
    return {
        **{key: found[key] for key in ("backend", "subsystem", "detail")},
        "text": f"torch's CompilerBisector blames {blamed}.",
    }


def explain_failure(experiments: Experiments, say: Callable[[str], None]) -> dict[str, Any]:
    say("Trying each backend ...")
    stage, ladder = climb(experiments, lambda record: same_failure(experiments.record, record))
    search = SettingSearch(experiments)

    def cured(record: Record) -> bool:
        return record.verdict in CLEAN and really_compiled(record)

    say("Searching settings and operations ...")
    tasks: list[Callable[[], Any]] = [
        lambda: ask_bisector(experiments) if stage in ("decomposition", "inductor") else None,
        lambda: (search.cure(stage, cured)[0], search.needed()),
        lambda: locate_failure(experiments),
    ]
    bisector, (cure, needed), located = work_through(tasks, lambda task: task(), experiments.lab.jobs)
    texts = [
        f"Workaround, run and found clean: {', '.join(spelled(cure))}."
        if cure
        else "None of the settings tried cures it."
    ]
    if experiments.cell.settings:
        texts.append(f"Of its own settings it needs {', '.join(spelled(needed)) or 'none'}.")
    return {
        "stage": stage,
        "ladder": ladder,
        "bisector": bisector,
        "cured_by": spelled(cure),
        "needs": spelled(needed),
        "settings": " ".join(texts),
        **located,
    }


def explain_rounding(experiments: Experiments, say: Callable[[str], None]) -> dict[str, Any]:
    say("Trying each backend, then settings ...")
    stage, ladder = climb(experiments, lambda record: record.verdict in ("rounding", *FAILING))
    cure, last = SettingSearch(experiments).cure(stage, lambda record: record.verdict == "identical")
    if cure:
        text = f"Bitwise equality is restored by {', '.join(spelled(cure))}."
    else:
        text = "None of the settings tried restores bitwise equality."
        if last and last.verdict == "rounding":
            left = words.most_telling(last.evidence["outputs"])
            text += (
                f" With all of them, {left['differing']:,} of {left['elements']:,} "
                f"elements of {left['path']} still differ." * ("differing" in left)
            )
    return {
        "stage": stage,
        "ladder": ladder,
        "bisector": None,
        "cured_by": spelled(cure),
        "needs": [],
        "settings": text,
        **locate_rounding(experiments, experiments.record),
    }


def explain(experiments: Experiments, say: Callable[[str], None]) -> dict[str, Any]:
    record = experiments.record
    found: dict[str, Any] = {
        "stage": None,
        "ladder": {},
        "bisector": None,
        "cured_by": [],
        "needs": [],
        "ops": [],
        "places": [],
    }
    found.update(settings="", where="There is no difference to explain.", kernel=None)
    if record.verdict in (*FAILING, "rounding"):
        found = (explain_failure if record.verdict in FAILING else explain_rounding)(experiments, say)
    return {"id": record.id, "verdict": record.verdict, "reason": record.reason, **found}


def to_text(found: dict[str, Any]) -> str:
    ladder = ", ".join(f"{backend}: {verdict}" for backend, verdict in found["ladder"].items())
    lines = [
        f"{found['id']}: {found['verdict']}: {found['reason']}",
        f"Stage: {found['stage']} ({ladder})." if found["stage"] else "",
        found["bisector"]["text"] if found["bisector"] else "",
        found["settings"],
        found["where"],
        *dict.fromkeys(f"  {place['line']}: {place['source']}" for place in found["places"] if place["line"]),
    ]
    return "\n".join(filter(None, lines))
