"""`doctor`: every check, afresh, on each release and device that was asked for."""

import itertools
from dataclasses import dataclass

from ...core.devices import packages
from ...core.evidence import SelfCheck
from ...core.judge import judge
from ..errors import MachineError
from ..planning.planner import Planner
from ..running.doctor import checks_for
from ..running.obstacles import device_obstacle
from ..running.scheduling import work_through


@dataclass(frozen=True)
class CheckedBuild:
    torch: str
    device: str
    check: SelfCheck


def check_builds(planner: Planner) -> list[CheckedBuild]:
    runner = planner.runner
    releases = (axes := planner.axes()).releases()
    axes.check()
    planner.apply_patch(releases)
    found = []
    for release, device in itertools.product(releases, planner.overrides.devices or axes.present):
        requirements = (*planner.requirements, *packages(device))
        try:
            if ruled_out := device_obstacle(device, release, runner.pool.machine):
                raise MachineError(judge(ruled_out).reason)
            runner.pool.provider.get(release, requirements)
        except MachineError as error:
            found.append(
                CheckedBuild(release.name, device, SelfCheck("environment", False, str(error)))
            )
            continue
        questions = [(name, release, requirements, device) for name in checks_for(device)]
        checks = work_through(
            questions,
            lambda question: runner.measurer.doctor.check(*question, again=True),
            runner.pool.jobs,
        )
        found += [CheckedBuild(release.name, device, check) for check in checks]
    return found
