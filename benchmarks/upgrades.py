"""`diff` on real training programs: with changes planted in torch, and between unchanged releases.

    nox -s bench -- upgrades [planted | unplanted] [PROGRAM...]

A change is caught if the finding is `changed`, and placed if its phase and its module are right too.
Two releases give a false alarm if the finding is `changed`; each such case is then looked at, since
releases do change. The simple methods get the two runs' losses: one compares the last at 1e-3,
relative, and the other all their bits. The changes are in eager's code, so the programs are
compiled with the backend `eager`, which saves most of the time.
"""

import math
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import projects
from .common import RELEASE, installed_text, product, replacing_patch, row

EARLIER = "2.14.1"
FUNCTIONAL = "torch/nn/functional.py"
INIT = "torch/nn/init.py"
ADAM = "torch/optim/adam.py"
SGD = "torch/optim/sgd.py"
ACTIVATION = "torch/nn/modules/activation.py"
LINEAR = "torch/nn/modules/linear.py"
CONV = "torch/nn/modules/conv.py"


@dataclass(frozen=True)
class Edit:
    """The part of `old` in braces is made larger, or else its gradient is."""

    phase: str
    file: str
    old: str

    def patch(self, size: float) -> str:
        before, part, after = re.split(r"[{}]", self.old)
        if self.phase == "backward":
            changed = f"({part} + ({part} - {part}.detach()) * {size})"
        else:
            changed = f"({part}) * {1 + size}"
        old = before + part + after
        assert old in installed_text(self.file), (
            f"{self.file} of torch {RELEASE} needs another edit."
        )
        return replacing_patch(self.file, old, before + changed + after)


EDITS = {
    "kaiming_uniform_": Edit("initial state", INIT, "bound = {math.sqrt(3.0) * std}"),
    "normal_": Edit("initial state", INIT, "return tensor.normal_(mean, {std}, "),
    "trunc_normal_": Edit("initial state", INIT, "_no_grad_trunc_normal_(tensor, mean, {std}, "),
    "ones_": Edit("initial state", INIT, "_no_grad_fill_(tensor, {1.0})"),
    "Linear": Edit("forward", LINEAR, "return {F.linear(input, self.weight, self.bias)}"),
    "Conv2d": Edit("forward", CONV, "return {self._conv_forward(input, self.weight, self.bias)}"),
    "GELU": Edit("forward", ACTIVATION, "return F.gelu({input}, approximate"),
    "silu": Edit("forward", FUNCTIONAL, "return {torch._C._nn.silu(input)}"),
    "layer_norm": Edit(
        "forward", FUNCTIONAL, "input, normalized_shape, {weight}, bias, eps, torch"
    ),
    "embedding": Edit("forward", FUNCTIONAL, "return torch.embedding({weight}, "),
    "cross_entropy": Edit("forward", FUNCTIONAL, "cross_entropy_loss(\n        {input},"),
    "mse_loss": Edit("forward", FUNCTIONAL, "_nn.mse_loss(\n            {expanded_input},"),
    "log_softmax": Edit("forward", FUNCTIONAL, "ret = {input.log_softmax(dim)}"),
    "silu's gradient": Edit("backward", FUNCTIONAL, "return torch._C._nn.silu({input})"),
    "ReLU's gradient": Edit("backward", ACTIVATION, "return F.relu({input}, inplace"),
    "GELU's gradient": Edit("backward", ACTIVATION, "return F.gelu({input}, approximate"),
    "layer_norm's gradient": Edit("backward", FUNCTIONAL, "torch.layer_norm(\n        {input}, "),
    "batch_norm's gradient": Edit("backward", FUNCTIONAL, "torch.batch_norm(\n        {input},"),
    "Adam's step": Edit("optimizer", ADAM, "step_size = {lr / bias_correction1}"),
    "Adam's average": Edit("optimizer", ADAM, "exp_avg.lerp_(grad, {1 - device_beta1})"),
    "SGD's step": Edit("optimizer", SGD, "param.add_(grad, alpha={-lr})"),
    "SGD's momentum": Edit("optimizer", SGD, "buf.mul_({momentum}).add_(grad,"),
    "LambdaLR": Edit(
        "optimizer", "torch/optim/lr_scheduler.py", "{base_lr * lmbda(self.last_epoch)}"
    ),
}
ANY = ".*"  # A loss, an optimizer and a schedule lie in no one module.
# For each program: an edit, its size, and the module that it first shows in.
PLANTED = {
    "trainer": [
        ("normal_", 0.01, r"model\.embed_tokens"),
        ("silu", 0.001, r"model\.layers\.0\.mlp\.act_fn"),
        ("cross_entropy", 0.01, ANY),
        ("silu's gradient", 0.001, r"model\.layers\.1\.mlp\.act_fn"),
        ("LambdaLR", 0.001, ANY),
    ],
    "bert_classifier": [
        ("embedding", 0.001, r"bert\.embeddings\.word_embeddings"),
        ("layer_norm", 0.01, r"bert\.embeddings\.LayerNorm"),
        ("layer_norm's gradient", 0.001, r"bert\.encoder\.layer\.0\.output\.LayerNorm"),
        ("Adam's step", 0.01, ANY),
        ("LambdaLR", 0.1, ANY),
    ],
    "lightning": [
        ("kaiming_uniform_", 0.001, r"(encoder\.)?0"),
        ("Linear", 0.001, r"encoder\.0"),
        ("mse_loss", 0.001, ANY),
        ("ReLU's gradient", 0.01, r"decoder\.1"),
        ("Adam's step", 0.001, ANY),
    ],
    "timm_training": [
        ("ones_", 0.001, "bn1"),
        ("Conv2d", 0.001, "conv_stem"),
        ("log_softmax", 0.01, ANY),
        ("batch_norm's gradient", 0.01, "bn2"),
        ("SGD's momentum", 0.01, ANY),
    ],
    "diffusers_training": [
        ("kaiming_uniform_", 0.1, r"pos_embed\.proj"),
        ("Conv2d", 0.01, r"pos_embed\.proj"),
        ("mse_loss", 0.1, ANY),
        ("layer_norm's gradient", 0.1, "norm_out"),
        ("Adam's average", 0.001, ANY),
    ],
    "torchvision_training": [
        ("trunc_normal_", 0.01, r"features\.0\.0"),
        ("GELU", 0.001, r"features\.1\.0\.block\.4"),
        ("cross_entropy", 0.001, ANY),
        ("GELU's gradient", 0.001, r"features\.3\.0\.block\.4"),
        ("SGD's step", 0.001, ANY),
    ],
}


def diff(name: str, folder: Path, *arguments: str) -> tuple[float, dict]:
    shared = ["--device", "cpu", "--flags", "eager", "--with-requirements", "requirements.txt"]
    seconds, found = product("diff", *arguments, projects.ALL[name].script, *shared, cwd=folder)
    return seconds, found["runs"][0]


def simple_methods(run: dict) -> tuple[bool, bool]:
    """Returns whether the last losses differ at 1e-3, and whether any bit of a loss does."""
    before, after = (side["losses"] for side in run["sides"])
    return not math.isclose(before[-1], after[-1], rel_tol=1e-3), before != after


def planted(name: str, folder: Path) -> list[tuple[bool, ...]]:
    outcomes = []
    for change, size, module in PLANTED[name]:
        edit = EDITS[change]
        (folder / "change.diff").write_text(edit.patch(size))
        seconds, run = diff(name, folder, RELEASE, RELEASE, "--patch", "change.diff")
        is_caught = run["finding"] == "changed"
        is_there = run["phase"] == edit.phase and re.fullmatch(module, run["module"] or "")
        outcomes.append((is_caught, is_caught and bool(is_there), *simple_methods(run)))
        found = (run[key] for key in ("finding", "phase", "module", "operator"))
        row(name, change, size, *found, bool(run["script"]), *outcomes[-1][1:], f"{seconds:.0f} s")
    return outcomes


def unplanted(name: str, folder: Path) -> list[tuple[bool, ...]]:
    seconds, run = diff(name, folder, EARLIER, RELEASE)
    row(name, run["finding"], run["reason"], *simple_methods(run), f"{seconds:.0f} s")
    return [(run["finding"] == "changed", run["finding"] == "inconclusive", *simple_methods(run))]


def main(arguments: list[str]) -> None:
    parts = {
        "planted": (planted, ("caught", "placed", "last loss at 1e-3", "bits of the losses")),
        "unplanted": (unplanted, ("changed", "inconclusive", "last loss at 1e-3", "bits")),
    }
    names = [word for word in arguments if word not in parts] or list(PLANTED)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            projects.lay_out(name, Path(scratch, name))
        for part in [word for word in arguments if word in parts] or parts:
            measure, labels = parts[part]
            outcomes = [one for name in names for one in measure(name, Path(scratch, name))]
            counts = map(sum, zip(*outcomes, strict=True))
            totals = ", ".join(f"{label} {n}" for label, n in zip(labels, counts, strict=True))
            print(f"Of {len(outcomes)} {part}: {totals}.", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
