"""A training run's loss on both sides, and the band that rounding alone gives it."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable

from ..core.evidence import Losses
from ..numerics.compare import trouble
from ..numerics.envelope import LIMIT, numbers, real_dtype
from ..numerics.measure import figure
from ..numerics.noise import Noise
from ..numerics.observe import Observation
from ..numerics.precision import Precision
from ..numerics.replay import Replay
from .eager import EagerSide

REPLAYS = 6


def is_training(seen: Observation) -> bool:
    """Several calls that each give gradients, or change the state with a backward pass of their own."""
    return len({call for (call, _), role in seen.roles.items() if role == "gradient"}) > 1 or (
        seen.trains and len({call for call, _ in seen.roles}) > 1
    )


def loss_of(seen: Observation, path: str, calls: int) -> list[float]:
    values = (numbers(seen.values.get((call, path))) for call in range(calls))
    return [float(value) if value is not None and len(value) == 1 else float("nan") for value in values]


def measure_losses(
    side: EagerSide, eager: Observation, compiled: Callable[[bool], Observation], precision: Precision
) -> Losses | None:
    """The loss is the first result that is one floating number. `compiled` is asked for a run that follows nobody."""
    results = ((path, eager.values[call, path]) for (call, path), role in eager.roles.items() if role == "output")
    path = next((path for path, value in results if real_dtype(value) and getattr(value, "ndim", 0) == 0), None)
    if path is None:
        return None
    calls, free = len(side.program.calls), eager.trains  # Otherwise the script's own optimizer made each step's state.
    curves = [loss_of(seen, path, calls) for seen in (eager, compiled(free))]
    wanted, side.follows = [(call, path) for call in range(calls)], None
    if not free:  # The loss needs no backward pass, then.
        program = copy.copy(side.program)
        modes = (program.grad_mode(call).replace("backward", "enabled") for call in program.calls)
        program.calls = [{**call, "grad": mode} for call, mode in zip(program.calls, modes)]
        side = EagerSide(program)
    try:
        replays = [loss_of(side.replay(wanted, Replay(Noise(n, 1), precision)), path, calls) for n in range(REPLAYS)]
    except Exception as error:
        trouble(error)
        replays = [[float("nan")] * calls]
    band = [
        LIMIT * statistics.fmean((one - own) * (one - own) for one in rest) ** 0.5
        for own, *rest in zip(curves[0], *replays)
    ]
    return Losses(path, free, *(list(map(figure, values)) for values in (*curves, band)))
