"""Running a program's calls, and writing down what each leaves behind."""

from __future__ import annotations

import contextlib
import sys
import types
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...core.call import Args, Kwargs
from ...core.failures import Refusal
from .. import torch_private
from ..numerics.envelope import finite_rms
from ..numerics.observe import Key, Observation, fingerprint
from ..numerics.tensors import convert_in_place, dense, is_plain
from ..numerics.walk import Slot, argument_slots, gradient_slots, tensor_slots, walk
from ..sides.device import synchronize
from ..sides.generators import position_of_generators, seed_everything
from ..sides.modes import in_float64, in_modes, read_modes
from ..sides.observer import Observer
from .codec import Decoder, StoredCall
from .program import Instance, Program, place_step_counts, without_compilation


def cotangent_seed(path: str, seed: int) -> int:
    return seed + zlib.crc32(path.encode())


def cotangent(tensor: torch.Tensor, path: str, seed: int) -> torch.Tensor:
    """Seeded by the output's name, and exact in every dtype,
    so that all runs get the same values.
    """
    generator = torch.Generator().manual_seed(cotangent_seed(path, seed))
    values = (torch.randn(tensor.shape, generator=generator, dtype=torch.float32) * 32).round() / 32
    return values.to(tensor.device, tensor.dtype)


def numpy_state() -> object:
    """Where NumPy's global generator stands."""
    state = getattr(sys.modules.get("numpy.random"), "get_state", lambda: None)()
    return (state[1].tobytes(), *state[2:]) if isinstance(state, tuple) else None


class generator(list[object]):
    """What a generator has yielded.

    It has that type's name, so that another kind of iterator differs from it.
    """


def grad_context(mode: str) -> torch.inference_mode | torch.set_grad_enabled:
    return torch.inference_mode() if mode == "inference" else torch.set_grad_enabled(mode != "none")


def as_previous(result: Slot) -> Slot:
    path = f"previous_{result.path}" if result.path.startswith("out") else "previous"
    return Slot(path, result.value, None)


@dataclass
class Run(Observer):
    """One pass over all calls of a program, on one instance."""

    program: Program
    instance: Instance
    function: Any = None
    # Entered around each call and its backward pass.
    mode: torch_private.DispatchMode | None = None
    wanted: Collection[Key] | None = None
    # Each call starts from the state that this one's call before left.
    follows: Observation | None = None
    seed: int | None = None
    step_of: Callable[[torch.Tensor], str | None] | None = None
    seen: Observation = field(default_factory=Observation)
    calls_done: int = 0

    def observe(self) -> Observation:
        seed_everything(self.program.seed if self.seed is None else self.seed, self.instance.device)
        decode = self.instance.decoder()
        initial = self.fingerprints(self.state())
        calls = self.program.calls
        if self.wanted:
            calls = calls[: max(number for number, _ in self.wanted) + 1]
        earlier: list[Slot] = []
        with in_modes(in_float64(read_modes()) if self.program.widened else read_modes()):
            for number, call in enumerate(calls):
                self.follow(number - 1)
                earlier = self.call(number, call, decode, initial, earlier)
                self.calls_done = number + 1
        return self.seen

    def follow(self, call: int) -> None:
        """Errors cannot compound from step to step, so a wrong gradient is plain in the step that
        makes it.
        """
        if self.follows is None or not self.follows.stateful:
            return
        for slot in (
            slot for slot in self.state() if self.follows.roles.get((call, slot.path)) == "state"
        ):
            own = slot.value
            given = self.follows.values[call, slot.path]
            if isinstance(own, float) and isinstance(given, float) and slot.put:
                slot.put(given)
            elif (
                isinstance(own, torch.Tensor)
                and isinstance(given, torch.Tensor)
                and own.shape == given.shape
            ):
                with torch.inference_mode(own.is_inference()):
                    if is_plain(own) and 0 not in own.stride():
                        own.data.copy_(given)

    def state(self) -> list[Slot]:
        slots = self.instance.state()
        return slots + gradient_slots(slots)

    def prepare(self, call: StoredCall, decode: Decoder) -> tuple[list[object], dict[str, Any]]:
        """Build the arguments, and repeat what the recorded script did between two calls."""
        args = decode(call["args"])
        kwargs = decode(call["kwargs"])
        changes = decode(call.get("state", {}))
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
        self,
        number: int,
        call: StoredCall,
        decode: Decoder,
        initial: dict[str, object],
        earlier: list[Slot],
    ) -> list[Slot]:
        """`earlier` is what the call before returned, which this one must not write over.

        Returns the like.
        """
        args, kwargs = self.prepare(call, decode)
        given = argument_slots(args, kwargs)
        before = self.fingerprints(given)
        runs_backward = self.program.grad_mode(call) == "backward"
        if self.wanted is None and number == 0:
            self.note_inputs(given)
        with contextlib.nullcontext() if runs_backward else self.noting_training():
            results = self.invoke(number, call, args, kwargs)
        for slot in results:
            self.keep(number, slot, "output")
        sources = [
            Slot(slot.path, decode.leaves.get(id(slot.value), slot.value), None) for slot in given
        ]
        if runs_backward:
            self.backward(results, of_sum=bool(call.get("backward_of_sum")))
            self.take_gradients(number, sources)
        else:
            self.keep_own_gradients(number, sources)
        inputs = argument_slots(args, kwargs)
        state = self.instance.state() if runs_backward else self.state()
        changed = self.keep_changed(number, inputs, before, "input") | self.keep_changed(
            number, state, initial, "state"
        )
        self.keep_memory(
            number, given + state + results, results + inputs + state + earlier, changed
        )
        # CUDA graphs reuse their output buffers by design, so only elsewhere must results outlive a
        # call.
        return (
            list(map(as_previous, tensor_slots(results))) if self.instance.device == "cpu" else []
        )

    def note_inputs(self, given: list[Slot]) -> None:
        for slot in tensor_slots(given):
            self.seen.scale = max(self.seen.scale, finite_rms(dense(slot.value)))
            self.seen.has_marks |= bool(torch_private.shape_marks(slot.value))

    @contextlib.contextmanager
    def noting_training(self) -> Iterator[None]:
        """Whether a call changes a parameter by itself."""
        is_of_interest = (
            self.wanted is None and len(self.program.calls) > 1 and not self.seen.trains
        )
        state = tensor_slots(self.instance.state()) if is_of_interest else []
        parameters = [slot.value for slot in state if slot.value.requires_grad]
        before = list(map(fingerprint, parameters))
        yield
        self.seen.trains |= before != list(map(fingerprint, parameters))

    def take_gradients(self, number: int, sources: list[Slot]) -> None:
        # A later call or a compiled kernel could write to them; after eager's last call, nothing
        # does.
        needs_copy = self.function is not None or number < len(self.program.calls) - 1
        for slot in gradient_slots(sources + self.instance.state()):
            self.keep(number, slot, "gradient", needs_copy)
            if slot.put:
                slot.put(None)

    def keep_own_gradients(self, number: int, sources: list[Slot]) -> None:
        """Keeps the gradients that a backward pass within the call has given its inputs."""
        for slot in gradient_slots(sources):
            if slot.value is not None:
                self.keep(number, slot, "gradient")

    def invoke(self, number: int, call: StoredCall, args: Args, kwargs: Kwargs) -> list[Slot]:
        device = self.instance.device
        autocast = self.program.autocast(call)
        drawn = position_of_generators(device)
        of_numpy = numpy_state()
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
                out = generator(out)
            self.keep_modes(number, read_modes())
        synchronize(device)
        self.seen.streams.append(position_of_generators(device))
        self.seen.draws_from_numpy |= of_numpy is not None and numpy_state() != of_numpy
        self.seen.random |= self.seen.streams[-1] != drawn or self.seen.draws_from_numpy
        return list(walk(out, "out"))

    def backward(self, results: list[Slot], of_sum: bool) -> None:
        outputs = [slot for slot in tensor_slots(results) if slot.value.requires_grad]
        if not outputs and self.function is None and len(self.program.calls) == 1:
            raise Refusal(
                "grad is `backward`, but no output requires a gradient; save an input "
                "with requires_grad=True"
            )
        cotangents = [
            torch.ones_like(slot.value)
            if of_sum
            else cotangent(slot.value, slot.path, self.program.seed)
            for slot in outputs
        ]
        if outputs:
            with self.mode if self.mode is not None else contextlib.nullcontext():
                torch.autograd.backward([slot.value for slot in outputs], cotangents)
            synchronize(self.instance.device)
