"""Writing the tensor files of a smaller bundle."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...core.jobs import TracedTensors, WriteReduction
from ...core.protocol import Context
from ..bundles import weights
from ..bundles.codec import calls_of, load_tensor_file, tensor_with_traits
from ..bundles.program import Program
from ..numerics.tensors import FLOATS, Converter
from ..sides import settings


class Reshaper:
    """Cuts every dimension of one size to another, and may round values to what a person would
    write.
    """

    def __init__(self, sizes: dict[int, int], simple: bool) -> None:
        self.sizes = sizes
        self.simple = simple
        self.copy = Converter("cpu", copy=True)

    def __call__(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if type(value) is dict:
            return {key: item if key == "rng" else self(item) for key, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        cut = value.detach()[tuple(slice(self.sizes.get(size, size)) for size in value.shape)]
        made = self.copy(value) if cut.shape == value.shape else cut.clone()
        if (
            self.simple
            and made.dtype in FLOATS
            and made.numel()
            and made.isfinite().all()
            and made.any()
        ):
            step = 10.0 ** (torch.log10(made.double().abs().max()).floor() - 1)
            made = ((made.double() / step).round() * step).to(made.dtype)
        return made.requires_grad_(value.requires_grad)


def from_trace(traced: TracedTensors, numbers: list[int], folder: Path, reshape: Reshaper) -> None:
    recorded = torch.load(traced.file, weights_only=True, mmap=True)
    calls = []
    for values in (recorded[number] for number in numbers):
        args = [reshape(values[name]) for name in traced.inputs]
        changed = [
            name in traced.mutated and arg.requires_grad for name, arg in zip(traced.inputs, args)
        ]
        args = [tensor_with_traits(a, computed=True) if c else a for a, c in zip(args, changed)]
        calls.append({"args": args, "kwargs": {}})
    torch.save(
        tuple(calls[0]["args"]) if len(calls) == 1 else {"__calls__": calls}, folder / "input.pt"
    )
    if traced.state:
        torch.save(
            {name: reshape(recorded[0][name]).detach() for name in traced.state}, folder / "sd.pt"
        )


def from_bundle(job: WriteReduction, folder: Path, reshape: Reshaper) -> None:
    """The same tensors for edited source. The weights of layers that are gone are dropped."""
    assert job.program
    original = Path(job.program.folder)
    calls = calls_of(load_tensor_file(original / "input.pt"))
    torch.save({"__calls__": [reshape(calls[number]) for number in job.calls]}, folder / "input.pt")
    if (original / "sd.pt").exists():
        settings.apply_shared(job.program.settings)
        whole = Program(job.program).build()[0]
        stored = weights.match_keys(
            load_tensor_file(original / "sd.pt", mmap=True), set(whole.state_dict())
        )
        model = Program(replace(job.program, folder=job.target)).build()[0]
        own = model.state_dict() if isinstance(model, torch.nn.Module) else {}
        fitting = [
            name
            for name, built in own.items()
            if name in stored and stored[name].shape == built.shape
        ]
        kept = {**own, **{name: stored[name] for name in fitting}}
        if kept:
            torch.save(kept, folder / "sd.pt")


def write_reduction(job: WriteReduction, context: Context) -> None:
    if job.traced:
        from_trace(job.traced, job.calls, Path(job.target), Reshaper(job.sizes, job.simple))
    else:
        from_bundle(job, Path(job.target), Reshaper(job.sizes, job.simple))
