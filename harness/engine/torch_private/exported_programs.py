"""What torch.export and AOTInductor made of a module.

Each is compared with the module that its user wrote.
"""

from __future__ import annotations

import copy
import traceback
from dataclasses import dataclass
from typing import Any

import torch

from ...core.call import Args, Kwargs
from . import tree_leaves

TABLES = ("_parameters", "_buffers", "_modules")
INPUT_CHECKS = ("_check_input_constraints", "_check_inputs_match", "_guards_fn")


def with_same_tensors(module: torch.nn.Module) -> torch.nn.Module:
    """A copy that keeps its modes and attributes, whatever is set on the original later."""
    duplicate = object.__new__(type(module))
    vars(duplicate).update(
        vars(module), **{table: copy.copy(vars(module)[table]) for table in TABLES}
    )
    for name, child in module._modules.items():
        duplicate._modules[name] = child if child is None else with_same_tensors(child)
    return duplicate


def take_tensors(module: torch.nn.Module, exported: torch.nn.Module) -> None:
    """The exported module may have been loaded, trained or cast since.

    Its tensors have kept their names.
    """
    tensors = {
        **dict(exported.named_parameters(remove_duplicate=False)),
        **dict(exported.named_buffers(remove_duplicate=False)),
    }
    for prefix, part in module.named_modules(remove_duplicate=False):
        for table in (part._parameters, part._buffers):
            for name in table:
                table[name] = tensors.get(f"{prefix}.{name}" if prefix else name, table[name])


def is_refusal_of_input(error: BaseException) -> bool:
    """An exported module checks its inputs against its examples before it runs."""
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.name.startswith(INPUT_CHECKS) for frame in frames) or str(error).startswith(
        "Guard failed"
    )


def as_static(sizes: Any) -> list[int | None]:
    return [size if type(size) is int else None for size in sizes]


def as_in_example(sizes: Any) -> list[int]:

    def example_of(size: Any) -> int:
        return size if type(size) is int else size.node.hint or 0

    return list(map(example_of, sizes))


@dataclass(frozen=True)
class ExampleInput:
    """What a program is specialised to. A size or a stride that is dynamic is None."""

    name: str
    dtype: torch.dtype
    shape: list[int | None]
    strides: list[int | None]
    is_contiguous: bool

    def difference(self, given: torch.Tensor, needs_strides: bool) -> str | None:
        if given.dtype != self.dtype:
            return f"the dtype {given.dtype}, where its example had {self.dtype}"
        pairs = zip(self.shape, given.shape)
        if len(self.shape) != given.dim() or any(size not in (None, own) for size, own in pairs):
            return f"the shape {list(given.shape)}, which is not its example's"
        steps = zip(self.strides, given.stride(), given.shape)
        has_its_strides = all(stride in (None, own) or size == 1 for stride, own, size in steps)
        is_laid_out_alike = has_its_strides and (given.is_contiguous() or not self.is_contiguous)
        if needs_strides and not is_laid_out_alike:
            return f"the strides {list(given.stride())}, which are not its example's"
        return None


@dataclass(frozen=True)
class ExportSource:
    module: torch.nn.Module
    examples: list[ExampleInput | None]  # One for each leaf of its arguments. None is no tensor.
    keywords: list[str]

    @classmethod
    def of(cls, program: Any, module: torch.nn.Module) -> ExportSource:
        values = {
            node.name: node.meta.get("val")
            for node in program.graph.nodes
            if node.op == "placeholder"
        }
        specs = (
            spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"
        )
        examples = [example_of(spec.arg.name, values.get(spec.arg.name)) for spec in specs]
        return cls(module, examples, list((program.example_inputs or ((), {}))[1]))

    def broken_rule(self, args: Args, kwargs: Kwargs, is_package: bool) -> str | None:
        if set(kwargs) != set(self.keywords):
            return None
        given = tree_leaves([args, [kwargs[name] for name in self.keywords]])
        for example, value in zip(self.examples, given):
            if (
                example
                and isinstance(value, torch.Tensor)
                and (found := example.difference(value, is_package))
            ):
                what = "An AOTInductor package" if is_package else "An exported program"
                return (
                    f"{what} takes only inputs like those that it was exported with, "
                    f"and {example.name} has {found}."
                )
        return None


def example_of(name: str, value: object) -> ExampleInput | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    as_given = torch.empty_strided(
        as_in_example(value.shape), as_in_example(value.stride()), device="meta"
    )
    is_contiguous = as_given.is_contiguous()
    return ExampleInput(
        name, value.dtype, as_static(value.shape), as_static(value.stride()), is_contiguous
    )
