"""Plain Python in place of torch's control-flow operators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from .. import torch_private


def cond(pred: object, true_fn: Any, false_fn: Any, operands: Any = ()) -> object:
    return (true_fn if pred else false_fn)(*operands)


def while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> object:
    while cond_fn(*carried_inputs):
        carried_inputs = tuple(body_fn(*carried_inputs))
    return tuple(carried_inputs)


@contextlib.contextmanager
def plain_control_flow(namespace: dict[str, object]) -> Iterator[None]:
    """Torch's own compile themselves even in eager, and so cannot be replayed. These are what it documents them as."""
    with contextlib.ExitStack() as stack:
        for plain in (cond, while_loop):
            owners = torch_private.control_flow_owners(plain.__name__)
            real = [getattr(owner, plain.__name__) for owner in owners]
            imported = {name: plain for name, value in namespace.items() if any(value is one for one in real)}
            stack.callback(namespace.update, {name: namespace[name] for name in imported})
            namespace.update(imported)
            for owner in owners:
                stack.enter_context(mock.patch.object(owner, plain.__name__, plain))
        yield
