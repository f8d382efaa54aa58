"""How the leader hands its results to the follower: one pair of files for each event.

The leader is never more than one event ahead, so a longer run needs no more disk.
"""

from __future__ import annotations

import json
import shutil
import time
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...core.failures import Refusal
from ...core.files import write_atomically
from ...core.serial import from_json, to_json
from ...core.whole_runs import FOLLOWER_ENDED, LEADER_ENDED
from ..numerics.tensors import dtype_name, raw_bytes

POLL_SECONDS = 0.0005
DISK_TO_LEAVE = 1 << 29


@dataclass(frozen=True)
class StoredTensor:
    offset: int
    dtype: str
    shape: list[int]


@dataclass
class Chunk:
    """All that the leader has seen up to one event, by key."""

    event: str = ""
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)


class ChunkWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.number = 0
        self.begin()

    def begin(self) -> None:
        self.chunk = Chunk()
        self.stored = weakref.WeakKeyDictionary[Any, tuple[object, StoredTensor]]()
        self.file = (self.folder / f"{self.number}.bin").open("wb")

    def add_tensor(self, key: str, tensor: torch.Tensor, is_unchanged: bool) -> None:
        """One that has not been written to since it was last added is stored only once."""
        storage = tensor.untyped_storage()
        window = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        known = self.stored.get(storage)
        if not (is_unchanged and known and known[0] == window):
            stored = StoredTensor(self.file.tell(), dtype_name(tensor.dtype), list(tensor.shape))
            known = self.stored[storage] = window, stored
            self.require_room(tensor.nbytes)
            self.file.write(raw_bytes(tensor))
        self.chunk.tensors[key] = known[1]

    def require_room(self, size: int) -> None:
        if shutil.disk_usage(self.folder).free < size + DISK_TO_LEAVE:
            raise Refusal("too little disk for the tensors of one step")

    def publish(self, event: str) -> bool:
        """Returns whether the follower is still there."""
        self.file.close()
        self.chunk.event = event
        write_atomically(self.folder / f"{self.number}.json", json.dumps(to_json(self.chunk)))
        while (self.folder / f"{self.number - 1}.json").exists():
            if (self.folder / FOLLOWER_ENDED).exists():
                return False
            time.sleep(POLL_SECONDS)
        self.number += 1
        self.begin()
        return True


class ChunkReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.number = 0
        self.current: Chunk | None = None

    def chunk(self) -> Chunk:
        """Waits for the leader. Raises EOFError if that has ended without it."""
        index = self.folder / f"{self.number}.json"
        while self.current is None:
            has_ended = (self.folder / LEADER_ENDED).exists()
            if index.exists():
                self.current = from_json(Chunk, json.loads(index.read_bytes()))
            elif has_ended:
                raise EOFError
            else:
                time.sleep(POLL_SECONDS)
        return self.current

    def tensor(self, key: str) -> torch.Tensor:
        stored = self.chunk().tensors[key]
        tensor = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="cpu")
        with (self.folder / f"{self.number}.bin").open("rb") as file:
            file.seek(stored.offset)
            file.readinto(raw_bytes(tensor))
        return tensor

    def advance(self) -> None:
        for suffix in ("bin", "json"):
            (self.folder / f"{self.number}.{suffix}").unlink()
        self.number += 1
        self.current = None
