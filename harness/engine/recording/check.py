"""Whether a recorded bundle gives, in eager, what the program itself got."""

from __future__ import annotations

import contextlib

from ...core.evidence import Stage
from ...core.jobs import CheckRecording, Digests
from ...core.protocol import Context
from ..bundles.bundle_case import BundleCase
from ..bundles.program import Program
from ..numerics.facts import ProgramFacts
from ..numerics.noise import Noise
from ..numerics.observe import unsteady_keys
from ..numerics.precision import Precision
from ..numerics.replay import Replay
from ..numerics.walk import Slot
from ..sides import settings
from .bundle import output_digests


def differing_outputs(program: Program, recorded: Digests) -> list[str]:
    """Uninitialised memory aside, and what the bundle does not repeat itself,
    such as a duration.
    """
    side = BundleCase(program).running_freely()
    wanted = {(number, path) for number, outputs in enumerate(recorded) for path in outputs}
    seen = side.plain(wanted)
    keys = []
    for number, outputs in enumerate(recorded):
        found = output_digests(
            [
                Slot(path, value, None)
                for (call, path), value in seen.values.items()
                if call == number
            ]
        )
        keys += [(number, path) for path in outputs if found.get(path) != outputs[path]]
    unsteady = unsteady_keys(seen, side.plain(wanted)) if keys else set()
    differing = [
        f"{path} of call {number + 1}" for number, path in keys if (number, path) not in unsteady
    ]
    return [] if differing and reads_uninitialised_memory(side) else differing


def reads_uninitialised_memory(case: BundleCase) -> bool:
    facts = ProgramFacts()
    with contextlib.suppress(Exception):  # Not every program can be replayed to its end.
        case.replay((), Replay(Noise(0, 1), Precision(), facts))
    return any(
        not undefined.bounded and not undefined.may_raise for undefined in facts.undefined.values()
    )


def check_recording(job: CheckRecording, context: Context) -> list[str]:
    settings.apply_shared(job.program.settings)
    program = Program(job.program)
    if program.lacks_triton():
        return []
    context.enter(Stage.EAGER)
    return differing_outputs(program, job.outputs)
