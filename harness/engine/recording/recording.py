"""One compiled object, followed through its calls."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from ...core.call import Args, Kwargs
from ...core.evidence import Limitation
from ...core.failures import Refusal
from ...core.flags import HAND_WRITTEN, Settings
from ...core.jobs import Digests
from ...core.python_names import PythonNames
from .. import torch_private
from ..bundles.codec import Encoder, StoredCall, library_name, script_class_name, tensor_with_traits
from ..bundles.program import is_step_count, without_compilation
from ..numerics.observe import fingerprint, kind_of_call
from ..numerics.tensors import Converter, bitwise_equal, digest
from ..numerics.walk import Label, Opaque, Slot, global_path, gradient_slots, tensor_slots, walk
from ..sides.device import device_in_use
from ..sides.generators import RandomState, kept_random_state, seed_everything
from . import definitions, global_settings
from .bundle import RecordedBundle, output_digests
from .catalog import Catalog
from .values import Writer

MOST_CALLS = 200
MOST_REPEATS = 3  # Of one call in a row. CUDA graphs replay only from the third.
MOST_BYTES = 256 << 20  # Beyond the first call.
ROOM_FOR_NEW_KINDS = 1.25  # Times both limits, for calls with a new shape, dtype or layout.


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Work on the side, without the program noticing and without its modes applying."""
    with (
        kept_random_state(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        seed_everything(0x5EED, device_in_use())
        yield


def generator_states() -> StoredCall:
    state = RandomState.of_torch()
    on_gpu = {"device_rng": state.cards[torch.cuda.current_device()]} if state.cards else {}
    return {"rng": state.cpu, **on_gpu}


class CallLog:
    """What both ways of recording share: the calls, and the modes that each was made in."""

    def __init__(self) -> None:
        self.calls: list[StoredCall] = []
        self.outputs: Digests = []
        self.limitations: list[Limitation] = []
        self.used_gpu = self.differentiable = False

    def open_call(self, args: Args, kwargs: Kwargs) -> StoredCall:
        self.used_gpu |= any(
            slot.value.is_cuda for slot in tensor_slots(walk([args, kwargs], "call"))
        )
        modes = {"grad": global_settings.grad_mode(), "autocast": global_settings.autocast_dtype()}
        on_device = {"on_device": True} if torch_private.has_default_device() else {}
        return {**modes, **on_device, **generator_states()}

    def close_call(self, call: StoredCall, results: list[Slot]) -> None:
        for key, state in generator_states().items():
            if key in call and torch.equal(call[key], state):
                del call[key]
        for slot in tensor_slots(results):
            if slot.value.requires_grad and not slot.value.is_leaf and call["grad"] == "enabled":
                self.differentiable = True
                slot.value.register_hook(lambda gradient: call.update(grad="backward"))
        self.calls.append(call)
        self.outputs.append(output_digests(results))


def free_attribute(holder: torch.nn.Module, path: str) -> str:
    name = re.sub(r"\W+", "_", path).strip("_")
    while hasattr(holder, name):
        name += "_"
    return name


@functools.cache
def mentions_gradients(definition: str) -> bool:
    return PythonNames(definition).mentions("grad")


class Recording(CallLog):
    def __init__(self, catalog: Catalog, target: Any, settings: Settings) -> None:
        super().__init__()
        self.catalog = catalog
        self.target = target
        self.settings = {
            key: value for key, value in settings.items() if global_settings.is_plain_data(value)
        }
        self.callbacks = {key: value for key, value in settings.items() if key not in self.settings}
        if "candidate" in self.callbacks:
            self.settings["candidate"] = HAND_WRITTEN
        self.writer = Writer(catalog)
        self.entry = ""
        self.left: dict[str, Any] = {}  # The state as the last recorded call left it.
        self.recent: list[str] = []
        self.bytes = 0
        self.kinds: set[object] = set()

    def start(self) -> None:
        writer = self.writer
        self.entry = writer.write(
            self.target, "net" if isinstance(self.target, torch.nn.Module) else "function"
        )
        for key, value in self.callbacks.items():
            text = writer.write(value, key)
            if key in ("backend", "candidate"):
                writer.source.statements.append(f"{key.upper()} = {text}")
                writer.source.globals.append(key.upper())
            else:
                module, name = torch_private.config_owner(key)
                writer.source.statements.append(f"{writer.source.module(module)}.{name} = {text}")

    def refer(self, value: Any) -> str | None:
        """Models, optimizers and functions among the arguments become part of model.py."""
        value = self.catalog.unwrap(value)
        stateful = isinstance(value, (torch.nn.Module, torch.optim.Optimizer, torch.Generator))
        if stateful or (callable(value) and not isinstance(value, (type, torch.Tensor))):
            text = self.writer.write(
                value, "net" if isinstance(value, torch.nn.Module) else "argument"
            )
        elif isinstance(value, (torch.Tensor, list, dict)) or (
            hasattr(value, "__dict__") and not isinstance(value, type)
        ):
            text = self.writer.expression_of(value) or ""
        else:
            text = ""
        return self.from_outside(text) if text else None

    def from_outside(self, expression: str) -> str:
        """The expression as the worker can evaluate it: over model.py's globals."""
        for name in re.findall(r"(?<![\w.'\"])[A-Za-z_]\w*", expression):
            if name in self.writer.roots and not any(
                line.startswith(f"{name} =") for line in self.writer.source.constants
            ):
                self.writer.source.globals.append(name)
        return re.sub(
            r"(?<![\w.'\"])(model|out|args|kwargs)\b",
            lambda found: global_path(found[0]),
            expression,
        )

    def name_class(self, cls: type) -> str:
        if self.catalog.find(cls) or cls.__module__ == "__main__":
            return script_class_name(self.from_outside(self.writer.write(cls)))
        self.writer.source.packages.add(cls.__module__.partition(".")[0])
        return library_name(cls)

    def state(self) -> list[Slot]:
        seen: dict[int, Any] = {
            id(standin): standin for standin, _ in self.catalog.compiled.values()
        }
        slots = [
            slot
            for name, get in self.writer.roots.items()
            for slot in walk(self.catalog.unwrap(get()), name, seen)
        ]
        reads_gradients = any(
            mentions_gradients(text) for _, text in self.writer.source.definitions
        )
        steps = any(isinstance(get(), torch.optim.Optimizer) for get in self.writer.roots.values())
        slots += gradient_slots(slots) if steps or reads_gradients else []
        return [slot for slot in slots if not isinstance(slot.value, (Label, Opaque))]

    def changes(self, encode: Encoder, new_roots: set[str]) -> dict[str, object]:
        """What the script did to the state since the last call; for new state, what build() cannot
        make.
        """
        found = {}
        for slot in self.state():
            fresh = re.split(r"\W", slot.path.removeprefix("getattr("))[0] in new_roots
            carried = slot.path.endswith((".grad", ".get_state()")) or (
                isinstance(slot.holder, torch.optim.Optimizer) and ".state[" in slot.path
            )
            tensor = isinstance(slot.value, torch.Tensor)
            if (
                (carried and slot.value is not None)
                if fresh
                else self.left.get(slot.path) != self.mark(slot.value)
            ):
                value = encode.tensor(slot.value.detach()) if tensor else encode(slot.value)
                found[self.from_outside(slot.path)] = (
                    tensor_with_traits(value, fixed=True)
                    if tensor and is_step_count(slot)
                    else value
                )
        return found

    def mark(self, value: Any) -> Any:
        return fingerprint(value)[1] if isinstance(value, torch.Tensor) else repr(value)

    def before(self, args: Args, kwargs: Kwargs) -> StoredCall | None:
        """Return the call to pass to `after`, or None if it is not to be kept."""
        kind = kind_of_call(args, kwargs)
        room = 1 if kind in self.kinds else ROOM_FOR_NEW_KINDS
        self.kinds.add(kind)
        if len(self.calls) >= room * MOST_CALLS or self.bytes > room * MOST_BYTES:
            kept = (
                f"Only the first {len(self.calls)} calls were recorded, "
                "and later ones with a new kind of tensor."
            )
            self.limitations = self.limitations or [
                Limitation("calls", f"{kept} Calls are numbered as recorded.")
            ]
            return None
        call = self.open_call(args, kwargs)
        had = set(self.writer.roots)
        self.catalog.placement.used_gpu = self.used_gpu
        with undisturbed(), without_compilation():
            if not self.entry:
                self.start()
            encode = Encoder(self.refer, self.name_class, self.catalog.placement.stays_on_cpu)
            call.update(args=encode(list(args)), kwargs=encode(dict(kwargs)))
            if changes := self.changes(
                encode, set(self.writer.roots) - (had if self.calls else set())
            ):
                call["state"] = changes
        slots = list(
            walk({key: value for key, value in call.items() if not key.endswith("rng")}, "call")
        )
        texts = (
            digest(slot.value) if isinstance(slot.value, torch.Tensor) else repr(slot.value)
            for slot in slots
        )
        summary = hashlib.sha256("".join(texts).encode()).hexdigest()
        if self.recent[-MOST_REPEATS:] == [summary] * MOST_REPEATS:
            return None
        self.recent.append(summary)
        if self.calls:
            self.bytes += sum(
                s.value.untyped_storage().nbytes()
                for s in tensor_slots(slots)
                if not s.value.is_sparse
            )
        return call

    def after(self, call: StoredCall, result: Any) -> None:
        self.close_call(
            call, [] if isinstance(result, types.GeneratorType) else list(walk(result, "out"))
        )
        self.left = {slot.path: self.mark(slot.value) for slot in self.state()}

    def rebuilt_roots(self) -> dict[str, object]:
        scratch = self.writer.source.scratch
        return {name: scratch[name] for name in self.writer.roots if name in scratch}

    def loose_tensors(self, model: torch.nn.Module | None) -> list[str]:
        """The paths of those that the model's sd.pt would not reach, and that build() does not get
        right by itself.
        """
        reached = (
            set() if model is None else set(map(id, model.state_dict(keep_vars=True).values()))
        )
        roots = self.rebuilt_roots()
        unreached = [parts for key, parts in self.writer.snapshots.items() if key not in reached]
        return [
            path
            for rebuilt, saved, path in unreached
            if path in roots or not bitwise_equal(rebuilt, saved)
        ]

    def assemble(self) -> tuple[str, Any]:
        """Return the expression that build() returns, and its value.

        State outside one model needs a holder.
        """
        target = (
            self.writer.source.evaluate(self.entry)
            if isinstance(self.target, torch.nn.Module)
            else None
        )
        inside = set() if target is None else set(target.modules())
        models = {
            name: value
            for name, value in self.rebuilt_roots().items()
            if isinstance(value, torch.nn.Module)
        }
        if inside.issuperset(models.values()) and not self.loose_tensors(target):
            return self.entry, target
        return self.write_holder(models, self.entry if target is None else f"{self.entry}.__call__")

    def write_holder(
        self, models: dict[str, torch.nn.Module], forward: str
    ) -> tuple[str, torch.nn.Module]:
        source = self.writer.source
        name = source.new_name("holder", None)
        source.run(f"{name} = torch.nn.Module()  # It holds the tensors that the function uses.")
        holder = source.scratch[name]
        for path, model in models.items():
            if model not in set(holder.modules()):
                source.run(f"{name}.{free_attribute(holder, path)} = {path}")
        for path in self.loose_tensors(holder):
            kind = (
                "parameter" if isinstance(source.evaluate(path), torch.nn.Parameter) else "buffer"
            )
            source.run(f"{name}.register_{kind}({free_attribute(holder, path)!r}, {path})")
        source.statements.append(f"{name}.forward = {forward}")
        return name, holder

    def bundle(self, title: str) -> RecordedBundle:
        if not self.calls:
            raise Refusal("it was never called")
        with undisturbed(), without_compilation():
            definitions.add_companions(self.writer)
            result, model = self.assemble()
        own = model.state_dict(keep_vars=True) if model is not None else {}
        copy = Converter("cpu")
        snapshots = {key: saved for key, (_, saved, _) in self.writer.snapshots.items()}
        saved = {key: snapshots.get(id(t), t) for key, t in own.items()}
        saved.update(
            {
                key: copy(t)
                for key, t in own.items()
                if isinstance(t, torch.Tensor) and id(t) not in snapshots
            }
        )
        every_module = [] if model is None else model.modules()
        children = [
            module for module in every_module if module is not model or result == self.entry
        ]
        modes = {module.training for module in children} or {False}
        meta = {"train": modes.pop() if len(modes) == 1 else None, "settings": self.settings}
        meta["limitations"] = self.limitations
        code = self.writer.source.render(title, result)
        return RecordedBundle(
            code, self.calls, saved, meta, self.writer.source.packages, self.outputs
        )
