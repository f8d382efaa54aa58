"""The length of exported scripts, and the time of `triage` against that of `run`, on the failing
bundles of repros/.

    nox -s bench -- triage [BUNDLE...]

Each bundle runs on the newest of RELEASES on which its repro.yaml declares a failure. Each command
gets a new results folder, and a compile cache with no kernel in it. What does not depend on the
program is kept from a first triage that is not timed: torch's precompiled headers, its probes of
the CPU, and the checks of `doctor`.
"""

import json
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from repromatrix.driver.config.bundle import load_bundle
from repromatrix.driver.config.names import in_range

from .common import COMMAND, ROOT, empty_cache, row, timed

RELEASES = ("2.16.0", "2.14.1", "2.12.1", "2.9.1")
README_BUG = (
    "import torch\n\nx = torch.arange(100, 140, dtype=torch.uint8)\nprint(x.amin(), "
    "torch.compile(torch.amin)(x))\n"
)


@dataclass(frozen=True)
class Measured:
    seconds: float
    lines: int  # For Triton's interpreter, with its repairs.
    verified: bool


def failing_release(folder: Path) -> str | None:
    """By a rule that holds for every dtype and flag set."""
    rules = [
        rule for rule in load_bundle(folder).meta.expected if not rule.dtypes and not rule.flags
    ]
    for release in RELEASES:
        matching = (
            rule
            for rule in rules
            if not rule.torch or any(in_range(release, text) for text in rule.torch)
        )
        if next((rule.verdict for rule in matching), None) in ("diverges", "crashes"):
            return release
    return None


def measure(command: list[str], repro: Path, release: str, variables: dict[str, str]) -> Measured:
    for kernels in Path(variables["REPROMATRIX_CACHE"]).glob("compile/*/kernels"):
        shutil.rmtree(kernels)
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = timed(
            [*COMMAND, *command, repro, "--torch", release], cwd=folder, env=variables
        )
        script = json.loads(Path(folder, "results", repro.stem, "script.json").read_text())
    return Measured(seconds, script["script"].count("\n"), script["verified"])


def main() -> None:
    folders = [
        path
        for path in sorted((ROOT / "repros").iterdir())
        if path.name in sys.argv[1:] or not sys.argv[1:]
    ]
    failing = {folder: release for folder in folders if (release := failing_release(folder))}
    ratios = []
    lengths = []
    with tempfile.TemporaryDirectory() as scratch:
        variables = empty_cache(Path(scratch, "cache"))
        bug = Path(scratch, "bug.py")
        bug.write_text(README_BUG)
        for release, repro in {
            release: repro for repro, release in {**failing, bug: RELEASES[0]}.items()
        }.items():
            measure(["triage", "--no-bisect"], repro, release, variables)
        row(
            "repro",
            "torch",
            "lines",
            "`run`",
            "lines after `triage`",
            "`triage`",
            "ratio",
            "both verified",
        )
        for repro, release in {bug: RELEASES[0], **failing}.items():
            run = measure(["run"], repro, release, variables)
            triage = measure(["triage", "--no-bisect"], repro, release, variables)
            ratio = triage.seconds / run.seconds
            times = f"{run.seconds:.0f} s", triage.lines, f"{triage.seconds:.0f} s", f"{ratio:.1f}"
            row(repro.name, release, run.lines, *times, run.verified and triage.verified)
            if repro != bug:
                ratios.append(ratio)
                lengths.append(run.lines)
    print(
        f"Medians of {len(ratios)} bundles: {statistics.median(lengths)} lines, "
        f"{statistics.median(ratios):.2f} times."
    )


if __name__ == "__main__":
    main()
