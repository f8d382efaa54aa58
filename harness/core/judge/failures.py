"""Verdicts on a run that raised or died, and telling the machine's faults from the compiler's."""

import re
import signal
from typing import Optional

from .. import words
from ..evidence import Death, Evidence, Failure, Raised, Stage
from ..jobs import Attempt
from ..side_names import names_for
from .judgement import Cause, Judgement

# Torch, g++ and the loader report these only as text. This is the one place that reads it.
SIGNS = {
    Cause.DISK_FULL: "No space left on device|Disk quota exceeded|File too large",
    Cause.DAMAGED_CACHE: "file too short|invalid ELF header|cannot read file data|ELF load command"
    r"|kernels/\S+: cannot open shared",
    Cause.NO_COMPILER: r"InvalidCxxCompiler|No working C\+\+ compiler",
    Cause.COMPILER_MEMORY: "Killed signal terminated program|virtual memory exhausted",
    Cause.INTERRUPTED: r"(Terminated|Interrupt|Hangup) signal terminated program"
    r"|\bKeyboardInterrupt\b"
    r"|ld terminated with signal (1|2|9|15) |died with <Signals\.SIG(KILL|TERM|INT|HUP)",
    Cause.NO_HEADERS: r"Python\.h: No such file",
    Cause.EXHAUSTED: "Too many open files|Resource temporarily unavailable",
    Cause.NO_TRITON: "TritonMissing|Cannot find a working triton|GPUTooOldForTriton"
    r"|Failed to find C compiler|\b0 active drivers",
    Cause.GPU_BUSY: (
        "_STATUS_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED|busy or unavailable|uncorrectable ECC"
    ),
    Cause.GPU_UNUSABLE: "DeviceUnusable|no kernel image is available|device kernel image is invalid"
    "|unsupported toolchain|driver on your system is too old|driver version is insufficient",
    Cause.NO_CUDA_TOOLS: r"libcuda\.so[.\d]*:? cannot|cannot find -lcuda"
    r"|CUDA_HOME environment variable is not set"
    r"|Cannot find ptxas|cuda\.h: No such file|nvcc: (command )?not found|nvcc: "
    r"No such file|directory: '\S*nvcc'",
    Cause.NO_NINJA: "Ninja is required",
    # Triton builds only its own launcher with the C compiler, and lets that print its reason to
    # stderr.
    Cause.NO_LAUNCHER: r'triton/runtime/build\.py", line \d+, in _build\b',
}
# Inductor raises OutOfMemoryError for a kernel that asks for too many registers or too much shared
# memory.
OUT_OF_MEMORY = re.compile(
    r"(?is)\A(?!.*out of resource).*(MemoryError|(can't|cannot) allocate memory|out "
    r"of memory|bad_alloc)"
)
# The interpreter's own frames, and ours that repair it. A failed check of an index is the kernel's
# doing.
INTERPRETER_FAILS = re.compile(
    r"(?s)\A(?!.*index out of bounds).*(InterpreterError|runtime/interpreter\.py)"
)
LACKS_DTYPE = re.compile(
    r"not implemented for '|[Uu]nsupported (dtype|datatype|ScalarType)|(does not"
    r"|doesn't) support \w*(Half|Float16)|Low precision dtypes not supported"
)
# After any of these, every later use of the GPU in that process raises the same error.
LOST_GPU = re.compile(
    "illegal memory access|illegal instruction was|misaligned address|unspecified launch failure"
    "|device-side assert triggered"
)
# No kernel raises these by itself; the OOM killer, a scheduler or a person does.
FROM_OUTSIDE = {
    -signal.SIGKILL,
    -signal.SIGTERM,
    -signal.SIGINT,
    -signal.SIGHUP,
    -signal.SIGXFSZ,
    -signal.SIGXCPU,
}
# The last four are how Triton rejects a kernel for its arguments.
REFUSALS = (
    "AssertionError",
    "ValueError",
    "TypeError",
    "NotImplementedError",
    "CompilationError",
    "CompileTimeAssertionFailure",
    "OutOfResources",
    "AutotunerError",
)
# A RuntimeError that the GPU, autograd or torch's Python raises is no check of the candidate's.
NOT_ITS_CHECK = re.compile(
    r'CUDA error|Triton Error|/torch/(?!_ops\.py|_library/)[^"]*", line .*\n(    .*\n)*\S'
)
NEEDS_GPU = re.compile("Found no NVIDIA driver|not compiled with CUDA|No CUDA GPUs are available")
HAS_NO_FORMULA = re.compile(
    "^NotImplementedError|must implement either the backward|no autograd formula|derivative for "
    ".* is not implemented"
)
REPROS_OWN_STAGES = (Stage.LOAD, Stage.EAGER, Stage.AFTER_EAGER_RAISED)


def machine_fault(text: str) -> Optional[Cause]:
    for cause, sign in SIGNS.items():
        if re.search(sign, text):
            return cause
    return None


def is_crowded_out(failure: Failure) -> bool:
    text = f"{failure.type} {failure.message}"
    return bool(OUT_OF_MEMORY.search(text) or re.search(SIGNS[Cause.GPU_BUSY], text))


def has_lost_gpu(failure: Optional[Failure]) -> bool:
    return failure is not None and bool(LOST_GPU.search(failure.message))


def ends_its_job(attempt: Attempt) -> bool:
    return attempt.evidence is not None and has_lost_gpu(attempt.evidence.failure)


def judge_death(death: Death, stage: Optional[Stage], is_rewrite: bool = False) -> Judgement:
    if death.trouble:
        return Judgement("error", death.trouble)
    if judgement := judge_stopped_process(death, stage):
        return judgement
    ending = words.ending(death.status)
    if stage is Stage.COMPILED:
        in_eager = (
            f"In eager, the call raises {death.eager_raises}"
            if death.eager_raises
            else "The program runs in eager"
        )
        sides = (
            "The reference runs. In the candidate"
            if is_rewrite
            else f"{in_eager}. When it was compiled"
        )
        return Judgement("crashes", f"{sides}, the process {words.exit_of(death.status)}.")
    reason = f"The process {ending} {words.during(stage)}."
    return Judgement("broken" if stage in REPROS_OWN_STAGES else "error", reason)


def judge_stopped_process(death: Death, stage: Optional[Stage]) -> Optional[Judgement]:
    """Where a limit or the machine ended it."""
    where = words.during(stage)
    ending = words.ending(death.status)
    last_words = death.log[-1500:]
    if death.killed_for == "time":
        return Judgement(
            "timeout",
            f"It was stopped {where} after {death.after or 0:.0f} s. --timeout allows more.",
        )
    if death.killed_for == "memory":
        return Judgement(
            "error",
            f"It was stopped {where} for using more memory than allowed. --memory allows more.",
        )
    if death.status in FROM_OUTSIDE:
        return Judgement(
            "error",
            f"The process {ending} {where}. That came from outside, perhaps for lack of memory.",
        )
    if OUT_OF_MEMORY.search(last_words):
        return Judgement("error", f"The process ran out of memory {where}.")
    if cause := machine_fault(last_words):
        return Judgement(
            "error", words.sentences(cause.value, f"The process {ending} {where}."), cause=cause
        )
    return None


def is_refusal(evidence: Evidence) -> bool:
    """Whether a hand-written candidate has said that it does not take this input. torch.compile
    never may.
    """
    failure = evidence.failure
    if failure is None or evidence.rewrite is None or evidence.stage is not Stage.COMPILED:
        return False
    if machine_fault(f"{failure.type} {failure.message}") or failure.is_of_our_hooks:
        return False
    if NEEDS_GPU.search(failure.message) or OUT_OF_MEMORY.search(failure.message):
        return False
    if evidence.rewrite.raised_itself:
        return not NOT_ITS_CHECK.search(failure.traceback)
    # Its message is the repr of what the kernel raised.
    is_wrapped = failure.type == "InterpreterError"
    return (failure.message.partition("(")[0] if is_wrapped else failure.type) in REFUSALS


def lacks_backward(failure: Optional[Failure]) -> bool:
    return failure is not None and bool(HAS_NO_FORMULA.search(f"{failure.type} {failure.message}"))


def is_too_slow(failure: Optional[Failure]) -> bool:
    """Says whether the kernel is too slow for Triton's interpreter."""
    return failure is not None and (
        failure.type == "RunTooSlow" or "InterpreterLimit" in failure.traceback
    )


def judge_exception(raised: Raised, evidence: Evidence, cast: bool) -> Judgement:
    failure = raised.failure
    summary = words.exception(failure)
    if is_refusal(evidence):
        return Judgement(
            "inconclusive", f"The candidate refuses this input, so nothing was compared: {summary}"
        )
    excuse = judge_machine_failure(failure, evidence.stage) or judge_interpreter_failure(
        failure, evidence
    )
    if excuse:
        return excuse
    if raised.undefined_failure:
        names = names_for(evidence)
        side = names.reference if evidence.stage is Stage.EAGER else names.candidate
        return Judgement(
            "unstable", f"{side} raises where the result is undefined ({raised.undefined_failure})."
        )
    if evidence.conditions.toolchain_broken:
        return Judgement(
            "error", f"The C++ compiler cannot build even a trivial kernel here: {summary}"
        )
    if evidence.stage is Stage.COMPILED:
        sides = (
            "The reference runs, but the candidate"
            if evidence.rewrite
            else "Eager runs, but the compiled program"
        )
        return Judgement("crashes", f"{sides} raises {summary}")
    if evidence.stage in REPROS_OWN_STAGES:
        return judge_repros_own_failure(failure, evidence.stage, cast)
    return Judgement("error", f"repromatrix failed {words.during(evidence.stage)}: {summary}")


def judge_machine_failure(failure: Failure, stage: Optional[Stage]) -> Optional[Judgement]:
    summary = words.exception(failure)
    if OUT_OF_MEMORY.search(f"{failure.type} {failure.message}"):
        return Judgement("error", f"The process ran out of memory {words.during(stage)}: {summary}")
    if cause := machine_fault(f"{failure.type} {failure.message} {failure.traceback[-3000:]}"):
        return Judgement("error", f"{cause.value}: {summary}", cause=cause)
    if failure.type == "UnprotectedFiles":
        return Judgement("error", failure.message)
    return None


def judge_interpreter_failure(failure: Failure, evidence: Evidence) -> Optional[Judgement]:
    if is_too_slow(failure):
        limit = Judgement(
            "inconclusive" if evidence.rewrite else "skipped", failure.message.splitlines()[0][:200]
        )
        return limit.followed_by("Make the tensors smaller, or use a GPU.")
    summary = words.exception(failure)
    is_lacking = "NotInterpreted" in f"{failure.type} {failure.message}"
    if evidence.rewrite and failure.is_of_our_hooks and not is_lacking:
        return Judgement("error", f"repromatrix failed while it watched the candidate: {summary}")
    if evidence.rewrite and NEEDS_GPU.search(failure.message):
        return Judgement(
            "inconclusive", f"The candidate asks for a GPU, and there is none: {summary}"
        )
    if is_lacking or (
        evidence.conditions.interpreted and INTERPRETER_FAILS.search(failure.traceback)
    ):
        return Judgement(
            "inconclusive", f"Triton's interpreter cannot run a kernel, though a GPU may: {summary}"
        )
    return None


def judge_repros_own_failure(failure: Failure, stage: Optional[Stage], cast: bool) -> Judgement:
    summary = words.exception(failure)
    if failure.type == "ModuleNotFoundError":
        return Judgement("error", summary).followed_by(
            "List the package under `requirements` in repro.yaml."
        )
    if cast and LACKS_DTYPE.search(failure.message):
        return Judgement("skipped", f"This release lacks an operator in this dtype: {summary}")
    return Judgement("broken", f"The program fails {words.during(stage)}, with {summary}")


def is_rejection_of_program(failure: Failure) -> bool:
    """Whether eager's exception says that the call is wrong, and not that the machine or torch
    lacks something.
    """
    is_missing = failure.type in ("NotImplementedError", "ImportError", "ModuleNotFoundError")
    if is_missing or LACKS_DTYPE.search(failure.message) or has_lost_gpu(failure):
        return False
    return judge_machine_failure(failure, Stage.EAGER) is None
