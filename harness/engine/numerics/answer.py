"""Summarising eager's results as an Answer."""

from __future__ import annotations

import hashlib
import math

import torch

from ...core.evidence import Answer
from .blocks import BLOCK, blocks
from .envelope import flat
from .measure import describe
from .observe import Observation

PROJECTIONS = 8
WIDTH = 256
LARGEST = 1e30


def summarise(observation: Observation) -> Answer:
    generator = torch.Generator().manual_seed(0)
    form = hashlib.sha256()
    sketch = torch.zeros(PROJECTIONS, dtype=torch.float64)
    energy = 0.0
    for key, value in observation.values.items():
        values = flat(value)
        kind = describe(value) if values is None or isinstance(value, torch.Tensor) else type(value)
        form.update(f"{key}{kind}".encode())
        if values is None or not values.numel():
            continue
        rows, columns = (
            torch.rand(PROJECTIONS, size, generator=generator, dtype=torch.float32).round().double()
            * 2
            - 1
            for size in (math.ceil(len(values) / WIDTH), WIDTH)
        )
        not_finite = 0
        for number, (block,) in enumerate(blocks(values)):
            wide = block.double()
            if not float(wide @ wide) < LARGEST**2:
                not_finite += int((~wide.isfinite()).sum())
                wide = wide.nan_to_num(0.0, 0.0, 0.0).clamp_(-LARGEST, LARGEST)
            energy += float(wide @ wide)
            table = torch.nn.functional.pad(wide, (0, -len(wide) % WIDTH)).view(-1, WIDTH)
            sketch += ((rows.narrow(1, number * BLOCK // WIDTH, len(table)) @ table) * columns).sum(
                1
            )
        form.update(str(not_finite).encode())
    return Answer(observation.digest()[:16], form.hexdigest()[:16], energy**0.5, sketch.tolist())
