"""The one function that turns evidence into a verdict. It is pure, and whatever did not run is never a pass."""

import enum
import math
import re
import signal
from dataclasses import dataclass, replace
from typing import Optional

from . import script_words, words
from .evidence import Comparison, Death, Evidence, Failure, Output, ScriptRun, Stage
from .verdict import CLEAN, FAILING, Severity, Verdict


class Cause(enum.Enum):
    """A fault of the machine, which must not be blamed on the compiler."""

    DISK_FULL = "the disk is full"
    DAMAGED_CACHE = "the compile cache is damaged"
    NO_COMPILER = "there is no working C++ compiler"
    COMPILER_MEMORY = "the C++ compiler ran out of memory"
    INTERRUPTED = "a process of the cell was stopped from outside"
    NO_HEADERS = "Python's C headers are missing (install python3-dev)"
    EXHAUSTED = "the machine ran out of processes or files"
    NO_TRITON = "Triton cannot run here"
    GPU_UNUSABLE = "this build cannot use the GPU with this driver (docs/devices.md)"
    NO_CUDA_TOOLS = "a part of CUDA is not installed"
    GPU_BUSY = "the GPU is busy, or out of memory"


# Torch, g++ and the loader report these only as text. This is the one place that reads it.
SIGNS = {
    Cause.DISK_FULL: "No space left on device|Disk quota exceeded|File too large",
    Cause.DAMAGED_CACHE: "file too short|invalid ELF header|cannot read file data|ELF load command"
    r"|kernels/\S+: cannot open shared",
    Cause.NO_COMPILER: r"InvalidCxxCompiler|No working C\+\+ compiler",
    Cause.COMPILER_MEMORY: "Killed signal terminated program|virtual memory exhausted",
    Cause.INTERRUPTED: r"(Terminated|Interrupt|Hangup) signal terminated program|\bKeyboardInterrupt\b"
    r"|ld terminated with signal (1|2|9|15) |died with <Signals\.SIG(KILL|TERM|INT|HUP)",
    Cause.NO_HEADERS: r"Python\.h: No such file",
    Cause.EXHAUSTED: "Too many open files|Resource temporarily unavailable",
    Cause.NO_TRITON: "TritonMissing|Cannot find a working triton|GPUTooOldForTriton|Failed to find C compiler",
    Cause.GPU_BUSY: "_STATUS_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED|busy or unavailable|uncorrectable ECC",
    Cause.GPU_UNUSABLE: "DeviceUnusable|no kernel image is available|device kernel image is invalid"
    "|unsupported toolchain|driver on your system is too old|driver version is insufficient",
    Cause.NO_CUDA_TOOLS: r"libcuda\.so[.\d]*:? cannot|cannot find -lcuda|CUDA_HOME environment variable is not set"
    r"|Cannot find ptxas|cuda\.h: No such file",
}
# Inductor raises OutOfMemoryError for a kernel that asks for too many registers or too much shared memory.
OUT_OF_MEMORY = re.compile(
    r"(?is)\A(?!.*out of resource).*(MemoryError|(can't|cannot) allocate memory|out of memory|bad_alloc)"
)
# The interpreter's own frames, and ours that repair it. A failed check of an index is the kernel's doing.
INTERPRETER_FAILS = re.compile(r"(?s)\A(?!.*index out of bounds).*(InterpreterError|runtime/interpreter\.py)")
LACKS_DTYPE = re.compile(
    r"not implemented for '|[Uu]nsupported (dtype|datatype|ScalarType)|(does not"
    r"|doesn't) support \w*(Half|Float16)|Low precision dtypes not supported"
)
# The innermost frame of a failure that is the compiler's, and not a check of the script's.
COMPILERS_FRAME = re.compile(r'^[^"]*/(torch/(_inductor|_dynamo(?!/repro|/test)|_functorch|autograd)|kernels/\w\w)/')
# No kernel raises these by itself; the OOM killer, a scheduler or a person does.
FROM_OUTSIDE = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGXFSZ, -signal.SIGXCPU}
REPROS_OWN = (Stage.LOAD, Stage.EAGER)
SHARP = 0.05  # A check that a larger error of a whole result would have passed proves nothing by itself.
BLUNT = 0.5  # Beyond this it would pass zeros or a wrong sign, and no run in another dtype makes up for that.
FLIPPED = 3.0  # Times eager's own RMS error. A gradient within this may come of a step that flipped in backward.
LESS_ACCURATE = 8.0  # Times the reference's error, or three bits: how much more a rewrite's own rounding may cost.
NEGLIGIBLE, SMALL = 1e-6, 0.1  # Of a fault's size. The first is ten roundings of float32.


class Doubt(enum.IntEnum):
    """About a difference that is no fault. Any doubt is reason to look again in float64."""

    NONE, SLIGHT, UNLESS_WIDE_AGREES, BEYOND_HELP = range(4)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    signature: Optional[str] = None  # Equal for failures of the same kind.
    cause: Optional[Cause] = None
    resolution: Optional[float] = None
    severity: Optional[Severity] = None


def judge(evidence: Evidence, cast: bool = False) -> Judgement:
    """`cast` says whether the dtype axis changed the repro."""
    if (script := evidence.script) and evidence.is_of_script:
        return judge_script(evidence, script)
    found = judge_run(evidence, cast)
    return (
        replace(found, reason=found.reason + script_words.beside_bundle(script, found.verdict, remark_on_check(script)))
        if script
        else found
    )


def judge_run(evidence: Evidence, cast: bool = False) -> Judgement:
    if evidence.death:
        return judge_death(evidence.death, evidence.stage)
    if evidence.unavailable is not None:
        return Judgement("skipped", evidence.unavailable)
    if evidence.refused is not None:
        return Judgement("broken", evidence.refused)
    found = judge_exception(evidence.failure, evidence, cast) if evidence.failure else judge_comparison(evidence)
    suspect = found.verdict in CLEAN or (found.verdict in FAILING and evidence.interpreted and evidence.failed_checks)
    if suspect and (flaw := words.flaw_of_check(evidence)):
        found = Judgement("inconclusive", f"{flaw}. As measured, {found.reason}")
    if evidence.rewrite and not evidence.failure:
        found = replace(found, reason=words.of_rewrite(found.reason))
    resolution = evidence.comparison.coarsest if evidence.comparison else None
    return replace(found, reason=words.failing_trial(evidence) + found.reason, resolution=resolution)


def misjudged(evidence: Evidence, verdict: Verdict) -> Optional[str]:
    """What is amiss, for a program whose verdict is known."""
    if (found := judge(evidence)).verdict != verdict:
        return f"a program that should be {verdict} is {found.verdict}: {found.reason}"
    if evidence.comparison and (problem := next(filter(None, vars(evidence.comparison.problems).values()), None)):
        return f"a replay or the float64 run failed: {problem}"
    return None


def contradicts(script: ScriptRun) -> bool:
    """Whether the script fails because of the compiler, and not of itself or of our watching."""
    ending = script.unwatched or script.ending
    return ending.status != 0 and script.without_compiler is not None and not ending.is_like(script.without_compiler)


def overrules(script: ScriptRun, its_own: Verdict, bundles: Verdict) -> bool:
    """Whether a script's verdict takes the place of its bundle's."""
    if its_own in FAILING or (its_own == "inconclusive" and contradicts(script) and not is_explained(script)):
        return True
    if bundles not in CLEAN:
        return bundles in ("broken", "uncompiled") and its_own in CLEAN
    if its_own in CLEAN or its_own == "skipped":
        return False
    # A bundle's pass says nothing of what it does not hold, nor of what could not be seen of the script.
    was_not_seen = its_own in ("error", "timeout") or bool(script.unjudged or script.unfaithful)
    return was_not_seen or script.unrecorded is not None


def expects_eagers_numbers(script: ScriptRun) -> bool:
    """It passes with eager's random numbers. With others it fails in the same way, even without the compiler."""
    return script.unwatched is not None and script.unwatched.is_like(script.with_other_random_numbers)


def is_explained(script: ScriptRun) -> bool:
    """Whether its own check is to blame for its failing with the compiler."""
    return is_too_tight(script) or expects_eagers_numbers(script)


def remark_on_check(script: ScriptRun) -> str:
    if expects_eagers_numbers(script):
        return script_words.EXPECTS_EAGERS_NUMBERS
    return script_words.TOO_TIGHT if is_too_tight(script) else ""


def is_too_tight(script: ScriptRun) -> bool:
    return script.without_compiler is not None and script.without_compiler.is_like(script.with_eager_values)


def judge_script(evidence: Evidence, script: ScriptRun) -> Judgement:
    """The evidence is that of its worst call. A script that fails only with the compiler never passes unexplained."""
    seen = evidence.death or evidence.failure or evidence.comparison or evidence.unavailable is not None
    found = judge_run(evidence) if seen else Judgement("inconclusive", "no call could be judged")
    reason, ending = f"in {evidence.place}, " * bool(evidence.place) + found.reason, script.unwatched or script.ending
    caveats = script_words.caveats(script)
    if found.verdict in ("skipped", "error", "timeout", "broken") or (
        evidence.failure and found.verdict == "inconclusive"
    ):
        return replace(found, reason=found.reason + script_words.until_then(script) + caveats)
    if found.verdict not in FAILING and script.ending.failure:
        if evidence.toolchain_broken:
            return judge_exception(script.ending.failure, evidence, False)
        if script.write_refused:
            return Judgement("error", script_words.write_refused(script) + caveats)
    off = script.without_compiler
    in_compiler = ending.failure and COMPILERS_FRAME.search(ending.failure.traceback.rpartition('  File "')[2])
    other_type = any(o.kind == "exception" and o.mismatch and o.mismatch.compiled for o in evidence.faults)
    both_raise = other_type or (in_compiler and found.verdict not in FAILING)
    if both_raise and off and off.status and off.lines[:1] == ending.lines[:1]:  # A mistake that nothing catches.
        return Judgement("broken", script_words.no_calls(replace(script, ending=off)) + caveats)
    if found.verdict in FAILING and script.unfaithful:
        return Judgement("inconclusive", script_words.unfaithful(script) + caveats)
    if found.verdict in FAILING:
        return replace(found, reason=f"as written, {reason}{caveats}")
    if contradicts(script):
        if (ending.status or 0) < 0 and not ending.failure:
            dead = judge_death(Death(ending.status, script.output), Stage.COMPILED)
            return replace(dead, reason=f"as written, {dead.reason}{caveats}")
        if ending.failure and in_compiler:
            raised = judge_exception(ending.failure, Evidence(Stage.COMPILED, interpreted=evidence.interpreted), False)
            return replace(raised, reason=f"as written, {raised.reason}{caveats}")
        if not is_explained(script):
            return Judgement("inconclusive", script_words.unexplained(script, reason) + caveats)
        if found.verdict in CLEAN:
            caveats = remark_on_check(script) + caveats
    elif script.ending.status and not ending.status and not seen:
        return Judgement("inconclusive", script_words.only_watched(script) + caveats)
    elif not script.calls or (not script.judged and not script.unjudged):
        return Judgement("broken" if ending.status else "uncompiled", script_words.no_calls(script) + caveats)
    elif ending.status and not seen and not script.unjudged:
        return Judgement("broken", script_words.no_calls(script) + caveats)
    if script.unjudged and (found.verdict in CLEAN or not seen):
        return Judgement("inconclusive", f"as written, {script.unjudged[0]}{caveats}")
    if found.verdict in CLEAN:
        caveats = script_words.limits(script) + caveats
    return replace(found, reason=f"as written, {script_words.worst_of(script)}{reason}{caveats}")


def doubt(output: Output) -> Doubt:
    bounds, found = output.bounds, output.differences
    if output.uncompared:
        return Doubt.UNLESS_WIDE_AGREES
    if bounds is None or found is None or bounds.resolution is None:
        return Doubt.NONE
    # Without replays, all that speaks for a suspect result is being as near to float64 as eager is, and nothing
    # speaks for an element that jumped.
    as_near = found.eager_error is not None and (found.compiled_error or 0) <= words.ALIKE * found.eager_error
    jumped = (found.max_abs or 0) > BLUNT * (found.magnitude or 0)
    swamped = bounds.resolution > BLUNT and not bounds.vanishes  # Zeros and either sign are right for what vanishes.
    if swamped or (not bounds.replayed and (jumped or (bounds.suspect and not as_near))):
        return Doubt.BEYOND_HELP
    if bounds.resolution > SHARP or not bounds.replayed:
        return Doubt.UNLESS_WIDE_AGREES
    return Doubt.SLIGHT if bounds.suspect else Doubt.NONE


def may_have_flipped(fault: Output) -> bool:
    """Backward may work a `round` out again from a value that was saved in 16 bits. Replays run it only once."""
    found = fault.differences
    if fault.role != "gradient" or fault.step not in ("round", "floor", "ceil", "trunc") or not found:
        return False
    return found.alike_finite and (found.compiled_error or math.inf) <= FLIPPED * (found.eager_error or 0)


def severity(comparison: Comparison) -> Severity:
    size = 1.0 if comparison.largest_fault is None else comparison.largest_fault
    if size < NEGLIGIBLE:
        return "negligible"
    return "small" if size < SMALL else "large"


def machine_fault(text: str) -> Optional[Cause]:
    return next((cause for cause, sign in SIGNS.items() if re.search(sign, text)), None)


def judge_death(death: Death, stage: Optional[Stage]) -> Judgement:
    where, ending, last_words = words.during(stage), words.ending(death.status), death.log[-1500:]
    if death.trouble:
        return Judgement("error", death.trouble)
    if death.killed_for == "time":
        return Judgement("timeout", f"still running after {death.after or 0:.0f} s, {where}; --timeout allows more")
    if death.killed_for == "memory":
        return Judgement("error", f"stopped {where} for using more memory than allowed; --memory allows more")
    if death.status in FROM_OUTSIDE:
        return Judgement("error", f"the process {ending} {where}, from outside: perhaps for lack of memory")
    if OUT_OF_MEMORY.search(last_words):
        return Judgement("error", f"the process ran out of memory {where}")
    if cause := machine_fault(last_words):
        return Judgement("error", f"{cause.value}; the process {ending} {where}", cause=cause)
    if stage is Stage.COMPILED:
        return Judgement("crashes", f"eager runs; compiled, the process {ending}", words.exit_of(death.status))
    return Judgement("broken" if stage in REPROS_OWN else "error", f"the process {ending} {where}")


def judge_exception(failure: Failure, evidence: Evidence, cast: bool) -> Judgement:
    summary, where = words.exception(failure), words.during(evidence.stage)
    if OUT_OF_MEMORY.search(f"{failure.type} {failure.message}"):
        return Judgement("error", f"out of memory {where}: {summary}")
    if cause := machine_fault(f"{failure.type} {failure.message} {failure.traceback[-3000:]}"):
        return Judgement("error", f"{cause.value}: {summary}", cause=cause)
    if failure.type == "UnprotectedFiles":
        return Judgement("error", failure.message)
    if "InterpreterLimit" in failure.traceback:
        return Judgement("skipped", f"{failure.message.splitlines()[0][:200]}. Make the tensors smaller, or use a GPU")
    if evidence.interpreted and INTERPRETER_FAILS.search(failure.traceback):
        return Judgement("inconclusive", f"Triton's interpreter cannot run a kernel, though a GPU may: {summary}")
    if evidence.undefined_failure:
        return Judgement("unstable", f"compiled raises where the result is undefined ({evidence.undefined_failure})")
    if evidence.toolchain_broken:
        return Judgement("error", f"the C++ compiler cannot build even a trivial kernel here: {summary}")
    if evidence.stage is Stage.COMPILED:
        sides = "the reference runs; the candidate" if evidence.rewrite else "eager runs; compiled"
        return Judgement("crashes", f"{sides} raises {summary}", f"raises {failure.type}")
    if evidence.stage not in REPROS_OWN:
        return Judgement("error", f"repromatrix failed {where}: {summary}")
    if failure.type == "ModuleNotFoundError":
        return Judgement("error", f"{summary}; list the package under `requirements` in repro.yaml")
    if cast and LACKS_DTYPE.search(failure.message):
        return Judgement("skipped", f"this release lacks an operator in this dtype: {summary}")
    return Judgement("broken", f"fails {where}: {summary}")


def judge_comparison(evidence: Evidence) -> Judgement:
    comparison, proof, faults = evidence.comparison, evidence.proof, evidence.faults
    if comparison is None or proof is None or evidence.eager is None:
        return Judgement("error", "repromatrix failed: the worker answered without comparing anything")
    eager, caveats = evidence.eager, words.caveats(comparison, proof) + words.generator(evidence)
    if evidence.generator and evidence.generator.other_draws:
        return Judgement("inconclusive", words.other_draws(faults[0], eager, evidence.generator) + caveats)
    narrow = any("float16" in dtype for dtype in eager.dtypes)
    if narrow and 0 < len(faults) == comparison.faulty_outputs and all(map(may_have_flipped, faults)):
        return Judgement("inconclusive", words.flipped(faults[0], eager) + caveats)
    if (rewrite := evidence.rewrite) and rewrite.path:
        if rewrite.own_rounding and rewrite.factor <= LESS_ACCURATE:
            return Judgement("rounding", words.less_accurate(rewrite) + caveats)
        if rewrite.own_rounding or severity(comparison) != "large":
            caveats = f"; {words.less_accurate(rewrite)}{caveats}"
    # Dynamo can change a result even where it emits no graph, so a fault comes first.
    if faults and proof.engaged:
        grade = severity(comparison)
        reason = words.faults(evidence, eager, comparison.faulty_outputs, grade) + caveats
        return Judgement("diverges", reason, f"{faults[0].role} {faults[0].kind}", severity=grade)
    if proof.lacking or not proof.engaged:
        return Judgement("uncompiled", proof.lacking or "the candidate never ran, so nothing was compared")
    if not comparison.observed:
        return Judgement("broken", f"the repro returns and changes nothing that can be compared{caveats}")
    if not comparison.differing_outputs:
        return Judgement("unstable" if comparison.unobserved else "identical", words.all_equal(comparison) + caveats)
    weakest = max(comparison.outputs, key=doubt)
    cleared = evidence.wide is not None and evidence.wide.outcome == "agrees"
    if doubt(weakest) is Doubt.BEYOND_HELP or (doubt(weakest) is Doubt.UNLESS_WIDE_AGREES and not cleared):
        return Judgement("inconclusive", words.unresolved(weakest, evidence, eager) + caveats)
    caveats = words.cleared(weakest, eager) * (doubt(weakest) is Doubt.UNLESS_WIDE_AGREES) + caveats
    undefined = [output for output in comparison.outputs if output.bounds and output.bounds.open]
    if undefined or comparison.open_outputs == comparison.differing_outputs:
        return Judgement("unstable", words.left_open((undefined or comparison.outputs)[0], comparison, eager) + caveats)
    return Judgement("rounding", words.rounding(comparison, eager) + caveats)
