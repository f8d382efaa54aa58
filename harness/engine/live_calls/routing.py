"""Where a call of a compiled function goes: to the compiled code, to eager,
or to an open `watch`.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ...core.call import Args, Kwargs
from .. import torch_private
from ..torch_private.compiled_functions import CompiledFunction, diverted_to
from ..torch_private.graphs import graph_hooks
from ..torch_private.shared_hooks import SharedHooks
from .aside import Side, judging_lock, on_side, this_thread
from .guard import NeedsCompiler, guarding

Receiver = Callable[[CompiledFunction, Any, dict[str, Any]], Any]


diversion = SharedHooks(lambda: [diverted_to(route), graph_hooks])
receivers: list[Receiver] = []  # The innermost gets the call.
os.register_at_fork(after_in_child=receivers.clear)  # Nobody would see a child's results.


def route(function: CompiledFunction, args: Args, kwargs: Kwargs) -> object:
    if guarding.is_on:
        raise NeedsCompiler
    # Dynamo may be looking on, and would trace any function called from here.
    if this_thread.side is not None:
        return (function.eager if this_thread.side is Side.EAGER else function.compiled)(
            *args, **kwargs
        )
    with on_side(Side.COMPILED):
        if not receivers or torch_private.repeats_a_call():
            return function.compiled(*args, **kwargs)
        # A GPU runs a backward pass in a thread of its own, for which the holder of the lock may be
        # waiting.
        if not judging_lock.acquire(blocking=torch_private.backward_pass() is None):
            return function.compiled(*args, **kwargs)
        try:
            return receivers[-1](function, args, kwargs)
        finally:
            judging_lock.release()
