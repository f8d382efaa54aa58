"""Proving that a build can be judged on this machine.

Each check covers a path that rests on torch's private API.
"""

import threading
from collections import defaultdict
from dataclasses import replace

from ...core.devices import INTERPRETER
from ...core.evidence import Evidence, SelfCheck
from ...core.flags import Settings, uses_inductor
from ...core.jobs import Probe, RunProbes
from ...core.judge import judge, misjudged
from ...core.verdict import CLEAN, FAILING, TRANSIENT, Verdict
from ...core.words import count
from ..environments.releases import Release
from ..errors import ReproMatrixError
from ..files import digest_of, own_code, read_json, write_json
from .pool import DEFAULT_TIMEOUT, WorkerPool
from .task import Task
from .variables import tool_variables, toolchain_variables

NET = "(x @ x.T).tanh().softmax(1) @ x"
SYMBOLIC = """def BACKEND(graph, inputs):
    wrong = any(isinstance(value, torch.SymInt) for value in inputs)
    return lambda *args: [y + wrong for y in graph(*args)]
f = torch.sin"""
ARITHMETIC = """import triton
import triton.language as tl
@triton.jit
def kernel(given, out, scale, N: tl.constexpr):
    x = tl.load(given + tl.arange(0, N))
    tl.store(out + tl.arange(0, N), tl.maximum(x * x, x) + (x.to(tl.float32) * scale).to(x.dtype))
def f(x):
    if not is_compiling():
        return torch.maximum(x * x, x) + x * 0.5
    kernel[(1,)](x, out := torch.empty_like(x), 0.5, x.numel())
    return out"""
FLOAT8 = (
    "f = lambda x: [(x / 8).to(kind).float() for kind in (torch.float8_e4m3fn, torch.float8_e5m2)]"
)
SCALARS = """def f(x):
    wide = (x > 0).long()
    return wide * (wide.shape[0] << 24) * wide.shape[0], wide.cumsum(1), wide.argmax(0)"""
ATOMICS = """import triton
import triton.language as tl
@triton.jit
def kernel(given, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.atomic_add(out + at, tl.load(given + at), tl.full([1], 1, tl.int1))
def f(x):
    if not is_compiling():
        return x + 1
    kernel[(1,)](x, out := torch.ones_like(x), x.numel())
    return out"""
# Each inner list is one job. Faults are planted behind is_compiling().
CHECKS: dict[str, list[list[Probe]]] = {
    "counters": [
        [
            Probe("f = lambda x: x + 1", "identical"),
            Probe("g = torch.compiler.disable(torch.sin)\nf = lambda x: g(x)", "uncompiled"),
            Probe("f = lambda x: x.mul_(2) + 0 if is_compiling() else x * 2", "diverges"),
        ]
    ],
    "replays": [
        [
            # Terms cancel in these two, so they differ by more than last digits, and only replays
            # can pass them.
            Probe(
                "f = lambda x: x.flip(1).cumsum(1)[:, -1] if is_compiling() else x.sum(1)",
                "rounding",
            ),
            Probe(
                "f = lambda x: (x.float().exp() - 1).to(x) if is_compiling() else x.exp() - 1",
                "rounding",
                "bfloat16",
            ),
            Probe(f"f = lambda x: {NET} * (1.0001 if is_compiling() else 1)", "diverges"),
            Probe(f"f = lambda x: {NET} * (1.02 if is_compiling() else 1)", "diverges", "bfloat16"),
            Probe(
                "f = lambda x: (x + (x - x.detach()) * 1e-3 * is_compiling()).sin()",
                "diverges",
                grad="backward",
            ),
        ]
    ],
    "marks": [
        [
            Probe(SYMBOLIC, "identical", backend=None),
            Probe(SYMBOLIC, "diverges", backend=None, marked=True),
        ]
    ],
    # The second job must generate its code again. If it is served the first one's graph, so could
    # any cell be.
    "caches": [
        [Probe("f = lambda x: x.relu() + 1", "identical", backend="inductor")],
        [
            Probe("f = lambda x: x.relu() + 1", "identical", backend="inductor"),
            Probe(
                "f = lambda x: x.relu() + 1 if is_compiling() else x.relu() + 1.001",
                "diverges",
                backend="inductor",
            ),
        ],
    ],
    # Unrepaired, it truncates to bfloat16, misrounds float8, computes on their bits, and types
    # numbers by value.
    "interpreter": [
        [
            Probe("f = lambda x: (x * 1.5).bfloat16()", "identical", backend="inductor"),
            Probe(FLOAT8, "identical", backend="inductor"),
            Probe(SCALARS, "identical", backend="inductor", marked=True),
            Probe(ARITHMETIC, "identical", "bfloat16"),
            Probe(ATOMICS, "identical"),
            Probe("f = lambda x: x.erf().log_softmax(1).var(0)", "rounding", backend="inductor"),
        ]
    ],
}


def checks_for(device: str) -> list[str]:
    return [name for name in CHECKS if name != "interpreter" or device == INTERPRETER]


def rests_on(evidence: Evidence, settings: Settings, verdict: Verdict) -> list[str]:
    """The checks without which this verdict would mean nothing."""
    if verdict not in CLEAN:
        return ["interpreter"] if verdict in FAILING and evidence.conditions.interpreted else []
    has_differences = evidence.comparison and evidence.comparison.differing_outputs
    needs = {
        "interpreter": evidence.conditions.interpreted,
        "counters": evidence.compilation,
        "replays": has_differences,
        "marks": evidence.eager and evidence.eager.has_marks,
        "caches": evidence.compilation and uses_inductor(settings),
    }
    return [name for name, needed in needs.items() if needed]


def complaint(probe: Probe, evidence: Evidence) -> str | None:
    if found := misjudged(evidence, probe.verdict):
        return found
    if probe.backend == "inductor" and not (evidence.compilation and evidence.compilation.kernels):
        return "inductor was not seen to generate a kernel, so a cached graph may have been served"
    return None


class Doctor:
    def __init__(self, pool: WorkerPool, variables: dict[str, str]) -> None:
        """`variables` are those of --env."""
        self.pool = pool
        self.variables = tool_variables(variables)
        self.locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def check(
        self,
        name: str,
        release: Release,
        requirements: tuple[str, ...],
        device: str,
        again: bool = False,
    ) -> SelfCheck:
        """Once for each build, machine and device, unless it is the machine that failed."""
        build = self.pool.provider.get(release, requirements).identity
        tools = {**toolchain_variables(), **self.variables}
        key = digest_of(name, build, self.pool.machine.description["id"], device, own_code(), tools)
        memo = self.pool.settings.root / "doctor" / f"{key}.json"
        with self.locks[key]:
            if not again and (known := read_json(memo, SelfCheck)):
                return known
            compiles = name in ("caches", "interpreter")
            # These launch no kernel.
            on = "cpu" if device == INTERPRETER and not compiles else device
            task = Task(
                release,
                RunProbes([], on),
                requirements,
                self.variables,
                compiles=compiles,
                device=on,
            )
            seen: list[tuple[Probe, Evidence]] = []
            try:
                for probes in CHECKS[name]:
                    outcome = self.pool.perform(
                        replace(task, job=RunProbes(probes, on), timeout=DEFAULT_TIMEOUT)
                    )
                    seen += zip(probes, outcome.value("running its programs"), strict=True)
            except ReproMatrixError as error:
                return SelfCheck(name, False, str(error))
            wrong = next(filter(None, (complaint(*pair) for pair in seen)), None)
            found = SelfCheck(
                name, not wrong, wrong or f"{count(len(seen), 'program')} got the right verdict"
            )
            if not any(judge(evidence).verdict in TRANSIENT for _, evidence in seen):
                write_json(memo, found)
            return found
