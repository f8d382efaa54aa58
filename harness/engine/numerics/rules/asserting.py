"""Operators that check their operands on a GPU, where a failed check leaves the GPU unusable for
the whole process.

A replay, a run in float64 or a variant may give them operands that the program never does. So those
are tried on the CPU first, where the same check is an ordinary exception.
"""

from __future__ import annotations

from typing import Any

import torch

from ....core.call import Args, Kwargs
from ... import torch_private

# Only operators that mean the same on every device may stand here.
ASSERTING = frozenset(
    f"aten::{name}"
    for name in (
        "index",
        "index_put",
        "_index_put_impl",
        "_unsafe_index",
        "_unsafe_index_put",
        "take",
        "put",
        "index_select",
        "index_add",
        "index_copy",
        "index_fill",
        "index_reduce",
        "masked_scatter",
        "gather",
        "scatter",
        "scatter_add",
        "scatter_reduce",
        "repeat_interleave",
        "max_unpool2d",
        "max_unpool3d",
        "embedding",
        "embedding_renorm",
        "_embedding_bag",
        "_embedding_bag_forward_only",
        "nll_loss_forward",
        "nll_loss2d_forward",
        "multi_margin_loss",
        "multilabel_margin_loss_forward",
        "binary_cross_entropy",
        "multinomial",
        "bernoulli",
        "poisson",
        "_assert_async",
        "_functional_assert_async",
    )
)


class WouldAssert(RuntimeError):
    """The operator was not run on the GPU, since it would fail a check there."""


def is_on_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta")


def on_cpu(value: object) -> object:
    if isinstance(value, torch.Generator):
        return None
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def try_on_cpu(func: Any, args: Args, kwargs: Kwargs) -> None:
    if torch_private.schema(func).name.removesuffix("_") not in ASSERTING:
        return
    if not any(map(is_on_gpu, torch_private.tree_leaves((args, kwargs)))):
        return
    cpu_args, cpu_kwargs = torch_private.tree_map(on_cpu, (args, kwargs))
    try:
        with torch.random.fork_rng([]):
            func(*cpu_args, **cpu_kwargs)
    except (RuntimeError, IndexError) as error:
        lacks_kernel = isinstance(error, NotImplementedError) or "not implemented" in str(error)
        if not lacks_kernel:
            raise WouldAssert(str(error)) from error


class TryOnCpuFirst(torch_private.DispatchMode):
    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        try_on_cpu(func, args, kwargs)
        return func(*args, **kwargs)
