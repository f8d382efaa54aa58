"""Programs on real libraries, each as it is and with a fault planted in torch.

    nox -s bench -- projects [NAME...]

As it is, each has to pass. With the fault, it has to diverge and end as a verified script of under
40 lines that imports only torch. The exit status is 1 if one does not. nanoGPT is cloned from
GitHub, or from BENCH_NANOGPT.
"""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .common import (
    PROGRAMS,
    RELEASE,
    ROOT,
    installed_text,
    interpreter,
    product,
    replacing_patch,
    row,
)

PROJECTS = PROGRAMS / "projects"
NANOGPT = os.environ.get("BENCH_NANOGPT", "https://github.com/karpathy/nanoGPT")
NANOGPT_COMMIT = "3adf61e154c3fe3fca428ad6bc3818b27a3b8291"
NANOGPT_ARGUMENTS = (
    "config/train_shakespeare_char.py --device=cpu --block_size=16 --batch_size=4 --n_layer=1 "
    "--n_head=2 --n_embd=32 "
    "--dropout=0.0 --max_iters=3 --eval_iters=2"
)
MOST_LINES = 39


@dataclass(frozen=True)
class Fault:
    """One expression of torch's compiler, made 5% too large."""

    file: str
    expression: str

    def patch(self) -> str:
        text = installed_text(self.file)
        assert text.count(self.expression) == 1, (
            f"{self.file} of torch {RELEASE} needs another fault."
        )
        return replacing_patch(self.file, self.expression, f"({self.expression}) * 1.05")


DECOMPOSITIONS = "torch/_decomp/decompositions.py"
SILU = Fault("torch/_inductor/decomposition.py", "x / (1 + x.neg().exp())")
SILU_BACKWARD = Fault(DECOMPOSITIONS, "grad_output * sigmoid * (1 + self * (1 - sigmoid))")
GELU = Fault("torch/_refs/nn/functional/__init__.py", "a * 0.5 * (1 + torch.erf(a * kAlpha))")
GELU_BACKWARD = Fault(DECOMPOSITIONS, "kBeta * torch.exp(self * self * -0.5)")
RELU_BACKWARD = Fault(DECOMPOSITIONS, "torch.where(self <= threshold, 0, grad_output)")
LOG_SOFTMAX = Fault(DECOMPOSITIONS, "torch.log(torch.sum(torch.exp(shifted), dim, keepdim=True))")
BATCH_NORM = Fault(DECOMPOSITIONS, "torch.rsqrt(running_var + eps)")


@dataclass(frozen=True)
class Project:
    script: str
    fault: Fault
    options: tuple[str, ...] = ()


ALL = {
    "trainer": Project("trainer.py", SILU_BACKWARD),
    "trainer_checkpointing": Project("trainer.py", LOG_SOFTMAX, ("--args=--checkpointing",)),
    "trainer_bf16": Project("trainer.py", SILU, ("--args=--bf16",)),
    "trainer_peft": Project("trainer.py", SILU, ("--args=--lora",)),
    "generate": Project("generate.py", SILU),
    "bert_classifier": Project("bert_classifier.py", GELU_BACKWARD),
    "lightning": Project("lightning_autoencoder.py", RELU_BACKWARD),
    "timm_vit": Project("timm_vit.py", GELU),
    "timm_training": Project("timm_training.py", SILU_BACKWARD),
    "diffusers_sampling": Project("diffusers_sampling.py", SILU),
    "diffusers_training": Project("diffusers_training.py", SILU_BACKWARD),
    "torchvision_inference": Project("torchvision_inference.py", BATCH_NORM),
    "torchvision_training": Project("torchvision_training.py", GELU_BACKWARD),
    "nanogpt": Project("train.py", GELU, (f"--args={NANOGPT_ARGUMENTS}",)),
    "ddp": Project("ddp.py", GELU_BACKWARD, ("--nproc=2",)),
    "aot_inductor": Project("aot_inductor.py", BATCH_NORM),
}


def fetch_nanogpt(folder: Path) -> None:
    """It learns from our README."""
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", NANOGPT, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", NANOGPT_COMMIT], cwd=folder, check=True)
    data = folder / "data" / "shakespeare_char"
    shutil.copyfile(ROOT / "README.md", data / "input.txt")
    subprocess.run(
        [interpreter("numpy", "requests"), data / "prepare.py"],
        stdout=subprocess.DEVNULL,
        check=True,
    )


def lay_out(name: str, folder: Path) -> None:
    project = ALL[name]
    if name == "nanogpt":
        fetch_nanogpt(folder)
    else:
        folder.mkdir()
        shutil.copy(PROJECTS / project.script, folder)
    shutil.copy(PROJECTS / "requirements.txt", folder)
    (folder / "fault.diff").write_text(project.fault.patch())


def run(project: Project, folder: Path, *options: str) -> tuple[float, dict[str, Any]]:
    shared = ["--torch", RELEASE, "--device", "cpu", "--with-requirements", "requirements.txt"]
    seconds, found = product("run", project.script, *shared, *project.options, *options, cwd=folder)
    assert found["cells"], found["not_imported"]
    return seconds, found["cells"][0]


def packages_of(script: str) -> set[str]:
    names = set()
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module or "")
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def script_in(results: Path) -> tuple[bool, str]:
    """Whether the script is as it has to be, and what it is like."""
    path = results / "repro.py"
    if not path.exists():
        return False, "no script"
    script = path.read_text()
    lines = len(script.splitlines())
    packages = packages_of(script)
    is_verified = "Verified" in (results / "issue.md").read_text()
    words = (
        f"{lines} lines, {', '.join(sorted(packages))}, "
        f"{'verified' if is_verified else 'not verified'}"
    )
    return lines <= MOST_LINES and packages == {"torch"} and is_verified, words


def check(name: str, folder: Path) -> bool:
    project = ALL[name]
    lay_out(name, folder)
    healthy_seconds, healthy = run(project, folder)
    faulty_seconds, faulty = run(project, folder, "--patch", "fault.diff")
    has_script, script = script_in(folder / "results" / faulty["repro"])
    limitations = ", ".join(sorted({one["kind"] for one in healthy["limitations"]}))
    times = f"{healthy_seconds:.0f} s", f"{faulty_seconds:.0f} s"
    row(name, healthy["verdict"], limitations, times[0], faulty["verdict"], script, times[1])
    return (
        healthy["verdict"] in ("identical", "rounding")
        and faulty["verdict"] == "diverges"
        and has_script
    )


def main(names: list[str]) -> int:
    row("program", "as it is", "limitations", "time", "with a fault", "script", "time")
    with tempfile.TemporaryDirectory() as scratch:
        wrong = [name for name in names or ALL if not check(name, Path(scratch, name))]
    if wrong:
        print(f"These fell short: {', '.join(wrong)}.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
