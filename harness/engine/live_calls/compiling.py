"""Candidates that compile a live call afresh, and leave dynamo as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ...core import flags
from ...core.evidence import CompiledShare, Evidence, Failure, Proof, RunConditions
from .. import torch_private
from ..bundles.candidates.torch_compile import is_toolchain_broken, proof_of
from ..numerics.observe import Observation, unsteady_keys
from ..sides.candidate import Candidate
from ..sides.compiled_share import ShareCounter
from ..sides.sampler import Sampler
from ..torch_private import compiled_functions
from ..torch_private.compiled_functions import separate_compiler_state
from ..torch_private.graphs import graph_hooks
from ..torch_private.interceptor import Function
from .aside import Side, on_side
from .call_case import CallCase
from .repeated import Repeated

CompileArguments = dict[str, Any]  # Those of torch.compile.
MOST_RECOMPILES = 6  # For one watched program, since each takes as long as its own compile did.


def blames_toolchain(failure: Failure) -> bool | None:
    with on_side(Side.COMPILED):
        return is_toolchain_broken(failure)


def uses_cuda_graphs(arguments: CompileArguments) -> bool:
    torch_private.import_compiler()
    is_always_on = getattr(*torch_private.config_owner("triton.cudagraphs"))
    in_force = (
        {"triton.cudagraphs": True} if is_always_on and flags.uses_inductor(arguments) else {}
    )
    return flags.uses_cuda_graphs({**in_force, **arguments, **(arguments.get("options") or {})})


class CompileInPlace(Candidate[CallCase]):
    """Compiles within a separate state of the compiler that the caller has entered."""

    def __init__(self, arguments: CompileArguments) -> None:
        self.arguments = arguments
        self.counter: ShareCounter | None = None  # While the first run lasts.
        self.share: CompiledShare | None = None

    def compiled(self, case: CallCase) -> CallCase:
        return replace(case, side=Side.COMPILED, build=self.build)

    def build(self, program: Function) -> Function:
        if isinstance(program, Repeated):
            return Repeated(self.build(program.program))
        compiled: Function = torch.compile(program, **self.arguments)
        return self.counter.counting_calls_of(compiled) if self.counter else compiled

    def run(self, case: CallCase) -> Observation:
        counter = self.counter = None if self.share else ShareCounter()
        try:
            with graph_hooks:
                seen = self.compiled(case).plain()
        finally:
            self.counter = None
        self.share = counter.share() if counter else self.share
        return seen

    def sampler(self, case: CallCase) -> Sampler:
        return self.compiled(case).sampler()

    def evidence(self, failure: Failure | None) -> Evidence:
        if failure:
            return Evidence(conditions=RunConditions(toolchain_broken=blames_toolchain(failure)))
        return Evidence(proof=proof_of(torch_private.compile_counters(), self.share))


class CompileAfresh(Candidate[CallCase]):
    """Each run compiles as a new process would."""

    def __init__(
        self, arguments: CompileArguments, is_inductor: bool, has_own_generator: bool
    ) -> None:
        self.in_place = CompileInPlace(arguments)
        self.has_own_generator = has_own_generator
        self.must_draw_as_eager = is_inductor and not has_own_generator
        self.folds_weights = (
            bool((arguments.get("options") or {}).get("freezing")) or torch_private.is_freezing()
        )
        self.proof: Proof | None = None

    def run(self, case: CallCase) -> Observation:
        self.uses_eagers_generator = case.first.random
        with separate_compiler_state({"fallback_random": True} if case.first.random else {}):
            seen = self.in_place.run(case)
            self.proof = self.in_place.evidence(None).proof
        return seen

    def evidence(self, failure: Failure | None) -> Evidence:
        return self.in_place.evidence(failure) if failure else Evidence(proof=self.proof)

    def repeats(self, case: CallCase, results: Observation) -> bool:
        """Whether it gives these very results with its own random numbers."""
        with separate_compiler_state({}):
            return not unsteady_keys(self.in_place.run(case), results)

    def recompiled(self) -> CompileAfresh:
        return self

    @contextlib.contextmanager
    def own_generator(self) -> Iterator[CompileInPlace | None]:
        if not self.has_own_generator:
            yield None
            return
        with separate_compiler_state({"fallback_random": False}):
            yield self.in_place


class CompileOnce(CompileInPlace):
    """Compiles once for several inputs that can share compiled code.

    Only the second look in float64 compiles afresh.
    """

    def __init__(self, afresh: CompileAfresh) -> None:
        super().__init__(afresh.in_place.arguments)
        self.afresh = afresh
        self.must_draw_as_eager = afresh.must_draw_as_eager
        self.folds_weights = afresh.folds_weights

    def prepare(self, case: CallCase) -> None:
        self.uses_eagers_generator = case.first.random

    def recompiled(self) -> CompileAfresh:
        return self.afresh

    def own_generator(self) -> contextlib.AbstractContextManager[CompileInPlace | None]:
        return self.afresh.own_generator()


class Recompiles:
    """Decides whether a watched program's call may be compiled once more, to decide what its own
    run could not.
    """

    def __init__(self) -> None:
        self.purposes: set[Hashable] = set()

    def allow(self, context: object, purpose: Hashable) -> CompileArguments | None:
        """Allows a compile once for each purpose.

        Not with the program's own backend, which may count calls, nor with CUDA graphs.
        """
        if context is None or purpose in self.purposes or len(self.purposes) >= MOST_RECOMPILES:
            return None
        arguments = compiled_functions.compile_arguments(context)
        backend = arguments.get("backend", "inductor")
        if not isinstance(backend, str) or uses_cuda_graphs(arguments):
            return None
        self.purposes.add(purpose)
        return arguments
