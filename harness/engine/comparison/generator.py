"""Testing a candidate's own random numbers.

They are not eager's, so only their distribution and their use can be.
"""

from __future__ import annotations

import statistics

import torch

from ...core import policy, words
from ...core.evidence import GeneratorTest, Mismatch, Output
from ...core.failures import trouble
from ..bundles.run import cotangent
from ..numerics.envelope import finite_rms, numbers, real_dtype, rms
from ..numerics.observe import Key, Observation
from ..numerics.walk import Slot, tensor_slots
from ..sides.sampler import Sampler

# As `figures_of_run` gives them.
FIGURES = (
    "a mean of",
    "an RMS of",
    "a share of zeros of",
    "a correlation of neighbours of",
    "a correlation of rows of",
    "a correlation from run to run of",
)
SLOPE_SEEDS = range(3)
Figures = list[list[float]]  # For each run.
Gradients = dict[str, torch.Tensor]  # By the path of the tensor that each belongs to.


def compare_generators(
    eager: Sampler, compiled: Sampler, has_autocast: bool
) -> tuple[GeneratorTest, list[Output]]:
    seen = eager.sample(0)
    keys = [key for key, value in seen.values.items() if numbers(value) is not None][
        : policy.GENERATOR_RESULTS
    ]
    keys = without_mere_rounding_errors(keys, seen, eager)
    is_narrow = has_autocast or bool(seen.dtypes & {"float16", "bfloat16"})
    mismatches = compare_distributions(eager, compiled, keys, is_narrow)
    same_mask = None
    if not mismatches and (gradient := first_real_gradient(seen, keys)):
        same_mask, mismatch = compare_slopes(eager, compiled, is_narrow)
        mismatches = {gradient: mismatch} if mismatch else {}
    faults = [
        Output.of_mismatch(*key, seen.roles[key], mismatch) for key, mismatch in mismatches.items()
    ]
    return GeneratorTest(policy.GENERATOR_RUNS, same_mask), faults


def without_mere_rounding_errors(keys: list[Key], seen: Observation, eager: Sampler) -> list[Key]:
    """The gradient of a bias before a normalisation is 0 but for rounding, which each side does in
    its own way.
    """
    try:
        exact = eager.in_float64(keys).values
    except Exception as error:
        trouble(error)
        return keys

    def vanishes(key: Key) -> bool:
        return key in exact and finite_rms(exact[key]) < policy.VANISHING_SHARE * finite_rms(
            seen.values[key]
        )

    return [key for key in keys if not vanishes(key)]


def first_real_gradient(seen: Observation, keys: list[Key]) -> Key | None:
    if any(name.startswith("complex") for name in seen.dtypes):
        return None
    return next(
        (key for key in keys if seen.roles[key] == "gradient" and real_dtype(seen.values[key])),
        None,
    )


def compare_distributions(
    eager: Sampler, compiled: Sampler, keys: list[Key], is_narrow: bool
) -> dict[Key, Mismatch]:
    rounding = (
        policy.FIGURE_ROUNDING_IN_NARROW_TYPES
        if is_narrow
        else policy.FIGURE_ROUNDING_IN_WIDE_TYPES
    )
    expected = figures_of(eager, keys, rounding)
    actual = figures_of(compiled, keys, rounding)
    mismatches = {key: other_distribution(expected[key], actual[key], rounding) for key in keys}
    return {key: mismatch for key, mismatch in mismatches.items() if mismatch}


def figures_of(sampler: Sampler, keys: list[Key], rounding: float) -> dict[Key, Figures]:
    figures: dict[Key, Figures] = {key: [] for key in keys}
    for run in range(policy.GENERATOR_RUNS):
        values = sampler.sample(2 * run).values
        # Each run has its own, so that runs stay independent.
        others = sampler.sample(2 * run + 1).values
        for key in keys:
            figures[key].append(figures_of_run(values.get(key), others.get(key), rounding))
    return figures


def finite_numbers(value: object) -> torch.Tensor:
    values = numbers(value)
    if values is None or not len(values):
        values = torch.zeros(1)
    return values.double().nan_to_num(0.0, 0.0, 0.0)


def correlation(left: torch.Tensor, right: torch.Tensor) -> float:
    size = rms(left) * rms(right) if left.shape == right.shape else 0
    return float((left * right).mean()) / size if size else 0.0


def figures_of_run(value: object, in_other_run: object, rounding: float) -> list[float]:
    """An element that is within rounding of 0 counts as a zero,
    since one side may get it exactly.
    """
    values = finite_numbers(value)
    shape = getattr(value, "shape", None) or [1]
    row = max(shape[-1], 1)
    return [
        float(values.mean()),
        rms(values),
        float((values.abs() <= rounding * rms(values)).double().mean()),
        correlation(values[:-1], values[1:]),
        correlation(values[:-row], values[row:]),
        correlation(values, finite_numbers(in_other_run)),
    ]


def other_distribution(eager: Figures, compiled: Figures, rounding: float) -> Mismatch | None:
    """`rounding` is the relative difference that rounding could make, even in every run alike."""
    if all(run == eager[0] for run in eager):
        return None  # Nothing random reaches it.
    size = statistics.median(run[1] for run in eager)
    scales = (size, size, 1, 1, 1, 1)
    for name, expected, actual, scale in zip(FIGURES, zip(*eager), zip(*compiled), scales):
        share_above = statistics.fmean(
            (own < other) + (own == other) / 2 for own in expected for other in actual
        )
        is_lopsided = max(share_above, 1 - share_above) > policy.LOPSIDED_SHARE
        medians = statistics.median(expected), statistics.median(actual)
        if is_lopsided and abs(medians[0] - medians[1]) > rounding * scale:
            return Mismatch(
                "distribution", *(f"{name} {words.number(median, 3)}" for median in medians)
            )
    return None


def compare_slopes(
    eager: Sampler, compiled: Sampler, is_narrow: bool
) -> tuple[bool | None, Mismatch | None]:
    """Whether forward and backward use the same draws, or None if that cannot be told."""
    step = policy.SLOPE_STEP_IN_NARROW_TYPES if is_narrow else policy.SLOPE_STEP_IN_WIDE_TYPES
    try:
        expected = [slope(eager, seed, step) for seed in SLOPE_SEEDS]
        actual = [slope(compiled, seed, step) for seed in SLOPE_SEEDS]
    except ZeroDivisionError:  # The gradient is 0.
        return None, None
    # Eager's own slope shows how well this works here: not at all for a detached or very curved
    # program.
    eagers_error = max(abs(one - 1) for one in expected)
    if not eagers_error < policy.SLOPE_TOLERANCE:
        return None, None
    limit = max(policy.SLOPE_TOLERANCE, policy.SLOPE_FACTOR * eagers_error)
    if not all(abs(one - 1) > limit for one in actual):
        return True, None
    return False, Mismatch(
        "mask", *(words.share(abs(statistics.median(side))) for side in (expected, actual))
    )


def slope(sampler: Sampler, seed: int, step: float) -> float:
    """The results' real change over what the gradient says.

    It is 1 only if both passes use the same draws.
    """
    seen = sampler.sample(seed)
    gradients = {
        key[1].removesuffix(".grad"): value.double()
        for key, value in seen.values.items()
        if seen.roles[key] == "gradient" and value is not None
    }
    loss_above, foreseen_above = shifted_loss(sampler, seed, GradientStep(gradients, step))
    loss_below, foreseen_below = shifted_loss(sampler, seed, GradientStep(gradients, -step))
    return (loss_above - loss_below) / (foreseen_above - foreseen_below)


class GradientStep:
    """Moves inputs and parameters along the gradient, by a share of their norm."""

    def __init__(self, gradients: Gradients, share: float) -> None:
        self.gradients = gradients
        self.share = share
        self.originals: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.foreseen_change = 0.0

    def take(self, slots: list[Slot]) -> None:
        moved = [slot for slot in tensor_slots(slots) if slot.path in self.gradients]
        gradients = [self.gradients[slot.path].to(slot.value.device) for slot in moved]
        self.originals = [(slot.value, slot.value.detach().clone()) for slot in moved]
        squared_norm = (
            sum(float(original.double().square().sum()) for _, original in self.originals) or 1.0
        )
        squared_gradient = sum(float(gradient.square().sum()) for gradient in gradients)
        rate = self.share * (squared_norm / squared_gradient) ** 0.5
        for (tensor, original), gradient in zip(self.originals, gradients):
            tensor.data.copy_(original + gradient * rate)
            self.foreseen_change += float(((tensor.data.double() - original) * gradient).sum())

    def undo(self) -> None:
        for tensor, original in self.originals:
            tensor.data.copy_(original)


def shifted_loss(sampler: Sampler, seed: int, step: GradientStep) -> tuple[float, float]:
    """The loss after the step, and its change as the gradient foresees it."""
    seen = sampler.sample(seed, step.take)
    step.undo()
    loss = 0.0
    for key in seen.differentiable:
        value = seen.values[key]
        loss += float((value.double() * cotangent(value, key[1], sampler.cotangent_seed)).sum())
    return loss, step.foreseen_change
