"""Keeping a variant from tripping a GPU's own check of an operand, after which the process could not use it again."""

from __future__ import annotations

from typing import Any

import torch

from .. import torch_private
from ..numerics.rules.asserting import ASSERTING
from ..torch_private import DispatchMode


def on_cpu(value: object) -> object:
    if isinstance(value, torch.Generator):
        return None
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


class TryOnCpuFirst(DispatchMode):
    """There, such a check is an ordinary exception."""

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, object]) -> object:
        name = func.overloadpacket.__name__
        if func.namespace == "aten" and ASSERTING.search(name) and name != "_assert_tensor_metadata":
            cpu_args, cpu_kwargs = torch_private.tree_map(on_cpu, (args, kwargs))
            try:
                func(*cpu_args, **cpu_kwargs)
            except RuntimeError as error:
                if not isinstance(error, NotImplementedError) and "not implemented" not in str(error):
                    raise
        return func(*args, **kwargs)
