"""The tensors at which two runs are compared, each under a key that is the same in both.

They are the initial state, the data, each result and gradient of a module or of a call that code
outside torch makes into it, and what an optimizer leaves. Torch's own insides may differ between
the two runs, so a key that only one of them has is passed over.
"""

from __future__ import annotations

import abc
import collections
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...core.call import Args, Kwargs
from ...core.whole_runs import CallSketch, EventKind, Origin, Phase
from .. import torch_private
from ..numerics.rules.base import OperatorCall
from ..numerics.tensors import is_plain, tensors_in
from ..sides.generators import RandomState
from ..torch_private import run_hooks
from . import places, sketches
from .events import digest_of_tensors, tensors_within
from .steps import StepListener, Steps, parameters_of
from .tape import Tape

MOST_PARTS_OF_A_BASE = 8
# These hand a tensor's values to Python, where they can no longer be followed.
READING = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__", "__index__"}


@dataclass(frozen=True)
class Checkpoint:
    key: str
    tensor: torch.Tensor
    phase: Phase
    subject: str
    origin: Origin | None = None  # Where it is known without the tape.
    is_whole_storage: bool = False  # It stands for a view of it, which is all that the key names.


@dataclass(frozen=True)
class RandomDraws:
    """What one random operator was asked for, and what it gave."""

    generator: str
    arguments: str
    values: str


def fills_storage(tensor: torch.Tensor) -> bool:
    is_expanded = any(
        stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape)
    )
    return not is_expanded and tensor.nbytes == tensor.untyped_storage().nbytes()


def is_large_part(view: torch.Tensor, base: torch.Tensor) -> bool:
    """A tensor that is filled row by row is compared once it is used, and not after each row."""
    return view.numel() * MOST_PARTS_OF_A_BASE >= base.numel()


def position_of(generator: torch.Generator | None) -> str:
    state = RandomState.of_torch()
    return digest_of_tensors([generator.get_state()] if generator else [state.cpu, *state.cards])


class Checkpoints(StepListener, abc.ABC):
    keeps_values = False

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.tape = Tape(self.keeps_values, lambda: steps.is_followed, self.origin, self.draw)
        self.names = places.ModuleNames()
        self.counts = collections.Counter[str]()  # How often each key has been used in this event.
        self.events = 0
        self.calling: Origin | None = None  # Of the function of torch that is running.
        self.parameters: dict[int, tuple[weakref.ref[torch.Tensor], str, Origin]] = {}
        self.constructed = weakref.WeakSet[Any]()  # The storages of parameters not yet compared.
        self.layer_call: CallSketch | None = None  # Of the layer of torch that is running.

    @abc.abstractmethod
    def check(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Returns those in which both runs now hold the same values."""

    @abc.abstractmethod
    def check_settings(self, key: str, settings: dict[str, float], origin: Origin) -> None: ...

    @abc.abstractmethod
    def is_other_draw(self, key: str, draws: RandomDraws) -> bool: ...

    @abc.abstractmethod
    def end_event(self, kind: str) -> None: ...

    def install(self) -> list[Any]:
        """Returns the modes that the script has to run under."""
        self.steps.listeners.append(self)
        run_hooks.after_each_batch(self.steps.hook(self.after_batch))
        register = torch.nn.modules.module.register_module_parameter_registration_hook
        register(self.steps.hook(self.note_constructed))
        return [FunctionCalls(self), self.tape]

    def key(self, name: str) -> str:
        self.counts[name] += 1
        return f"{name} #{self.counts[name]}"

    def here(self, operator: str | None = None) -> Origin:
        modules = self.steps.modules
        return self.names.origin(modules[-1] if modules else None, operator)

    def origin_of_call(self, func: Any, args: Args, kwargs: Kwargs) -> Origin:
        initialiser = None if self.steps.modules else places.initialiser()
        origin = self.here((initialiser or func.__name__).strip("_"))
        if not self.keeps_values:
            return origin
        with run_hooks.unobserved():
            return replace(origin, call=self.layer_call or sketches.of_function(func, args, kwargs))

    def origin(self) -> Origin:
        if node := run_hooks.running_node():
            return places.origin_of_node(node)
        return self.calling or self.here()

    def draw(self, call: OperatorCall, run: Callable[[], Any]) -> tuple[Any, bool | None]:
        before = position_of(call.bound.get("generator"))
        result = run()
        if position_of(call.bound.get("generator")) == before:  # As in attention without dropout.
            return result, None
        numbers = [value for value in call.bound.values() if isinstance(value, (int, float))]
        drawn = filter(is_plain, tensors_in(result))
        draws = RandomDraws(before, repr(numbers), digest_of_tensors(drawn))
        return result, self.is_other_draw(self.key(f"{self.origin().line} {call.op.name}"), draws)

    def check_and_settle(self, checkpoints: list[Checkpoint]) -> None:
        checkpoints = [one for one in checkpoints if is_plain(one.tensor) and one.tensor.numel()]
        for checkpoint in self.check(checkpoints):
            self.tape.settle(checkpoint.tensor)

    def check_if_new(self, checkpoint: Checkpoint) -> None:
        if is_plain(checkpoint.tensor) and not self.tape.is_settled(checkpoint.tensor):
            self.check_storage(checkpoint)

    def check_in_any_case(self, checkpoint: Checkpoint) -> None:
        """The other run may have come to this value by other calls, and not have compared it."""
        if is_plain(checkpoint.tensor) and self.tape.is_settled(checkpoint.tensor):
            self.check_and_settle([checkpoint])
        else:
            self.check_if_new(checkpoint)

    def check_storage(self, checkpoint: Checkpoint) -> None:
        tensor = checkpoint.tensor
        base = torch_private.view_base(tensor)
        if fills_storage(tensor):
            self.check_and_settle([checkpoint])
        elif base is not None and fills_storage(base) and is_large_part(tensor, base):
            whole = replace(checkpoint, key=f"base of {checkpoint.key}", tensor=base)
            self.check_and_settle([replace(whole, is_whole_storage=True)])

    def check_results(
        self, name: str, results: list[torch.Tensor], of_module: bool = False
    ) -> None:
        key = self.key(name)
        check = self.check_in_any_case if of_module else self.check_if_new
        for number, result in enumerate(results):
            phase = self.steps.phase
            if phase == "data" and result.requires_grad:
                phase = "forward"
            check(Checkpoint(f"{key} [{number}]", result, phase, "the result"))
            is_new_leaf = result.requires_grad and name.endswith(" requires_grad_")
            if places.node_of(result) is not None or is_new_leaf:
                self.follow_gradient(f"{key} [{number}] of event {self.events}", result)

    def follow_gradient(self, name: str, tensor: torch.Tensor) -> None:
        def check(gradient: torch.Tensor | None) -> None:
            key = self.key(f"gradient of {name}")
            if gradient is not None:
                self.check_in_any_case(Checkpoint(key, gradient, "backward", "the gradient"))

        tensor.register_hook(self.steps.hook(check))

    def check_data(self, name: str, data: object) -> None:
        key = self.key(name)
        origin = self.here()
        self.check_and_settle(
            [
                Checkpoint(f"{key} [{number}]", tensor, "data", "the input", origin)
                for number, tensor in enumerate(tensors_within(data))
                if not tensor.requires_grad
            ]
        )

    def after_batch(self, batch: object) -> None:
        self.check_data("batch", batch)

    def note_constructed(self, module: object, name: str, parameter: torch.Tensor | None) -> None:
        if parameter is not None and not torch_private.is_lazy(parameter) and is_plain(parameter):
            self.constructed.add(parameter.untyped_storage())

    def is_initialising(self, tensors: list[torch.Tensor]) -> bool:
        """What a module starts with is compared once it is called, when it has a name."""
        if self.steps.modules or torch_private.backward_pass() is not None:
            return False
        if any(tensor.untyped_storage() in self.constructed for tensor in tensors):
            return True
        return places.is_constructing_module()

    def meet(self, tensor: torch.Tensor, name: str, origin: Origin) -> Iterator[Checkpoint]:
        """Yields the checkpoint of a parameter or a buffer that has not been met before."""
        known = self.parameters.get(id(tensor))
        if (
            (known and known[0]() is tensor)
            or torch_private.is_lazy(tensor)
            or not is_plain(tensor)
        ):
            return
        key = self.key(f"{origin.module} {name}")
        self.parameters[id(tensor)] = weakref.ref(tensor), name, origin
        self.constructed.discard(tensor.untyped_storage())
        if tensor.requires_grad and tensor.is_leaf:
            self.follow_gradient(key, tensor)
        yield Checkpoint(f"initial {key}", tensor, "initial state", f"`{name}`", origin)

    def meet_module(self, outermost: torch.nn.Module) -> None:
        if not self.names.add(outermost):
            return
        checkpoints: list[Checkpoint] = []
        for module in outermost.modules():
            origin = replace(self.names.origin(module), line=None)
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, tensor in own:
                checkpoints += self.meet(tensor, name, origin)
        self.check_and_settle(checkpoints)

    def before_outermost_call(self, target: object, inputs: object) -> None:
        owner = getattr(target, "__self__", target)
        if isinstance(owner, torch.nn.Module):
            self.meet_module(owner)
        self.check_data("input", inputs)

    def before_module(self, module: torch.nn.Module, args: Args) -> None:
        self.meet_module(module)
        if self.keeps_values and sketches.is_layer_of_torch(module):
            self.layer_call = sketches.of_layer(module, args)

    def after_module(self, module: torch.nn.Module, result: object) -> None:
        self.layer_call = None
        name = f"module {self.names.origin(module).module}"
        self.check_results(name, tensors_within(result), of_module=True)
        for buffer_name, buffer in module.named_buffers(recurse=False):
            key = self.key(f"{name} {buffer_name}")
            self.check_if_new(Checkpoint(key, buffer, self.steps.phase, f"`{buffer_name}`"))

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        origin = self.here(f"{type(optimizer).__name__}.step")
        for group in optimizer.param_groups:
            settings = {name: value for name, value in group.items() if isinstance(value, float)}
            self.check_settings(self.key("settings"), settings, origin)

        for parameter in parameters_of(optimizer):
            self.check_and_settle(list(self.meet(parameter, "parameter", Origin())))
            key = self.key("gradient before the update")
            if parameter.grad is not None:
                self.check_if_new(Checkpoint(key, parameter.grad, "optimizer", "the gradient"))

    def check_update(self, optimizer: torch.optim.Optimizer) -> None:
        operator = f"{type(optimizer).__name__}.step"
        line = places.users_line()
        checkpoints = []
        for parameter in parameters_of(optimizer):
            _, name, origin = self.parameters.get(id(parameter), (None, "parameter", Origin()))
            call = sketches.of_optimizer(optimizer, parameter) if self.keeps_values else None
            origin = replace(origin, operator=operator, line=line, call=call)
            key = self.key("update")
            checkpoints.append(Checkpoint(key, parameter, "optimizer", f"`{name}`", origin))
            for part, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    subject = f"`{part}` of `{name}`"
                    checkpoints.append(
                        Checkpoint(f"{key} {part}", value, "optimizer", subject, origin)
                    )
        self.check_and_settle(checkpoints)

    def after_event(self, kind: EventKind, subject: Any) -> None:
        if kind == "update":
            self.check_update(subject)
        self.end_event(kind)
        self.events += 1
        self.counts.clear()

    def finish(self) -> None:
        self.end_event("end")

    def after_function(self, name: str, caller: str, result: object) -> None:
        results = list(filter(is_plain, tensors_in(result)))
        # A kernel that torch does not know may be about to write to new memory.
        if "empty" not in name and not self.is_initialising(results):
            self.check_results(f"{caller} {name}", results)


class FunctionCalls(TorchFunctionMode):
    """Sees each outermost call of a function of torch."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        super().__init__()
        self.checkpoints = checkpoints
        self.check_results = checkpoints.steps.hook(checkpoints.check_results)
        self.after_function = checkpoints.steps.hook(checkpoints.after_function)

    def __torch_function__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        run = functools.partial(func, *args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("", "__get__", "__set__") or not self.checkpoints.steps.is_followed:
            return run()
        caller = places.caller_outside_torch(sys._getframe(1))
        if caller and name in READING:
            self.check_results(f"{caller} {name}", tensors_in(args[0]))

        origin = self.checkpoints.origin_of_call(func, args, kwargs or {})
        is_new = torch_private.nodes_made_from_now()
        outer, self.checkpoints.calling = self.checkpoints.calling, origin
        try:
            result = run()
        finally:
            self.checkpoints.calling = outer

        results = tensors_in(result)
        places.mark_nodes(results, is_new, origin)
        if caller and results:
            self.after_function(name, caller, result)
        return result
