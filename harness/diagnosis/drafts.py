"""Smaller bundles, described by a few choices and written on demand."""

import re
import shutil
import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from ..cells.cell import Cell
from ..config.bundle import load_bundle, own_files
from ..execution.runner import Runner

SHAPED = re.compile(r"view|reshape|expand|zeros|ones|full|empty|arange|norm|split|unflatten|rand|eye")


@dataclass(frozen=True)
class Draft:
    """Either some steps of a trace, or edited source."""

    settings: dict[str, Any]
    calls: tuple[int, ...]
    steps: tuple[int, ...] = ()
    source: str | None = None
    outputs: tuple[str, ...] | None = None  # None: whatever the kept steps leave unused.
    sizes: dict[int, int] = field(default_factory=dict)
    simple: bool = False
    apart: bool = False  # Every step takes recorded values, and none another's result.


def set_apart(step: dict[str, Any]) -> dict[str, Any]:
    """The step with new names for its results, so that no other step uses them."""
    names = {name: f"{name}_apart" for name in step["defines"]}
    statement = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), step["statement"])
    return {**step, "statement": statement, "defines": list(names.values())}


@dataclass(frozen=True)
class Trace:
    data: dict[str, Any]
    values: Path

    @property
    def steps(self) -> list[dict[str, Any]]:
        return list(self.data["steps"])

    def whole(self, settings: dict[str, Any]) -> Draft:
        autocast = {"autocast": self.data["autocast"]} if self.data["autocast"] else {}
        return Draft({**settings, **autocast}, tuple(range(self.data["calls"])), tuple(range(len(self.steps))))

    def kept(self, draft: Draft) -> list[dict[str, Any]]:
        steps = [self.data["steps"][index] for index in draft.steps]
        return list(map(set_apart, steps)) if draft.apart else steps

    def given(self, draft: Draft) -> list[str]:
        """What the kept steps use and do not make. It is supplied with its recorded value."""
        defined = {name for step in self.kept(draft) for name in step["defines"]}
        return list(dict.fromkeys(name for step in self.kept(draft) for name in step["uses"] if name not in defined))

    def outputs(self, draft: Draft) -> list[str]:
        if draft.outputs is not None:
            return list(draft.outputs)
        used = {name for step in self.kept(draft) for name in step["uses"] if name not in step["mutates"]}
        return [
            name
            for step in self.kept(draft)
            for name in step["defines"]
            if name not in used or name in self.data["outputs"]
        ]

    def state(self, draft: Draft) -> list[str]:
        return [name for name in self.given(draft) if self.data["kinds"].get(name, "input") != "input"]

    def declaration(self, name: str, draft: Draft) -> str:
        shape = tuple(draft.sizes.get(size, size) for size in self.data["shapes"][name])
        zeros = f"torch.zeros({shape}, dtype={self.data['dtypes'][name]})"
        if self.data["kinds"][name] == "parameter":
            return f"self.{name} = torch.nn.Parameter({zeros}{'' if name in self.data['requires_grad'] else ', False'})"
        return f'self.register_buffer("{name}", {zeros}{".requires_grad_()" * (name in self.data["requires_grad"])})'

    def code(self, draft: Draft) -> str:
        def statement(step: dict[str, Any]) -> str:
            if not SHAPED.search(step["operator"]):
                return str(step["statement"])
            return re.sub(
                r"(?<![\w.-])\d+(?![\w.])", lambda size: str(draft.sizes.get(int(size[0]), size[0])), step["statement"]
            )

        state = self.state(draft)
        inputs = [name for name in self.given(draft) if name not in state]
        body = "\n".join([*map(statement, self.kept(draft)), f"return {', '.join(self.outputs(draft))}".strip()])
        body = textwrap.indent(
            re.sub(r"\w+", lambda word: f"self.{word[0]}" if word[0] in state else word[0], body), "    "
        )
        head = "import torch\n" + "import torch.nn.functional as F\n" * bool(re.search(r"\bF\.", body))
        head += '\nDEVICE = "cpu"  # Each cell sets its own.\n' * ("DEVICE" in body)
        if not state:
            return f"{head}\n\ndef repro({', '.join(inputs)}):\n{body}\n\n\ndef build():\n    return repro\n"
        setup = "".join(
            f"    {line}\n" for line in ["super().__init__()", *(self.declaration(name, draft) for name in state)]
        )
        methods = f"def __init__(self):\n{setup}\ndef forward({', '.join(['self', *inputs])}):\n{body}"
        return (
            f"{head}\n\nclass Repro(torch.nn.Module):\n{textwrap.indent(methods, '    ')}\n"
            "\n\ndef build():\n    return Repro()\n"
        )


def trace(runner: Runner, cell: Cell, call: int | None) -> Trace:
    """Raises ReproMatrixError, with the reason, for a program that cannot be traced."""
    outcome = runner.lab.perform(runner.task(cell, "trace", call=call))
    data = outcome.value("it cannot be traced")
    assert outcome.folder is not None
    return Trace(data, outcome.folder / "values.pt")


def materialise(runner: Runner, cell: Cell, traced: Trace | None, draft: Draft) -> Cell:
    """Write the draft as a bundle in scratch space, and return the cell that runs it."""
    folder, meta = runner.lab.new_folder("draft"), cell.bundle.meta
    own = meta.model_dump(
        mode="json", include={"source", "reported_on", "seed", "train", "grad", "requirements"}, exclude_defaults=True
    )
    job: dict[str, Any] = {"target": str(folder), "calls": draft.calls, "sizes": draft.sizes, "simple": draft.simple}
    if draft.source is None:
        assert traced is not None
        state = traced.state(draft)
        mutated = [name for step in traced.kept(draft) for name in step["mutates"]]
        job.update(
            values=str(traced.values),
            state=state,
            inputs=[n for n in traced.given(draft) if n not in state],
            mutated=mutated,
        )
        own = {key: value for key, value in own.items() if key not in ("train", "requirements")} | {
            "grad": traced.data["grad"]
        }
        code, dtype = traced.code(draft), "native"
    else:
        for file in own_files(cell.bundle.folder):
            if file.suffix == ".py":
                (folder / file.relative_to(cell.bundle.folder)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / file.relative_to(cell.bundle.folder))
        job["original"] = runner.program(cell)["folder"]
        code, dtype = draft.source, cell.dtype
    (folder / "model.py").write_text(code, encoding="utf-8")
    axes = {"devices": [cell.device], "dtypes": [dtype], "flags": ["default"]}
    written = {"format": 1, **own, **({"settings": draft.settings} if draft.settings else {}), "matrix": axes}
    (folder / "repro.yaml").write_text(
        yaml.safe_dump(written, sort_keys=False, default_flow_style=None), encoding="utf-8"
    )
    outcome = runner.lab.perform(runner.task(cell, "variant", **job))
    outcome.value("writing a smaller bundle")
    runner.lab.discard(outcome)
    return replace(cell, bundle=load_bundle(folder, name=cell.repro), dtype=dtype, flags="default", flag_set={})
