"""Source for live values: what the compiled code can reach is written so that build() makes it
again.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
from typing import Any

import torch

from ...core.failures import Refusal
from .. import torch_private
from ..numerics.tensors import is_subclass_instance, subclass_fields
from ..numerics.walk import fields
from . import definitions, modules
from .source import spread
from .writer import BaseWriter


def given_options(optimizer: torch.optim.Optimizer) -> dict[str, object]:
    """The learning rate, and the other arguments of its constructor that do not
    have their default.
    """
    constructor = type(optimizer).__init__
    code = getattr(constructor, "__wrapped__", constructor).__code__
    accepted = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    options = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    rate = {"lr": options["lr"]} if "lr" in options else {}
    defaults = type(optimizer)([torch.zeros(1)], **rate).defaults
    return {
        key: value
        for key, value in options.items()
        if key == "lr" or repr(value) != repr(defaults.get(key))
    }


class Writer(BaseWriter):
    def write(self, value: Any, hint: str = "value", name: str | None = None) -> str:
        value = self.catalog.unwrap(value)
        text = self.expression_of(value) or self.literal(value, hint) or self.reference(value, hint)
        if text:
            return text
        if isinstance(value, torch.Tensor):
            name = self.assign(value, hint, self.blank(value), name)
            if is_subclass_instance(value) and (state := subclass_fields(value)):
                self.source.run(spread(f"vars({name}).update(", self.arguments((), state), ")"))
            self.keep(value, self.source.evaluate(name), name)
            return name
        if isinstance(value, torch.nn.Module):
            return modules.write_module(self, value, hint, name)
        if isinstance(value, torch.optim.Optimizer):
            return self.assign(value, hint, self.optimizer(value), name)
        if isinstance(value, torch.Generator):
            where = "" if self.catalog.placement.stays_on_cpu(value) else "DEVICE"
            name = self.assign(value, hint, f"torch.Generator({where})", name)
            self.source.run(f"{name}.manual_seed({value.initial_seed()})")
            return name
        return self.instance(value, hint, name)

    def reference(self, value: Any, hint: str) -> str | None:
        """Modules, classes and everything callable that is not a model."""
        if isinstance(value, types.ModuleType):
            return self.source.module(value)
        if isinstance(value, (torch.Tensor, torch.nn.Module)):
            return None
        if definition := self.catalog.find(value):
            return definitions.define(self, value, definition, hint)
        if id(value) in self.catalog.transforms:
            return definitions.transform(self, value, hint)
        if isinstance(value, functools.partial):
            return spread(
                f"{self.write(functools.partial)}(",
                self.arguments((value.func, *value.args), value.keywords),
                ")",
            )
        return self.source.library_name(value) or self.made_at_run_time(value)

    def made_at_run_time(self, value: object) -> str | None:
        owner = getattr(value, "__self__", None)
        if isinstance(value, (types.MethodType, types.BuiltinMethodType)) and owner is not None:
            method = "__call__" if torch_private.called_module(value) is owner else value.__name__
            hint = "net" if isinstance(owner, torch.nn.Module) else "owner"
            return f"{self.write(owner, hint)}.{method}"
        if isinstance(value, type) and hasattr(value, "_fields"):
            return self.assign(
                value,
                value.__name__,
                f"{self.write(collections.namedtuple)}({value.__name__!r}, {value._fields!r})",
            )
        if isinstance(value, (type, types.FunctionType)):
            raise Refusal(
                f"{value.__qualname__} is made at run time, so its source cannot be found"
            )
        return None

    def optimizer(self, optimizer: torch.optim.Optimizer) -> str:
        """Its state travels with the first call."""
        groups = [self.parameter_group(optimizer, group) for group in optimizer.param_groups]
        first = spread("[", groups, "]") if groups[0].startswith("{") else groups[0]
        return spread(
            f"{self.write(type(optimizer))}(",
            [first, *self.arguments((), given_options(optimizer))],
            ")",
        )

    def parameter_group(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> str:
        """Writes only its parameters, where it is the only group and has no options of its own."""
        parameters = self.parameters(group["params"])
        options = {key: value for key, value in group.items() if key != "params"}
        own = {
            key: value
            for key, value in options.items()
            if repr(value) != repr(optimizer.defaults.get(key))
        }
        if not own and len(optimizer.param_groups) == 1:
            return parameters
        entries = [f"{key!r}: {self.write(value, key)}" for key, value in own.items()]
        return spread("{", [f"'params': {parameters}", *entries], "}")

    def parameters(self, tensors: list[torch.Tensor]) -> str:
        identities = list(map(id, tensors))
        for live, expression in self.known.values():
            if isinstance(live, torch.nn.Module) and list(map(id, live.parameters())) == identities:
                return f"{expression}.parameters()"
        return self.write(tensors, "parameter")

    def instance(self, value: Any, hint: str, name: str | None) -> str:
        kind = type(value)
        try:
            object.__new__(kind)
        except TypeError:
            if not isinstance(value, types.SimpleNamespace):
                raise Refusal(
                    f"the compiled code uses `{hint}`, a {kind.__name__}, "
                    "which cannot be written as source"
                ) from None
        state = fields(value)
        cls = self.write(kind)
        declared = (
            [field.name for field in dataclasses.fields(value) if field.init]
            if dataclasses.is_dataclass(value)
            else None
        )
        if isinstance(value, types.SimpleNamespace) or (
            declared == list(state) and not hasattr(value, "__post_init__")
        ):
            return self.assign(value, hint, spread(f"{cls}(", self.arguments((), state), ")"), name)
        name = self.assign(value, hint, f"object.__new__({cls})", name)
        if hasattr(value, "__dict__") and state:
            self.source.run(spread(f"vars({name}).update(", self.arguments((), state), ")"))
        for key, part in {} if hasattr(value, "__dict__") else state.items():
            self.source.run(f"object.__setattr__({name}, {key!r}, {self.write(part, key)})")
        return name
