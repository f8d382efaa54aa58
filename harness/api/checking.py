"""`check` and `assert_agrees`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from .. import torch_private
from ..core.evidence import Evidence, Stage
from ..core.failures import Refusal, describe_error
from ..torch_private.compiled_functions import compile_arguments, compiles, context_of
from ..torch_private.entry_points import name_of
from ..torch_private.own_kernels import is_interpreting, repaired_interpreter
from . import routing
from .compiled import CompileCheck
from .onnx_session import SessionCaller, is_session
from .result import Result, result_of
from .rewrites import RewriteCheck
from .saving import BEYOND_BUNDLES, KeptCall
from .sides import Check


def kind(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"this {type(value).__name__}"


def validate(program: Any, args: Any, kwargs: Any, candidate: Any, backward: Any, options: dict[str, Any]) -> None:
    if not callable(program) or isinstance(program, type):
        raise TypeError(f"program must be a module or a function, not {kind(program)}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, not {kind(args)}; for one argument write (x,), with the comma")
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise TypeError(f"kwargs must be a dict of names and values, not {kind(kwargs)}")
    if candidate is not None and (isinstance(candidate, type) or not (callable(candidate) or is_session(candidate))):
        raise TypeError(f"candidate must be callable or an ONNX Runtime session, not {kind(candidate)}; load it first")
    if not isinstance(backward, bool):
        raise TypeError(f"backward must be True or False, not {kind(backward)}")
    known = list(inspect.signature(torch.compile).parameters)[1:]
    for name in options:
        if name in ("rtol", "atol"):
            raise TypeError(f"there is no {name} to choose: the bound is measured from the program's own rounding")
        if name not in known:
            raise TypeError(f"unexpected argument {name!r}; torch.compile takes {', '.join(known)}")
        if candidate is not None:
            raise TypeError(f"{name}= is for torch.compile, which is not called when a candidate is given")
    try:
        if options:
            torch.compile(lambda: None, **options)
    except Exception as error:
        raise TypeError(f"torch.compile refuses these options: {error}") from error


def compiled_with(value: Any) -> dict[str, Any] | None:
    """The arguments with which it has been compiled already, if it has."""
    parts = torch_private.compiled_parts(value) if isinstance(value, torch.nn.Module) else [value]
    return next((compile_arguments(context) for context in map(context_of, parts) if compiles(context)), None)


def with_gradient(value: Any) -> Any:
    wanted = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    return value.detach().clone().requires_grad_() if wanted else value


def check(
    program: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    candidate: Any = None,
    backward: bool = False,
    **compile_options: Any,
) -> Result:
    """Judge `candidate(*args, **kwargs)` against the program in eager. Both run on copies.

    `candidate` is any callable or ONNX Runtime session; by default `torch.compile(program, **compile_options)`.
    With `backward`, gradients are judged too.
    """
    validate(program, args, kwargs, candidate, backward, compile_options)
    given, named = tuple(args), dict(kwargs or {})
    options = compile_options or compiled_with(program) or {}
    arguments: dict[str, Any] | None = options  # With which a bundle would repeat it.
    program = torch_private.unwrapped(program)
    held = [*torch_private.tree_leaves([given, named]), *getattr(program, "parameters", list)()]
    if backward and not any(isinstance(value, torch.Tensor) and value.requires_grad for value in held):
        with torch.inference_mode(False):
            given, named = torch_private.tree_map(with_gradient, (given, named))
    work: Check
    if candidate is None:
        place, work = f"torch.compile of {name_of(program)}", CompileCheck(program, given, named, backward, options)
    else:
        place = f"{name_of(candidate)} against {name_of(program)}"
        function = candidate if callable(candidate) else SessionCaller(candidate, program)
        work = RewriteCheck(program, given, named, backward, function)
        is_same = torch_private.unwrapped(candidate) is program
        arguments = compiled_with(candidate) if is_same else None
    place += f", on torch {torch.__version__}"
    with routing.judging, routing.diversion, routing.on_side(Stage.COMPILED):
        try:
            with repaired_interpreter() if is_interpreting() else contextlib.nullcontext():
                evidence = replace(work.run(), interpreted=is_interpreting() or None)
        except Refusal as refusal:
            return Result("inconclusive", f"the call cannot be judged: {refusal}", place=place)
        except Exception as error:
            evidence = Evidence(Stage.JUDGE, failure=describe_error(error))
        call: KeptCall | str = "a bundle sets eager against torch.compile, so it cannot hold another candidate"
        if work.snapshot is None:
            call = "the call could not be copied"
        elif work.snapshot.tangents:
            call = BEYOND_BUNDLES
        elif arguments is not None:
            call = KeptCall(work.snapshot, work.modes, work.random, backward, arguments)
        return result_of(evidence, place, call)


def assert_agrees(
    program: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    candidate: Any = None,
    backward: bool = False,
    **compile_options: Any,
) -> Result:
    """`check`, raising AssertionError unless the verdict is a pass. The error's `result` is the Result."""
    __tracebackhide__ = True
    result = check(program, args, kwargs, candidate=candidate, backward=backward, **compile_options)
    if not result:
        error = AssertionError(str(result))
        error.result = result  # type: ignore[attr-defined]
        raise error
    return result
