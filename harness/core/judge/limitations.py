"""Each way in which what was compared falls short of the user's program.

Whoever substitutes something for a part of the program adds a limitation to the evidence. The
others follow from what was measured, and are worked out here.
"""

from collections.abc import Iterable, Iterator
from typing import Optional, get_args

from .. import policy
from ..evidence import (
    Comparison,
    CompiledShare,
    Evidence,
    Limitation,
    LimitationKind,
    Proof,
    ScriptRun,
)
from ..variants import Variants
from ..words import count, listing, sentences

OTHER_RANDOM_NUMBERS = (
    "The program draws random numbers, as dropout does, "
    "and inductor draws other ones than eager from the same seed. "
    "That is why your own eager and compiled runs differ. Here both sides had eager's numbers, "
    "which you get with "
    "torch._inductor.config.fallback_random = True."
)
MOVED_TO_CPU = "The script was written for CUDA, and the device was changed to cpu."
INTERPRETED = (
    "The Triton kernels ran in Triton's interpreter, "
    "which shows their logic but not a GPU's rounding or races."
)
NAMED = 3


MODULES_APART = Limitation(
    "modules",
    "The modules were compiled apart, so what the compiler does between them was checked only in "
    "float64.",
)


def limitations_of(evidence: Evidence) -> list[Limitation]:
    found = list(evidence.limitations or ())
    if evidence.proof:
        found += of_proof(evidence.proof)
    if evidence.script and evidence.script.verdict != "skipped":
        found += of_script(evidence.script)
    if evidence.variants:
        found += of_variants(evidence.variants)
    if evidence.comparison:
        found += of_comparison(evidence.comparison)
    modules = evidence.compared.modules if evidence.compared else None
    if modules and modules.resolution is not None:
        found.append(MODULES_APART)
    if (
        evidence.compilation
        and evidence.compilation.fallback_frames > 0
        and not (evidence.proof and evidence.proof.share)
    ):
        functions = count(evidence.compilation.fallback_frames, "function")
        found.append(
            Limitation(
                "eager_fallback",
                f"Dynamo gave up on {functions}, which ran in eager on both sides.",
            )
        )
    found += of_random_numbers(evidence)
    if evidence.conditions.interpreted and evidence.comparison:
        found.append(Limitation("device", INTERPRETED))
    return in_order(dict.fromkeys(found))


def in_order(limitations: Iterable[Limitation]) -> list[Limitation]:
    """The one that matters most comes first."""
    return sorted(
        limitations, key=lambda limitation: get_args(LimitationKind).index(limitation.kind)
    )


def is_mostly_compiled(share: CompiledShare) -> bool:
    return (
        not share.eager_layers and share.operators >= policy.MOSTLY_COMPILED * share.all_operators
    )


def share_in_words(share: CompiledShare) -> str:
    operators = f"{share.operators:,} of {count(share.all_operators, 'operator')}"
    layers = (
        f"{share.layers:,} of {share.layers + share.eager_layers:,} linear or convolution layers"
    )
    compiled = f"{layers} and {operators}" if share.eager_layers else operators
    breaks = listing(f"{one.place} ({one.cause})" for one in share.breaks)
    cause = f"Most of that follows the graph break at {breaks}." if breaks else None
    return sentences(
        f"Compiled graphs ran only {compiled}, and the rest ran in eager on both sides.", cause
    )


def of_proof(proof: Proof) -> Iterator[Limitation]:
    if proof.lacking:
        return
    if proof.share and not is_mostly_compiled(proof.share):
        yield Limitation("eager_fallback", share_in_words(proof.share))
    if proof.caveat:
        yield Limitation("eager_fallback", sentences(proof.caveat))


def of_script(script: ScriptRun) -> Iterator[Limitation]:
    if script.device_changed:
        yield Limitation("device", MOVED_TO_CPU)
    if script.judged < script.calls:
        text = (
            f"Only {script.judged:,} of the script's {script.calls:,} compiled calls were compared."
        )
        yield Limitation("calls", text)
    if script.ending.status and script.ending.is_like(script.without_compiler):
        text = (
            "The script also fails without torch.compile, "
            "and any calls after that point were not made."
        )
        yield Limitation("calls", text)
    if script.tests_left_out:
        yield Limitation(
            "calls", f"{count(script.tests_left_out, 'test')} with fixtures could not be run."
        )


def of_variants(variants: Variants) -> Iterator[Limitation]:
    if variants.failed:
        return
    decided = variants.tried - variants.refused - variants.undecided
    if not variants.finished:
        text = (
            f"The time for other inputs ran out after {count(variants.tried, 'variant')}. "
            "--budget allows more."
        )
        yield Limitation("variants", text)
    elif decided <= 0:
        yield Limitation(
            "variants", "No variant of the input could be compared, so only the given input was."
        )


def of_comparison(comparison: Comparison) -> Iterator[Limitation]:
    if comparison.unobserved:
        yield Limitation(
            "results", f"These could not be compared: {', '.join(comparison.unobserved[:NAMED])}."
        )
    if comparison.differing_outputs and (weakness := weakness_of(comparison)):
        yield Limitation("bound", f"This is a weaker check than usual: {weakness}.")


def weakness_of(comparison: Comparison) -> Optional[str]:
    problems = comparison.problems
    if problems.replays and problems.reference:
        bound = "a fixed multiple of the dtype's precision"
    elif problems.replays:
        bound = "eager's own error against float64"
    elif problems.reference:
        return f"the program could not be run in float64 ({problems.reference})"
    else:
        return None
    return (
        f"the effect of rounding could not be measured ({problems.replays}), "
        f"so the bound is {bound}"
    )


def of_random_numbers(evidence: Evidence) -> Iterator[Limitation]:
    test = evidence.generator
    script = evidence.script
    if test and test.other_draws:
        return
    was_imposed_on_script = script is not None and script.fallback_random
    if not test and not was_imposed_on_script:
        return

    untested = None
    if test and test.problem:
        untested = f"Inductor's own could not be tested ({test.problem})."
    elif not test and script and not script.tested_generator:
        untested = "Inductor's own were not tested."
    yield Limitation("random_numbers", sentences(OTHER_RANDOM_NUMBERS, untested))
