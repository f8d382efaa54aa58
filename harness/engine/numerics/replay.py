"""Eager again, with every inexact operator making a fresh error of its natural size."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...core import policy
from ...core.call import Args, Kwargs
from .. import torch_private
from .blocks import is_large, map_blocks
from .facts import ProgramFacts
from .noise import Noise, all_finite, unit_roundoff
from .precision import Precision
from .rules import classify
from .rules.asserting import try_on_cpu
from .rules.base import Kind, Operator, OperatorCall, whole_numbers
from .rules.pointwise import Arithmetic
from .rules.random import RandomDraw
from .rules.undefined import Allocation
from .tensors import HALVES, is_inexact_type, is_plain, substitute, tensors_in

Wider = dict[torch.dtype, torch.dtype]  # The type in which each narrow one is computed.
_result_types: dict[Any, list[torch.dtype]] = {}


def signature(value: Any) -> object:
    """All about an argument that can decide the dtypes of the results."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.dim() == 0, value.device.type
    if isinstance(value, (list, tuple)):
        return tuple(map(signature, value))
    return value if isinstance(value, (bool, torch.dtype, str)) else type(value)


def result_types(call: OperatorCall) -> list[torch.dtype] | None:
    """The dtypes that eager gives, learnt from one real call. None: that of the first operand."""
    if call.rule.keeps_dtype(call):
        return None
    func = call.op.func
    key = (func, torch.get_default_dtype(), tuple(call.bound), signature(list(call.bound.values())))
    if key not in _result_types:
        copies = {id(tensor): tensor.clone() for tensor in call.mutated}
        cards = {tensor.device for tensor in call.tensors if tensor.is_cuda}
        with torch.random.fork_rng(cards, enabled=torch.Tag.nondeterministic_seeded in func.tags):
            _result_types[key] = [
                tensor.dtype for tensor in tensors_in(func(**substitute(call.bound, copies)))
            ]
    return _result_types[key]


def result_error(
    call: OperatorCall, result: torch.Tensor, nominal: torch.dtype, first: torch.Tensor | None
) -> torch.Tensor:
    """Absolute, for each element of a result computed in `result.dtype` and
    destined for `nominal`.
    """
    unit = unit_roundoff(result.dtype)
    size = result.abs() if result.element_size() > 2 else result.abs().float()
    if result.dtype in HALVES:  # It could not be widened, and is rounded already.
        return size.mul_(unit * policy.CUT_ERROR)
    relative = unit * call.roundoffs + call.rule.narrow_error(call, nominal)
    return call.rule.result_error(
        call, call.rule.scale(call, size, first).mul_(relative), unit, nominal
    )


def is_large_and_pointwise(call: OperatorCall) -> bool:
    """Whether calling it on each block of its tensors gives the very same result,
    layout included.
    """
    func = call.op.func
    sized = [tensor for tensor in call.tensors if tensor.dim()]
    if (
        not sized
        or not is_large(sized[0])
        or call.op.written
        or call.rule.opaque
        or call.kind is Kind.COMPOUND
    ):
        return False
    alike = all(tensor.shape == sized[0].shape and tensor.is_contiguous() for tensor in sized)
    return (
        alike and torch.Tag.pointwise in func.tags and len(torch_private.schema(func).returns) == 1
    )


def foreach_parts(op: Operator, args: Sequence[object]) -> list[list[object]]:
    """The arguments of one call for each tensor of an inexact foreach operator, so that each gets
    its own error.
    """
    if (
        not op.foreach
        or op.rule.kind is Kind.EXACT
        or torch_private.schema(op.func).overload_name == "Tensor"
    ):
        return []
    count = next(len(argument) for argument in args if isinstance(argument, (list, tuple)))
    if count < 2:
        return []

    def part(argument: object, index: int) -> object:
        return [argument[index]] if isinstance(argument, (list, tuple)) else argument

    return [[part(argument, index) for argument in args] for index in range(count)]


def write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if values is tensor:
        return
    if tensor.shape != values.shape:  # An `out` argument takes the shape of the result.
        tensor.resize_(values.shape)
    tensor.copy_(values)


class Alternative(NamedTuple):
    """Another outcome for the results that are left open, either within bounds or altogether."""

    bounded: bool
    number: int


class Replay(torch_private.DispatchMode):
    """Narrow operators are computed one precision up and rounded at random, in place of eager's own
    rounding and not on top of it. `alternative` picks what goes where the program leaves a result
    open."""

    def __init__(
        self,
        noise: Noise,
        precision: Precision,
        facts: ProgramFacts | None = None,
        alternative: Alternative | None = None,
    ) -> None:
        super().__init__()
        self.noise = noise
        self.precision = precision
        self.facts = facts
        self.alternative = alternative
        # Storages of results that were rounded to 16 bits.
        self.narrowed: weakref.WeakSet[Any] = weakref.WeakSet()

    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        op = classify(func)
        if parts := foreach_parts(op, args):
            results = [self.dispatch(func, part, kwargs) for part in parts]
            return None if results[0] is None else [result[0] for result in results]
        call = OperatorCall(op, args, kwargs, self.precision)
        if call.kind is not Kind.EXACT and any(
            hasattr(tensor, "__tensor_flatten__") for tensor in call.tensors
        ):
            # The subclass then works on the tensors within it, and those calls come back here.
            return NotImplemented
        try_on_cpu(func, args, kwargs)
        undefined = op.rule.undefined(call) if self.alternative or self.facts is not None else None
        if self.facts is not None:  # Beforehand, since the operator may raise.
            self.facts.note_undefined(call, undefined)
        result = self.compute(call, args, kwargs)
        if undefined and self.alternative and self.alternative.bounded == undefined.bounded:
            undefined.vary(result, self.alternative.number)
        if self.facts is not None:
            self.facts.note(call, result)
        return result

    def compute(self, call: OperatorCall, args: Args, kwargs: Kwargs) -> object:
        rule = call.rule
        func = call.op.func
        # So that replays differ from each other only by their noise.
        if isinstance(rule, Allocation):
            fresh = rule.undefined(call)
            result = func(*args, **kwargs)
            if fresh:
                fresh.vary(result, 0)
            return result
        if call.kind is Kind.EXACT or not all(map(is_plain, call.tensors)):
            return func(*args, **kwargs)
        if not isinstance(rule, RandomDraw):
            return (
                self.pointwise_in_blocks(call)
                if is_large_and_pointwise(call)
                else self.inexact(call)
            )
        result = func(*args, **kwargs)
        if rule.scales and (values := tensors_in(result)[0]).is_floating_point():
            values.copy_(
                self.noise.shake(
                    values, values.abs() * (unit_roundoff(values.dtype) * policy.CUT_ERROR)
                )
            )
        return result

    def in_blocks(
        self,
        function: Callable[..., torch.Tensor],
        *tensors: torch.Tensor | None,
        overwrite: bool = False,
    ) -> torch.Tensor:
        whole = self.noise
        noises = self.noise.for_blocks()
        narrowed = list[bool]()

        def one(*parts: torch.Tensor | None) -> torch.Tensor:
            self.noise = next(noises)
            done = function(*parts)
            narrowed.append(done.untyped_storage() in self.narrowed)
            return done

        try:
            result = map_blocks(one, *tensors, overwrite=overwrite)
        finally:
            self.noise = whole
        if any(narrowed):
            self.narrowed.add(result.untyped_storage())
        return result

    def pointwise_in_blocks(self, call: OperatorCall) -> torch.Tensor:
        large = [tensor for tensor in call.tensors if tensor.dim()]

        def one(*parts: torch.Tensor) -> Any:
            bound = substitute(call.bound, dict(zip(map(id, large), parts)))
            return self.inexact(OperatorCall(call.op, (), bound, self.precision))

        return self.in_blocks(one, *large)

    def inexact(self, call: OperatorCall) -> object:
        keeps_types = call.rule.opaque or call.rule.narrow_only
        wider: Wider = {} if keeps_types else dict.fromkeys(HALVES, torch.float32)
        types = result_types(call) if wider else []
        involved = {*(types or []), *(tensor.dtype for tensor in call.tensors)}
        has_floats = any(dtype.is_floating_point or dtype.is_complex for dtype in involved)
        if not call.rule.opaque and not has_floats:
            return call.op.func(**call.bound)
        if call.kind is Kind.ROUNDED:
            if types and not (types[0].is_floating_point or types[0].is_complex):
                return call.op.func(**call.bound)
            # Only the exact result tells whether a float32 one fits, and so has no error.
            if (types or [tensor.dtype for tensor in call.tensors])[0] == torch.float32:
                wider = dict.fromkeys((*HALVES, torch.float32), torch.float64)
        if involved & wider.keys():
            with contextlib.suppress(RuntimeError):  # Some kernels exist only for narrow types.
                return self.evaluate(call, wider, types)
        return self.evaluate(call, {}, types)

    def shake_operands(self, call: OperatorCall, working: dict[int, torch.Tensor]) -> None:
        """Puts each in `working`, by the id of the operand that it stands for."""
        written = set(map(id, call.mutated))
        for tensor in call.rule.shaken_operands(call):
            if id(tensor) in written:
                continue
            values = working.get(id(tensor), tensor)
            if coherent := call.rule.coherent_error(call, tensor):
                values = self.noise.shake(values, values.abs().mul_(coherent), by_value=True)
            deviation = values.abs().mul_(call.rule.operand_error(call, tensor.dtype))
            working[id(tensor)] = self.noise.shake(values, deviation, by_value=False)

    def evaluate(self, call: OperatorCall, wider: Wider, types: list[torch.dtype] | None) -> Any:
        rule = call.rule
        func = call.op.func
        mutated = call.mutated
        exact = rule.is_exact(call)
        working = {
            id(tensor): tensor.to(wider[tensor.dtype])
            for tensor in call.tensors
            if tensor.dtype in wider
        }
        unshaken = (
            func(**self.arguments(call, working, wider, types))
            if rule.saves_for_backward(call)
            else None
        )
        if not exact:
            self.shake_operands(call, working)
        first = call.operands[0] if call.operands and rule.cancels else None
        first = first.clone() if first is not None and mutated else first
        # What an accumulating operator leaves alone in a tensor that it writes to, such as
        # index_add_, has no error.
        before = {
            id(t): t.clone() for t in mutated if call.kind is Kind.COMPOUND and is_inexact_type(t)
        }
        arguments = self.arguments(call, working, wider, types)
        try_on_cpu(func, (), arguments)  # Shaking may have moved a probability out of its range.
        result = func(**arguments)

        finished = {id(result[1]): unshaken[1]} if unshaken else {}
        for tensor in mutated:
            values = working.get(id(tensor), tensor)
            settled = self.finish(call, values, tensor.dtype, first, exact)
            if id(tensor) in before and values.shape == before[id(tensor)].shape:
                settled = torch.where(values == before[id(tensor)], before[id(tensor)], settled)
            write_back(tensor, settled)
            finished[id(values)] = tensor
        for index, values in enumerate(tensors_in(result)):
            if id(values) not in finished:
                dtype = self.nominal(call, types, index) if wider else values.dtype
                finished[id(values)] = self.finish(call, values, dtype, first, exact)
        return substitute(result, finished)

    def nominal(
        self, call: OperatorCall, types: list[torch.dtype] | None, index: int
    ) -> torch.dtype:
        return call.operands[0].dtype if types is None else types[index]

    def arguments(
        self,
        call: OperatorCall,
        working: dict[int, torch.Tensor],
        wider: Wider,
        types: list[torch.dtype] | None,
    ) -> dict[str, Any]:
        bound: dict[str, Any] = substitute(call.bound, working)
        if not wider:
            return bound
        bound.update(
            {
                name: wider.get(value, value)
                for name, value in bound.items()
                if isinstance(value, torch.dtype)
            }
        )
        if bound.get("half_to_float"):
            bound["half_to_float"] = False
        target = next(iter(types or [tensor.dtype for tensor in call.operands]), None)
        if "dtype" in call.op.arguments and bound.get("dtype") is None and target in wider:
            bound["dtype"] = wider[target]
        if call.kind is Kind.ROUNDED and isinstance(bound.get("other"), float) and target in wider:
            # Eager rounds a constant that it adds to the tensor's type, and one that it multiplies
            # by to float32.
            multiplies = isinstance(call.rule, Arithmetic) and call.rule.multiplies
            bound["other"] = self.noise.round_number(
                bound["other"], torch.float32 if multiplies else target
            )
        return bound

    def finish(
        self,
        call: OperatorCall,
        values: torch.Tensor,
        dtype: torch.dtype,
        first: torch.Tensor | None,
        exact: bool,
    ) -> torch.Tensor:
        if (
            not is_inexact_type(values)
            or not is_plain(values)
            or values.element_size() == 1
            or not values.numel()
        ):
            return values.to(dtype)
        if call.kind is Kind.ROUNDED:
            # Without a wider type to ask, arithmetic counts as inexact unless it stays among whole
            # numbers.
            exact = (
                values.dtype != dtype
                or not isinstance(call.rule, Arithmetic)
                or whole_numbers(values)
            )
        splits = (
            is_large(values)
            and values.is_contiguous()
            and (first is None or first.shape == values.shape)
        )
        if (
            not splits
            or (exact and values.dtype == dtype)
            or not call.rule.errs_locally(call, dtype)
        ):
            return self.perturb(call, values, dtype, first, exact)
        given = {torch_private.storage_id(tensor) for tensor in call.tensors}
        overwrite = (
            not call.rule.opaque
            and not call.mutated
            and torch_private.storage_id(values) not in given
        )
        return self.in_blocks(
            lambda part, operand: self.perturb(call, part, dtype, operand, exact),
            values,
            first,
            overwrite=overwrite,
        )

    def perturb(
        self,
        call: OperatorCall,
        values: torch.Tensor,
        dtype: torch.dtype,
        first: torch.Tensor | None,
        exact: bool,
    ) -> torch.Tensor:
        if not exact:
            values = self.noise.shake(values, result_error(call, values, dtype, first))
            if values.element_size() > 2 and (shared := call.rule.group_error(call, values)):
                values = self.noise.shift(values, *shared)
            if call.rule.at_most_one and not values.is_complex():
                values = values.clamp_(-1, 1)
        if values.dtype == dtype or values.is_complex() or dtype.is_complex:
            return values.to(dtype)
        # A compiler may round a value for one use and not for another, so `x - x.max()` need not
        # reach 0.
        subtracts = dtype in HALVES and first is not None and isinstance(call.rule, Arithmetic)
        if subtracts and any(tensor.untyped_storage() in self.narrowed for tensor in call.operands):
            assert first is not None
            slip = torch.where(
                values == 0,
                first.abs().to(values.dtype) * (unit_roundoff(dtype) * policy.CUT_ERROR),
                0,
            )
            values = self.noise.shake(values, slip, by_value=False)
        rounded = self.noise.round(
            values, dtype, policy.FLOAT32_NOISE_WIDTH if dtype == torch.float32 else 1.0
        )
        if dtype in HALVES and (not exact or not torch.equal(rounded.to(values.dtype), values)):
            self.narrowed.add(rounded.untyped_storage())
        if self.facts is not None and not all_finite(rounded):
            self.facts.overflows |= bool((values.isfinite() & ~rounded.isfinite()).any())
        return rounded


@contextlib.contextmanager
def rounded_bias_correction(noise: Noise) -> Iterator[None]:
    """Eager optimizers work out `1 - beta ** step` in Python's doubles, compiled ones in float32.

    No operator sees that arithmetic, so its error is put on the learning rate.
    """
    rates: list[tuple[dict[str, Any], Any]] = []

    def before(optimizer: Any, args: Args, kwargs: Kwargs) -> None:
        for group in optimizer.param_groups:
            if "betas" in group and group["lr"] is not None:
                rates.append((group, group["lr"]))
                error = unit_roundoff(torch.float32) / 2 / (1 - max(map(float, group["betas"])))
                # Not in place, since it may be a tensor.
                group["lr"] = group["lr"] * noise.factor(error)

    def after(optimizer: Any, args: Args, kwargs: Kwargs) -> None:
        while rates:
            group, group["lr"] = rates.pop()

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield
