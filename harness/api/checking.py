"""`check` and `assert_agrees`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ..core.evidence import Evidence, Raised, Stage, Undecidable
from ..core.failures import Refusal, describe_error
from ..core.variants import Variation
from ..engine import torch_private
from ..engine.bundles.codec import StoredCall
from ..engine.live_calls import routing
from ..engine.live_calls.aside import Side, judging_lock, on_side, unnoticed
from ..engine.live_calls.compiling import CompileArguments
from ..engine.rewrites.declared import Declared, read_declared
from ..engine.sides.device import require_no_capture
from ..engine.sides.modes import for_judging, in_modes, read_modes, with_gradients
from ..engine.torch_private.entry_points import name_of
from ..engine.torch_private.kernels import is_interpreting, repaired_interpreter, standing_in
from ..engine.varying.arguments import arguments_of
from ..engine.varying.attempts import AttemptLog
from ..engine.varying.hand_written_sides import in_place_paths
from .checked_call import CheckedCall, compiled_with
from .onnx_session import SessionCaller, is_session
from .result import Result, result_of
from .varying import Vary, progress, require_arguments, variation_of

T = TypeVar("T")


def kind(value: object) -> str:
    return (
        f"the class {value.__name__}" if isinstance(value, type) else f"this {type(value).__name__}"
    )


def validate_call(
    program: object, args: object, kwargs: object, candidate: object, backward: object
) -> None:
    if not callable(program) or isinstance(program, type):
        raise TypeError(f"program must be a module or a function, not {kind(program)}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"args must be a tuple, not {kind(args)}; for one argument write (x,), with the comma"
        )
    has_names = isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)
    if kwargs is not None and not has_names:
        raise TypeError(f"kwargs must be a dict of names and values, not {kind(kwargs)}")
    can_be_run = (callable(candidate) or is_session(candidate)) and not isinstance(candidate, type)
    if candidate is not None and not can_be_run:
        raise TypeError(
            "candidate must be callable or an ONNX Runtime session, "
            f"not {kind(candidate)}; load it first"
        )
    if backward is not None and not isinstance(backward, bool):
        raise TypeError(f"backward must be True or False, not {kind(backward)}")


def validate_options(options: CompileArguments, candidate: object) -> None:
    if not options:
        return
    known = list(inspect.signature(torch.compile).parameters)[1:]
    for name in options:
        if name in ("rtol", "atol"):
            raise TypeError(
                f"there is no {name} to choose: the bound is measured from the "
                "program's own rounding"
            )
        if name not in known:
            raise TypeError(f"unexpected argument {name!r}; torch.compile takes {', '.join(known)}")
        if candidate is not None:
            raise TypeError(
                f"{name}= is for torch.compile, which is not called when a candidate is given"
            )
    try:
        torch.compile(lambda: None, **options)
    except Exception as error:
        raise TypeError(f"torch.compile refuses these options: {error}") from error


def declared_for(
    call: StoredCall, program: object, candidate: object, declared: object
) -> Declared:
    if declared is not None and candidate is None:
        raise TypeError("declared= is for a hand-written candidate, and none is given")
    try:
        found = read_declared(declared, "declared")
        in_place_paths(found, list(arguments_of(call, program, Variation())))
    except Refusal as refusal:
        raise TypeError(str(refusal)) from None
    return found


def with_gradient(value: object) -> object:
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.detach().clone().requires_grad_()
    return value


def with_something_to_differentiate(program: object, arguments: T) -> T:
    """Where nothing requires a gradient, the floating inputs are made to."""
    held = [*torch_private.tree_leaves(arguments), *getattr(program, "parameters", list)()]
    if any(isinstance(value, torch.Tensor) and value.requires_grad for value in held):
        return arguments
    with torch.inference_mode(False):
        changed: T = torch_private.tree_map(with_gradient, arguments)
    return changed


@contextlib.contextmanager
def judging_here(is_hand_written: bool) -> Iterator[None]:
    """Judging happens in the caller's own thread, as CUDA graphs need."""
    if mode := torch_private.foreign_modes():
        raise Refusal(f"it is called under {mode}")
    require_no_capture()
    with contextlib.ExitStack() as stack:
        if is_interpreting():
            stack.enter_context(repaired_interpreter())
        if is_interpreting() and is_hand_written:
            stack.enter_context(standing_in())
        with unnoticed(), in_modes(for_judging(read_modes())):
            yield


def check(
    program: Callable[..., object],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    candidate: object = None,
    backward: bool | None = None,
    vary: bool | Vary = False,
    declared: Mapping[str, object] | None = None,
    **compile_options: object,
) -> Result:
    """Judge `candidate(*args, **kwargs)` against the program in eager. Both run on copies.

    `candidate` is any callable or ONNX Runtime session; by default `torch.compile(program,
    **compile_options)`. With `backward`, gradients are judged too; by default they are where a
    `candidate` has them. With `vary`, so are generated inputs, and the worst verdict counts.
    `declared` says what a `candidate` takes: {"in_place": ["x"], "contiguous": True, "unbroadcast":
    True}.
    """
    validate_call(program, args, kwargs, candidate, backward)
    validate_options(compile_options, candidate)
    variation = variation_of(vary)
    options = compile_options or compiled_with(program) or {}
    program = torch_private.unwrapped(program)
    inputs = tuple(args), dict(kwargs or {})
    if backward:
        inputs = with_something_to_differentiate(program, inputs)
    modes = with_gradients(read_modes()) if backward else read_modes()
    call = {"args": inputs[0], "kwargs": inputs[1]}
    if variation:
        require_arguments(call, program, variation)

    takes = declared_for(call, program, candidate, declared)

    place = f"torch.compile of {name_of(program)}"
    if candidate is not None:
        place = f"{name_of(candidate)} against {name_of(program)}"
        candidate = candidate if callable(candidate) else SessionCaller(candidate, program)

    checked = CheckedCall(
        program, candidate, call, modes, backward, takes, options, AttemptLog(None)
    )
    with judging_lock, routing.diversion, on_side(Side.COMPILED), progress(place, checked.log):
        try:
            with judging_here(candidate is not None):
                evidence = checked.examine(variation)
        except Refusal as refusal:
            evidence = Evidence(result=Undecidable(f"the call cannot be judged: {refusal}"))
        except Exception as error:
            evidence = Evidence(Stage.JUDGE, Raised(describe_error(error)))
        return result_of(evidence, f"{place}, on torch {torch.__version__}", checked.kept)


def assert_agrees(
    program: Callable[..., object],
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    candidate: object = None,
    backward: bool | None = None,
    vary: bool | Vary = False,
    declared: Mapping[str, object] | None = None,
    **compile_options: object,
) -> Result:
    """`check`, raising AssertionError unless the verdict is a pass.

    The error's `result` is the Result.
    """
    __tracebackhide__ = True
    result = check(
        program,
        args,
        kwargs,
        candidate=candidate,
        backward=backward,
        vary=vary,
        declared=declared,
        **compile_options,
    )
    if not result:
        error = AssertionError(str(result))
        error.result = result  # type: ignore[attr-defined]
        raise error
    return result
