"""`check` and `assert_agrees`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from .. import torch_private
from ..comparison import Request, examine
from ..core import flags
from ..core.evidence import Evidence, Stage
from ..core.failures import Refusal, describe_error
from ..subjects.candidate import Candidate
from ..subjects.modes import for_judging, in_modes, read_modes, with_gradients
from ..torch_private.compiled_functions import compile_arguments, compiles, context_of, has_own_generator
from ..torch_private.entry_points import name_of
from ..torch_private.own_kernels import is_interpreting, repaired_interpreter
from ..watching.aside import Side, on_side, silenced, unnoticed
from ..watching.call_case import CallCase, case_of_call
from ..watching.compiling import CompileAfresh, CompileArguments
from . import routing
from .onnx_session import SessionCaller, is_session
from .result import Result, result_of
from .rewrites import against_rewrite
from .saving import BEYOND_BUNDLES, KeptCall

T = TypeVar("T")
C = TypeVar("C", bound=CallCase)


def kind(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"this {type(value).__name__}"


def validate_call(program: object, args: object, kwargs: object, candidate: object, backward: object) -> None:
    if not callable(program) or isinstance(program, type):
        raise TypeError(f"program must be a module or a function, not {kind(program)}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, not {kind(args)}; for one argument write (x,), with the comma")
    has_names = isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)
    if kwargs is not None and not has_names:
        raise TypeError(f"kwargs must be a dict of names and values, not {kind(kwargs)}")
    can_be_run = (callable(candidate) or is_session(candidate)) and not isinstance(candidate, type)
    if candidate is not None and not can_be_run:
        raise TypeError(f"candidate must be callable or an ONNX Runtime session, not {kind(candidate)}; load it first")
    if not isinstance(backward, bool):
        raise TypeError(f"backward must be True or False, not {kind(backward)}")


def validate_options(options: CompileArguments, candidate: object) -> None:
    if not options:
        return
    known = list(inspect.signature(torch.compile).parameters)[1:]
    for name in options:
        if name in ("rtol", "atol"):
            raise TypeError(f"there is no {name} to choose: the bound is measured from the program's own rounding")
        if name not in known:
            raise TypeError(f"unexpected argument {name!r}; torch.compile takes {', '.join(known)}")
        if candidate is not None:
            raise TypeError(f"{name}= is for torch.compile, which is not called when a candidate is given")
    try:
        torch.compile(lambda: None, **options)
    except Exception as error:
        raise TypeError(f"torch.compile refuses these options: {error}") from error


def compiled_with(value: object) -> CompileArguments | None:
    """The arguments with which it has been compiled already, if it has."""
    parts = torch_private.compiled_parts(value) if isinstance(value, torch.nn.Module) else [value]
    return next((compile_arguments(context) for context in map(context_of, parts) if compiles(context)), None)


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


def compile_candidate(arguments: CompileArguments) -> CompileAfresh:
    is_inductor = flags.uses_inductor(arguments)
    context = context_of(torch.compile(lambda: None, **arguments))
    return CompileAfresh(arguments, is_inductor, is_inductor and bool(context) and has_own_generator(context))


def examine_call(case: C, candidate: Candidate[C]) -> Evidence:
    """What each side prints is shown once."""
    if case.seeded_backward and not case.first.error and "gradient" not in case.first.roles.values():
        return Evidence(refused="backward=True, but no result has a gradient that both sides can give")
    with contextlib.ExitStack() as stack:

        def enter(stage: Stage) -> None:
            if stage is Stage.JUDGE:
                stack.enter_context(silenced())

        return replace(examine(case, candidate, Request(enter=enter)), interpreted=is_interpreting() or None)


@contextlib.contextmanager
def judging_here() -> Iterator[None]:
    """In the caller's own thread, as CUDA graphs need."""
    if mode := torch_private.foreign_modes():
        raise Refusal(f"it is called under {mode}")
    interpreter = repaired_interpreter() if is_interpreting() else contextlib.nullcontext()
    with interpreter, unnoticed(), in_modes(for_judging(read_modes())):
        yield


def call_to_save(case: CallCase | None, arguments: CompileArguments | None) -> KeptCall | str:
    """Or why there is none."""
    if case is None:
        return "the call could not be copied"
    if case.snapshot.tangents:
        return BEYOND_BUNDLES
    if arguments is None:
        return "a bundle sets eager against torch.compile, so it cannot hold another candidate"
    return KeptCall(case, case.seeded_backward, arguments)


def check(
    program: Callable[..., object],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    candidate: object = None,
    backward: bool = False,
    **compile_options: object,
) -> Result:
    """Judge `candidate(*args, **kwargs)` against the program in eager. Both run on copies.

    `candidate` is any callable or ONNX Runtime session; by default `torch.compile(program, **compile_options)`.
    With `backward`, gradients are judged too.
    """
    validate_call(program, args, kwargs, candidate, backward)
    validate_options(compile_options, candidate)
    options = compile_options or compiled_with(program) or {}
    program = torch_private.unwrapped(program)
    inputs = tuple(args), dict(kwargs or {})
    if backward:
        inputs = with_something_to_differentiate(program, inputs)
    modes = with_gradients(read_modes()) if backward else read_modes()

    saved_options: CompileArguments | None = options  # With which a bundle would repeat it.
    place = f"torch.compile of {name_of(program)}"
    if candidate is not None:
        saved_options = compiled_with(candidate) if torch_private.unwrapped(candidate) is program else None
        place = f"{name_of(candidate)} against {name_of(program)}"
        candidate = candidate if callable(candidate) else SessionCaller(candidate, program)

    case = None
    with routing.judging, routing.diversion, on_side(Side.COMPILED):
        try:
            with judging_here():
                case = case_of_call(program, *inputs, modes, backward)
                if candidate is None:
                    evidence = examine_call(case, compile_candidate(options))
                else:
                    evidence = examine_call(*against_rewrite(case, candidate))
        except Refusal as refusal:
            evidence = Evidence(cannot_judge=f"the call cannot be judged: {refusal}")
        except Exception as error:
            evidence = Evidence(Stage.JUDGE, failure=describe_error(error))
        return result_of(evidence, f"{place}, on torch {torch.__version__}", call_to_save(case, saved_options))


def assert_agrees(
    program: Callable[..., object],
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    candidate: object = None,
    backward: bool = False,
    **compile_options: object,
) -> Result:
    """`check`, raising AssertionError unless the verdict is a pass. The error's `result` is the Result."""
    __tracebackhide__ = True
    result = check(program, args, kwargs, candidate=candidate, backward=backward, **compile_options)
    if not result:
        error = AssertionError(str(result))
        error.result = result  # type: ignore[attr-defined]
        raise error
    return result
