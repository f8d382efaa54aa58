"""From `hunt`'s options to what it hunts in, checked before any time is spent."""

from collections.abc import Sequence
from pathlib import Path

from ...core.devices import packages, torch_device
from ...core.flags import DEFAULT_CANDIDATE
from ...core.jobs import ListOperators
from ...core.judge import judge
from ...core.programs import GeneratedProgram, Statement, StatementTemplate, TensorSpec
from ...core.verdict import CLEAN
from ..errors import InputError, NoAnswer, suggest
from ..files import digest_of, own_code, read_json, write_json
from ..planning.planner import Planner
from ..running.obstacles import device_obstacle
from ..running.pool import WorkerPool
from .examining import Examiner, Target

SIMPLEST = GeneratedProgram(
    [("x", TensorSpec([8], "float32"))],
    [Statement("add", "value", "{0} + 1", ["x"], "float32", "y")],
    ["y"],
)


def target_of(planner: Planner) -> Target:
    """One release, device and flag set.

    By default: the newest release of matrix.yaml, and a GPU if there is one.
    """
    axes = planner.axes()
    given = planner.overrides
    releases = axes.releases()
    flag_sets = axes.named_flag_sets(given.flags or ["default"], planner.matrix.file.flags or {})
    for name, settings in flag_sets.items():
        if settings.get("candidate", DEFAULT_CANDIDATE) != DEFAULT_CANDIDATE:
            axes.problems.append(
                "--flags: `hunt` compiles with torch.compile, "
                f"and {name} chooses another candidate."
            )
    if (given.releases and len(releases) > 1) or len(given.devices) > 1 or len(given.flags) > 1:
        axes.problems.append(
            "`hunt` takes one release, one device and one flag set. Run it once for each."
        )
    axes.check()
    release = max(releases, key=lambda release: release.order)
    ((name, settings),) = flag_sets.items()
    return Target(
        release,
        (given.devices or axes.present)[-1],
        name,
        settings,
        planner.runner.options.variables,
    )


def require_compiler(pool: WorkerPool, target: Target) -> None:
    """Checks that the compiler works, since otherwise every program would be a suspect, or none."""
    obstacle = device_obstacle(target.device, target.release, pool.machine)
    if obstacle is None:
        pool.provider.get(target.release, packages(target.device))
    found = (
        judge(obstacle)
        if obstacle
        else Examiner(pool, target).examine(SIMPLEST, target.settings).judgement
    )
    if found.verdict not in CLEAN:
        raise NoAnswer(
            f"Nothing was hunted, since even `x + 1` is `{found.verdict}` here. {found.reason}"
        )


def templates_file(pool: WorkerPool, target: Target) -> Path:
    """It is made once for each build of torch and kind of device."""
    build = pool.provider.get(target.release, packages(target.device)).identity
    job = ListOperators(torch_device(target.device))
    path = pool.settings.root / "operators" / f"{digest_of(build, job.device, own_code())}.json"
    if read_json(path, list[StatementTemplate]) is None:
        pool.say("Reading torch's table of operators ...")
        write_json(path, pool.perform(target.task(job)).value("reading torch's table of operators"))
    return path


def operator_names(written: Sequence[str], templates: Path) -> list[str]:
    """Reads operators from any usual spelling, such as aten.add.Tensor, torch.nn.functional.pad or
    add_.
    """
    known = {template.operator for template in read_json(templates, list[StatementTemplate]) or ()}
    names = []
    problems = []
    for text in " ".join(written).replace(",", " ").split():
        parts = [part.strip("_") for part in text.replace("::", ".").split(".")]
        if name := next((part for part in reversed(parts) if part in known), None):
            names.append(name)
        else:
            hint = suggest(parts[-1], known, listing=False)
            problems.append(
                (
                    f'--ops: no program can be generated with an operator called "{text}". {hint}'
                ).strip()
            )
    if problems:
        raise InputError(*problems)
    return names
