"""One cell: eager twice, compiled once, and their comparison. The driver turns the evidence into a verdict."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import hashlib
import json
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from . import answer, internals, settings
from .compare import LISTED, Comparison
from .eager import EagerSide
from .generated import GeneratedCode
from .internals import shortcuts
from .jobs import Job, Unavailable, describe_error
from .observe import Observation, Run, fingerprint, root
from .program import Program
from .rounding.precision import Precision, working_precision
from .tensors import COMPLEX_OF, dtype_name
from .trials import fresh_calls

T = TypeVar("T")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
YOUNG_OBJECTS_WHILE_COMPILING = 50_000  # At Python's own threshold, a tenth of a compile is garbage collection.
SHARED_LIMIT = 256 << 20
BUILD_FAILURES = ("CppCompileError", "CalledProcessError", "ImportError", "cpp_builder")


def shared(folder: str | None, key: Any, compute: Callable[[], T], fits: Callable[[T], bool] = lambda value: True) -> T:
    """Do once what several cells of this run need. The folder is private to the run."""
    if folder is None:
        return compute()
    path = Path(folder, hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32])
    with contextlib.suppress(Exception):
        kept: T = torch.load(path, weights_only=False)
        return kept
    value = compute()
    if fits(value):
        with contextlib.suppress(OSError, RuntimeError):
            partial = path.with_suffix(f".{os.getpid()}")
            torch.save(value, partial)
            partial.replace(path)
    return value


def size_of(observation: Observation) -> int:
    return sum(v.numel() * v.element_size() for v in observation.values.values() if isinstance(v, torch.Tensor))


def keep_freed_memory() -> None:
    """Judging makes many large temporaries, and glibc would hand each back and fault it in again."""
    with contextlib.suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)


class Cell:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings: dict[str, Any] = job["program"]["settings"]
        self.seconds: dict[str, float] = {}
        self.backends_own: set[str] = set()  # Globals in which a custom backend keeps its counts and graphs.
        self.code = GeneratedCode(job.folder)
        self.running: Run | None = None
        self.watched: bool = job.spec.get("watch_code", False)  # Never in a run whose verdict is kept.
        self.stage, self.since = "start", time.monotonic()
        self.enter("setup")
        internals.import_compiler()
        shortcuts.pay_once_a_build()
        gc.freeze()  # No later collection need look through torch itself.
        internals.keep_graph_caches_in(job.folder)
        if job["program"]["device"] == "cuda" and not torch.cuda.is_available():
            raise Unavailable(f"torch {torch.__version__} finds no usable CUDA device")
        settings.check_available(self.settings)
        settings.apply_shared(self.settings)
        self.enter("load")
        self.program = Program(job["program"])
        if self.program.device != "cuda" and self.program.has_triton_kernels():
            raise Unavailable("the repro has its own Triton kernels, which need a GPU")
        self.side = EagerSide(self.program)
        shared_settings = {key: value for key, value in self.settings.items() if settings.affects_eager(key)}
        self.eager_key = [job["build"], {**job["program"], "settings": shared_settings}]

    def enter(self, stage: str) -> None:
        now = time.monotonic()
        self.seconds[self.stage] = round(self.seconds.get(self.stage, 0) + now - self.since, 3)
        self.stage, self.since = stage, now
        self.job.enter(stage)

    def run_eager(self) -> tuple[Observation, Observation]:
        def compute() -> tuple[Observation, Observation, bool]:
            self.side.instance()
            self.enter("eager")
            return *self.side.twice(), self.side.reusable

        first, second, self.side.reusable = shared(
            self.job["shared"], self.eager_key, compute, lambda kept: size_of(kept[0]) < SHARED_LIMIT
        )
        dtype = self.program.dtype
        if dtype and not {dtype_name(dtype), dtype_name(COMPLEX_OF.get(dtype, dtype))} & first.dtypes:
            raise Unavailable(f"nothing in the repro could be cast to {dtype_name(dtype)}")
        if self.program.device not in first.devices and first.devices:
            raise Unavailable(f"nothing in the repro could be moved to {self.program.device}")
        return first, second

    def compiled_run(self, arguments: dict[str, Any]) -> Run:
        instance = self.program.instantiate()

        def marks() -> set[tuple[str, Any]]:
            return {(slot.path, fingerprint(slot.value)) for slot in instance.state()}

        def backend(*args: Any, **kwargs: Any) -> Any:
            with internals.outside_modes():
                before = marks()
            compiled = instance.namespace["BACKEND"](*args, **kwargs)
            with internals.outside_modes():
                self.backends_own |= {root(path) for path, _ in before ^ marks()} - {"model"}
            return compiled

        own = {"backend": backend} if callable(instance.namespace.get("BACKEND")) else {}
        return Run(self.program, instance, torch.compile(instance.entry, **{**own, **arguments}))

    def keep_code(self, source: str) -> Callable[[], None] | None:
        if not self.running:  # The check of the toolchain compiles too.
            return None
        self.code.add(source, self.running.calls_done)
        return functools.partial(self.note, f"runs module {len(self.code.sources)}") if self.watched else None

    def note(self, event: str) -> None:
        if self.running and self.watched:
            self.code.note(self.running.calls_done, event)

    def observe(self, run: Run) -> Observation:
        self.enter("compiled")
        self.running = run
        thresholds = gc.get_threshold()
        gc.set_threshold(YOUNG_OBJECTS_WHILE_COMPILING)
        try:
            compiled = run.observe()
        except BaseException:
            self.note("raises")
            raise
        finally:
            gc.set_threshold(*thresholds)
            self.running = None
        compiled.forget(self.backends_own)
        return compiled

    def run(self) -> dict[str, Any]:
        eager = self.run_eager()
        self.side.release()
        if eager[0].random:
            self.settings = {"fallback_random": True, **self.settings}
        self.enter("setup")
        arguments = settings.apply_compiler(self.settings, self.job.spec.get("mode_as_options", False))
        internals.reset_compiler()
        internals.report_generated_code(self.keep_code)
        run = self.compiled_run(arguments)
        evidence: dict[str, Any] = {
            "calls": len(self.program.calls),
            "dtypes": sorted(eager[0].dtypes),
            "devices": sorted(eager[0].devices),
            "random": eager[0].random,
            "fallback_random": bool(self.settings.get("fallback_random")),
            "tf32": settings.tf32_state() if self.program.device == "cuda" else None,
            "eager_answer": shared(self.job["shared"], [self.eager_key, "answer"], lambda: answer.summarise(eager[0])),
            "seconds": self.seconds,
        }
        try:
            compiled = self.observe(run)
        except BaseException as error:
            evidence["failure"] = describe_error(error)
        evidence["compilation"] = {**internals.compile_counters(), **self.code.summary()}
        if "failure" in evidence:
            if any(name in evidence["failure"]["traceback"] for name in BUILD_FAILURES):
                evidence["toolchain_broken"] = not internals.can_build_a_kernel(self.job.folder / "health")
            return evidence
        if not self.job["trials"]:
            del run
            internals.reset_compiler()
            gc.collect()  # If a kernel wrote out of bounds, freeing its memory should fail in this stage.
        self.enter("judge")
        keep_freed_memory()
        if self.code.sources and self.program.device == "cpu":
            evidence["vector_isa"] = internals.vector_isa()
        precision = working_precision(self.program.device, bool(self.settings.get("freezing")))
        evidence["reduced_precision"] = {"matmul": precision.matmul, "conv": precision.conv}
        # Flag sets that give the very same results need to be judged only once.
        key = [
            self.eager_key,
            evidence["eager_answer"]["digest"],
            compiled.digest(),
            repr(precision),
            self.job["tolerance"],
        ]
        evidence.update(shared(self.job["shared"], key, lambda: self.compare(eager, compiled, precision)))
        if self.job["trials"]:
            evidence["trials"], failure = self.trials(run, arguments, precision)
            if failure and not evidence["faulty_outputs"]:  # A pass on the stored input must not hide it.
                evidence.update(failure)
                if "failure" in failure:
                    self.enter("compiled")
                    return evidence
        self.enter("done")
        return evidence

    def compare(
        self, eager: tuple[Observation, Observation], compiled: Observation, precision: Precision
    ) -> dict[str, Any]:
        return Comparison(self.side, eager, compiled, precision, self.job["tolerance"]).run(
            self.job.spec.get("listed", LISTED)
        )

    def trials(
        self, run: Run, arguments: dict[str, Any], precision: Precision
    ) -> tuple[dict[str, int], dict[str, Any]]:
        """Return the counts, and the evidence of the first trial that failed. Its input is saved."""
        failure: dict[str, Any] = {}

        def failed(found: dict[str, Any]) -> None:
            if not failure:
                failure.update(found, failing_trial=trial + 1)
                torch.save({"__calls__": self.program.calls}, self.job.folder / "trial_input.pt")

        counts = dict.fromkeys(["run", "differing", "diverging", "crashing", "unusable", "outside_tolerance"], 0)
        stored, graphs = self.program.calls, internals.compile_counters()["graphs"]
        for trial in range(self.job["trials"]):
            self.program.calls = fresh_calls(stored, random.Random(f"{self.program.seed}/{trial}").getrandbits(32))
            try:
                first = self.side.plain()
            except Exception:
                counts["unusable"] += 1
                continue
            if run.seen.stateful or not self.side.reusable:  # A new model is traced again; its kernels are cached.
                internals.dynamo().reset()
                run = self.compiled_run(arguments)
            run = Run(self.program, run.instance, run.function)
            counts["run"] += 1
            try:
                compiled = self.observe(run)
            except Exception as error:
                counts["crashing"] += 1
                failed({"failure": describe_error(error)})
                continue
            finally:
                self.enter("judge")
            if compiled.digest() != first.digest():
                outcome = self.compare((first, first), compiled, precision)
                counts["differing"] += bool(outcome["differing_outputs"])
                counts["diverging"] += bool(outcome["faulty_outputs"])
                counts["outside_tolerance"] += bool(outcome["outside_tolerance"])
                if outcome["faulty_outputs"]:
                    failed(outcome)
        return {**counts, "new_graphs": internals.compile_counters()["graphs"] - graphs}, failure


def run_cell(job: Job) -> dict[str, Any]:
    return Cell(job).run()
