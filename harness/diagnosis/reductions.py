"""Smaller bundles, described by a few choices and written on demand."""

import re
import shutil
import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..cells.cell import Cell
from ..config.bundle import load_bundle, own_files, write_meta
from ..core.flags import Settings
from ..core.jobs import Step, TraceCall, TracedCall, TracedTensors, WriteVariant
from ..hosts.execution.runner import Runner

SHAPED = re.compile(r"view|reshape|expand|zeros|ones|full|empty|arange|norm|split|unflatten|rand|eye")


@dataclass(frozen=True)
class Reduction:
    """Either some steps of a trace, or edited source."""

    settings: Settings
    calls: tuple[int, ...]
    steps: tuple[int, ...] = ()
    source: str | None = None
    outputs: tuple[str, ...] | None = None  # None: whatever the kept steps leave unused.
    sizes: dict[int, int] = field(default_factory=dict)
    simple: bool = False
    apart: bool = False  # Every step takes recorded values, and none another's result.


def set_apart(step: Step) -> Step:
    """The step with new names for its results, so that no other step uses them."""
    names = {name: f"{name}_apart" for name in step.defines}
    statement = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), step.statement)
    return replace(step, statement=statement, defines=list(names.values()))


@dataclass(frozen=True)
class Trace:
    data: TracedCall
    values: Path

    @property
    def steps(self) -> list[Step]:
        return self.data.steps

    def whole(self, settings: Settings) -> Reduction:
        autocast = {"autocast": self.data.autocast} if self.data.autocast else {}
        return Reduction({**settings, **autocast}, tuple(range(self.data.calls)), tuple(range(len(self.steps))))

    def kept(self, reduction: Reduction) -> list[Step]:
        steps = [self.data.steps[index] for index in reduction.steps]
        return list(map(set_apart, steps)) if reduction.apart else steps

    def given(self, reduction: Reduction) -> list[str]:
        """What the kept steps use and do not make. It is supplied with its recorded value."""
        defined = {name for step in self.kept(reduction) for name in step.defines}
        return list(dict.fromkeys(name for step in self.kept(reduction) for name in step.uses if name not in defined))

    def outputs(self, reduction: Reduction) -> list[str]:
        if reduction.outputs is not None:
            return list(reduction.outputs)
        used = {name for step in self.kept(reduction) for name in step.uses if name not in step.mutates}
        return [
            name
            for step in self.kept(reduction)
            for name in step.defines
            if name not in used or name in self.data.outputs
        ]

    def state(self, reduction: Reduction) -> list[str]:
        return [name for name in self.given(reduction) if self.data.values[name].kind != "input"]

    def declaration(self, name: str, reduction: Reduction) -> str:
        value = self.data.values[name]
        zeros = f"torch.zeros({tuple(reduction.sizes.get(size, size) for size in value.shape)}, dtype={value.dtype})"
        if value.kind == "parameter":
            return f"self.{name} = torch.nn.Parameter({zeros}{'' if value.requires_grad else ', False'})"
        return f'self.register_buffer("{name}", {zeros}{".requires_grad_()" * value.requires_grad})'

    def code(self, reduction: Reduction) -> str:
        def statement(step: Step) -> str:
            if not SHAPED.search(step.operator):
                return step.statement
            return re.sub(
                r"(?<![\w.-])\d+(?![\w.])", lambda size: str(reduction.sizes.get(int(size[0]), size[0])), step.statement
            )

        state = self.state(reduction)
        inputs = [name for name in self.given(reduction) if name not in state]
        body = "\n".join(
            [*map(statement, self.kept(reduction)), f"return {', '.join(self.outputs(reduction))}".strip()]
        )
        body = textwrap.indent(
            re.sub(r"\w+", lambda word: f"self.{word[0]}" if word[0] in state else word[0], body), "    "
        )
        head = "import torch\n" + "import torch.nn.functional as F\n" * bool(re.search(r"\bF\.", body))
        head += '\nDEVICE = "cpu"  # Each cell sets its own.\n' * ("DEVICE" in body)
        if not state:
            return f"{head}\n\ndef repro({', '.join(inputs)}):\n{body}\n\n\ndef build():\n    return repro\n"
        setup = "".join(
            f"    {line}\n" for line in ["super().__init__()", *(self.declaration(name, reduction) for name in state)]
        )
        methods = f"def __init__(self):\n{setup}\ndef forward({', '.join(['self', *inputs])}):\n{body}"
        return (
            f"{head}\n\nclass Repro(torch.nn.Module):\n{textwrap.indent(methods, '    ')}\n"
            "\n\ndef build():\n    return Repro()\n"
        )


def trace(runner: Runner, cell: Cell, call: int | None) -> Trace:
    """Raises ReproMatrixError, with the reason, for a program that cannot be traced."""
    outcome = runner.pool.perform(runner.task(cell, TraceCall(runner.program(cell), call)))
    return Trace(outcome.value("it cannot be traced"), outcome.folder / "values.pt")


def materialise(runner: Runner, cell: Cell, traced: Trace | None, reduction: Reduction) -> Cell:
    """Write the reduction as a bundle in scratch space, and return the cell that runs it."""
    folder, meta = runner.pool.scratch.new_folder("reduction"), cell.bundle.meta
    own = meta.model_dump(
        mode="json", include={"source", "reported_on", "seed", "train", "grad", "requirements"}, exclude_defaults=True
    )
    tensors = None
    if reduction.source is None:
        assert traced is not None
        state, mutated = traced.state(reduction), [name for step in traced.kept(reduction) for name in step.mutates]
        inputs = [name for name in traced.given(reduction) if name not in state]
        tensors = TracedTensors(str(traced.values), state, inputs, mutated)
        own = {key: value for key, value in own.items() if key not in ("train", "requirements")}
        own["grad"] = traced.data.grad
        code, dtype = traced.code(reduction), "native"
    else:
        for file in own_files(cell.bundle.folder):
            if file.suffix == ".py":
                (folder / file.relative_to(cell.bundle.folder)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / file.relative_to(cell.bundle.folder))
        code, dtype = reduction.source, cell.dtype
    (folder / "model.py").write_text(code, encoding="utf-8")
    axes = {"devices": [cell.device], "dtypes": [dtype], "flags": ["default"]}
    write_meta(folder, {**own, "settings": reduction.settings, "matrix": axes})
    job = WriteVariant(
        runner.program(cell), str(folder), list(reduction.calls), reduction.sizes, reduction.simple, tensors
    )
    task = replace(runner.task(cell, job), writes=(folder,))
    runner.pool.perform(task).value("writing a smaller bundle")
    return replace(cell, bundle=load_bundle(folder, name=cell.repro), dtype=dtype, flags="default", flag_set={})
