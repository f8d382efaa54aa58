"""The run that compares itself with the leader at each checkpoint, and goes on with its values.

So no difference adds up, and the first that rounding does not explain is where the change is.
"""

from __future__ import annotations

import json
import math
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch

from ...core import policy
from ...core.files import write_atomically
from ...core.serial import from_json, to_json
from ...core.whole_runs import GIVEN_PHASES, InStep, ModuleDifference, Origin, RunDifference
from ...core.words import number
from ..numerics.tensors import bitwise_equal, dense, dtype_name
from .checkpoints import Checkpoint, Checkpoints, RandomDraws
from .exchange import Chunk, ChunkReader
from .judging import Assessed, SegmentJudge, origin_of
from .segment import Segment, history_of
from .steps import Steps
from .tape import Window

OTHER_PATH = "the two runs take different paths through the script"
MOST_MODULES = 2000
SECONDS_BETWEEN_SAVES = 5  # The run may be ended for its time at any moment.


def form_of(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Autograd does not notice. An expanded tensor is written through its first slices."""
    first = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()):
        tensor.data[first].copy_(values[first])


class FollowingRun(Checkpoints):
    keeps_values = True

    def __init__(self, steps: Steps, path: Path) -> None:
        super().__init__(steps)
        self.path = path
        self.reader = ChunkReader(Path(steps.part.exchange))
        self.judge = SegmentJudge()
        self.found = InStep()
        self.modules: dict[tuple[str, str], ModuleDifference] = {}
        self.has_other_draws = False
        self.saved = time.monotonic()

    def save(self) -> None:
        self.found.steps = self.steps.step
        self.found.modules = list(self.modules.values())[:MOST_MODULES]
        self.found.keys = sorted(self.names.keys)
        self.saved = time.monotonic()
        write_atomically(self.path, json.dumps(to_json(self.found)))

    def stop(self, problem: str | None = None) -> NoReturn:
        self.found.problem = problem
        self.save()
        os._exit(0)  # Nothing more is wanted of the script.

    def chunk(self) -> Chunk:
        try:
            return self.reader.chunk()
        except EOFError:
            self.stop("the first run ended early while it was observed")

    def end_event(self, kind: str) -> None:
        if self.chunk().event != kind:
            self.stop(OTHER_PATH)
        self.reader.advance()
        self.found.is_complete = kind == "end"
        if self.found.is_complete or time.monotonic() - self.saved > SECONDS_BETWEEN_SAVES:
            self.save()

    def is_other_draw(self, key: str, draws: RandomDraws) -> bool:
        noted = self.chunk().notes.get(key)
        theirs = from_json(RandomDraws, noted) if noted else None
        if theirs and theirs.values == draws.values:
            return False
        # The same numbers, made into others by other arguments, are a change of the program.
        if theirs and theirs.generator == draws.generator and theirs.arguments != draws.arguments:
            return False
        self.has_other_draws = True
        return True

    def check_settings(self, key: str, settings: dict[str, float], origin: Origin) -> None:
        for name, theirs in self.chunk().notes.get(key, {}).items():
            own = settings.get(name, theirs)
            if not math.isclose(own, theirs, rel_tol=policy.SAME_SETTING):
                change = abs(own - theirs) / max(abs(own), abs(theirs))
                detail = f"It differs by {number(change)} of its size."
                subject = f"the setting `{name}`"
                self.note(
                    RunDifference("setting", self.steps.step, "optimizer", origin, subject, detail)
                )

    def has_counterpart(self, checkpoint: Checkpoint) -> bool:
        stored = self.chunk().tensors.get(checkpoint.key)
        if stored is None:
            return False
        return not checkpoint.is_whole_storage or stored.shape == list(checkpoint.tensor.shape)

    def check(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        checkpoints = list(filter(self.has_counterpart, checkpoints))
        # Tensors may share a storage, so all are judged before any is overwritten.
        differing = [one for one in checkpoints if self.differs(one)]
        for checkpoint in differing:
            theirs = self.reader.tensor(checkpoint.key)
            self.tape.before_write(checkpoint.tensor)
            overwrite(checkpoint.tensor, theirs)
        return checkpoints

    def segment_of(self, tensor: torch.Tensor) -> Segment:
        contents = self.tape.contents_of(tensor)
        return Segment(Window.of(tensor, contents), *history_of(contents))

    def differs(self, checkpoint: Checkpoint) -> bool:
        theirs = self.reader.tensor(checkpoint.key)
        own = dense(checkpoint.tensor)
        self.found.compared += 1
        if form_of(own) == form_of(theirs) and bitwise_equal(own, theirs):
            return False

        segment = self.segment_of(checkpoint.tensor)
        origin = self.origin_of(checkpoint, segment)
        place = (self.steps.step, checkpoint.phase, origin, checkpoint.subject)
        if form_of(own) != form_of(theirs):
            detail = f"It is {form_of(theirs)} in the first run and {form_of(own)} in the second."
            self.note(RunDifference("form", *place, detail))
            self.stop()

        assessed = self.judge.assess(segment, own, theirs)
        # A loader's order and its workers' draws reach a batch through Python.
        if assessed.kind == "values" and checkpoint.phase == "data" and self.has_other_draws:
            assessed = replace(assessed, kind="random numbers", detail="")
        self.note_module(checkpoint, origin, assessed)
        if assessed.kind == "rounding":
            self.found.rounded += 1
        else:
            self.note(RunDifference(assessed.kind, *place, assessed.detail))
        return True

    def origin_of(self, checkpoint: Checkpoint, segment: Segment) -> Origin:
        computed = origin_of(segment)
        known = checkpoint.origin
        if known is None:
            return computed
        operator = known.operator or computed.operator
        return replace(known, operator=operator, line=known.line or computed.line)

    def note_module(self, checkpoint: Checkpoint, origin: Origin, assessed: Assessed) -> None:
        is_fault = assessed.kind == "values"
        if not is_fault and assessed.kind != "rounding":
            return
        name = origin.module or origin.line or "the script"
        gap = min(assessed.gap.rms, 1.0)
        new = ModuleDifference(name, checkpoint.phase, gap, assessed.bound, is_fault)
        old = self.modules.get((name, checkpoint.phase))
        if old is None or is_fault or new.difference * old.bound > old.difference * new.bound:
            self.modules[name, checkpoint.phase] = new

    def note(self, difference: RunDifference) -> None:
        """Given the leader's initial state, data and random numbers, the run can go on."""
        known = {(one.kind, one.phase) for one in self.found.differences}
        if (difference.kind, difference.phase) not in known:
            self.found.differences.append(difference)
            self.save()
        is_change = difference.kind in ("values", "setting")
        if is_change and difference.phase not in GIVEN_PHASES:
            self.stop()
