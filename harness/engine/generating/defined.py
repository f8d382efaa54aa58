"""Whether torch defines all that a program does, so that any difference in it is the compiler's
fault.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from ...core.call import Args, Kwargs
from ...core.programs import GeneratedProgram
from .. import torch_private
from ..numerics.precision import Precision
from ..numerics.rules import classify
from ..numerics.rules.base import Kind, OperatorCall
from ..numerics.tensors import dtype_name, is_plain, tensors_in
from .tensors import DTYPES, make_calls

MODULE = "generated_programs"
MOST_ELEMENTS = 5000
LARGEST_VALUE = 30_000  # Far from where a signed integer of 32 bits overflows, and within float16.
NUDGE = 1e-4
# The most by which a nudge of the inputs may move a gradient, against its largest element.
SMOOTH_GRADIENT = 0.02


class NotDefined(Exception):
    """The message says what the program does that no result could be held against."""


def places_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the places of a tensor's elements in its storage."""
    everywhere = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    return everywhere.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def require_orderless_write(target: torch.Tensor, call: OperatorCall) -> None:
    """Where elements overlap, the result depends on the order in which they are written."""
    places = places_of(target)
    if not target.is_contiguous() and places.unique().numel() < places.numel():
        raise NotDefined("it writes to a tensor whose elements overlap")
    others = [
        one
        for one in call.tensors
        if torch_private.storage_id(one) == torch_private.storage_id(target)
    ]
    for other in others[1:]:
        is_same_element = torch.Tag.pointwise in call.op.func.tags and torch.equal(
            places_of(other), places
        )
        if not is_same_element and torch.isin(places_of(other), places).any():
            raise NotDefined("it reads from the memory that it writes to")


def leaves_graph(call: OperatorCall) -> bool:
    """A shape or a number that depends on the values ends dynamo's graph."""
    tags = call.op.func.tags
    if call.op.name in ("index", "index_put"):
        return any(
            index.dtype in (torch.bool, torch.uint8) for index in tensors_in(call.bound["indices"])
        )
    return torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags


def has_unchecked_sizes(call: OperatorCall) -> bool:
    """The kernels of batch norm leave it to their caller to give one parameter for each channel."""
    if "batch_norm" not in call.op.name or "input" not in call.bound:
        return False
    parameters = tensors_in(
        [call.bound.get(name) for name in ("weight", "bias", "running_mean", "running_var")]
    )
    return any(parameter.shape != call.bound["input"].shape[1:2] for parameter in parameters)


class OnlyDefined(torch_private.DispatchMode):
    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        call = OperatorCall(classify(func), args, kwargs, Precision())
        if call.kind is Kind.RANDOM or leaves_graph(call):
            raise NotDefined(f"it calls {call.op.name}")
        if has_unchecked_sizes(call):
            raise NotDefined(f"it gives {call.op.name} sizes that do not fit")
        if call.kind is not Kind.EMPTY and (undefined := call.rule.undefined(call)):
            raise NotDefined(f"its result is undefined for {undefined.reason}")
        for target in call.mutated:
            require_orderless_write(target, call)
        return func(*args, **kwargs)


def require_ordinary(value: object) -> None:
    if (
        not isinstance(value, torch.Tensor)
        or not is_plain(value)
        or dtype_name(value.dtype) not in DTYPES
    ):
        raise NotDefined("a value is no ordinary tensor")
    if not 0 < value.numel() <= MOST_ELEMENTS:
        raise NotDefined("a tensor is empty, or large")
    if not float(value.detach().double().abs().max()) <= LARGEST_VALUE:
        raise NotDefined("a value is large, or not finite")


def load(program: GeneratedProgram, file: str = "model.py") -> Callable[..., object]:
    """Dynamo imports a function's module by name, so there has to be one."""
    scope = vars(sys.modules.setdefault(MODULE, types.ModuleType(MODULE)))
    exec(compile(program.source, file, "exec"), scope)
    function: Callable[..., object] = scope["f"]
    return function


def gradients(results: list[torch.Tensor], arguments: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the gradients of a weighted sum of the results.

    That of a plain sum would hide one that lands in the wrong place.
    """
    ends = [result for result in results if result.requires_grad]
    sources = [argument for argument in arguments if argument.requires_grad]
    weights = [(torch.arange(end.numel()) % 5 + 1).view(end.shape).to(end) for end in ends]
    found = torch.autograd.grad(ends, sources, weights, allow_unused=True)
    return [torch.zeros_like(source) if one is None else one for source, one in zip(sources, found)]


def run_statements(program: GeneratedProgram, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the results."""
    names = program.names
    scope: dict[str, Any] = {"torch": torch, **dict(zip(names.values(), arguments))}
    expanded = [argument for argument in arguments if 0 in argument.stride()]
    versions = list(map(torch_private.version_counter, expanded))
    for statement in program.statements:
        with OnlyDefined():
            exec(statement.source(names), scope)
        require_ordinary(scope[names[statement.target or statement.operands[0]]])
    if versions != list(map(torch_private.version_counter, expanded)):
        raise NotDefined("it writes to a part of an expanded input, which torch warns against")
    return [scope[names[result]] for result in program.results]


def require_defined(program: GeneratedProgram) -> None:
    """Raises NotDefined, also where eager rejects the program."""
    try:
        for arguments in make_calls(program):
            results = run_statements(program, arguments)
            for gradient in gradients(results, arguments) if program.backward else ():
                require_ordinary(gradient)
    except NotDefined:
        raise
    except Exception as error:
        raise NotDefined(f"eager raises {type(error).__name__}") from error


def nudged_gradients(program: GeneratedProgram, call: int, nudge: float) -> list[torch.Tensor]:
    arguments = make_calls(program)[call]
    generator = torch.Generator().manual_seed(0)
    for argument in arguments:
        if argument.requires_grad:
            memory = torch.empty(0, dtype=argument.dtype).set_(argument.untyped_storage())
            memory.add_(torch.randn(memory.shape, generator=generator), alpha=nudge)
    return gradients(tensors_in(load(program)(*arguments)), arguments)


def require_differentiable(program: GeneratedProgram) -> None:
    """At a kink, as where a maximum has ties, several gradients are right."""
    for call in range(len(make_calls(program))):
        for above, below in zip(
            nudged_gradients(program, call, NUDGE), nudged_gradients(program, call, -NUDGE)
        ):
            if not (above - below).abs().max() <= SMOOTH_GRADIENT * above.abs().max() + NUDGE:
                raise NotDefined("it is not differentiable at its inputs")
