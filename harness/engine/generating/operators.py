"""Statement templates from torch's own samples of its operators, so that a new release brings its
own.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import random
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ...core.failures import Refusal
from ...core.jobs import ListOperators
from ...core.programs import StatementTemplate, TensorSpec
from ...core.protocol import Context
from ..numerics.tensors import dtype_name, tensors_in
from ..recording.expressions import scalar_source, value_source
from ..sides.generators import seed_everything
from ..torch_private.opinfo import operator_table
from .idioms import IDIOMS
from .tensors import DTYPES

SAMPLES_READ = 60
SAMPLES_KEPT = 8
MOST_ELEMENTS = 600
MOST_INDICES = 64
# By the reason for which no difference in them could be held against the compiler.
LEFT_OUT = re.compile(
    "|".join(
        (
            r"^_|^jiterator|^test|^torch\.",  # Not public.
            # Partly undefined, in ways that no rule names.
            r"empty|^resize|^masked\.|max_unpool|_shift$|ctc_loss",
            r"as_strided",  # It reads a layout that the compiler is free to choose.
            r"unsafe",  # Torch promises nothing once the results are written to.
            # Not unique, or
            r"^linalg\.(?!vector_norm|cross|diagonal|vecdot|vander)|svd|qr|^lu|pca_",
            # ill-conditioned on arbitrary values.
            r"cholesky|inverse|logdet|triangular_solve|matrix_exp",
        )
    )
)


class SampleWriter:
    """Writes a sample's arguments, and gathers the tensors among them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.operands: list[TensorSpec] = []

    def tensor(self, value: torch.Tensor) -> str:
        is_data = value.dtype == self.dtype
        is_index = not value.is_floating_point() and dtype_name(value.dtype) in DTYPES
        fits = 0 < value.numel() <= (MOST_ELEMENTS if is_data else MOST_INDICES)
        if value.layout != torch.strided or not fits or not (is_data or is_index):
            raise Refusal("the sample holds a tensor that has no short source")
        values = None if is_data else [int(one) for one in value.flatten().tolist()]
        self.operands.append(TensorSpec(list(value.shape), dtype_name(value.dtype), values=values))
        return f"{{{len(self.operands) - 1}}}"

    def spell(self, value: object) -> str:
        """Raises Refusal for a value that has no short source."""
        return value_source(value, self.special)

    def special(self, value: object) -> str | None:
        if isinstance(value, (complex, torch.layout)):
            raise Refusal("generated programs have only real, strided tensors")
        if isinstance(value, float):
            return scalar_source(round(value, 5) or value)
        return self.tensor(value) if isinstance(value, torch.Tensor) else None

    def arguments(self, sample: Any) -> list[str]:
        positional = [self.spell(value) for value in (sample.input, *sample.args)]
        named = {
            name: value
            for name, value in sample.kwargs.items()
            if name not in ("device", "requires_grad")
        }
        return positional + [f"{name}={self.spell(value)}" for name, value in named.items()]


def spellings(name: str, arguments: list[str]) -> Iterator[str]:
    yield f"torch.{name}({', '.join(arguments)})"
    yield f"{arguments[0]}.{name}({', '.join(arguments[1:])})"


def runs(text: str, sample: Any) -> bool:
    tensors = [
        tensor.clone()
        for tensor in tensors_in([sample.input, sample.args, list(sample.kwargs.values())])
    ]
    names = {f"t{number}": tensor for number, tensor in enumerate(tensors)}
    try:
        return bool(tensors_in(eval(text.format(*names), {"torch": torch, **names})))
    except Exception:
        return False


def templates_of_sample(
    info: Any, sample: Any, dtype: torch.dtype, dtypes: list[str]
) -> list[StatementTemplate]:
    """For the operator, and for its in-place form."""
    writer = SampleWriter(dtype)
    try:
        arguments = writer.arguments(sample)
    except Refusal:
        return []
    has_data_first = bool(writer.operands) and writer.operands[0].values is None
    text = next(
        filter(functools.partial(runs, sample=sample), spellings(info.name, arguments)), None
    )
    if text is None or not has_data_first:
        return []
    template = StatementTemplate(
        info.name.rpartition(".")[2], "value", text, writer.operands, dtypes
    )
    in_place = f"{arguments[0]}.{info.name}_({', '.join(arguments[1:])})"
    if info.inplace_variant is None or not runs(in_place, sample):
        return [template]
    return [template, replace(template, role="write", text=in_place)]


def templates_of(info: Any, device: str) -> list[StatementTemplate]:
    """Programs are made on the CPU, and then run on the device."""
    supported = set(info.supported_dtypes("cpu")) & set(info.supported_dtypes(device))
    dtypes = [name for name in DTYPES if getattr(torch, name) in supported]
    dtype = next((getattr(torch, name) for name in ("float32", "int32") if name in dtypes), None)
    if dtype is None:
        return []
    samples: list[Any] = []
    with contextlib.suppress(Exception):  # Some need a package that is not installed.
        seed_everything(0)
        samples += itertools.islice(info.sample_inputs("cpu", dtype), SAMPLES_READ)
    groups = [
        found for sample in samples if (found := templates_of_sample(info, sample, dtype, dtypes))
    ]
    # Of those written alike, the largest stays.
    groups.sort(key=lambda group: math.prod(group[0].operands[0].shape))
    distinct = list({group[0].text: group for group in groups}.values())
    kept = random.Random(0).sample(distinct, min(len(distinct), SAMPLES_KEPT))
    return [template for group in kept for template in group]


def list_operators(job: ListOperators, context: Context) -> list[StatementTemplate]:
    warnings.simplefilter("ignore")
    usable = [info for info in operator_table() if not LEFT_OUT.search(info.name)]
    return [*IDIOMS, *(template for info in usable for template in templates_of(info, job.device))]
