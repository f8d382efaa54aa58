"""Alarms of `run --vary` on programs that pass as they are given.

python -m benchmarks.varying repros                       the bundles in repros/ that declare no
failure python -m benchmarks.varying operators [COUNT] [SEED]     a seeded sample of torch's own
operator samples python -m benchmarks.varying files FOLDER [COUNT] [SEED]  a seeded sample of a
folder of files in KernelBench's form

Results stay in .nox/varying, so a run that was stopped goes on where it was.
"""

import collections
import random
import subprocess
import sys
from pathlib import Path

import yaml

from .common import PROGRAMS, RELEASE, ROOT, interpreter, product, row

FOLDER = ROOT / ".nox" / "varying"
PASSES = ("identical", "rounding", "unstable")
SECONDS = {"repros": 60, "operators": 10, "files": 6}  # For each cell's variants.


def repros() -> list[Path]:
    files = sorted(ROOT.glob("repros/*/repro.yaml"))
    return [file.parent for file in files if not yaml.safe_load(file.read_text()).get("expected")]


def operators(count: str = "200", seed: str = "0") -> list[Path]:
    folder = FOLDER / f"operators-{count}-{seed}"
    if not folder.exists():
        script = PROGRAMS / "operator_bundles.py"
        subprocess.run([interpreter("expecttest"), "-B", script, folder, seed, count], check=True)
    return random.Random(seed).sample(sorted((folder / "healthy").iterdir()), int(count))


def files(folder: str, count: str = "52", seed: str = "0") -> list[Path]:
    """KernelBench's level 4 downloads its models, and is left out."""
    return random.Random(seed).sample(
        sorted(Path(folder).absolute().glob("level[123]/*.py")), int(count)
    )


def main(kind: str, *arguments: str) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    paths = {"repros": repros, "operators": operators, "files": files}[kind](*arguments)
    options = [
        "--torch",
        RELEASE,
        "--device",
        "cpu",
        "--dtype",
        "native",
        "--flags",
        "default",
        "--no-script",
    ]
    options += ["--vary", "--budget", SECONDS[kind], "--results", f"{kind}-results"]
    done = product("run", *paths, *options, cwd=FOLDER)[1]
    cells = done["cells"]
    varied = [cell["variants"] for cell in cells if cell["variants"]]
    row("programs", "variants", "undecided", "scaled down", "verdicts")
    verdicts = collections.Counter(cell["verdict"] for cell in cells)
    totals = (sum(variants[key] for variants in varied) for key in ("tried", "undecided"))
    row(
        len(paths),
        *totals,
        sum("scaled down" in " ".join(cell["notes"]) for cell in cells),
        dict(verdicts),
    )
    print(
        "By kind:",
        dict(
            sum(
                (collections.Counter(variants["kinds"]) for variants in varied),
                collections.Counter(),
            )
        ),
    )
    for cell in cells:
        if cell["verdict"] not in PASSES:
            print(cell["repro"], cell["verdict"], cell["reason"])
    for refusal in done["not_imported"]:
        print(refusal["source"], "was not imported:", refusal["reason"])


if __name__ == "__main__":
    main(*sys.argv[1:])
