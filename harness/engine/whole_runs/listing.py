"""Naming the operators that a compiler would be given: those of compiled calls and of backward."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...core.call import Args, Kwargs
from .. import torch_private
from .steps import Steps


class OperatorListing(torch_private.DispatchMode):
    def __init__(self, steps: Steps, path: Path) -> None:
        super().__init__()
        self.steps = steps
        self.file = path.open("w", encoding="utf-8", buffering=1)
        self.listed: set[str] = set()

    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        is_compiled = self.steps.depth or torch_private.backward_pass() is not None
        if is_compiled and self.steps.is_followed and not func.is_view:
            # The compiler sees an operator that works in place as the one that does not.
            name = str(func.overloadpacket).removesuffix("_")
            if name.startswith("aten.") and name not in self.listed:
                self.listed.add(name)
                self.file.write(f"{name}\n")
        return func(*args, **kwargs)
