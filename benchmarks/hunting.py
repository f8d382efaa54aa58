"""What `hunt` finds, and how quickly.

python -m benchmarks.hunting seeds RELEASE SECONDS SEED...  each seed's findings, and how many a
later release fixes python -m benchmarks.hunting beside SECONDS [FUZZER...]     beside two other
fuzzers, each with one process at a time

Results stay in .nox/hunting. A hit of another fuzzer is real if repromatrix finds that it diverges
or crashes.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .common import PROGRAMS, RELEASE, ROOT, interpreter, plain_cache, product, row, timed

FOLDER = ROOT / ".nox" / "hunting"
FAILING = ("diverges", "crashes")
PASSES = ("identical", "rounding", "unstable")


def hunt(release: str, seconds: str, seed: str, *options: str) -> Any:
    chosen = ["--torch", release, "--device", "cpu", "--budget", seconds, "--seed", seed, *options]
    return product("hunt", *chosen, "--results", f"{release}-{seed}", cwd=FOLDER)[1]


def verdicts(repros: list[str], release: str) -> list[dict[str, Any]]:
    """Of copies, since all of a hunt's bundles have the same folder name."""
    options = ["--torch", release, "--device", "cpu", "--no-script"]
    with tempfile.TemporaryDirectory() as scratch:
        links = [
            Path(scratch, f"case{number}{Path(repro).suffix}")
            for number, repro in enumerate(repros)
        ]
        for link, repro in zip(links, repros, strict=True):
            subprocess.run(["cp", "-r", FOLDER / repro, link], check=True)
        return product("run", *links, *options, cwd=scratch)[1]["cells"] if repros else []


def seeds(release: str, seconds: str, *numbers: str) -> None:
    row(
        "seed",
        "programs",
        "findings",
        "wrong results",
        "verified scripts",
        "known",
        f"pass on {RELEASE}",
    )
    for seed in numbers:
        done = hunt(release, seconds, seed)
        found = done["findings"]
        later = verdicts([one["bundle"] for one in found], RELEASE) if release != RELEASE else []
        wrong = sum(one["verdict"] == "diverges" for one in found)
        counts = (sum(bool(one[key]) for one in found) for key in ("script", "known"))
        row(
            seed,
            done["programs"],
            len(found),
            wrong,
            *counts,
            sum(cell["verdict"] in PASSES for cell in later),
        )


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def other_fuzzer(python: str, *arguments: object) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        variables = {
            **plain_cache(Path(scratch, "cache")),
            "PYTHONPATH": str(ROOT),
            "XDG_CACHE_HOME": scratch,
        }
        variables.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="1")
        output = timed([python, *arguments], cwd=scratch, env=variables, stderr=subprocess.DEVNULL)[
            1
        ]
    return json.loads(output.splitlines()[-1])


def show(name: str, programs: int, hits: list[tuple[str, str]], rate: str) -> None:
    real = [reason for verdict, reason in hits if verdict in FAILING]
    row(name, programs, len(hits), len(real), sum(verdict in PASSES for verdict, _ in hits), rate)
    for verdict, reason in hits:
        print(f"    {name}: {verdict}: {reason[:200]}", file=sys.stderr)


def show_hunt(seconds: str) -> None:
    before = cpu_seconds()
    ours = hunt(RELEASE, seconds, "0", "--jobs", "1")
    hits = [
        (one["verdict"] if one["script"] else "inconclusive", one["reason"])
        for one in ours["findings"]
    ]
    screening = ours["statements"] / ours["screening_seconds"]
    show(
        "hunt",
        ours["programs"],
        hits,
        f"{screening:.1f}, or {ours['statements'] / (cpu_seconds() - before):.1f} in all",
    )


def show_simple(seconds: str) -> None:
    simple = other_fuzzer(
        interpreter(), PROGRAMS / "simple_fuzzer.py", 0, seconds, FOLDER / f"simple-{seconds}"
    )
    cells = verdicts(
        [str(path) for path in sorted((FOLDER / f"simple-{seconds}").iterdir())], RELEASE
    )
    show(
        "simple",
        simple["programs"],
        [(cell["verdict"], cell["reason"]) for cell in cells],
        f"{simple['rate']:.1f}",
    )


def show_nnsmith(seconds: str) -> None:
    nnsmith = other_fuzzer(interpreter("nnsmith"), PROGRAMS / "nnsmith_fuzzer.py", seconds)
    show("NNSmith", nnsmith["programs"], nnsmith["hits"], "")


def beside(seconds: str, *names: str) -> None:
    fuzzers = {"hunt": show_hunt, "simple": show_simple, "nnsmith": show_nnsmith}
    row("fuzzer", "programs", "reports", "real", "false alarms", "statements a CPU-second")
    for name in names or fuzzers:
        fuzzers[name](seconds)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    {"seeds": seeds, "beside": beside}[sys.argv[1]](*sys.argv[2:])
