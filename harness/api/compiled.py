"""`check` of torch.compile. It takes the steps that a cell of the matrix takes."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch

from .. import torch_private
from ..core import flags
from ..core.evidence import Evidence, GeneratorTest, Proof, Stage
from ..core.failures import describe_error
from ..core.judge import doubt
from ..numerics.compare import trouble
from ..numerics.observe import Observation
from ..subjects.candidates.torch_compile import is_toolchain_broken, proof_of
from ..subjects.draw_order import follow_from_another_order
from ..subjects.generator import compare_generators, follow_from_other_draws, with_generator_test
from ..subjects.widening import judge_wide
from ..torch_private.compiled_functions import context_of, has_own_generator, separate_compiler_state
from ..watching.snapshot import Snapshot
from .routing import on_side
from .sides import Check, Side


def with_toolchain(evidence: Evidence) -> Evidence:
    if evidence.failure is None:
        return evidence
    with on_side(Stage.COMPILED):
        return replace(evidence, toolchain_broken=is_toolchain_broken(evidence.failure))


class CompileCheck(Check):
    def __init__(self, program: Any, args: Any, kwargs: dict[str, Any], backward: bool, arguments: dict[str, Any]):
        super().__init__(program, args, kwargs, backward)
        self.compile = functools.partial(torch.compile, **arguments)
        self.options = arguments.get("options") or {}
        context = context_of(self.compile(lambda: None))
        self.has_own_generator = bool(context) and flags.uses_inductor(arguments) and has_own_generator(context)
        self.asks_for_eagers_draws = flags.uses_inductor(arguments) and not self.has_own_generator
        self.imposed: flags.Settings = {}

    def eager_side(self, snapshot: Snapshot) -> Side:
        return Side(snapshot, self.modes, self.random, self.backward)

    def compiled_side(self, widened: bool = False) -> Side:
        return self.eager.changed(build=self.compile, stage=Stage.COMPILED, widened=widened)

    def observe(self, widened: bool) -> tuple[Observation, Proof]:
        with separate_compiler_state(self.imposed):
            return self.compiled_side(widened).plain(), proof_of(torch_private.compile_counters())

    def run_candidate(self, first: Observation) -> Observation:
        self.imposed = {"fallback_random": True} if first.random else {}
        seen, self.proof = self.observe(False)
        return seen

    def failed(self, evidence: Evidence) -> Evidence:
        return with_toolchain(evidence)

    def compare(self, first: Observation, other: Observation, evidence: Evidence) -> Evidence:
        comparison, _ = self.against_eager(first, other, freezing=bool(self.options.get("freezing")))
        evidence = replace(evidence, proof=self.proof, comparison=comparison)
        if not evidence.faults and any(map(doubt, comparison.outputs)):
            wide, comparison = judge_wide(
                self.eager.changed(widened=True), lambda _: self.observe(True), first, comparison
            )
            evidence = replace(evidence, wide=wide, comparison=comparison)
        faults = evidence.faults
        if not first.random or (faults and self.asks_for_eagers_draws):
            return evidence
        other_numbers = bool(faults) and follow_from_other_draws(faults, self.eager.sample, first, other)
        other_order = bool(faults) and not other_numbers and follow_from_another_order(faults, self.eager, first, other)
        if faults and not (other_numbers or other_order):
            return evidence
        if self.has_own_generator:
            return self.with_own_generator(first, evidence)
        return with_generator_test(evidence, GeneratorTest(0, None), []) if other_order else evidence

    def with_own_generator(self, first: Observation, evidence: Evidence) -> Evidence:
        side = self.compiled_side()
        with separate_compiler_state({}):
            try:
                side.plain()
            except Exception as error:
                return Evidence(Stage.COMPILED, eager=evidence.eager, failure=describe_error(error))
            try:
                test, faults = compare_generators((self.eager, side), first, bool(self.eager.autocasts()))
            except Exception as error:  # A program may refuse some draws.
                test, faults = GeneratorTest(0, None, trouble(error)), []
            if not faults and not (proof := proof_of(torch_private.compile_counters())).whole:
                test = GeneratorTest(0, None, proof.caveat)
        return with_generator_test(evidence, test, faults)
