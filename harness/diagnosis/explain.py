"""The stage, the settings and the operation behind one cell's verdict."""

from collections.abc import Callable

from ..config.flags import LADDER
from ..core import words
from ..core.jobs import RunBisector
from ..core.verdict import CLEAN, FAILING
from ..errors import ReproMatrixError
from ..hosts.execution.scheduling import work_through
from ..results.findings import Diagnosis, Explanation, Location
from ..results.record import Record
from .experiments import Experiments, backends_below, same_failure, with_backend
from .locate import locate_failure, location
from .rounding import locate_rounding
from .settings import SettingSearch, spelled


def first_stage(experiments: Experiments, shows: Callable[[Record], bool]) -> tuple[str, dict[str, str]]:
    """The first stage at which it shows, and each backend's verdict."""
    cell = experiments.cell
    own = cell.settings.get("backend", "inductor")
    below = backends_below(cell)
    tried = [with_backend(cell, backend) for backend in below]
    records = dict(zip(below, work_through(tried, experiments.run, experiments.pool.jobs), strict=True))
    first = next((backend for backend, record in records.items() if shows(record)), own)
    verdicts: dict[str, str] = {backend: record.verdict for backend, record in records.items()}
    return LADDER.get(first, "inductor"), {**verdicts, own: experiments.record.verdict}


def ask_bisector(experiments: Experiments) -> dict[str, str | None]:
    runner = experiments.runner
    cell = experiments.cell
    evidence = experiments.record.evidence
    status = evidence.death.status if evidence.death else None
    exception = evidence.failure.type if evidence.failure else None
    try:
        task = runner.task(cell, RunBisector(runner.program(cell), status, exception))
        found = runner.pool.perform(task).value("torch's bisector gave no answer")
    except ReproMatrixError as error:
        return {"text": f"{error}."}
    blamed = " / ".join(dict.fromkeys(filter(None, (found.backend, found.subsystem, found.detail))))
    return {**vars(found), "text": f"torch's CompilerBisector blames {blamed}."}


def explain_failure(experiments: Experiments, say: Callable[[str], None]) -> Diagnosis:
    say("Trying each backend ...")
    stage, ladder = first_stage(experiments, lambda record: same_failure(experiments.record, record))
    search = SettingSearch(experiments)
    found = nothing_found(stage, ladder)
    located: list[Location] = []

    def bisect() -> None:
        found["bisector"] = ask_bisector(experiments) if stage in ("decomposition", "inductor") else None

    def search_settings() -> None:
        cure = spelled(
            search.cure(stage, lambda record: record.verdict in CLEAN and not record.evidence.partly_eager)[0]
        )
        needs = spelled(search.needed())
        text = (
            f"Workaround, run and found clean: {', '.join(cure)}." if cure else "None of the settings tried cures it."
        )
        text += f" Of its own settings it needs {', '.join(needs) or 'none'}." if experiments.cell.settings else ""
        found.update({"cured_by": cure, "needs": needs, "settings": text})

    def locate() -> None:
        located.append(locate_failure(experiments))

    say("Searching settings and operations ...")
    work_through([bisect, search_settings, locate], lambda task: task(), experiments.pool.jobs)
    return {**found, **located[0]}


def explain_rounding(experiments: Experiments, say: Callable[[str], None]) -> Diagnosis:
    say("Trying each backend, then settings ...")
    stage, ladder = first_stage(experiments, lambda record: record.verdict in ("rounding", "inconclusive", *FAILING))
    cure, last = SettingSearch(experiments).cure(stage, lambda record: record.verdict == "identical")
    text = "None of the settings tried restores bitwise equality."
    if cure:
        text = f"Bitwise equality is restored by {', '.join(spelled(cure))}."
    elif last and last.verdict == "rounding":
        left = words.largest_difference(last.evidence.outputs)
        if found := left.differences:
            text += (
                f" With all of them, {found.differing:,} of {found.elements:,} elements of {left.path} still differ."
            )
    where = locate_rounding(experiments, experiments.record)
    return {**nothing_found(stage, ladder), "cured_by": spelled(cure), "settings": text, **where}


def nothing_found(stage: str | None, ladder: dict[str, str]) -> Diagnosis:
    where = location([], "There is no difference to explain.")
    return {"stage": stage, "ladder": ladder, "bisector": None, "cured_by": [], "needs": [], "settings": "", **where}


def explain(experiments: Experiments, say: Callable[[str], None]) -> Explanation:
    record = experiments.record
    found = nothing_found(None, {})
    if record.verdict in FAILING or (record.verdict != "unstable" and any(o.differs for o in record.evidence.outputs)):
        found = (explain_failure if record.verdict in FAILING else explain_rounding)(experiments, say)
    return {"id": record.id, "verdict": record.verdict, "reason": record.reason, **found}


def to_text(found: Explanation) -> str:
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
