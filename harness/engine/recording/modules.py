"""Source for a live nn.Module: its constructor's call, then whatever was changed afterwards."""

from __future__ import annotations

import contextlib
import copy
import inspect
import types
from typing import Any

import torch

from ...core.call import Args, Kwargs
from ...core.failures import Refusal
from .. import torch_private
from ..numerics.walk import attribute, fields, member, simple
from .source import spread
from .writer import BaseWriter

CONSTRUCTED = "__constructed__"
MISSING = object()


class Construction:
    """The arguments that a module was made with. Copies of the module keep them; pickles do not."""

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self.args = args
        self.kwargs = kwargs

    def __deepcopy__(self, memo: dict[int, object]) -> Construction:
        return copy.copy(self)

    def __copy__(self) -> Construction:
        return Construction(self.args, self.kwargs)

    def __reduce__(self) -> Any:
        return bool, ()


def note_constructions() -> None:
    """Notes how modules are constructed, for the rest of this process."""

    def new(cls: type, *args: object, **kwargs: object) -> object:
        module: Any = object.__new__(cls)
        vars(module)[CONSTRUCTED] = Construction(args, kwargs)
        return module

    torch.nn.Module.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]


def guess_construction(module: Any) -> Construction:
    """Most modules keep each argument as an attribute. A wrong guess is put right afterwards."""
    if isinstance(module, torch.nn.Sequential):
        return Construction(list(module), {})
    kwargs = {}
    for name, parameter in list(inspect.signature(type(module).__init__).parameters.items())[1:]:
        value = (
            getattr(module, name, MISSING)
            if name not in ("device", "dtype", "modules")
            else MISSING
        )
        if isinstance(parameter.default, bool) and value is not MISSING:
            value = value is not None and value is not False
        if (
            value is not MISSING
            and not inspect.ismethod(value)
            and repr(value) != repr(parameter.default)
        ):
            kwargs[name] = value
    return Construction((), kwargs)


def constructor(writer: BaseWriter, module: Any) -> str:
    def inline(value: Any, hint: str) -> str:
        value = writer.catalog.unwrap(value)
        if known := writer.expression_of(value):
            return known
        if isinstance(value, torch.nn.Module):
            return constructor(writer, value)
        if isinstance(value, torch.Tensor):
            return writer.blank(value)
        if isinstance(value, types.GeneratorType):
            return inline(list(module.children()) or list(module.parameters()), hint)
        return writer.literal(value, hint, inline) or writer.write(value, hint)

    made = vars(module).get(CONSTRUCTED) or guess_construction(module)
    return spread(
        f"{writer.write(type(module))}(", writer.arguments(made.args, made.kwargs, inline), ")"
    )


def is_frozen(module: torch.nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def write_module(writer: BaseWriter, module: Any, hint: str, name: str | None) -> str:
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)) or hasattr(
        module, "parametrizations"
    ):
        raise Refusal(
            f"a {type(module).__name__} has no source of its own; save it with "
            "repromatrix.capture instead"
        )
    name = name or writer.source.new_name(hint if hint != "value" else "net", module)
    cls = writer.write(type(module))
    try:
        writer.assign(module, hint, constructor(writer, module), name)
    except Exception:  # Without its constructor, everything is set afterwards.
        writer.assign(module, hint, f"{cls}.__new__({cls})", name)
        writer.source.run(f"torch.nn.Module.__init__({name})")
    rebuilt = writer.source.evaluate(name)
    dtypes, had = (
        {p.dtype for p in m.parameters() if p.is_floating_point()} for m in (module, rebuilt)
    )
    if len(dtypes) == 1 and had and had != dtypes:
        writer.source.run(f"{name}.to({dtypes.pop()})")
    if is_frozen(module) and not is_frozen(rebuilt):
        writer.source.run(f"{name}.requires_grad_(False)")
    Reconciler(writer).module(module, rebuilt, name)
    return name


class Reconciler:
    """Emits the statements that make a rebuilt object equal to the live one."""

    def __init__(self, writer: BaseWriter) -> None:
        self.writer = writer
        self.run = writer.source.run
        self.taken: set[int] = set()

    def module(self, live: Any, rebuilt: Any, path: str) -> None:
        self.writer.remember(live, path)
        self.taken.add(id(rebuilt))
        if live.training != rebuilt.training:
            self.run(f"{path}.{'train' if live.training else 'eval'}()")
        had = {name: value for name, value, _ in torch_private.module_members(rebuilt)}
        members = {name: value for name, value, _ in torch_private.module_members(live)}
        buffers = torch_private.buffer_names(live)
        for name in had.keys() - members.keys():
            if not torch_private.is_compiler_bookkeeping(name):
                self.run(f"delattr({path}, {name!r})")
        for name, value in members.items():
            value = self.writer.catalog.unwrap(value)
            own_forward = (
                name == "forward"
                and getattr(value, "__self__", None) is live
                and value.__name__ == name
            )
            if torch_private.is_compiler_bookkeeping(name) or own_forward:
                continue
            if not self.matches(
                value, self.writer.catalog.unwrap(had.get(name, MISSING)), member(path, live, name)
            ):
                text = self.writer.write(value, name)
                if name in buffers:
                    self.run(f"{path}.register_buffer({name!r}, {text})")
                else:
                    plain = attribute(path, name) == f"{path}.{name}"
                    self.run(
                        f"{path}.{name} = {text}" if plain else f"setattr({path}, {name!r}, {text})"
                    )
        self.hooks(live, rebuilt, path)

    def hooks(self, live: torch.nn.Module, rebuilt: torch.nn.Module, path: str) -> None:
        present = [method for method, _, _ in torch_private.module_hooks(rebuilt)]
        for method, hook, with_kwargs in torch_private.module_hooks(live):
            if hasattr(hook, "belongs_to_capture"):
                continue
            if method in present:
                present.remove(method)
            else:
                option = ", with_kwargs=True" if with_kwargs else ""
                self.run(f"{path}.{method}({self.writer.write(hook, 'hook')}{option})")

    def matches(self, live: Any, rebuilt: Any, path: str, depth: int = 0) -> bool:
        """Whether the rebuilt value will do, once its tensors are filled and its
        parts put right.
        """
        stateful = isinstance(live, (torch.Tensor, torch.nn.Module))
        if stateful and (known := self.writer.expression_of(live)):
            return rebuilt is live or self.writer.source.evaluate(known) is rebuilt
        is_shared = id(rebuilt) in self.taken or live is rebuilt
        if type(live) is not type(rebuilt) or (stateful and is_shared):
            return isinstance(live, str) and live == rebuilt
        if isinstance(live, torch.Tensor):
            return self.tensor(live, rebuilt, path)
        if isinstance(live, torch.nn.Module):
            if live.extra_repr() != rebuilt.extra_repr():
                return False
            self.module(live, rebuilt, path)
            return True
        return self.value_matches(live, rebuilt, path, depth)

    def value_matches(self, live: object, rebuilt: Any, path: str, depth: int) -> bool:
        """It is meant for two values of one type, which is neither a tensor nor a module."""
        if live is rebuilt or depth > 8 or isinstance(live, torch.device):
            return True
        if simple(live) is not NotImplemented:
            return repr(live) == repr(rebuilt)
        if isinstance(live, (list, tuple)):
            pairs = [(a, b, f"{path}[{i}]") for i, (a, b) in enumerate(zip(live, rebuilt))]
            return len(live) == len(rebuilt) and all(
                self.matches(*pair, depth + 1) for pair in pairs
            )
        if isinstance(live, dict):
            return list(live) == list(rebuilt) and all(
                self.matches(live[k], rebuilt[k], f"{path}[{k!r}]", depth + 1) for k in live
            )
        if isinstance(live, (types.FunctionType, types.MethodType)):
            return getattr(live, "__code__", None) is getattr(rebuilt, "__code__", None)
        ours = fields(live)
        theirs = fields(rebuilt)
        with contextlib.suppress(Refusal):
            return ours.keys() == theirs.keys() and all(
                self.matches(ours[k], theirs[k], attribute(path, k), depth + 1) for k in ours
            )
        return False

    def tensor(self, live: torch.Tensor, rebuilt: torch.Tensor, path: str) -> bool:
        lazy = torch_private.is_lazy(live)
        if not lazy and (live.shape != rebuilt.shape or live.layout != rebuilt.layout):
            return False
        if live.dtype != rebuilt.dtype:
            self.run(f"{path}.data = {path}.data.to({live.dtype})")
        if live.requires_grad != rebuilt.requires_grad and rebuilt.is_leaf:
            self.run(f"{path}.requires_grad_({live.requires_grad})")
        self.taken.add(id(rebuilt))
        self.writer.keep(live, rebuilt, path)
        return True
