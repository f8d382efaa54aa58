"""The run that goes first, and hands on what it has at each checkpoint."""

from __future__ import annotations

import os
from pathlib import Path

from ...core.serial import to_json
from ...core.whole_runs import Origin
from .checkpoints import Checkpoint, Checkpoints, RandomDraws
from .exchange import ChunkWriter
from .steps import Steps


class LeadingRun(Checkpoints):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.writer = ChunkWriter(Path(steps.part.exchange))

    def check(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        for checkpoint in checkpoints:
            is_unchanged = self.tape.is_settled(checkpoint.tensor) and checkpoint.phase != "data"
            self.writer.add_tensor(checkpoint.key, checkpoint.tensor, is_unchanged)
        return checkpoints

    def check_settings(self, key: str, settings: dict[str, float], origin: Origin) -> None:
        self.writer.chunk.notes[key] = {name: float(value) for name, value in settings.items()}

    def is_other_draw(self, key: str, draws: RandomDraws) -> bool:
        self.writer.chunk.notes[key] = to_json(draws)
        return False

    def end_event(self, kind: str) -> None:
        if not self.writer.publish(kind):
            os._exit(0)  # Nothing more is wanted of the script.
