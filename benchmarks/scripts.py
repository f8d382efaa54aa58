"""`repromatrix run` beside plain `python` with an empty compile cache, on the README's script.

For another: scripts PATH [REQUIREMENT...] [-- ITS ARGUMENTS]. It is run from a copy of its folder.
"""

import shlex
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from .common import RELEASE, ROOT, empty_cache, interpreter, plain_cache, product, row, timed


def readme_script(folder: Path) -> Path:
    text = (ROOT / "README.md").read_text().partition("$ cat bug.py\n")[2].partition("\n$ ")[0]
    folder.mkdir()
    (folder / "bug.py").write_text(text)
    return folder / "bug.py"


def main(folder: Path, words: list[str], arguments: list[str]) -> None:
    script, requirements = Path(words[0]) if words else readme_script(folder / "readme"), words[1:]
    options = [
        *(f"--with={name}" for name in requirements),
        *([f"--args={shlex.join(arguments)}"] * bool(arguments)),
    ]

    def plain(name: str) -> float:
        variables = plain_cache(folder / name)
        del variables["OMP_NUM_THREADS"]  # As its author runs it.
        command = [interpreter(*requirements), script.name, *arguments]
        return timed(
            command,
            cwd=shutil.copytree(script.parent, folder / name / "copy"),
            env=variables,
            check=True,
        )[0]

    plain("untimed")  # It writes the environment's bytecode and fills the page cache.
    before, variables = plain("before"), empty_cache(folder / "cache")
    copy = shutil.copytree(script.parent, folder / "copy")
    runs = {}
    for label in ("no cache", "torch's header and probes kept"):
        runs[label] = product(
            "run", script.name, "--torch", RELEASE, *options, cwd=copy, env=variables
        )
        for kept in (
            copy / "results",
            folder / "cache/imports",
            *folder.glob("cache/compile/*/kernels"),
        ):
            shutil.rmtree(kept)
    row(f"python {script.name}", f"{(theirs := statistics.mean([before, plain('after')])):.1f} s")
    for label, (ours, found) in runs.items():
        verdicts = ", ".join(cell["verdict"] for cell in found["cells"])
        row(f"repromatrix run, {label}", f"{ours:.1f} s, {verdicts}", f"{ours / theirs:.2f}x")


if __name__ == "__main__":
    given = [*sys.argv[1:], "--"]
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), given[: given.index("--")], given[given.index("--") + 1 : -1])
