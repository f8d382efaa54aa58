"""What judging a pretrained GPT-2's forward and backward pass costs, beside one eager pass.
Downloads the models once.

Judging is the cell's `eager` and `judge` stages: all but building the model and compiling it. The
memory is the peak of the cell's whole process. Arguments choose cases by their names.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from .common import PROGRAMS, RELEASE, ROOT, interpreter, product, row, timed, with_bytecode

# name: (model, tokens, whether a fault is planted)
CASES = {
    "distilgpt2-12": ("distilbert/distilgpt2", 12, False),
    "distilgpt2-128": ("distilbert/distilgpt2", 128, False),
    "distilgpt2-128-fault": ("distilbert/distilgpt2", 128, True),
    "gpt2-128": ("openai-community/gpt2", 128, False),
    "gpt2-medium-128": ("openai-community/gpt2-medium", 128, False),
}
FAULT = """

unplanted = build


def build():
    def plant(module, args, out):
        return out + (out - out.detach()) * 0.01 if torch.compiler.is_compiling() else out

    net = unplanted()
    net.transformer.ln_f.register_forward_hook(plant)
    return net
"""


def measure(name: str, folder: Path) -> None:
    model, tokens, faulty = CASES[name]
    python, bundle, variables = interpreter("transformers"), folder / "gpt", with_bytecode()
    capture = [python, PROGRAMS / "capture_gpt.py", model, str(tokens), bundle]
    subprocess.run(
        capture, env={**variables, "PYTHONPATH": str(ROOT)}, check=True, capture_output=True
    )
    meta = {
        **yaml.safe_load((bundle / "repro.yaml").read_text()),
        "grad": "backward",
        "requirements": ["transformers"],
    }
    (bundle / "repro.yaml").write_text(
        yaml.safe_dump({**meta, "expected": [{"verdict": "diverges"}] * faulty})
    )
    with (bundle / "model.py").open("a") as file:
        file.write(FAULT * faulty)
    plain = timed([python, PROGRAMS / "plain_pass.py", bundle, tokens], env=variables, check=True)[
        1
    ]
    seconds, memory = map(float, plain.split())
    options = ["--torch", RELEASE, "--yes", "--no-script", "--timeout", "1800"]
    cell = product("run", bundle, *options, cwd=folder)[1]["cells"][0]
    evidence = cell["evidence"]
    judging, peak = (
        evidence["seconds"]["eager"] + evidence["seconds"]["judge"],
        evidence["peak_memory"],
    )
    row(
        name,
        f"{os.path.getsize(bundle / 'sd.pt') / 4e6:.0f} million",
        f"{seconds:.2f} s, {memory / 1e9:.1f} GB",
        f"{cell['verdict']}, {evidence['replays']}",
        f"{judging:.0f} s, {judging / seconds:.0f}x",
        f"{peak / 1e9:.1f} GB, {peak / memory:.1f}x",
    )


if __name__ == "__main__":
    row("case", "parameters", "eager", "verdict, replays", "judging", "peak memory")
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(case, Path(scratch))
