"""Finding one operator that, left to eager's own kernel, makes a script's compiled calls pass."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ...core.jobs import WatchScript
from ...core.judge import judge
from ...core.verdict import CLEAN
from ...core.whole_runs import OperatorWorkaround, RunPart
from ..running.as_written import gather, tallies_of
from .runs import FREE, ScriptRuns
from .sides import RunSide

# The key of a cached graph does not say which operators were left out.
OPENING = (
    "import torch._inductor.compile_fx, torch._inductor.lowering",
    "torch._inductor.config.fx_graph_cache = False",
)
# A process that has compiled before has a copy of the table. A user's own has not.
FORGET_TABLE = "torch._inductor.decomposition.fast_random_decomps.cache_clear()"


def lines_for(operators: Sequence[str]) -> list[str]:
    lines = list(OPENING)
    for name in operators:
        table = "torch._inductor.decomposition.decompositions"
        lines += [
            f"torch._decomp.remove_decompositions({table}, [torch.ops.{name}])",
            f"torch._inductor.lowering.make_fallback(torch.ops.{name}, warn=False)",
        ]
    return lines


def passes(runs: ScriptRuns, side: RunSide, part: RunPart, lines: list[str], isolate: bool) -> bool:
    with (
        runs.task(side, part, lines, judges=True) as task,
        runs.performed(replace(task, isolate=isolate)) as outcome,
    ):
        assert isinstance(task.job, WatchScript)
        evidence, script = gather(outcome, tallies_of(outcome), task.job)
    is_clean = judge(replace(evidence, script=script)).verdict in CLEAN
    return is_clean and not evidence.partly_eager


def find_workaround(runs: ScriptRuns, side: RunSide, part: RunPart) -> OperatorWorkaround | None:
    """`part` ends a run after the step that fails. The search gets the time of one cell.

    The operator that it ends at is tried on the whole script, in a new process with an empty cache.
    """
    deadline = time.monotonic() + runs.measurer.pool.settings.timeout
    operators = runs.operators(side, part)
    while len(operators) > 1 and time.monotonic() < deadline:
        half, rest = operators[: len(operators) // 2], operators[len(operators) // 2 :]
        is_among_half = passes(runs, side, part, [*lines_for(half), FORGET_TABLE], isolate=False)
        operators = half if is_among_half else rest

    if len(operators) != 1:
        return None
    lines = lines_for(operators)
    is_verified = passes(runs, side, FREE, lines, isolate=True)
    return OperatorWorkaround(operators[0], lines) if is_verified else None
