"""torch.export and AOTInductor.

It is for inference, and keeps a copy of the weights where nobody can look.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ....core import flags, words
from ....core.devices import INTERPRETER
from ....core.evidence import Evidence, Failure, Proof
from ....core.failures import Unavailable, describe_error
from ....core.jobs import RunCell
from ....core.protocol import Context
from ... import torch_private
from ...numerics.observe import Observation, fingerprint
from ...numerics.walk import walk
from ..program import Instance
from ..run import Run
from .torch_compile import TorchCompile


def form(value: Any) -> object:
    return (
        (value.dtype, value.shape, value.stride())
        if isinstance(value, torch.Tensor)
        else repr(value)
    )


class AotInductor(TorchCompile):
    def __init__(self, job: RunCell, context: Context) -> None:
        super().__init__(job, context)
        if not torch_private.optional("torch._inductor", "aoti_load_package"):
            raise Unavailable(f"torch {torch.__version__} lacks AOTInductor's packages")
        if job.program.device == INTERPRETER:
            raise Unavailable(
                "AOTInductor needs compiled kernels, which Triton's interpreter does not make"
            )
        if self.settings.get("dynamic") or not flags.uses_inductor(self.settings):
            raise Unavailable("AOTInductor takes neither `dynamic` nor another backend")

    def build(self, instance: Instance) -> Callable[..., Any]:
        """Each shape and each state of the weights gets a package of its own."""
        packages: dict[str, Callable[..., Any]] = {}

        def call(*args: Any, **kwargs: Any) -> object:
            with torch_private.outside_modes():
                state = [fingerprint(slot.value) for slot in instance.state()]
            key = repr([state, [form(slot.value) for slot in walk([args, kwargs], "call")]])
            if key not in packages:
                names = {"torch": torch, "fn": instance.entry, "args": args, "kwargs": kwargs}
                try:
                    names["exported"] = eval(flags.export_call("fn"), names)
                except Exception as error:
                    raise Unavailable(
                        f"torch.export cannot capture it: {words.exception(describe_error(error))}"
                    ) from error
                packages[key] = eval(flags.package_call(self.settings, "exported"), names)
            return packages[key](*args, **kwargs)

        return call

    def observe(self, run: Run) -> Observation:
        eager = run.follows or Observation()
        program = run.program
        if eager.stateful or any(program.grad_mode(call) == "backward" for call in program.calls):
            raise Unavailable(
                "AOTInductor shows neither gradients nor changes to a model's state, "
                "and this has them"
            )
        return super().observe(run).outside_autograd(eager)

    def evidence(self, failure: Failure | None) -> Evidence:
        return replace(super().evidence(failure), proof=Proof(), compilation=None)


CANDIDATE = AotInductor
