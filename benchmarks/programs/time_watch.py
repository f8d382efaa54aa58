"""Milliseconds that a call takes under `watch`, for programs that are compiled already.

Prints a JSON list of rows.
"""

import json
import statistics
import time

import repromatrix
import torch
from torch import nn

CALLS = 60


def milliseconds(compiled, shape):
    """Each call has new values, so that no result has been seen before."""
    times = []
    with repromatrix.watch() as seen:
        for x in [torch.randn(shape) for _ in range(CALLS)]:
            started = time.perf_counter()
            compiled(x)
            times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times), sorted({result.verdict for result in seen.results})


torch.manual_seed(0)
torch.set_grad_enabled(False)
PROGRAMS = {
    "x.relu() + 1": lambda x: x.relu() + 1,
    "(x.sin() * 2 + 1).sum(1)": lambda x: (x.sin() * 2 + 1).sum(1),
    "two layers": nn.Sequential(
        nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 64)
    ),
}
rows = []
for name, program in PROGRAMS.items():
    compiled = torch.compile(program)
    compiled(torch.randn(64, 256))
    rows.append([name, *milliseconds(compiled, (64, 256))])
print(json.dumps(rows))
