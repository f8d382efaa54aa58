"""A bundle's tensors and calls as Python statements, for a script that loads no file.

The same statements are evaluated here to make a copy of the bundle, so that what the script will
compute can be judged first.
"""

from __future__ import annotations

import builtins
import inspect
import itertools
import keyword
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...core.failures import Refusal
from ...core.jobs import Spelled, SpelledCall, SpellTensors
from ...core.protocol import Context
from .. import torch_private
from ..bundles import weights
from ..bundles.codec import StoredCall, is_tagged, tag_of, without_random_state
from ..bundles.program import Instance, Program, is_step_count
from ..bundles.run import Run, cotangent_seed
from ..numerics.tensors import Converter, bitwise_equal, is_plain
from ..numerics.walk import MODEL_MODULE, member, tensor_slots, walk, walk_state
from ..sides import settings
from .expressions import sequence_source
from .literals import ALWAYS_LITERAL, literal, number, pattern, seeded, with_method

LONGEST_LITERAL = 3_000  # Elements, over the whole script.


class Speller:
    def __init__(self, program: Program, job: SpellTensors) -> None:
        self.program = program
        self.job = job
        self.manner = job.manner
        self.converter = Converter("cpu", program.dtype)
        self.lines: list[str] = []
        self.exact = True
        self.elements = 0
        self.saved: list[torch.Tensor] = []
        self.done: dict[int, tuple[str, Any]] = {}
        self.bases: dict[tuple[int, torch.dtype], tuple[str, torch.Tensor]] = {}
        self.names = {*job.reserved, *dir(builtins), *keyword.kwlist}
        # The name of the parameter that each argument is passed as.
        self.parameters: dict[int, str] = {}
        self.restores = False
        self.holds_real_values = False
        # The arguments, by the address of their storage.
        self.views: dict[int, list[torch.Tensor]] = {}

    def new_name(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self.names)
        self.names.add(name)
        return name

    def moved(self, text: str, tensor: torch.Tensor) -> str:
        """Moves the tensor to the cell's device and dtype, where it is not there already."""
        dtype = self.converter.target_dtype(tensor)
        targets = [self.job.device, str(dtype) if dtype != tensor.dtype else None]
        if any(targets):
            text = with_method(text, f"to({', '.join(filter(None, targets))})")
        if self.job.dtype and tensor.is_floating_point():
            text = with_method(text, f"to(dtype={self.job.dtype})")
        return text

    def is_written_out(self, tensor: torch.Tensor) -> bool:
        return self.manner == "literal" or (
            self.manner != "seeded" and tensor.numel() <= ALWAYS_LITERAL
        )

    def used_storage(self, tensor: torch.Tensor) -> torch.Tensor:
        """The whole of it.

        Where real values are written, those that no argument covers become zeros.
        """
        whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        views = self.views.get(whole.untyped_storage().data_ptr(), [])
        is_real = self.manner == "file" or self.is_written_out(whole)
        if (
            not is_real
            or not views
            or any(view.dtype != tensor.dtype for view in views)
            or pattern(whole, False)
        ):
            return whole
        covered = torch.zeros(whole.shape, dtype=torch.bool)
        for view in views:
            covered.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(True)
        self.exact &= bool(covered.all())
        return whole if covered.all() else whole.masked_fill(~covered, 0)

    def values(self, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        """An expression for contiguous values, and what it gives."""
        tensor = tensor.detach().contiguous()
        if text := pattern(tensor, real_values=False):
            return text, tensor.clone()
        if self.manner != "seeded" and (text := pattern(tensor, real_values=True)):
            self.holds_real_values = True
            return text, tensor.clone()
        if self.is_written_out(tensor):
            self.holds_real_values = True
            self.elements += tensor.numel()
            if self.elements > LONGEST_LITERAL and self.manner == "literal":
                raise Refusal("the tensors are too large to write out")
            return literal(tensor), tensor.clone()
        if self.manner == "file":
            self.holds_real_values = True
            self.saved.append(tensor.clone())
            return f"saved[{len(self.saved) - 1}]", self.saved[-1]
        self.exact = False
        text = seeded(tensor)
        return text, eval(text, {"torch": torch})

    def own_tensor(self, tensor: torch.Tensor) -> tuple[str, torch.Tensor] | None:
        """It is meant for one that is contiguous, or is so in another order of its dimensions."""
        if tensor.is_contiguous():
            return self.values(tensor)
        order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
        if not tensor.permute(order).is_contiguous():
            return None
        back = tuple(map(order.index, range(tensor.dim())))
        text, made = self.values(tensor.permute(order))
        return with_method(text, f"permute{back}"), made.permute(back)

    def view_of_storage(self, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        key = tensor.untyped_storage().data_ptr(), tensor.dtype
        if key not in self.bases:
            text, whole = self.values(self.used_storage(tensor))
            self.bases[key] = (self.new_name("storage"), whole)
            self.lines.append(f"{self.bases[key][0]} = {self.moved(text, whole)}")
        base, whole = self.bases[key]
        geometry = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        return f"{base}.as_strided{geometry}", whole.as_strided(*geometry).detach()

    def tensor(
        self, tensor: torch.Tensor, shared: set[int], moves: bool = True
    ) -> tuple[str, torch.Tensor]:
        if not is_plain(tensor):
            raise Refusal(f"a tensor with layout {tensor.layout} cannot be written as source")
        has_own_storage = (
            not tensor.storage_offset() and tensor.untyped_storage().data_ptr() not in shared
        )
        own = self.own_tensor(tensor) if has_own_storage else None
        text, made = own or self.view_of_storage(tensor)
        if tensor.untyped_storage().data_ptr() in shared:
            # In a bundle, arguments that share memory have no base, and AOTAutograd treats those
            # otherwise than views.
            text = with_method(text, "detach()")
        if own and moves:
            text = self.moved(text, made)
        if tensor.requires_grad:
            text = with_method(text, "requires_grad_()")
        name = self.new_name(self.parameters.get(id(tensor), "x"))
        self.lines.append(f"{name} = {text}")
        return name, made.requires_grad_(tensor.requires_grad)

    def spell(self, value: Any, shared: set[int]) -> tuple[str, object]:
        """An expression for a stored value, and the stored form of what it gives."""
        if id(value) not in self.done or not isinstance(value, (torch.Tensor, dict)):
            self.done[id(value)] = self.spell_anew(value, shared)
        return self.done[id(value)]

    def spell_anew(self, value: object, shared: set[int]) -> tuple[str, object]:
        if isinstance(value, torch.Tensor):
            return self.tensor(value, shared)
        if isinstance(value, torch.Size) or not isinstance(value, (list, tuple, dict)):
            return number(value, torch.float64), value
        if is_tagged(value):
            return self.tagged(value, shared)
        parts = [
            self.spell(item, shared)
            for item in (value.values() if isinstance(value, dict) else value)
        ]
        texts = [text for text, _ in parts]
        made = [item for _, item in parts]
        if isinstance(value, dict):
            return "{" + ", ".join(
                f"{key!r}: {text}" for key, text in zip(value, texts)
            ) + "}", dict(zip(value, made))
        return sequence_source(value, texts), type(value)(made)

    def tagged(self, value: dict[str, Any], shared: set[int]) -> tuple[str, object]:
        kind = str(tag_of(value))
        module, _, qualified = value.get("class", "").partition(":")
        cls = (
            qualified
            if module == MODEL_MODULE
            else f"__import__({module!r}, fromlist=['_']).{qualified}"
        )
        if kind == "tensor":
            name, data = self.tensor(value["data"], shared, moves=not value.get("fixed"))
            self.lines += (
                [f"{name} = {name}.view(torch.{value['dtype']})"] if "dtype" in value else []
            )
            if "class" in value:
                fields, made_fields = self.spell(value["fields"], shared)
                value = {**value, "fields": made_fields}
                self.lines.append(
                    f"{name} = "
                    f"{name}.detach().as_subclass({cls}).requires_grad_({data.requires_grad})"
                )
                self.lines += [f"vars({name}).update({fields})"] if made_fields else []
            elif value.get("parameter"):
                self.lines.append(
                    f"{name} = torch.nn.Parameter({name}.detach(), {data.requires_grad})"
                )
            self.lines += (
                [f"{name} = {name}.clone()", f"{name}.retain_grad()"]
                if value.get("computed")
                else []
            )
            self.lines += torch_private.mark_statements(name, value.get("marks", {}))
            return name, {**value, "data": data}
        if kind == "object":
            items, made_items = self.spell(value["items"], shared)
            fields, made_fields = self.spell(value["fields"], shared)
            name = self.new_name("thing")
            self.lines.append(f"{name} = restore({cls}, {items}, {fields})")
            self.restores = True
            return name, {**value, "items": made_items, "fields": made_fields}
        inner = self.spell(value.get("parts", value.get("items", value.get("value"))), shared)[0]
        array = f"__import__('numpy').array({inner}, {value.get('dtype')!r})"
        device = self.job.device or '"cpu"'
        spellings = {
            "state": value.get("path"),
            "torch": f"torch.{value.get('name')}",
            "device": device if value.get("text") else f"torch.device({device})",
            "enum": f"{cls}.{value.get('name')}",
            "class": cls,
            "numpy": f"{array}[()]" if value.get("scalar") else array,
            "ellipsis": "...",
            "Size": f"torch.Size({inner})",
        }
        arguments = f"*{inner}" if "parts" in value else inner
        return spellings.get(kind) or f"{kind}({arguments})", value

    def moves_of_state(self, model: object, namespace: dict[str, object]) -> list[str]:
        """`model.to` reaches only parameters and buffers, so every other tensor gets a statement of
        its own.
        """
        registered = registered_tensors(model)
        slots = [
            slot for slot in tensor_slots(walk_state(model, namespace)) if not is_step_count(slot)
        ]
        own = [slot.value for slot in slots if id(slot.value) in registered]
        lines = [max((self.moved("model", tensor) for tensor in own), key=len, default="model")]
        for slot in {
            id(slot.value): slot for slot in slots if id(slot.value) not in registered
        }.values():
            if (moved := self.moved(slot.path, slot.value)) != slot.path:
                lines.append(f"{slot.path}.data = {moved}")
        return [line for line in lines if line != "model"]

    def weights(self, model: Any, folder: Path) -> list[str]:
        """Statements that follow build().

        What its own seeded initialisation can stand in for is left to it.
        """
        if not (self.program.folder / "sd.pt").exists():
            return []
        own = model.state_dict(keep_vars=True)
        built = {name: tensor.detach().clone() for name, tensor in own.items()}
        weights.load_state_dict(model, self.program.folder / "sd.pt")
        lines = []
        state = dict[str, torch.Tensor]()
        seen = dict[int, str]()
        for name, tensor in own.items():
            path = "model"
            owner = model
            *parents, last = name.split(".")
            for part in parents:
                path = member(path, owner, part)
                owner = getattr(owner, part)
            ordinary = type(owner) is not torch.nn.Module and type(owner).__module__.startswith(
                "torch."
            )
            initialised = built[name].dtype == tensor.dtype and (
                ordinary or bool(built[name].any())
            )
            if id(tensor) in seen:
                state[name] = state[seen[id(tensor)]]
            elif bitwise_equal(built[name], tensor) or (
                self.manner in ("seeded", "small") and initialised
            ):
                self.exact &= bitwise_equal(built[name], tensor)
                state[name] = built[name]
            else:
                text, state[name] = self.values(tensor)
                lines.append(f"{member(path, owner, last)}.data = {text}")
            seen[id(tensor)] = name
        torch.save(state, folder / "sd.pt")
        return lines


def differentiated_outputs(program: Program) -> list[list[tuple[str, int]]]:
    """For each call, the outputs that get a cotangent, with its seed."""
    found: list[list[tuple[str, int]]] = [[] for _ in program.calls]
    if "backward" not in map(program.grad_mode, program.calls):
        return found
    seen = Run(program, program.instantiate()).observe()
    for call, path in seen.differentiable:
        if program.grad_mode(program.calls[call]) == "backward":
            found[call].append((path, cotangent_seed(path, program.seed)))
    return found


def registered_tensors(model: object) -> set[int]:
    """Returns the tensors by id."""
    return (
        set(map(id, (*model.parameters(), *model.buffers())))
        if isinstance(model, torch.nn.Module)
        else set()
    )


def mode_statements(program: Program, model: object) -> list[str]:
    """`model.eval()` or `model.train()`, unless eager gives the very same results without it."""
    train = program.spec.train
    if train is None or not isinstance(model, torch.nn.Module):
        return []
    if all(module.training == train for module in model.modules()):
        return []
    as_built = program.with_calls(program.calls)
    as_built.spec = replace(program.spec, train=None)
    try:
        results = {
            Run(version, version.instantiate()).observe().digest()
            for version in (program, as_built)
        }
    except Exception:
        results = set()
    return [] if len(results) == 1 else ["model.train()" if train else "model.eval()"]


def parameter_names(entry: Any, calls: list[StoredCall]) -> dict[int, str]:
    """Returns the names by the id of each argument."""
    try:
        parameters = inspect.signature(
            entry.forward if isinstance(entry, torch.nn.Module) else entry
        ).parameters
    except (TypeError, ValueError):
        return {}
    positional = [
        name for name, one in parameters.items() if one.kind < inspect.Parameter.VAR_POSITIONAL
    ]
    names = {}
    for call in calls:
        for name, value in (*zip(positional, call["args"]), *call["kwargs"].items()):
            if name.isidentifier() and not hasattr(builtins, name):
                names[id(value)] = name
    return names


def entry_of(instance: Instance) -> str:
    if instance.entry is instance.model:
        return "model"
    return (
        "model.forward.__self__" if isinstance(instance.entry, torch.nn.Module) else "model.forward"
    )


def shared_storages(speller: Speller) -> set[int]:
    """The addresses of those that several arguments are views of. The speller is told all views."""
    arguments = [[call["args"], call["kwargs"]] for call in speller.program.calls]
    tensors = {id(slot.value): slot.value for slot in tensor_slots(walk(arguments, "calls"))}
    for tensor in filter(is_plain, tensors.values()):
        speller.views.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    return {address for address, views in speller.views.items() if len(views) > 1}


def spell_call(
    speller: Speller, call: StoredCall, shared: set[int], differentiated: list[tuple[str, int]]
) -> tuple[SpelledCall, StoredCall]:
    """It also returns the call as the script will make it, which is without its recorded random
    state.
    """
    spelled = {key: speller.spell(call.get(key, {}), shared) for key in ("args", "kwargs", "state")}
    remade = without_random_state(call)
    speller.exact &= len(remade) == len(call)
    remade.update({key: made for key, (_, made) in spelled.items() if made})
    if speller.job.sums and differentiated:
        remade["backward_of_sum"] = True
    changes = call.get("state", {}).items()
    state = {
        path: (speller.spell(value, shared)[0], isinstance(value, torch.Tensor))
        for path, value in changes
    }
    autocast = speller.program.autocast(call)
    modes = speller.program.grad_mode(call), str(autocast) if autocast else None
    return SpelledCall(
        spelled["args"][0], spelled["kwargs"][0], state, *modes, differentiated, "on_device" in call
    ), remade


def spell_tensors(job: SpellTensors, context: Context) -> Spelled:
    settings.apply_shared(job.program.settings)
    program = Program(job.program)
    program.calls = program.calls[: job.calls]
    folder = context.path("respelled")
    left_out = shutil.ignore_patterns("input.pt", "sd.pt", "results", ".*", "__pycache__")
    shutil.copytree(program.folder, folder, ignore=left_out)
    backward = differentiated_outputs(program)
    mode = mode_statements(program, program.build()[0])

    # From here on, random numbers are drawn in the order in which the script will draw them.
    model, namespace = program.build()
    instance = Instance(model, namespace, program.device, program.dtype)
    speller = Speller(program, job)
    speller.parameters = parameter_names(instance.entry, program.calls)
    weight_lines = [
        *mode,
        *speller.weights(model, folder),
        *speller.moves_of_state(model, namespace),
    ]
    shared = shared_storages(speller)
    calls = [
        spell_call(speller, call, shared, outputs) for call, outputs in zip(program.calls, backward)
    ]
    just_seeded = torch.Generator().manual_seed(program.seed).get_state()

    torch.save({"__calls__": [remade for _, remade in calls]}, folder / "input.pt")
    if speller.saved:
        torch.save(speller.saved, context.path("saved.pt"))
    draws = not torch.equal(torch.get_rng_state(), just_seeded)
    sums = any("backward_of_sum" in remade for _, remade in calls)
    return Spelled(
        weight_lines,
        speller.lines,
        [spelled for spelled, _ in calls],
        entry=entry_of(instance),
        is_module=isinstance(model, torch.nn.Module),
        draws=draws,
        restores=speller.restores,
        exact=speller.exact,
        sums=sums,
        saved=bool(speller.saved),
        holds_real_values=speller.holds_real_values,
    )
