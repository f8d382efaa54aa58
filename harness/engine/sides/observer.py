"""Writing down what a call leaves behind, for a bundle's calls and for live ones alike."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch

from ...core.evidence import Role
from ..numerics.observe import Key, Observation, find_aliases, fingerprint, root
from ..numerics.private_attributes import packages_by_attribute
from ..numerics.tensors import dense, dtype_name, is_plain
from ..numerics.walk import Label, Opaque, Slot, tensor_slots
from .modes import Modes


class Observer:
    wanted: Collection[Key] | None  # Where given, exactly these are kept, changed or not.
    step_of: Callable[[torch.Tensor], str | None] | None
    seen: Observation

    def fingerprints(self, slots: list[Slot]) -> dict[str, object]:
        return (
            {}
            if self.wanted is not None
            else {slot.path: fingerprint(slot.value) for slot in slots}
        )

    def keep_modes(self, number: int, modes: Modes) -> None:
        self.seen.modes.update({(number, mode): value for mode, value in modes.items()})

    def keep_memory(
        self, number: int, used: list[Slot], held: list[Slot], changed: set[str]
    ) -> None:
        """The dtypes and devices in use, and which of the values now held share memory.

        Results come first.
        """
        if self.wanted is not None:
            return
        size = sum(slot.value.nbytes for slot in tensor_slots(used) if is_plain(slot.value))
        self.seen.size = max(self.seen.size, size)
        for slot in tensor_slots(used):
            self.seen.dtypes.add(dtype_name(slot.value.dtype))
            self.seen.devices.add(slot.value.device.type)
        held = [
            slot for slot in held if root(slot.path) == "out" or not slot.path.endswith(".grad")
        ]
        held = [slot for slot in held if not slot.path.endswith(".tangent")]
        for left, right, passed in find_aliases(held, changed):
            self.seen.aliases[number, left, right] = passed

    def keep_changed(
        self, number: int, slots: list[Slot], before: dict[str, object], role: Role
    ) -> set[str]:
        changed = set()
        kept = set()
        self.seen.private.update(packages_by_attribute(slots))
        for slot in slots:
            if self.wanted is not None:
                self.keep(number, slot, role)
            elif fingerprint(slot.value) != before.get(slot.path):
                changed.add(slot.path)
                if (
                    role == "input"
                    or not isinstance(slot.value, torch.Tensor)
                    or id(slot.value) not in kept
                ):
                    self.keep(number, slot, role)
                kept.add(id(slot.value))
        if self.wanted is None:
            present = {slot.path for slot in slots}
            for path in before.keys() - present:
                if not path.endswith(".grad"):
                    self.keep(number, Slot(path, Label("nothing"), None), role)
        return changed

    def keep(self, number: int, slot: Slot, role: Role, copy: bool = True) -> None:
        """Without `copy`, nothing may write to the value afterwards."""
        key = (number, slot.path)
        value = slot.value
        if self.wanted is not None and key not in self.wanted:
            return
        if isinstance(value, Opaque):
            self.seen.unobserved[key] = value.text
            value = Label(value.text)
        if isinstance(value, torch.Tensor):
            if role == "output":
                layout = "" if value.layout == torch.strided else f", {value.layout}"
                self.seen.traits[key] = (
                    f"on {value.device.type}{layout}, requires_grad={value.requires_grad}"
                )
                self.seen.differentiable += [key] if value.requires_grad else []
                if is_plain(value) and value.numel():
                    self.seen.strides[key] = tuple(
                        step for step, size in zip(value.stride(), value.shape) if size > 1
                    )
            if self.step_of and (step := self.step_of(value)):
                self.seen.steps[key] = step
            value = dense(value).clone() if copy else dense(value)
        self.seen.values[key] = value
        self.seen.roles[key] = role
