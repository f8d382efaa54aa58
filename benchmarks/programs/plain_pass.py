"""Print the median seconds of a bundle's forward and backward pass in plain eager, and this
process's peak bytes.
"""

import resource
import runpy
import statistics
import sys
import time
from pathlib import Path

import torch

torch.set_num_threads(1)  # As in a cell.
folder = Path(sys.argv[1])
model = runpy.run_path(str(folder / "model.py"))["build"]().eval()
model.load_state_dict(torch.load(folder / "sd.pt", mmap=True))
tokens, seconds = torch.arange(int(sys.argv[2]))[None], []
for _ in range(7):
    started = time.perf_counter()
    logits = model(input_ids=tokens, use_cache=False).logits
    logits.backward(torch.ones_like(logits))
    model.zero_grad()
    seconds.append(time.perf_counter() - started)
print(statistics.median(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
