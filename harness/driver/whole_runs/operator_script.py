"""A short script that shows the one call of torch that two sides compute differently.

Its tensors are generated, so it holds none of the user's values.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...core.jobs import ScriptSpec
from ...core.whole_runs import CallSketch, Phase, RunPart, TensorForm
from ..planning.importing import GivenScript
from ..reports import templates
from .runs import ScriptRuns
from .sides import RunSide

# Ordinary values; whole numbers, which meet ties and bounds; positive ones; small and large ones.
DRAWS = (
    "torch.randn({})",
    "torch.randn({}).round()",
    "torch.rand({})",
    "torch.randn({}).mul(0.001)",
    "torch.randn({}).mul(30)",
)
PRINTED_NORM = re.compile(r"(?m)^norm: (\S+)$")


def tensor_source(form: TensorForm, draw: str, is_moved: bool) -> str:
    if "float" in form.dtype or "complex" in form.dtype:
        source = draw.format(form.shape)
    else:
        source = f"torch.randint(2, {form.shape})"
    conversions = [f'"{form.device}"'] * is_moved
    conversions += [f"torch.{form.dtype}"] * (form.dtype not in ("float32", "int64"))
    if conversions:
        source += f".to({', '.join(conversions)})"
    return source + ".requires_grad_()" * form.requires_grad


class OperatorScript:
    def __init__(
        self, runs: ScriptRuns, sides: Sequence[RunSide], call: CallSketch, phase: Phase
    ) -> None:
        self.runs = runs
        self.sides = sides
        self.call = call
        self.phase = phase
        self.path = runs.measurer.pool.scratch.new_folder("script") / "changed_operator.py"

    def render(self, draw: str, norms: Sequence[float] = ()) -> str:
        devices = {form.device for form in self.call.tensors} - {"cpu"}
        tensors = [tensor_source(form, draw, form.device != "cpu") for form in self.call.tensors]
        leaves = [f"x{n}" for n, form in enumerate(self.call.tensors) if form.requires_grad]
        return templates.render(
            "changed_operator.py.j2",
            Path(self.path.parent),
            call=self.call,
            tensors=tensors,
            leaves=leaves + ["*layer.parameters()"] * (self.call.kind == "module"),
            device=next(iter(devices), None),
            is_backward=self.phase != "forward",
            names=[side.name for side in self.sides],
            norms=norms,
        )

    def runs_of(self, text: str) -> ScriptRuns:
        self.path.write_text(text, encoding="utf-8")
        requirements = self.runs.bundle.meta.requirements  # So that no environment is installed.
        spec = ScriptSpec(str(self.path), text)
        given = GivenScript(spec, self.path.name, tuple(requirements), None, self.path.stem)
        return replace(self.runs, bundle=given.unrecorded()).overlapping(True)

    def shows_change(self, draft: ScriptRuns) -> bool:
        part = RunPart("free", has_optimizer=self.call.kind == "optimizer")
        in_step, _ = draft.in_step(self.sides[0], self.sides[1], part)
        return [one.kind for one in in_step.differences] == ["values"]

    def with_assertion(self, draw: str) -> str | None:
        """Returns the script if it passes on the first side, and fails on the second."""
        draft = self.runs_of(self.render(draw))
        if not self.shows_change(draft):
            return None
        printed = [PRINTED_NORM.search(draft.output(side)[1]) for side in self.sides]
        norms = [float(found[1]) for found in printed if found]
        if len(norms) < 2 or not all(map(math.isfinite, norms)):
            return None

        text = self.render(draw, norms)
        before, after = (self.runs_of(text).output(side)[0] for side in self.sides)
        fails_its_assertion = after.failure is not None and after.failure.type == "AssertionError"
        return text if before.status == 0 and fails_its_assertion else None

    def find(self) -> str | None:
        return next(filter(None, map(self.with_assertion, DRAWS)), None)
