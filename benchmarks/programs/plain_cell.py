"""What a user would write instead of repromatrix: one process that compares one combination."""

import json
import runpy
import sys
from pathlib import Path

import torch

folder, dtype, options = Path(sys.argv[1]), getattr(torch, sys.argv[2]), json.loads(sys.argv[3])
torch.manual_seed(0)
model = runpy.run_path(str(folder / "model.py"))["build"]().eval()
if (folder / "sd.pt").exists():
    model.load_state_dict(torch.load(folder / "sd.pt", weights_only=True))
stored = torch.load(folder / "input.pt", weights_only=True)
inputs = [
    x.to(dtype) if x.is_floating_point() else x
    for x in (stored if isinstance(stored, tuple) else [stored])
]
model.to(dtype)
with torch.no_grad():
    results = [model(*inputs), torch.compile(model, options=options)(*inputs)]
eager, compiled = (result if isinstance(result, tuple) else [result] for result in results)
print(
    max((a.double() - b.double()).abs().max().item() for a, b in zip(eager, compiled, strict=True))
)
