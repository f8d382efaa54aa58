"""The inputs of a generated program."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from ...core.programs import GeneratedProgram, TensorSpec
from ..numerics.tensors import Converter, dtype_name
from ..varying.layouts import laid_out

DTYPES = (
    "float32",
    "float64",
    "bfloat16",
    "float16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
)
DISTINCT_VALUES = 7


def values_of(spec: TensorSpec, for_gradients: bool) -> torch.Tensor:
    """Small whole numbers, on which most results are exact.

    A gradient needs values without ties or zeros instead.
    """
    if spec.values is not None:
        return torch.tensor(spec.values)
    count = math.prod(spec.shape)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(spec.seed))
    if spec.dtype == "bool":
        return order % 2
    if for_gradients and "float" in spec.dtype:
        return (order + 0.37 + spec.seed % 5 / 10) * (
            DISTINCT_VALUES / (count + 1)
        ) / 2 + spec.lowest / 2
    return (order + spec.seed) % DISTINCT_VALUES + (
        abs(spec.lowest) if spec.dtype == "uint8" else spec.lowest
    )


def make_tensor(spec: TensorSpec, for_gradients: bool) -> torch.Tensor:
    tensor = values_of(spec, for_gradients).to(getattr(torch, spec.dtype)).view(spec.shape)
    laid = laid_out(tensor, spec.layout) if spec.layout else None
    tensor = tensor if laid is None else laid
    return tensor.detach().requires_grad_(for_gradients and tensor.is_floating_point())


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    layout = None if tensor.is_contiguous() else "transposed" if tensor.dim() > 1 else "strided"
    return TensorSpec(list(tensor.shape), dtype_name(tensor.dtype), layout, lowest=1)


def make_arguments(specs: list[TensorSpec], for_gradients: bool) -> list[torch.Tensor]:
    made: list[torch.Tensor] = []
    for spec in specs:
        made.append(
            eval(spec.view.format("x"), {"x": made[0]})
            if spec.view
            else make_tensor(spec, for_gradients)
        )
    return made


def resized(spec: TensorSpec, old: int, new: int) -> TensorSpec:
    shape = [new if size == old else size for size in spec.shape]
    return spec if spec.values is not None else replace(spec, shape=shape)


def on_device(arguments: list[torch.Tensor], device: str) -> list[torch.Tensor]:
    convert = Converter(device, copy=True)
    return [convert(argument).requires_grad_(argument.requires_grad) for argument in arguments]


def make_calls(program: GeneratedProgram, device: str = "cpu") -> list[list[torch.Tensor]]:
    """The arguments of each call, as a bundle would give them."""
    calls = [[spec for _, spec in program.inputs]]
    if program.resized:
        calls.append([resized(spec, *program.resized) for spec in calls[0]])
    return [on_device(make_arguments(specs, program.backward), device) for specs in calls]
