"""torch.compile, with any backend."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ....core import flags
from ....core.evidence import Compilation, CompiledShare, Evidence, Failure, Proof, RunConditions
from ....core.failures import Unavailable
from ....core.jobs import RunCell
from ....core.protocol import Context
from ... import torch_private
from ...numerics.observe import Observation, fingerprint, root
from ...sides.compiled_share import ShareCounter
from ...sides.generated import GeneratedCode
from ...sides.settings import execute
from ...torch_private import shortcuts
from ...torch_private.compiled_functions import separate_compiler_state
from ...torch_private.graphs import graph_hooks
from ..program import Instance
from ..run import Run
from . import BundleCandidate

# At Python's own threshold, a tenth of a compile is garbage collection.
YOUNG_OBJECTS_WHILE_COMPILING = 50_000
BUILD_FAILURES = ("CppCompileError", "CalledProcessError", "ImportError", "cpp_builder")


def proof_of(counted: Compilation, share: CompiledShare | None = None) -> Proof:
    lacking = caveat = None
    if not counted.graphs:
        reasons = "".join(f" ({reason})" for reason in counted.break_reasons[:1])
        lacking = f"dynamo compiled no graph{reasons}, so nothing was compared"
    elif counted.suppressed_errors:
        lacking = "the compiler failed, and suppress_errors ran that code in eager"
    elif counted.launches == 0:
        lacking = "no Triton kernel was launched, so the interpreter checked nothing"
    if counted.passes.get("cudagraph_skips"):
        caveat = "inductor declined to use CUDA graphs for some of it"
    if counted.recompile_limit:
        caveat = "dynamo hit its recompile limit, so later calls ran in eager"
    return Proof(
        bool(counted.graphs or counted.frames), lacking, caveat, not counted.recompile_limit, share
    )


def is_toolchain_broken(failure: Failure) -> bool | None:
    """A machine that can build nothing is not the compiler's crash. None where no build failed."""
    if not any(name in failure.traceback for name in BUILD_FAILURES):
        return None
    torch_private.import_compiler()
    with separate_compiler_state({}), torch.no_grad():
        return not torch_private.builds_a_kernel()


class TorchCompile(BundleCandidate):
    def __init__(self, job: RunCell, context: Context) -> None:
        super().__init__(job, context)
        # Globals in which a custom backend keeps its counts and graphs.
        self.backends_own: set[str] = set()
        self.code = GeneratedCode(context.path("output_code.py"))
        self.running: Run | None = None
        self.share: CompiledShare | None = None  # Of its first run.
        if not context.stock:
            shortcuts.install()
            shortcuts.keep_graph_caches_in(context.path("graphs"))
        settings = self.settings
        lacking = [
            f"the flag {key}"
            for key in flags.compiler_options(settings)
            if not torch_private.has_config(key)
        ]
        if settings.get("backend", "inductor") not in torch_private.backends():
            lacking.append(f"the backend {settings['backend']}")
        if settings.get("mode") and torch_private.mode_options(settings["mode"]) is None:
            lacking.append(f"the mode {settings['mode']}")
        if lacking:
            raise Unavailable(f"torch {torch.__version__} lacks {' and '.join(lacking)}")

    def configure(self, settings: flags.Settings) -> None:
        super().configure(settings)
        execute(flags.compiler_statements(settings))
        torch_private.clear_counters()
        if not self.context.stock:
            shortcuts.report_generated_code(self.keep_code)
        elif flags.uses_inductor(settings):
            torch_private.overhear_generated_code(self.keep_code)

    def build(self, instance: Instance) -> Callable[..., Any]:
        def marks() -> set[tuple[str, Any]]:
            with torch_private.outside_modes():
                return {(slot.path, fingerprint(slot.value)) for slot in instance.state()}

        def own_backend(*args: object, **kwargs: object) -> object:
            before = marks()
            compiled = instance.namespace["BACKEND"](*args, **kwargs)
            self.backends_own |= {root(path) for path, _ in before ^ marks()} - {"model"}
            return compiled

        self.reset()  # A new model is traced again; its kernels stay cached.
        has_own_backend = callable(instance.namespace.get("BACKEND"))
        call = flags.compile_call(self.settings, "fn", "backend" if has_own_backend else None)
        function: Callable[..., Any] = eval(
            call, {"torch": torch, "fn": instance.entry, "backend": own_backend}
        )
        return function

    def keep_code(self, source: str) -> Callable[[], None] | None:
        if not self.running:  # The check of the toolchain compiles too.
            return None
        self.code.add(source, self.running.calls_done)
        return (
            functools.partial(self.note, f"runs module {len(self.code.sources)}")
            if self.job.watch_code
            else None
        )

    def note(self, event: str) -> None:
        if self.running and self.job.watch_code:
            self.code.note(self.running.calls_done, event)

    def observe(self, run: Run) -> Observation:
        self.running = run
        thresholds = gc.get_threshold()
        gc.set_threshold(YOUNG_OBJECTS_WHILE_COMPILING)
        try:
            compiled = self.observe_counting(run)
        except BaseException:
            self.note("raises")
            raise
        finally:
            gc.set_threshold(*thresholds)
            self.running = None
        compiled.forget(self.backends_own)
        return compiled

    def observe_counting(self, run: Run) -> Observation:
        if self.context.stock or self.share:
            return run.observe()
        counter = ShareCounter()
        function = run.function
        run.function = counter.counting_calls_of(function)
        with graph_hooks:
            seen = run.observe()
        self.share = counter.share()
        return seen

    def evidence(self, failure: Failure | None) -> Evidence:
        counted = self.code.summary(torch_private.compile_counters())
        broken = None
        isa = None
        if (
            failure
            and counted.launches is None
            and any(name in failure.traceback for name in BUILD_FAILURES)
        ):
            broken = not torch_private.can_build_a_kernel(self.context.path("health"))
        if not failure and self.code.sources and self.job.program.device == "cpu":
            isa = torch_private.vector_isa()
        proof = proof_of(counted, self.share)
        conditions = RunConditions(toolchain_broken=broken, vector_isa=isa)
        return Evidence(conditions=conditions, proof=proof, compilation=counted)

    @contextlib.contextmanager
    def own_generator(self) -> Iterator[TorchCompile | None]:
        if not flags.uses_inductor(self.settings) or "fallback_random" in self.job.program.settings:
            yield None
            return
        self.release()
        execute(flags.compiler_statements({"fallback_random": False}))
        try:
            yield self
        finally:
            execute(flags.compiler_statements({"fallback_random": True}))
            self.release()

    def reset(self) -> None:
        torch.compiler.reset()


CANDIDATE = TorchCompile
