"""Two pretrained models: captured, judged as they are, and with faults planted.

Downloads them once.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from .common import PROGRAMS, RELEASE, ROOT, interpreter, product, row

OLDER = "2.14.1"
HOOK = """

unplanted = build


def build():
    def plant(module, args, out):
        if torch.compiler.is_compiling():
            {fault}
        return out

    net = unplanted()
    net.register_forward_hook(plant)
    return net
"""
ADAM = """

untrained = build


def build():
    net = untrained()
    optimizer = torch.optim.Adam(list(net.parameters())[-5:], lr=1e-3)
    forward = net.forward

    def step(images):
        loss = torch.nn.functional.cross_entropy(forward(images)[0], torch.tensor([3, 7]))
        (loss * ({factor} if torch.compiler.is_compiling() else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()

    for parameter in list(net.parameters())[:-5]:
        parameter.requires_grad_(False)
    net.forward = step
    return net
"""
# name: (bundle, dtypes, grad, code to append, whether it is faulty)
CASES = {
    "resnet_forward": ("resnet", ["float32", "bfloat16"], "none", "", False),
    "resnet_backward": ("resnet", ["float32", "bfloat16"], "backward", "", False),
    "resnet_logits_1e-2": (
        "resnet",
        ["bfloat16"],
        "none",
        HOOK.format(fault="out = (out[0] * 1.01,)"),
        True,
    ),
    "resnet_logits_1e-4": (
        "resnet",
        ["float32"],
        "none",
        HOOK.format(fault="out = (out[0] * 1.0001,)"),
        True,
    ),
    "resnet_adam": ("resnet", ["float32"], "enabled", ADAM.format(factor=1), False),
    "resnet_adam_wrong_loss": ("resnet", ["float32"], "enabled", ADAM.format(factor=1.5), True),
    "gpt_forward": ("gpt", ["float32", "bfloat16"], "none", "", False),
    "gpt_backward": ("gpt", ["float32", "bfloat16"], "backward", "", False),
    "gpt_logits_1e-2": (
        "gpt",
        ["bfloat16"],
        "none",
        HOOK.format(fault="out.logits = out.logits * 1.01"),
        True,
    ),
    "gpt_logits_1e-4": (
        "gpt",
        ["float32"],
        "none",
        HOOK.format(fault="out.logits = out.logits * 1.0001"),
        True,
    ),
    "gpt_zeroed_cache": (
        "gpt",
        ["float32"],
        "none",
        HOOK.format(
            fault="out.past_key_values.layers[3].keys = out.past_key_values.layers[3].keys * 0"
        ),
        True,
    ),
}


def make_case(folder: Path, name: str) -> None:
    source, dtypes, grad, code, faulty = CASES[name]
    target = folder / "repros" / name
    shutil.copytree(
        folder / source,
        target,
        copy_function=lambda a, b: (os.link if a.endswith(".pt") else shutil.copyfile)(a, b),
    )
    (target / "model.py").write_text((target / "model.py").read_text() + code)
    meta = {
        **yaml.safe_load((target / "repro.yaml").read_text()),
        "grad": grad,
        "matrix": {"dtypes": dtypes},
    }
    (target / "repro.yaml").write_text(
        yaml.safe_dump({**meta, "expected": [{"verdict": "diverges"}] * faulty})
    )


def report(folder: Path, *arguments: str) -> None:
    for cell in product("run", *arguments, "--yes", "--no-script", "--timeout", "1800", cwd=folder)[
        1
    ]["cells"]:
        outputs = cell["evidence"].get("outputs", [])
        stock = [
            "fails" if any(o.get(check) is False for o in outputs) else "passes"
            for check in ("same", "assert_close")
        ]
        row(
            cell["id"],
            cell["verdict"],
            *stock,
            cell["evidence"].get("replays"),
            f"{cell['seconds']:.0f} s",
            cell["reason"],
        )


def main(folder: Path) -> None:
    if not (folder / "resnet").exists():
        python = interpreter("transformers", "timm")
        subprocess.run(
            [python, "-B", PROGRAMS / "capture_models.py"],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            check=True,
        )
        for name in CASES:
            make_case(folder, name)
        for name in ("gpt_planted", "block_planted"):
            with (folder / name / "repro.yaml").open("a") as file:
                file.write("expected: {verdict: diverges}\n")
    row("cell", "verdict", "same", "assert_close", "replays", "time", "reason")
    report(folder, "--torch", RELEASE)
    report(
        folder, "block", "block_planted", "gpt", "gpt_planted", "--torch", OLDER, "--torch", RELEASE
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # A folder of your own keeps the bundles.
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
