"""Testing a candidate's own random numbers. They are not eager's, so only their distribution and their use can be."""

from __future__ import annotations

import abc
import copy
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..core import words
from ..core.evidence import Comparison, Evidence, GeneratorTest, Mismatch, Output
from ..numerics.envelope import numbers, real_dtype, rms
from ..numerics.observe import Key, Observation, unsteady_keys
from ..numerics.walk import Slot, tensor_slots, walk
from .candidates import Candidate
from .program import Program, without_compilation
from .run import Run, cotangent

RUNS = 32
# Of the pairs of an eager and a compiled run, the share in which one side has the larger figure. By Mann and Whitney's
# test, two samples of one distribution are this lopsided less than once in 1e9, whatever that distribution is.
LOPSIDED = 0.92
MOST_RESULTS = 16
FIGURES = (
    *("a mean of", "an RMS of", "a share of zeros of", "a correlation of neighbours of"),
    *("a correlation of rows of", "a correlation from run to run of"),
)


Move = Callable[[list[Slot]], None]  # Changes the inputs and the state just before a call.


class Sampler(abc.ABC):
    """One side, run again and again on one call and from the same state."""

    cotangent_seed = 0

    @abc.abstractmethod
    def sample(self, seed: int, move: Move | None = None) -> Observation: ...

    def shifted(self, seed: int, gradients: dict[str, torch.Tensor], step: float) -> tuple[float, float]:
        """Run with inputs and parameters moved along the gradient. Returns the loss, and its change as foreseen."""
        moved: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

        def move(slots: list[Slot]) -> None:
            for slot in tensor_slots(slots):
                if slot.path in gradients:
                    moved.append((slot.value, slot.value.detach().clone(), gradients[slot.path].to(slot.value.device)))
            sizes, slopes = (sum(float(entry[part].double().square().sum()) for entry in moved) for part in (1, 2))
            for tensor, old, gradient in moved:
                tensor.data.copy_(old + gradient * (step * ((sizes or 1.0) / slopes) ** 0.5))
            foreseen.extend(float(((new.data.double() - old) * gradient).sum()) for new, old, gradient in moved)

        foreseen: list[float] = []
        end = self.sample(seed, move)
        for tensor, old, _ in moved:
            tensor.data.copy_(old)
        results = ((end.values[key], key[1]) for key in end.differentiable)
        loss = sum(
            float((value.double() * cotangent(value, path, self.cotangent_seed)).sum()) for value, path in results
        )
        return loss, sum(foreseen)

    def slope(self, seed: int, step: float) -> float:
        """The results' real change over what the gradient says. It is 1 only if both passes use the same draws."""
        seen = self.sample(seed)
        given = ((key[1], value) for key, value in seen.values.items() if seen.roles[key] == "gradient")
        gradients = {path.removesuffix(".grad"): value.double() for path, value in given if value is not None}
        up, down = (self.shifted(seed, gradients, sign * step) for sign in (1, -1))
        return (up[0] - down[0]) / (up[1] - down[1])


class BundleSampler(Sampler):
    def __init__(self, program: Program, candidate: Candidate | None) -> None:
        self.program, self.candidate, self.instance = program, candidate, program.instantiate()
        self.function = (
            candidate.build(self.instance) if candidate else without_compilation()(self.instance.entry.__call__)
        )
        self.cotangent_seed = program.seed
        self.start: Observation | None = None

    def sample(self, seed: int, move: Move | None = None) -> Observation:
        def call(*args: Any, **kwargs: Any) -> Any:
            if move:
                move([*walk(list(args), "args"), *walk(kwargs, "kwargs"), *self.instance.state()])
            return self.function(*args, **kwargs)

        run = Run(self.program, self.instance, call, follows=self.start, seed=seed)
        return self.candidate.observe(run) if self.candidate else run.observe()


def correlation(left: torch.Tensor, right: torch.Tensor) -> float:
    size = rms(left) * rms(right) if left.shape == right.shape else 0
    return float((left * right).mean()) / size if size else 0.0


def figures_of(sampler: Sampler, keys: list[Key]) -> dict[Key, list[list[float]]]:
    found: dict[Key, list[list[float]]] = {key: [] for key in keys}
    for seed in range(RUNS):
        pair = [
            sampler.sample(2 * seed + half).values for half in range(2)
        ]  # Its own pair, so that runs stay independent.
        for key in keys:
            flat, other = (torch.zeros(1) if (n := numbers(one.get(key))) is None or not len(n) else n for one in pair)
            flat, other = (values.double().nan_to_num(0.0, 0.0, 0.0) for values in (flat, other))
            width = max((getattr(pair[0].get(key), "shape", None) or [1])[-1], 1)
            plain = float(flat.mean()), rms(flat), float((flat == 0).double().mean())
            lagged = (correlation(flat[:-lag], flat[lag:]) for lag in (1, width))
            found[key].append([*plain, *lagged, correlation(flat, other)])
    return found


def unlike(eager: list[list[float]], compiled: list[list[float]], least: float) -> Mismatch | None:
    """`least` is the relative difference that rounding could make, even in every run alike."""
    if all(row == eager[0] for row in eager):
        return None  # Nothing random reaches it.
    size = statistics.median(row[1] for row in eager)
    for name, left, right, scale in zip(FIGURES, zip(*eager), zip(*compiled), (size, size, 1, 1, 1, 1)):
        above = statistics.fmean((a < b) + (a == b) / 2 for a in left for b in right)
        middles = statistics.median(left), statistics.median(right)
        if max(above, 1 - above) > LOPSIDED and abs(middles[0] - middles[1]) > least * scale:
            return Mismatch("distribution", *(f"{name} {words.number(middle, 3)}" for middle in middles))
    return None


def with_free_draws(program: Program, calls: int) -> Program:
    """Its first calls, without the random state that a recording holds for each."""
    program = copy.copy(program)
    program.calls = [{key: value for key, value in call.items() if key != "rng"} for call in program.calls[:calls]]
    return program


def seeded_run(program: Program, seed: int) -> Observation:
    program = with_free_draws(program, len(program.calls))
    return Run(program, program.instantiate(), seed=seed).observe()


def follow_from_other_draws(
    faults: list[Output], sample: Callable[[int], Observation], eager: Observation, compiled: Observation
) -> bool:
    """Whether compiled drew more or fewer numbers than eager, and only random results differ.

    Where the outputs agree, forward drew the same ones, and a wrong gradient or state is a fault.
    """
    first = min(fault.call for fault in faults)
    in_forward = any(fault.role == "output" and fault.call == first for fault in faults)
    if eager.streams[first] == compiled.streams[first] or not in_forward:
        return False
    random = unsteady_keys(sample(0), sample(1))
    return all(fault.kind == "values" and (fault.call, fault.path) in random for fault in faults)


def test_generator(program: Program, candidate: Candidate) -> tuple[GeneratorTest, list[Output]]:
    """The candidate must have been told to use its own. Returns the faults too."""
    program = with_free_draws(program, 1)
    sides = BundleSampler(program, None), BundleSampler(program, candidate)
    seen, _ = (side.sample(0) for side in sides)
    state = [key for key, role in seen.roles.items() if role == "state"]
    for side in sides:  # As the state before call 0.
        side.start = Observation(
            {(-1, key[1]): seen.values[key] for key in state}, {(-1, key[1]): "state" for key in state}
        )
    return compare_generators(sides, seen, bool(program.autocast(program.calls[0])))


def compare_generators(
    sides: tuple[Sampler, Sampler], seen: Observation, autocast: bool
) -> tuple[GeneratorTest, list[Output]]:
    """Takes eager first, and one run of it."""
    keys = [key for key, value in seen.values.items() if numbers(value) is not None][:MOST_RESULTS]
    narrow = bool(seen.dtypes & {"float16", "bfloat16"} or autocast)
    eager, compiled = (figures_of(side, keys) for side in sides)
    found = {key: unlike(eager[key], compiled[key], 0.03 if narrow else 1e-3) for key in keys}
    same_mask, graded = None, [key for key in keys if seen.roles[key] == "gradient" and real_dtype(seen.values[key])]
    if graded and not any(found.values()) and not any(name.startswith("complex") for name in seen.dtypes):
        try:
            slopes = [[side.slope(seed, 2.0**-5 if narrow else 2.0**-12) for seed in range(3)] for side in sides]
        except ZeroDivisionError:  # The gradient is 0.
            slopes = [[0.0], [0.0]]
        # Eager's own slope shows how well this works here: not at all for a detached or very curved program.
        if (control := max(abs(slope - 1) for slope in slopes[0])) < 0.02:
            same_mask = not all(abs(slope - 1) > max(0.02, 5 * control) for slope in slopes[1])
            if not same_mask:
                found[graded[0]] = Mismatch("mask", *(words.share(abs(statistics.median(side))) for side in slopes))
    faults = [Output(*key, seen.roles[key], True, False, wrong, None, None) for key, wrong in found.items() if wrong]
    return GeneratorTest(RUNS, same_mask), faults


def with_generator_test(evidence: Evidence, test: GeneratorTest, faults: list[Output]) -> Evidence:
    assert evidence.eager
    if not faults:
        return replace(evidence, generator=replace(test, other_draws=bool(evidence.faults)))
    found = Comparison(faults, len(faults), len(faults), len(faults), 0, None, None)
    return replace(evidence, eager=replace(evidence.eager, fallback_random=False), generator=test, comparison=found)
