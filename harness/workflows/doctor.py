"""`doctor`: every check, afresh, on each release and device that was asked for."""

from dataclasses import dataclass

from ..core.evidence import SelfCheck
from ..errors import MachineError
from ..hosts.execution.doctor import CHECKS
from ..hosts.execution.scheduling import work_through
from .planning import Planner


@dataclass(frozen=True)
class Examined:
    torch: str
    device: str
    check: SelfCheck


def examine(planner: Planner) -> list[Examined]:
    runner, releases = planner.runner, (axes := planner.axes()).releases()
    axes.check()
    found = []
    for release, device in ((r, d) for r in releases for d in planner.overrides.devices or axes.present):
        try:
            if device not in axes.present:
                raise MachineError("this machine has no CUDA GPU")
            runner.pool.provider.get(release, planner.requirements)
        except MachineError as error:
            found.append(Examined(release.name, device, SelfCheck("environment", False, str(error))))
            continue
        questions = [(name, release, planner.requirements, device) for name in CHECKS]
        checks = work_through(questions, lambda question: runner.doctor.check(*question, again=True), runner.pool.jobs)
        found += [Examined(release.name, device, check) for check in checks]
    return found
