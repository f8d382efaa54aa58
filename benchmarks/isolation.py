"""Whether the warm, forked default and `--isolate` give the same answers.

Arguments: the repros; default: all.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from .common import RELEASE, ROOT, product, row

FIGURES = ("path", "call", "differing", "max_abs", "mismatch")


def answer(cell: dict[str, Any]) -> dict[str, Any]:
    evidence = cell["evidence"]
    return {
        "verdict": cell["verdict"],
        "generated code": evidence.get("compilation", {}).get("code_digest"),
        "differences": [
            [output.get(name) for name in FIGURES] for output in evidence.get("outputs", [])
        ],
    }


def main() -> None:
    repros = [Path(name).resolve() for name in sys.argv[1:]] or sorted((ROOT / "repros").iterdir())
    axes = [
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
    with tempfile.TemporaryDirectory() as folder:
        forked, isolated = (
            {
                cell["id"]: answer(cell)
                for cell in product("run", *repros, *axes, *mode, cwd=folder)[1]["cells"]
            }
            for mode in (["--results", "forked"], ["--results", "isolated", "--isolate"])
        )
    assert forked and forked.keys() == isolated.keys()
    for part in next(iter(forked.values())):
        other = [
            f"{key} ({forked[key]['verdict'][0]})"
            for key in forked
            if forked[key][part] != isolated[key][part]
        ]
        row(
            RELEASE,
            part,
            f"the same in {len(forked) - len(other)} of {len(forked)} cells",
            ", ".join(other),
        )


if __name__ == "__main__":
    main()
