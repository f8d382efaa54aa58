"""Set compiled's observation against eager's, and measure whether rounding explains each difference."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Protocol

import torch

from ..core.evidence import Bounds, Comparison, Mismatch, Output, Problems, Tolerance
from ..core.failures import in_words
from ..core.jobs import LISTED
from ..core.judge import BLUNT, doubt
from . import measure, rules
from .clock import depend_on_time
from .difference import Difference
from .envelope import (
    FEWEST_FOR_SPREAD,
    FEWEST_FOR_STRAYS,
    WIDE_MARGIN,
    Assessment,
    Envelope,
    finite_rms,
    flat,
    real_dtype,
    unequal,
)
from .facts import ProgramFacts
from .noise import Noise, unit_roundoff
from .observe import Key, Observation, equal, unsteady_keys
from .openness import Openness, comparable
from .precision import Precision
from .replay import Replay, Variant
from .walk import Label

# (replays, gain). Amplified replays find the discontinuities that natural ones reach only rarely.
SCHEDULE = ((4, 1), (1, 1), (1, 1), (2, 1), (4, 4), (8, 1), (12, 4), (16, 4), (16, 4))
PATIENCE = 32  # Replays after which many differences that do not get fewer are taken as they are.
FEW = 8
AFFORDABLE = 1 << 24  # Elements whose full envelopes take about 2 GB.
UNREPEATABLE = 0.05  # Atomic additions in bfloat16 stay within this (docs/devices.md).
NOTHING = Label("nothing")


class EagerRuns(Protocol):
    """The program, run afresh. Each run keeps only the values that are wanted."""

    def plain(self, wanted: Collection[Key]) -> Observation: ...
    def initial(self, wanted: Collection[Key]) -> dict[Key, Any]: ...
    def replay(self, wanted: Collection[Key], mode: Replay) -> Observation: ...
    def reference(self, wanted: Collection[Key], facts: ProgramFacts | None) -> Observation: ...
    def release(self) -> None: ...
    def uses_numpy(self) -> bool: ...
    def operators(self) -> set[str]: ...
    def autocasts(self) -> list[torch.dtype]: ...


def trouble(error: Exception) -> str:
    if isinstance(error, MemoryError) or "allocate memory" in str(error) or "out of memory" in str(error):
        raise error  # The machine's failure is no reason to judge by a weaker check.
    return in_words(error)


class Comparer:
    def __init__(
        self,
        side: EagerRuns,
        eager: tuple[Observation, Observation],
        compiled: Observation,
        precision: Precision,
        tolerance: Tolerance | None = None,
        timed: dict[Key, torch.Tensor | None] | None = None,
    ) -> None:
        self.runs, self.timed = eager, timed or {}
        self.side, self.precision, self.tolerance = side, precision, tolerance
        self.eager, self.compiled = eager[0], compiled
        self.again = eager[1].values
        self.unsteady = unsteady_keys(*eager)
        self.roles = {**compiled.roles, **self.eager.roles}
        self.lopsided = {
            k for k in self.eager.roles.keys() ^ compiled.roles.keys() if self.roles[k] in ("input", "state")
        }
        self.expected, self.actual = self.aligned()
        self.differing = [key for key in self.expected if not equal(self.expected[key], self.actual[key])]
        self.reference: dict[Key, Any] = {}
        self.facts: ProgramFacts | None = None
        self.steps: dict[Key, str] = {}
        self.mismatches: dict[Key, Mismatch] = {}
        self.excused: dict[Key, str | None] = {}  # With why, unless eager's own form varies.
        self.differences: dict[Key, Difference] = {}  # Until they are explained.
        self.gains: list[float] = []  # Of the replays so far.
        self.figures: dict[Key, Bounds] = {}
        self.problems = Problems()
        self.refusal = ""  # How the latest replay that failed did so.
        self.uncompared: set[Key] = set()
        self.shapes: dict[Key, list[torch.Size]] = {}  # Those that replays gave, where compiled's is not eager's.
        self.undefined: dict[Key, str] = {}
        self.scale = self.eager.scale

    def aligned(self) -> tuple[dict[Key, Any], dict[Key, Any]]:
        """Give both sides the same keys. State that a side left alone still has its earlier value."""
        expected, actual = dict(self.eager.values), dict(self.compiled.values)
        lopsided = self.lopsided
        untouched = {key for key in lopsided if key not in expected}
        if untouched:
            expected.update(self.side.plain(untouched).values)
        if lopsided - untouched:
            actual.update(self.side.initial(lopsided - untouched))
        keys = list({**self.eager.roles, **self.compiled.roles})
        # Dynamo leaves private notes on the objects that it traces.
        keys = [key for key in keys if key in expected or self.roles[key] == "output" or "._" not in key[1]]
        return {key: expected.get(key, NOTHING) for key in keys}, {key: actual.get(key, NOTHING) for key in keys}

    def run(self, listed: int = LISTED, measured: bool = True) -> Comparison:
        """Without `measured`, results that are equal are not set against float64."""
        found = self.compare(listed, measured)
        if not found.faulty_outputs or not (timed := self.timed_results()):
            return found
        again = Comparer(self.side, self.runs, self.compiled, self.precision, self.tolerance, timed)
        return again.compare(listed, measured)

    def timed_results(self) -> dict[Key, torch.Tensor | None]:
        try:
            return depend_on_time(self.side.plain, self.expected, self.differing)
        except Exception as error:  # The program may have a deadline of its own.
            trouble(error)
            self.side.release()
            return {}

    def is_no_evidence(self, key: Key) -> bool:
        """A Python number that eager does not repeat, like a duration or a process id, may be anything.

        On a GPU it may also be a sum of atomic additions, which only moves a little and is judged as a tensor is.
        So is one beside which eager repeats nothing, since no result would be left to judge.
        """
        if key in self.timed and self.timed[key] is None:
            return True
        eager, again = self.expected[key], self.again.get(key)
        if key not in self.unsteady or not isinstance(eager, (int, float)) or not isinstance(again, (int, float)):
            return False
        if all(other in self.unsteady for other, value in self.expected.items() if numbers_in(value)):
            return False
        return self.eager.devices <= {"cpu"} or not math.isclose(eager, again, rel_tol=UNREPEATABLE)

    def compare(self, listed: int, measured: bool) -> Comparison:
        differing = set(self.differing)
        if differing and self.precision.conv:
            with contextlib.suppress(RuntimeError):  # The program has a profiler of its own running.
                self.precision = self.precision.for_operators(self.side.operators())
        steady = [key for key, value in self.expected.items() if key not in differing and numbers_in(value)]
        wanted = differing | set(steady[:listed] if measured else ())
        first = self.first_replay(wanted) if differing or (self.eager.random and measured) else None
        try:
            self.reference = self.side.reference(wanted, self.facts).values if wanted else {}
        except Exception as error:
            self.problems = replace(self.problems, reference=trouble(error))
        self.scale = max([self.scale, *map(finite_rms, self.reference.values())])
        open_elements = self.open_elements(first)
        for key, timed in self.timed.items():
            if timed is not None:
                open_elements[key] = timed | open_elements.get(key, False)
                self.undefined[key] = "it depends on the time"
        self.sort_differences(open_elements)
        if first is not None:
            self.explain(first)
        for key in self.pending():
            envelope = self.differences[key].follow_every_element()
            found = self.bounds(key, envelope, envelope.assess_without_replays(self.unit))
            self.figures[key] = replace(found, replayed=False)
        self.allow_for_numpy()
        entries = (
            in_computed_order([self.entry(key) for key in self.differing + steady[:listed]]) + self.trait_entries()
        )
        entries.sort(key=lambda entry: (not entry.is_fault, 0 if entry.is_fault else -doubt(entry), not entry.differs))
        resolutions = [e.bounds.resolution for e in entries if e.bounds and e.bounds.resolution is not None]
        outside = sum(entry.differences.outside_tolerance or 0 for entry in entries if entry.differences)
        return Comparison(
            outputs=[self.with_stock_checks(entry) for entry in entries[:listed]],
            observed=sum(not isinstance(value, Label) and value is not None for value in self.expected.values()),
            differing_outputs=sum(entry.differs for entry in entries),
            faulty_outputs=sum(entry.is_fault for entry in entries),
            open_outputs=sum(entry.differs and entry.only_open for entry in entries),
            outside_tolerance=outside if self.tolerance else None,
            unobserved=[f"{path} ({text})" for (_, path), text in self.eager.unobserved.items()][:LISTED],
            eager_error_norm=self.error_norm(entries),
            eager_repeats=not self.unsteady,
            replays=len(self.gains),
            problems=self.problems,
            overflows=bool(self.facts and self.facts.overflows),
            coarsest=max(resolutions, default=None),
            largest_fault=max(((e.bounds and e.bounds.size) or 1.0 for e in entries if e.is_fault), default=None),
        )

    def error_norm(self, entries: list[Output]) -> float | None:
        """Eager's own distance from float64 over all results, scaled up where only some were measured."""
        measured = [(d.eager_error, d.elements) for e in entries if (d := e.differences) and d.eager_error is not None]
        counted = sum(elements for _, elements in measured)
        total = sum(value.numel() for value in self.expected.values() if isinstance(value, torch.Tensor))
        norm = math.hypot(*(error * math.sqrt(elements) for error, elements in measured))
        return measure.figure(norm * math.sqrt(max(1, total / counted))) if counted else None

    def replay(
        self, wanted: Collection[Key], seed: int = 0, gain: float = 1, variant: Variant | None = None
    ) -> dict[Key, Any]:
        return self.side.replay(wanted, Replay(Noise(seed, gain), self.precision, None, variant)).values

    def first_replay(self, wanted: set[Key]) -> Observation | None:
        facts = ProgramFacts()
        try:
            replay = self.side.replay(wanted, Replay(Noise(0, 1), self.precision, facts))
        except Exception as error:
            self.problems = replace(self.problems, replays=trouble(error))
            self.side.release()
            return None
        self.facts, self.steps = facts, replay.steps
        return replay

    def open_elements(self, first: Observation | None) -> dict[Key, torch.Tensor]:
        """What changes when only the results that operators leave undefined change."""
        if first is None:  # With no replays to measure its spread, where eager differs from itself is open.
            pairs = {key: comparable(self.expected[key], self.again.get(key)) for key in self.differing}
            return {key: unequal(*pair) for key, pair in pairs.items() if pair}
        if not self.facts or not self.facts.undefined or not self.differing:
            return {}
        erratic = bool(self.unsteady) and not self.repeats(first)

        def run(variant: Variant) -> dict[Key, Any]:
            try:
                values = self.replay(self.differing, variant=variant)
            except Exception as error:  # A program may well refuse the poison.
                trouble(error)
                self.side.release()
                return {}
            return {k: only_poisoned(first.values.get(k), v) for k, v in values.items()} if erratic else values

        found = Openness(run, first.values, {key: self.actual[key] for key in self.differing}, self.unit)
        found.explore(self.facts.undefined)
        self.undefined = found.reasons
        self.excused.update(
            {key: None for key in found.forms if measure.mismatch_of(self.expected[key], self.actual[key])}
        )
        return found.open

    def repeats(self, first: Observation) -> bool:
        return all(equal(first.values.get(key), value) for key, value in self.replay(self.differing).items())

    def sort_differences(self, open_elements: dict[Key, Any]) -> None:
        narrowest = unit_roundoff(self.facts.narrowest) if self.facts else 1.0
        wide = max(narrowest, self.precision.matmul, self.precision.conv) <= unit_roundoff(torch.float32)
        limits = WIDE_MARGIN if wide else 1.0, narrowest if self.facts and self.facts.overflows else 0.0
        for key in (key for key in self.differing if key not in self.excused):
            eager, compiled = self.expected[key], self.actual[key]
            absent = not isinstance(eager, torch.Tensor) or not isinstance(compiled, torch.Tensor)
            is_derivative = key[1].endswith((".grad", ".tangent"))
            if self.is_no_evidence(key):
                self.excused[key] = None
                self.unsteady.add(key)
            elif is_derivative and absent and is_zero_gradient(eager) and is_zero_gradient(compiled):
                self.excused[key] = "the gradient is None on one side and zero on the other"
            elif mismatch := measure.mismatch_of(eager, compiled):
                if key in self.unsteady and measure.mismatch_of(eager, self.again.get(key)):
                    self.excused[key] = None
                else:
                    self.mismatches[key] = mismatch
            else:
                others = self.flat_reference(key), self.again.get(key) if key in self.unsteady else None
                self.differences[key] = Difference(eager, compiled, *others, open_elements.get(key), *limits)

    def flat_reference(self, key: Key) -> torch.Tensor | None:
        eager, reference = self.expected[key], self.reference.get(key)
        alike = getattr(eager, "shape", None) == getattr(reference, "shape", None)
        return flat(reference) if alike and (real_dtype(eager) is None) == (real_dtype(reference) is None) else None

    def pending(self) -> list[Key]:
        return [key for key in self.differences if key not in self.figures]

    def explain(self, first: Observation) -> None:
        """Add replays while differences remain unexplained. Ends with the schedule at the latest."""
        # Only a result whose form depends on the data can have it changed by rounding.
        doubtful = {k for k, m in self.mismatches.items() if m.kind != "dtype" and self.facts and self.facts.decides}
        remaining, failed = -1, 0
        for difference in self.differences.values():
            difference.start()
        for batch, (count, gain) in enumerate(SCHEDULE):
            if not (pending := self.pending()) and not doubtful:
                return
            if batch and all(real_dtype(self.expected[key]) is None for key in pending):
                gain = SCHEDULE[-1][1]  # Integers have no spread to estimate, only flips to find.
            for _ in range(count):
                failed += not self.absorb({*pending, *doubtful}, len(self.gains), gain, doubtful, first.values)
                first.values.clear()
                self.gains.append(gain)
            replays = len(self.gains)
            if failed:
                self.problems = replace(self.problems, failed_replays=f"{failed}, such as {self.refusal}")
            if replays - failed < 3 or failed > replays / 2:  # Those that survive are then a biased few.
                self.problems = Problems(self.problems.failed_replays, self.problems.reference)
                return
            unsettled = self.assess(pending)
            before, remaining = remaining, sum(figures.unexplained for figures in unsettled.values())
            ends = batch == len(SCHEDULE) - 1 or (replays >= PATIENCE and remaining > max(FEW, before / 2))
            if unsure := self.needing_every_element(unsettled, ends):
                unsettled = {key: figures for key, figures in unsettled.items() if key not in unsure}
                self.follow_every_element(unsure)
                unsettled.update(self.assess(unsure))
                remaining = sum(figures.unexplained for figures in unsettled.values())
                ends &= batch == len(SCHEDULE) - 1 or remaining > FEW
            if ends:
                self.figures.update(unsettled)
                return

    def assess(self, keys: list[Key]) -> dict[Key, Bounds]:
        """Keeps the figures of the results that are settled, and returns those of the others."""
        unsettled = {}
        for key in keys:
            envelope = self.differences[key].envelope()
            assessment = envelope.assess()
            figures = self.bounds(key, envelope, assessment)
            # Where rounding swamps a result, only its spread can still be tested, and that takes more replays.
            swamped = (figures.resolution or 0) > BLUNT and envelope.eager.numel() >= FEWEST_FOR_SPREAD
            waits = swamped and envelope.dtype and envelope.count < FEWEST_FOR_SPREAD
            if assessment.settled and not waits and not figures.estimated:
                self.figures[key] = figures
                del self.differences[key]
            else:
                unsettled[key] = figures
        return unsettled

    def needing_every_element(self, unsettled: dict[Key, Bounds], ends: bool) -> list[Key]:
        """A partial envelope misses most of a replay's strays, and a thinned one may miss a fault.

        So it decides nothing unless it clears its result, or that fails as a whole, or the verdict is certain anyway.
        """
        unsure = [key for key, found in unsettled.items() if self.differences[key].screen and not found.aggregate]
        if ends:
            certain = self.mismatches or any(f.size is not None for key, f in unsettled.items() if key not in unsure)
            return [] if certain else unsure
        affordable = sum(self.expected[key].numel() for key in unsure) <= AFFORDABLE
        return unsure if affordable and len(self.gains) == FEWEST_FOR_STRAYS else []

    def follow_every_element(self, keys: list[Key]) -> None:
        """Each replay is a function of its seed, so those made so far can be made again."""
        for key in keys:
            self.differences[key].follow_every_element()
        for seed, gain in enumerate(self.gains):
            self.absorb(set(keys), seed, gain, set())

    def absorb(
        self, wanted: set[Key], seed: int, gain: float, doubtful: set[Key], values: dict[Key, Any] | None = None
    ) -> bool:
        """Make one replay, unless its values are given. False if it failed."""
        try:
            values = values or self.replay(wanted, seed, gain)
        except Exception as error:  # The program's own checks may reject a perturbed value.
            self.refusal = trouble(error)
            self.side.release()
            return False
        for key in wanted & self.differences.keys():
            self.differences[key].add(values.get(key), gain)
        for key in [key for key in doubtful if self.could_take_its_form(key, values.get(key, NOTHING))]:
            doubtful.remove(key)
            self.uncompared.add(key)
            self.excused[key] = (
                f"its {self.mismatches.pop(key).kind} depends on rounding, so its values were not compared"
            )
        return True

    def could_take_its_form(self, key: Key, replayed: Any) -> bool:
        """Whether a replay has compiled's form, or replays' shapes vary enough to reach it."""
        eager, compiled = self.expected[key], self.actual[key]
        if measure.mismatch_of(compiled, replayed) is None:
            return True
        if not all(
            isinstance(side, torch.Tensor) and side.dim() == compiled.dim() for side in (compiled, eager, replayed)
        ):
            return False
        self.shapes.setdefault(key, [eager.shape]).append(replayed.shape)
        ranges = ((min(sizes), max(sizes)) for sizes in zip(*self.shapes[key]))
        return all(
            low - (high - low) // 2 <= size <= high + (high - low) // 2
            for size, (low, high) in zip(compiled.shape, ranges)
        )

    def allow_for_numpy(self) -> None:
        """Dynamo compiles NumPy calls too, but in eager they pass replays and the float64 run by."""
        unit = min(self.unit, unit_roundoff(torch.float32))
        wrong = {key: one for key, one in self.differences.items() if self.figures[key].size is not None}

        def without_reference(key: Key) -> Bounds:
            envelope = replace(wrong[key], reference=None).follow_every_element()
            return self.bounds(key, envelope, envelope.assess_without_replays(unit))

        # For a small result, trying is cheaper than asking. For a large one it is the other way round.
        might = any(one.screen or without_reference(key).size is None for key, one in wrong.items())
        tried = {key: without_reference(key) for key in wrong} if might and self.side.uses_numpy() else {}
        if passed := {key: found for key, found in tried.items() if found.size is None}:
            self.figures.update(passed)
            self.problems = Problems("it computes with NumPy", "it computes with NumPy")

    def bounds(self, key: Key, envelope: Envelope, assessment: Assessment) -> Bounds:
        found = measure.bounds(envelope, assessment, self.expected[key], self.unit, self.scale)
        # A write that only one side makes is a wrong mutation, however little it changes.
        size = 1.0 if key in self.lopsided and found.size is not None else found.size
        return replace(found, size=size, undefined=self.undefined.get(key))

    @functools.cached_property
    def unit(self) -> float:
        """The coarsest roundoff at which the program works."""
        dtypes = [*(getattr(torch, name) for name in self.eager.dtypes), *self.side.autocasts()]
        dtypes += [self.facts.narrowest] if self.facts else []
        units = [unit_roundoff(d) for d in dtypes if (d.is_floating_point or d.is_complex) and d.itemsize > 1]
        return max(*units, self.precision.matmul, self.precision.conv, 2.0**-53)

    def entry(self, key: Key) -> Output:
        eager, compiled, bounds, step = self.expected[key], self.actual[key], self.figures.get(key), self.steps.get(key)
        left, right, found = flat(eager), flat(compiled), None
        if left is not None and right is not None and measure.mismatch_of(eager, compiled) is None:
            found = measure.differences(left, right, self.flat_reference(key), self.tolerance)
        rule = rules.named(step) if step else None
        return Output(
            *key,
            role=self.roles[key],
            differs=key in self.figures or key in self.mismatches or key in self.excused,
            only_open=key in self.unsteady or bool(bounds and found and 0 < bounds.open == found.differing),
            mismatch=self.mismatches.get(key),
            note=self.excused.get(key),
            step=step,
            type=measure.describe(eager) if isinstance(eager, torch.Tensor) else type(eager).__name__,
            is_index=bool(rule and rule.gives_indices and real_dtype(eager) is None),
            uncompared=key in self.uncompared,
            bounds=bounds,
            differences=found,
        )

    def with_stock_checks(self, entry: Output) -> Output:
        key = entry.call, entry.path
        if entry.kind in ("traits", "aliasing"):
            return entry
        checks = measure.stock_checks(self.expected[key], self.actual[key], self.reference.get(key))
        return replace(entry, checks=checks)

    def trait_entries(self) -> list[Output]:
        """Differences in aliasing, device, layout and requires_grad, none of which rounding can cause."""
        found: list[tuple[Key, Mismatch]] = []
        for key, traits in self.eager.traits.items():
            if self.compiled.traits.get(key, traits) != traits:
                found.append((key, Mismatch("traits", traits, self.compiled.traits[key])))
        for call, path, other in sorted(self.eager.aliases.keys() ^ self.compiled.aliases.keys()):
            gained = (call, path, other) in self.compiled.aliases
            # Where eager only hands a tensor through (dropout in eval, a needless .to()), a copy is as good.
            if (gained or not self.eager.aliases[call, path, other]) and (call, path) not in self.mismatches:
                sides = ("independent", "shared") if gained else ("shared", "independent")
                found.append(((call, path), Mismatch("aliasing", *sides, other)))
        return [Output(*key, "output", True, False, mismatch, None, None) for key, mismatch in found]


def in_computed_order(entries: list[Output]) -> list[Output]:
    """Backward reaches the last parameter first, and a fault spoils every gradient from there on."""
    groups = itertools.groupby(entries, lambda entry: (entry.call, entry.role))
    return [entry for (_, role), group in groups for entry in list(group)[:: -1 if role == "gradient" else 1]]


def numbers_in(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, float))


def is_zero_gradient(value: Any) -> bool:
    return value is None or value == NOTHING if not isinstance(value, torch.Tensor) else not bool(value.any())


def only_poisoned(base: Any, poisoned: Any) -> Any:
    """In a program that never repeats itself, count as open only what the poison turned into NaN."""
    if isinstance(base, torch.Tensor) and measure.mismatch_of(base, poisoned) is None:
        return torch.where(poisoned.isnan(), poisoned, base)
    return base
