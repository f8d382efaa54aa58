"""Print the worst verdict that `check` gives on a bundle's calls.

Those of a longer one go to one compiled model.
"""

import sys
from pathlib import Path

import repromatrix
import torch
import yaml
from repromatrix.core.jobs import ProgramSpec
from repromatrix.core.verdict import WORST_FIRST
from repromatrix.engine.bundles.program import Program

meta = yaml.safe_load(Path(sys.argv[1], "repro.yaml").read_text())
assert not meta.get("settings"), "this script does not apply settings"
grad = meta.get("grad", "none")
program = Program(ProgramSpec(sys.argv[1], "cpu", "native", {}, meta.get("train", False), grad))
instance = program.instantiate()
torch.set_num_threads(1)
decode, candidate = (
    instance.decoder(),
    torch.compile(instance.entry) if len(program.calls) > 1 else None,
)
with torch.set_grad_enabled(grad != "none"):
    calls = [(decode(call["args"]), decode(call["kwargs"])) for call in program.calls]
    results = [
        repromatrix.check(instance.entry, *call, candidate=candidate, backward=grad == "backward")
        for call in calls
    ]
print(min((result.verdict for result in results), key=WORST_FIRST.index))
