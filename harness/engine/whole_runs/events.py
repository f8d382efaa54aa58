"""A run in brief: one line for each event, from which two runs are seen to be equal or not."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
import os
import time
import types
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ...core.call import Args, Kwargs
from ...core.serial import to_json
from ...core.whole_runs import EventKind, RunEvent, RunPart
from .. import torch_private
from ..numerics.tensors import checksum, is_plain
from ..torch_private.compiled_functions import graphs_compiled
from .steps import StepListener, parameters_of


def is_record(value: object) -> bool:
    """Says whether it is a mere holder of results, of a kind that torch's trees do not open."""
    holders = (types.SimpleNamespace, collections.UserDict, torch.distributions.Distribution)
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(
        value, (type, torch.nn.Module)
    )
    return is_dataclass or isinstance(value, holders)


def tensors_within(value: object) -> list[torch.Tensor]:
    found = []
    for leaf in torch_private.tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found += [leaf] if is_plain(leaf) else []
        elif is_record(leaf):
            found += tensors_within(getattr(leaf, "__dict__", {}))
    return found


def digest_of_tensors(tensors: Iterable[torch.Tensor]) -> str:
    return f"{zlib.crc32(repr(list(map(checksum, tensors))).encode()):08x}"


def figure_of(kind: EventKind, tensors: list[torch.Tensor]) -> tuple[float | None, float]:
    """Returns the loss or the size of a result, and its roundoff, which is 0 if there is none."""
    first = next((one for one in tensors if one.is_floating_point() and one.numel()), None)
    if first is None or kind == "update" or (kind == "backward" and first.numel() > 1):
        return None, 0.0
    if kind == "backward":
        figure = float(first)
    else:
        figure = float(first.cpu().double().norm()) / math.sqrt(first.numel())
    return figure if math.isfinite(figure) else None, torch.finfo(first.dtype).eps / 2


def gradients_behind(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the gradients of all leaves that a backward pass from these has reached."""
    waiting: list[Any] = [root.grad_fn for root in roots]
    seen = set()
    gradients = []
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            gradients.append(getattr(getattr(node, "variable", None), "grad", None))
            waiting += [earlier for earlier, _ in node.next_functions]
    return tensors_within(gradients)


class Tokens:
    """Follows the integer input of successive calls, to see whether the script generates text."""

    def __init__(self) -> None:
        self.given: torch.Tensor | None = None
        self.earlier: torch.Tensor | None = None

    def note(self, inputs: object) -> None:
        """The first that a call is seen to take counts."""
        if self.given is None:
            tensors = tensors_within(inputs)
            self.given = next((t.clone() for t in tensors if is_tokens(t)), None)

    def has_grown(self) -> bool:
        """Whether the input is one new token, by itself or after those of the call before."""
        if self.given is None or self.earlier is None:
            return False
        kept = self.given.shape[1] - 1
        return not kept or torch.equal(self.given[:, :-1], self.earlier[:, -kept:])

    def end_call(self, results: list[torch.Tensor]) -> tuple[str | None, str | None]:
        """Returns digests of the new token and of the likeliest next one."""
        scores = [one for one in results if one.is_floating_point() and one.dim() in (2, 3)]
        token = choice = None
        if self.given is not None and scores and scores[0].numel():
            last = scores[0][:, -1] if scores[0].dim() == 3 else scores[0]
            choice = digest_of_tensors([last.argmax(-1)])
            token = digest_of_tensors([self.given[:, -1].long()]) if self.has_grown() else None
        self.earlier, self.given = self.given, None
        return token, choice


def is_tokens(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.dim() == 2 and tensor.numel() > 0


class EventLog(StepListener):
    def __init__(self, path: Path, part: RunPart) -> None:
        self.file = path.open("w", encoding="utf-8", buffering=1)
        self.seconds = part.seconds or math.inf
        self.first: float | None = None
        self.last = time.monotonic()
        self.compiled_calls = 0
        self.compiled: set[int] = set()  # The ids of the objects that have a graph.
        self.recompiles = 0
        self.compile_seconds = 0.0
        self.has_updated = False
        self.tokens = Tokens()

    def time_compiled_call(self, target: object, run: Callable[[], object]) -> object:
        graphs = graphs_compiled()
        started = time.monotonic()
        self.compiled_calls += 1
        result = run()
        if graphs_compiled() > graphs:
            self.compile_seconds += time.monotonic() - started
            self.recompiles += id(target) in self.compiled
            self.compiled.add(id(target))
        return result

    def before_module(self, module: torch.nn.Module, args: Args) -> None:
        if isinstance(module, torch.nn.Embedding):
            self.tokens.note(args)

    def note_arguments(self, args: Args, kwargs: Kwargs) -> None:
        """The embedding of a compiled model cannot be seen, but its arguments can."""
        self.tokens.note((kwargs.get("input_ids"), args, kwargs))

    def digest(self, kind: EventKind, tensors: list[torch.Tensor]) -> str:
        """Until there is an update, nothing else would show a gradient that differs."""
        self.has_updated |= kind == "update"
        if kind != "backward" or self.has_updated:
            return digest_of_tensors(tensors)
        # A compiled graph has its leaves in another order.
        gradients = sorted(digest_of_tensors([one]) for one in gradients_behind(tensors))
        return f"{zlib.crc32(repr([digest_of_tensors(tensors), gradients]).encode()):08x}"

    def after_event(self, kind: EventKind, subject: Any) -> None:
        seconds = time.monotonic() - self.last
        tensors = tensors_within(parameters_of(subject) if kind == "update" else subject)
        token, choice = self.tokens.end_call(tensors) if kind == "call" else (None, None)
        event = RunEvent(
            kind,
            self.digest(kind, tensors),
            round(seconds, 6),
            *figure_of(kind, tensors),
            token=token,
            choice=choice,
            compiled_calls=self.compiled_calls,
            recompiles=self.recompiles,
            compile_seconds=round(self.compile_seconds, 3),
            devices=sorted({tensor.device.type for tensor in tensors}),
            is_distributed=torch.distributed.is_available() and torch.distributed.is_initialized(),
        )
        self.file.write(f"{json.dumps(to_json(event))}\n")
        self.last = time.monotonic()
        self.first = self.first or self.last
        if self.last - self.first > self.seconds:
            os._exit(0)  # Nothing more is wanted of the script.
