"""The operators of a live call that fails, from which the driver makes a bundle that needs only
torch.
"""

from __future__ import annotations

import json

import torch

from ...core.files import write_atomically
from ...core.jobs import FailingTrace
from ...core.protocol import Context
from ...core.serial import to_json
from .. import torch_private
from ..live_calls.live_call import LiveCall
from ..numerics.walk import tensor_slots, walk
from ..recording import global_settings
from ..recording.tracing import Tracer
from ..sides.modes import GRAD, in_modes
from ..torch_private import compiled_functions


def write_trace(live: LiveCall, has_backward: bool, context: Context) -> None:
    """Of several ranks that fail, the first to get here writes it."""
    case = live.case
    with live.snapshot.copy() as call, in_modes(case.modes), case.guarded():
        tracer = Tracer("", {}, keeps_state_apart=False)
        with tracer:
            out = call.target(*call.args, **call.kwargs)

    arguments = (
        compiled_functions.compile_arguments(live.subject.context) if live.subject.context else {}
    )
    changed = global_settings.changed_since(global_settings.defaults())
    settings = global_settings.with_arguments(changed, arguments, torch_private.backends())
    grad = "backward" if has_backward else "enabled" if case.modes[GRAD] else "none"
    trace = FailingTrace(
        tracer.traced_call(tensor_slots(walk(out, "out")), calls=1, grad=grad),
        {key: value for key, value in settings.items() if global_settings.is_plain_data(value)},
        is_packaged=live.subject.has_own_state,
    )
    try:
        with context.path("values.pt").open("xb") as file:
            torch.save([tracer.values], file)
    except FileExistsError:
        return
    write_atomically(context.path("trace.json"), json.dumps(to_json(trace)))
