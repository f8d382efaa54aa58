"""The library, installed from a wheel beside one torch release and used outside the checkout.

Parts: `bundles` sets `check` beside `run` on repros/; `suite` runs einops's tests under the plugin,
healthy and with a fault planted in inductor; `cost` times `check`, and downloads two models once.
All three by default.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import uv

from .common import PROGRAMS, RELEASE, ROOT, product, row, timed

EINOPS = "0.9.0.dev0"  # Earlier ones' tests never reach inductor.
# Every sum is a little too large: by half of what allclose allows. It is loaded as a plugin, so the
# suite is unedited.
FAULT = """import os
os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
import torch
from torch._inductor import lowering
real = lowering.lowerings[key := torch.ops.aten.sum.dim_IntList]
lowering.lowerings[key] = lambda *args, **kwargs: lowering.mul(real(*args, **kwargs), 1.000005)
"""


def install(folder: Path, *packages: str) -> Path:
    python, tool = folder / "venv/bin/python", uv.find_uv_bin()
    if not python.exists():
        subprocess.run(
            [tool, "venv", "-q", "--python", sys.executable, folder / "venv"], check=True
        )
        subprocess.run([tool, "build", "-q", "--wheel", "-o", folder, ROOT], check=True)
    wanted = [f"torch=={RELEASE}", "numpy", *folder.glob("*.whl"), *packages]
    subprocess.run(
        [tool, "pip", "install", "-q", "--compile-bytecode", "--python", python, *wanted],
        check=True,
    )
    return python


def bundles(folder: Path) -> None:
    python = install(folder)
    axes = "--torch", RELEASE, "--device", "cpu", "--dtype", "native", "--flags", "default"
    row("bundle", "run", "check")
    for cell in product("run", *sorted((ROOT / "repros").iterdir()), *axes, cwd=folder)[1]["cells"]:
        output = timed(
            [python, PROGRAMS / "check_bundle.py", ROOT / "repros" / cell["repro"]], cwd=folder
        )[1]
        row(cell["repro"], cell["verdict"], output.strip() or "the process died")


def suite(folder: Path) -> None:
    python = install(folder, "pytest", "pytest-xdist", "parameterized", "pip")
    download = [
        python,
        "-m",
        "pip",
        "download",
        "-q",
        "--no-deps",
        "--no-binary",
        "einops",
        f"einops=={EINOPS}",
    ]
    subprocess.run(download, cwd=folder, check=True)
    with tarfile.open(next(folder.glob("einops*.tar.gz"))) as archive:
        archive.extractall(folder)
    source = folder / f"einops-{EINOPS}"
    (source / "planted_fault.py").write_text(FAULT)
    command = [python, "-m", "pytest", "-q", "--tb=line", "einops/tests"]
    variables = {**os.environ, "EINOPS_TEST_BACKENDS": "torch,numpy"}
    row("options", "tests", "calls")
    for planted, watched in itertools.product(
        ([], ["-p", "planted_fault"]), ([], ["--repromatrix"])
    ):
        output = timed([*command, *planted, *watched], cwd=source, env=variables)[1]
        print(output[-4000:], file=sys.stderr)
        row(
            " ".join(planted + watched),
            output.splitlines()[-1],
            *re.findall(r".* judged, .*", output) or [""],
        )


def cost(folder: Path) -> None:
    python = install(folder, "transformers", "timm")
    row("model", "pass", "eager", "check", "ratio", "compiled as candidate", "ratio", "verdicts")
    for line in timed([python, PROGRAMS / "time_check.py"], cwd=folder, check=True)[1].splitlines():
        name, backward, eager, fresh, own, verdicts = json.loads(line)
        figures = (
            text for took in (fresh, own) for text in (f"{took:.2f} s", f"{took / eager:,.0f}x")
        )
        row(
            name,
            "backward too" if backward else "forward",
            f"{eager * 1e3:.3g} ms",
            *figures,
            verdicts,
        )


def main() -> None:
    parts = {part.__name__: part for part in (bundles, suite, cost)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
