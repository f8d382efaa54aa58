"""Proving that a build can be judged on this machine. Each check covers a path that rests on torch's private API."""

import threading
from collections import defaultdict
from dataclasses import replace

from ...core.evidence import Evidence, SelfCheck
from ...core.flags import Settings, uses_inductor
from ...core.jobs import Probe, RunProbes
from ...core.judge import judge
from ...core.verdict import TRANSIENT
from ...core.words import count
from ...environments.releases import Release
from ...errors import ReproMatrixError
from ...files import digest_of, own_code, read_json, write_json
from .pool import DEFAULT_TIMEOUT, WorkerPool
from .task import Task
from .variables import toolchain_variables

NET = "(x @ x.T).tanh().softmax(1) @ x"
SYMBOLIC = """def BACKEND(graph, inputs):
    wrong = any(isinstance(value, torch.SymInt) for value in inputs)
    return lambda *args: [y + wrong for y in graph(*args)]
f = torch.sin"""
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
            Probe("f = lambda x: x.exp().flip(1).cumsum(1)[:, -1] if is_compiling() else x.exp().sum(1)", "rounding"),
            Probe(
                "f = lambda x: (x.float().exp() * 3).to(x) if is_compiling() else x.exp() * 3", "rounding", "bfloat16"
            ),
            Probe(f"f = lambda x: {NET} * (1.0001 if is_compiling() else 1)", "diverges"),
            Probe(f"f = lambda x: {NET} * (1.02 if is_compiling() else 1)", "diverges", "bfloat16"),
            Probe("f = lambda x: (x + (x - x.detach()) * 1e-3 * is_compiling()).sin()", "diverges", grad="backward"),
        ]
    ],
    "marks": [[Probe(SYMBOLIC, "identical", backend=None), Probe(SYMBOLIC, "diverges", backend=None, marked=True)]],
    # The second job must generate its code again. If it is served the first one's graph, so could any cell be.
    "caches": [
        [Probe("f = lambda x: x.relu() + 1", "identical", backend="inductor")],
        [
            Probe("f = lambda x: x.relu() + 1", "identical", backend="inductor"),
            Probe("f = lambda x: x.relu() + 1 if is_compiling() else x.relu() + 1.001", "diverges", backend="inductor"),
        ],
    ],
}


def rests_on(evidence: Evidence, settings: Settings) -> list[str]:
    """The checks without which this cell's pass would mean nothing."""
    needs = {
        "counters": evidence.compilation,
        "replays": evidence.comparison and evidence.comparison.differing_outputs,
        "marks": evidence.eager and evidence.eager.has_marks,
        "caches": evidence.compilation and uses_inductor(settings),
    }
    return [name for name, needed in needs.items() if needed]


def complaint(probe: Probe, evidence: Evidence) -> str | None:
    found = judge(evidence)
    if found.verdict != probe.verdict:
        return f"a program that should be {probe.verdict} is {found.verdict}: {found.reason}"
    if evidence.comparison and (problem := next(filter(None, vars(evidence.comparison.problems).values()), None)):
        return f"a replay or the float64 run failed: {problem}"
    if probe.backend == "inductor" and not (evidence.compilation and evidence.compilation.kernels):
        return "inductor was not seen to generate a kernel, so a cached graph may have been served"
    return None


class Doctor:
    def __init__(self, pool: WorkerPool) -> None:
        self.pool = pool
        self.locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def check(
        self, name: str, release: Release, requirements: tuple[str, ...], device: str, again: bool = False
    ) -> SelfCheck:
        """Once for each build, machine and device, unless it is the machine that failed."""
        build = self.pool.provider.get(release, requirements).identity
        key = digest_of(name, build, self.pool.machine.description["id"], device, own_code(), toolchain_variables())
        memo = self.pool.settings.root / "doctor" / f"{key}.json"
        with self.locks[key]:
            if not again and (known := read_json(memo, SelfCheck)):
                return known
            task = Task(release, RunProbes([], device), requirements, compiles=name == "caches", gpu=device == "cuda")
            seen: list[tuple[Probe, Evidence]] = []
            try:
                for probes in CHECKS[name]:
                    outcome = self.pool.perform(replace(task, job=RunProbes(probes, device), timeout=DEFAULT_TIMEOUT))
                    seen += zip(probes, outcome.value("running its programs"), strict=True)
            except ReproMatrixError as error:
                return SelfCheck(name, False, str(error))
            wrong = next(filter(None, (complaint(*pair) for pair in seen)), None)
            found = SelfCheck(name, not wrong, wrong or f"{count(len(seen), 'program')} got the right verdict")
            if not any(judge(evidence).verdict in TRANSIENT for _, evidence in seen):
                write_json(memo, found)
            return found
