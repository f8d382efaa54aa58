"""Summarising eager's results as an Answer."""

from __future__ import annotations

import hashlib

import torch

from ..core.evidence import Answer
from .envelope import numbers
from .measure import describe
from .observe import Observation

PROJECTIONS = 8
WIDTH = 256
LARGEST = 1e30


def summarise(observation: Observation) -> Answer:
    generator, form = torch.Generator().manual_seed(0), hashlib.sha256()
    sketch, energy = torch.zeros(PROJECTIONS, dtype=torch.float64), 0.0
    for key, value in observation.values.items():
        flat = numbers(value)
        kind = describe(value) if flat is None or isinstance(value, torch.Tensor) else type(value)
        form.update(f"{key}{kind}".encode())
        if flat is None or not flat.numel():
            continue
        form.update(str(int((~flat.isfinite()).sum())).encode())
        flat = flat.double().nan_to_num(0.0, 0.0, 0.0).clamp_(-LARGEST, LARGEST)
        energy += float(flat @ flat)
        table = torch.nn.functional.pad(flat, (0, -flat.numel() % WIDTH)).view(-1, WIDTH)
        rows, columns = (
            torch.rand(PROJECTIONS, size, generator=generator, dtype=torch.float32).round().double() * 2 - 1
            for size in table.shape
        )
        sketch += ((rows @ table) * columns).sum(1)
    return Answer(observation.digest()[:16], form.hexdigest()[:16], energy**0.5, sketch.tolist())
