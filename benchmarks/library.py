"""The library, installed from a wheel beside one torch release and used outside the checkout.

Parts: `bundles` sets `check` beside `run` on repros/; `suite` runs einops's tests under the plugin, healthy and with a
fault planted in inductor; `cost` times `check`, and downloads two models once. All three by default.
"""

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

EINOPS = "0.8.1"
# Inductor's C++ for a maximum gives a minimum. It is loaded as a plugin, so that the suite stays as it is.
FAULT = """import os
os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
from torch._inductor import lowering
import torch
lowering.lowerings[torch.ops.aten.amax.default] = lowering.lowerings[torch.ops.aten.amin.default]
"""


def install(folder: Path, *packages: str) -> Path:
    python, tool = folder / "venv/bin/python", uv.find_uv_bin()
    if not python.exists():
        subprocess.run([tool, "venv", "-q", "--python", sys.executable, folder / "venv"], check=True)
        subprocess.run([tool, "build", "-q", "--wheel", "-o", folder, ROOT], check=True)
    wanted = [f"torch=={RELEASE}", "numpy", *folder.glob("*.whl"), *packages]
    subprocess.run([tool, "pip", "install", "-q", "--compile-bytecode", "--python", python, *wanted], check=True)
    return python


def bundles(folder: Path) -> None:
    python = install(folder)
    axes = "--torch", RELEASE, "--device", "cpu", "--dtype", "native", "--flags", "default"
    row("bundle", "run", "check")
    for cell in product("run", *sorted((ROOT / "repros").iterdir()), *axes, cwd=folder)[1]["cells"]:
        output = timed([python, PROGRAMS / "check_bundle.py", ROOT / "repros" / cell["repro"]], cwd=folder)[1]
        row(cell["repro"], cell["verdict"], output.strip() or "the process died")


def suite(folder: Path) -> None:
    python = install(folder, "pytest", "pytest-xdist", "parameterized", "pip")
    download = [python, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", "einops", f"einops=={EINOPS}"]
    subprocess.run(download, cwd=folder, check=True)
    with tarfile.open(next(folder.glob("einops*.tar.gz"))) as archive:
        archive.extractall(folder)
    source = folder / f"einops-{EINOPS}"
    (source / "planted_fault.py").write_text(FAULT)
    command = [python, "-m", "pytest", "-q", "--tb=line", "--ignore", "einops/tests/test_notebooks.py", "einops/tests"]
    row("run", "tests", "calls")
    for name, options in (("as it is", []), ("watched", ["--repromatrix"]), ("planted", ["-p", "planted_fault"])):
        for more in ([], ["--repromatrix"]) if name == "planted" else ([],):
            output = timed(
                [*command, *options, *more], cwd=source, env={**os.environ, "EINOPS_TEST_BACKENDS": "torch,numpy"}
            )[1]
            print(output[-4000:], file=sys.stderr)
            judged = re.findall(r".* judged, .*", output)
            row(name + " and watched" * bool(more), output.splitlines()[-1], *judged or [""])


def cost(folder: Path) -> None:
    python = install(folder, "transformers", "timm")
    row("model", "pass", "eager", "check", "ratio", "compiled as candidate", "ratio", "verdicts")
    for line in timed([python, PROGRAMS / "time_check.py"], cwd=folder, check=True)[1].splitlines():
        name, backward, eager, fresh, own, verdicts = json.loads(line)
        figures = (text for took in (fresh, own) for text in (f"{took:.2f} s", f"{took / eager:,.0f}x"))
        row(name, "backward too" if backward else "forward", f"{eager * 1e3:.3g} ms", *figures, verdicts)


def main() -> None:
    parts = {part.__name__: part for part in (bundles, suite, cost)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
