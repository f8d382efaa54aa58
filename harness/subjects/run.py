"""Running a program's calls, and writing down what each leaves behind."""

from __future__ import annotations

import contextlib
import types
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import torch_private
from ..core.failures import Refusal
from ..numerics.envelope import finite_rms
from ..numerics.observe import Key, Observation, fingerprint
from ..numerics.tensors import convert_in_place, dense, digest, is_plain
from ..numerics.walk import Slot, gradient_slots, tensor_slots, walk
from .codec import Decoder, StoredCall
from .device import generator_state, seed_everything, synchronize
from .observer import Observer
from .program import Instance, Program, place_step_counts, without_compilation


def cotangent(tensor: torch.Tensor, path: str, seed: int) -> torch.Tensor:
    """Seeded by the output's name, and exact in every dtype, so that all runs get the same values."""
    generator = torch.Generator().manual_seed(seed + zlib.crc32(path.encode()))
    values = (torch.randn(tensor.shape, generator=generator, dtype=torch.float32) * 32).round() / 32
    return values.to(tensor.device, tensor.dtype)


def random_state(device: str) -> str:
    return "".join(digest(state) for state in (torch.get_rng_state(), generator_state(device)) if state is not None)


def grad_context(mode: str) -> Any:
    return torch.inference_mode() if mode == "inference" else torch.set_grad_enabled(mode != "none")


@dataclass
class Run(Observer):
    """One pass over all calls of a program, on one instance."""

    program: Program
    instance: Instance
    function: Any = None
    mode: Any = None  # Entered around each call and its backward pass.
    wanted: Collection[Key] | None = None
    follows: Observation | None = None  # Each call starts from the state that this one's call before left.
    seed: int | None = None
    step_of: Callable[[torch.Tensor], str | None] | None = None
    seen: Observation = field(default_factory=Observation)
    calls_done: int = 0

    def observe(self) -> Observation:
        seed_everything(self.program.seed if self.seed is None else self.seed, self.instance.device)
        decode, default = self.instance.decoder(), torch.get_default_dtype()
        initial = self.fingerprints(self.state())
        earlier: list[Slot] = []
        last = max((number for number, _ in self.wanted), default=None) if self.wanted else None
        try:
            torch.set_default_dtype(torch.float64 if self.program.widened else default)
            for number, call in enumerate(self.program.calls[: None if last is None else last + 1]):
                self.follow(number - 1)
                earlier = self.call(number, call, decode, initial, earlier)
                self.calls_done = number + 1
        finally:
            if self.program.widened:
                torch.set_default_dtype(default)
        return self.seen

    def follow(self, call: int) -> None:
        """Errors cannot compound from step to step, so a wrong gradient is plain in the step that makes it."""
        if self.follows is None or not self.follows.stateful:
            return
        for slot in (slot for slot in self.state() if self.follows.roles.get((call, slot.path)) == "state"):
            own, given = slot.value, self.follows.values[call, slot.path]
            if isinstance(own, float) and isinstance(given, float) and slot.put:
                slot.put(given)
            elif isinstance(own, torch.Tensor) and isinstance(given, torch.Tensor) and own.shape == given.shape:
                with torch.inference_mode(own.is_inference()):
                    if is_plain(own) and 0 not in own.stride():
                        own.data.copy_(given)

    def state(self) -> list[Slot]:
        slots = self.instance.state()
        return slots + gradient_slots(slots)

    def prepare(self, call: StoredCall, decode: Decoder) -> tuple[list[Any], dict[str, Any]]:
        """Build the arguments, and repeat what the recorded script did between two calls."""
        args, kwargs, changes = decode(call["args"]), decode(call["kwargs"]), decode(call.get("state", {}))
        if self.program.widened:
            given = [slot.value for slot in tensor_slots(walk([args, kwargs, changes], "call"))]
            leaves = [decode.leaves[id(tensor)] for tensor in given if id(tensor) in decode.leaves]
            convert_in_place(given + leaves, self.instance.device, torch.float64)
        if "rng" in call:
            torch.set_rng_state(call["rng"])
        if "device_rng" in call and self.instance.device == "cuda":
            torch.cuda.set_rng_state(call["device_rng"])
        for path, value in changes.items():
            self.instance.assign(path, value)
        if changes and self.instance.device != "cpu":
            place_step_counts(self.instance.state(), self.instance.device)
        return args, kwargs

    def call(
        self, number: int, call: StoredCall, decode: Decoder, initial: dict[str, Any], earlier: list[Slot]
    ) -> list[Slot]:
        """`earlier` is what the call before returned, which this one must not write over. Returns the like."""
        args, kwargs = self.prepare(call, decode)

        def inputs() -> list[Slot]:
            return [*walk(args, "args"), *walk(kwargs, "kwargs")]

        given = inputs()
        before = self.fingerprints(given)
        backward = self.program.grad_mode(call) == "backward"
        for slot in tensor_slots(given) if self.wanted is None and not number else ():
            self.seen.scale = max(self.seen.scale, finite_rms(dense(slot.value)))
            self.seen.has_marks |= bool(torch_private.shape_marks(slot.value))
        looks = self.wanted is None and not backward and len(self.program.calls) > 1 and not self.seen.trains
        learnt = [
            slot.value for slot in tensor_slots(self.instance.state() if looks else []) if slot.value.requires_grad
        ]
        versions = list(map(fingerprint, learnt))
        results = self.invoke(call, args, kwargs)
        self.seen.trains |= versions != list(map(fingerprint, learnt))
        for slot in results:
            self.keep(number, slot, "output")
        sources = [Slot(slot.path, decode.leaves.get(id(slot.value), slot.value), None) for slot in given]
        if backward:
            self.backward(results)
            # A later call or a compiled kernel could write to them; after eager's last call, nothing does.
            copy = self.function is not None or number < len(self.program.calls) - 1
            for slot in gradient_slots(sources + self.instance.state()):
                self.keep(number, slot, "gradient", copy)
                if slot.put:
                    slot.put(None)
        else:
            for slot in gradient_slots(sources):
                if slot.value is not None:
                    self.keep(number, slot, "gradient")
        after, state = inputs(), self.instance.state() if backward else self.state()
        changed = self.keep_changed(number, after, before, "input") | self.keep_changed(number, state, initial, "state")
        self.keep_memory(number, given + state + results, results + after + state + earlier, changed)
        # CUDA graphs reuse their output buffers by design, so only elsewhere must results outlive a call.
        kept = tensor_slots(results) if self.instance.device == "cpu" else []
        return [
            Slot(f"previous_{slot.path}" if slot.path.startswith("out") else "previous", slot.value, None)
            for slot in kept
        ]

    def invoke(self, call: StoredCall, args: list[Any], kwargs: dict[str, Any]) -> list[Slot]:
        device = self.instance.device
        autocast = self.program.autocast(call)
        drawn = random_state(device)
        with contextlib.ExitStack() as stack:
            stack.enter_context(grad_context(self.program.grad_mode(call)))
            if autocast:
                stack.enter_context(torch.autocast(device, autocast))
            if call.get("on_device") and device != "cpu":
                stack.enter_context(torch.device(device))
            if self.function is None:
                stack.enter_context(without_compilation())
            if self.mode is not None:
                stack.enter_context(self.mode)
            out = (self.instance.entry if self.function is None else self.function)(*args, **kwargs)
            if isinstance(out, types.GeneratorType):
                out = list(out)
        synchronize(device)
        self.seen.streams.append(random_state(device))
        self.seen.random |= self.seen.streams[-1] != drawn
        return list(walk(out, "out"))

    def backward(self, results: list[Slot]) -> None:
        outputs = [slot for slot in tensor_slots(results) if slot.value.requires_grad]
        if not outputs and self.function is None and len(self.program.calls) == 1:
            raise Refusal(
                "grad is `backward`, but no output requires a gradient; save an input with requires_grad=True"
            )
        cotangents = [cotangent(slot.value, slot.path, self.program.seed) for slot in outputs]
        if outputs:
            with self.mode if self.mode is not None else contextlib.nullcontext():
                torch.autograd.backward([slot.value for slot in outputs], cotangents)
            synchronize(self.instance.device)
