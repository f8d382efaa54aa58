"""A bundle's tensors and calls as Python statements, for a script that loads no file.

The same statements are evaluated here to make a variant of the bundle, so that what the script will
compute can be judged first.
"""

from __future__ import annotations

import math
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .. import torch_private
from ..core.failures import Refusal
from ..core.jobs import Manner, Spelled, SpelledCall, SpellTensors
from ..core.protocol import Context
from ..numerics.tensors import bitwise_equal, is_plain
from ..numerics.walk import MODEL_MODULE, member, tensor_slots, walk
from ..subjects import settings, weights
from ..subjects.codec import TAG, StoredCall
from ..subjects.program import Instance, Program, is_step_count
from ..subjects.run import Run

ALWAYS_LITERAL = 16
LONGEST_LITERAL = 3_000  # Elements, over the whole script.


def number(value: Any, dtype: torch.dtype) -> str:
    """The shortest spelling that gives the value back."""
    if isinstance(value, list):
        return f"[{', '.join(number(item, dtype) for item in value)}]"
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    spellings = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return repr(next((short for short in spellings if torch.tensor(short, dtype=dtype).item() == value), value))


def typed(tensor: torch.Tensor) -> str:
    return "" if tensor.dtype == torch.float32 == torch.get_default_dtype() else f", dtype={tensor.dtype}"


def literal(tensor: torch.Tensor) -> str:
    return f"torch.tensor({number(tensor.tolist(), tensor.dtype)}{typed(tensor)})"


def is_round(value: Any) -> bool:
    """A number of two digits says nothing of anyone's data, nor does the end of a type's range."""
    size = abs(value)
    return (
        not 1e-30 < size < 1e30
        or math.isclose(float(f"{size:.2g}"), size, rel_tol=1e-6)
        or math.log2(size + 1) % 1 == 0
        or math.log2(size) % 1 == 0
    )


def round_range(low: int, high: int) -> tuple[int, int]:
    """One within the given range whose ends are none of the real values, unless they are small."""
    step = 10 ** max(0, len(str(max(abs(low), abs(high)))) - 3)
    if step == 1:
        return low, high
    inner = -(-low // step) * step, high // step * step
    return inner if inner[0] <= inner[1] else (inner[1], inner[1])


def progressions(flat: torch.Tensor) -> Iterator[str]:
    """Flat tensors that run from its first value to its last."""
    count = flat.numel()
    first = number(flat[0].item(), flat.dtype)
    last = number(flat[-1].item(), flat.dtype)
    yield f"torch.arange({first}, {first} + {count}{typed(flat)})"
    yield f"torch.linspace({first}, {last}, {count}{typed(flat)})"
    if flat.is_floating_point() and flat[0] > 0 and flat[-1] > 0 and flat.isfinite().all():
        low, high = (round(math.log10(flat[index].item()), 3) for index in (0, -1))
        yield f"torch.logspace({low}, {high}, {count}{typed(flat)})"


def repetitions(flat: torch.Tensor) -> Iterator[str]:
    for period in range(2, min(ALWAYS_LITERAL, flat.numel() // 2) + 1):
        if flat.numel() % period == 0 and flat[period] == flat[0]:
            yield f"{literal(flat[:period])}.repeat({flat.numel() // period})"


def gives(expression: str, tensor: torch.Tensor) -> bool:
    try:
        return bitwise_equal(eval(expression, {"torch": torch}), tensor)
    except (RuntimeError, OverflowError):
        return False


def pattern(tensor: torch.Tensor, real_values: bool) -> str | None:
    """An exact and short expression, where the values follow a rule. Without `real_values`, one that quotes no data."""
    flat = tensor.reshape(-1)
    shape = tuple(tensor.shape)
    if not flat.numel():
        return f"torch.zeros({shape}{typed(tensor)})"
    options = []
    if real_values or is_round(flat[0].item()):
        options.append(f"torch.full({shape}, {number(flat[0].item(), tensor.dtype)}{typed(tensor)})")
    if flat.numel() > 4 and not tensor.is_complex() and tensor.dtype != torch.bool:
        view = f".view{shape}" if len(shape) > 1 else ""
        options += [f"{values}{view}" for values in progressions(flat)]
        options += [f"{values}{view}" for values in repetitions(flat)] if real_values else []
    return next((option for option in options if gives(option, tensor)), None)


def seeded(tensor: torch.Tensor) -> str:
    """Random values of like size. They are drawn in float32, where a seed means the same on every release."""
    shape = f"{tuple(tensor.shape)}{'' if torch.get_default_dtype() == torch.float32 else ', dtype=torch.float32'}"
    if tensor.dtype == torch.bool:
        return f"torch.rand({shape}) < {tensor.float().mean():.2g}"
    if tensor.is_complex():
        return f"torch.randn({tuple(tensor.shape)}{typed(tensor)}) * {tensor.abs().mean():.2g}"
    if not tensor.is_floating_point():
        first, last = round_range(int(tensor.long().min()), min(int(tensor.long().max()), 2**62))
        return f"torch.randint({first}, {last + 1}, {tuple(tensor.shape)}{typed(tensor)})"
    values = tensor.double().nan_to_num(0.0, 0.0, 0.0).clamp(-1e30, 1e30)
    low = float(values.min())
    mean = float(values.mean())
    deviation = float(values.std(correction=int(values.numel() > 1)))
    if low >= 0:
        draw = f"torch.rand({shape})"
        scale = float(values.max()) - low
        shift = low
    else:
        draw = f"torch.randn({shape})"
        scale = deviation
        shift = mean if abs(mean) > deviation / 4 else 0.0
    text = draw + (f" * {scale:.2g}" if abs(scale - 1) > 0.15 else "") + (f" + {shift:.2g}" if shift else "")
    return text if tensor.dtype == torch.float32 else f"{text if text == draw else f'({text})'}.to({tensor.dtype})"


class Speller:
    def __init__(self, program: Program, manner: Manner, put: str) -> None:
        self.program = program
        self.manner = manner
        self.put = put
        self.lines: list[str] = []
        self.exact = True
        self.elements = 0
        self.saved: list[torch.Tensor] = []
        self.done: dict[int, tuple[str, Any]] = {}
        self.bases: dict[tuple[int, torch.dtype], tuple[str, torch.Tensor]] = {}
        self.names = set(re.findall(r"\w+", program.source))
        self.restores = self.holds_real_values = False
        self.views: dict[int, list[torch.Tensor]] = {}  # The arguments, by the address of their storage.

    def new_name(self, stem: str) -> str:
        name = next(name for name in (f"{stem}{index}" for index in range(100_000)) if name not in self.names)
        self.names.add(name)
        return name

    def is_written_out(self, tensor: torch.Tensor) -> bool:
        return self.manner == "literal" or (self.manner != "seeded" and tensor.numel() <= ALWAYS_LITERAL)

    def used_storage(self, tensor: torch.Tensor) -> torch.Tensor:
        """The whole of it. Where real values are written, those that no argument covers become zeros."""
        whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        views = self.views.get(whole.untyped_storage().data_ptr(), [])
        is_real = self.manner == "file" or self.is_written_out(whole)
        if not is_real or not views or any(view.dtype != tensor.dtype for view in views) or pattern(whole, False):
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

    def tensor(self, tensor: torch.Tensor, shared: set[int], wrap: bool = True) -> tuple[str, torch.Tensor]:
        if not is_plain(tensor):
            raise Refusal(f"a tensor with layout {tensor.layout} cannot be written as source")
        address = tensor.untyped_storage().data_ptr()
        if tensor.is_contiguous() and not tensor.storage_offset() and address not in shared:
            text, made = self.values(tensor)
            text = f"{self.put}({text})" if wrap else text
        else:
            if (address, tensor.dtype) not in self.bases:
                base, whole = self.values(self.used_storage(tensor))
                self.bases[address, tensor.dtype] = (self.new_name("storage"), whole)
                self.lines.append(f"{self.bases[address, tensor.dtype][0]} = {self.put}({base})")
            geometry = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
            base, whole = self.bases[address, tensor.dtype]
            text = f"{base}.as_strided{geometry}"
            made = whole.as_strided(*geometry).detach()
        name = self.new_name("x")
        self.lines.append(f"{name} = {text}{'.requires_grad_()' if tensor.requires_grad else ''}")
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
        if isinstance(value, dict) and TAG in value:
            return self.tagged(value, shared)
        parts = [self.spell(item, shared) for item in (value.values() if isinstance(value, dict) else value)]
        texts = [text for text, _ in parts]
        made = [item for _, item in parts]
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {text}" for key, text in zip(value, texts)) + "}", dict(zip(value, made))
        text = ", ".join(texts)
        as_tuple = f"({text},)" if len(parts) == 1 else f"({text})"
        return f"[{text}]" if isinstance(value, list) else as_tuple, type(value)(made)

    def tagged(self, value: dict[str, Any], shared: set[int]) -> tuple[str, object]:
        kind = value[TAG]
        module, _, qualified = value.get("class", "").partition(":")
        cls = qualified if module == MODEL_MODULE else f"__import__({module!r}, fromlist=['_']).{qualified}"
        if kind == "tensor":
            name, data = self.tensor(value["data"], shared, wrap=not value.get("fixed"))
            self.lines += [f"{name} = {name}.view(torch.{value['dtype']})"] if "dtype" in value else []
            if "class" in value:
                fields, made_fields = self.spell(value["fields"], shared)
                value = {**value, "fields": made_fields}
                self.lines.append(f"{name} = {name}.detach().as_subclass({cls}).requires_grad_({data.requires_grad})")
                self.lines += [f"vars({name}).update({fields})"] if made_fields else []
            elif value.get("parameter"):
                self.lines.append(f"{name} = torch.nn.Parameter({name}.detach(), {data.requires_grad})")
            self.lines += [f"{name} = {name}.clone()", f"{name}.retain_grad()"] if value.get("computed") else []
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
        spellings = {
            "state": value.get("path"),
            "torch": f"torch.{value.get('name')}",
            "device": "DEVICE" if value.get("text") else "torch.device(DEVICE)",
            "enum": f"{cls}.{value.get('name')}",
            "class": cls,
            "numpy": f"{array}[()]" if value.get("scalar") else array,
            "ellipsis": "...",
            "Size": f"torch.Size({inner})",
        }
        arguments = f"*{inner}" if "parts" in value else inner
        return spellings.get(kind) or f"{kind}({arguments})", value

    def weights(self, folder: Path) -> list[str]:
        """Statements that follow build(). What its own seeded initialisation can stand in for is left to it."""
        model, _ = self.program.build()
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
            ordinary = type(owner) is not torch.nn.Module and type(owner).__module__.startswith("torch.")
            initialised = built[name].dtype == tensor.dtype and (ordinary or bool(built[name].any()))
            if id(tensor) in seen:
                state[name] = state[seen[id(tensor)]]
            elif bitwise_equal(built[name], tensor) or (self.manner in ("seeded", "small") and initialised):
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
            found[call].append((path, program.seed + zlib.crc32(path.encode())))
    return found


def registered_tensors(model: object) -> set[int]:
    """By id."""
    return set(map(id, (*model.parameters(), *model.buffers()))) if isinstance(model, torch.nn.Module) else set()


def loose_paths(instance: Instance) -> list[str]:
    """Of the tensors that `model.to` would not reach, each once."""
    registered = registered_tensors(instance.model)
    slots = [slot for slot in tensor_slots(instance.state()) if not is_step_count(slot)]
    return list({id(slot.value): slot.path for slot in slots if id(slot.value) not in registered}.values())


def entry_of(instance: Instance) -> str:
    if instance.entry is instance.model:
        return "model"
    return "model.forward.__self__" if isinstance(instance.entry, torch.nn.Module) else "model.forward"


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
    """Also returns the call as the script will make it, which is without its recorded random state."""
    spelled = {key: speller.spell(call.get(key, {}), shared) for key in ("args", "kwargs", "state")}
    remade = {key: value for key, value in call.items() if key not in ("rng", "device_rng")}
    speller.exact &= len(remade) == len(call)
    remade.update({key: made for key, (_, made) in spelled.items() if made})
    changes = call.get("state", {}).items()
    state = {path: (speller.spell(value, shared)[0], isinstance(value, torch.Tensor)) for path, value in changes}
    autocast = speller.program.autocast(call)
    modes = speller.program.grad_mode(call), str(autocast) if autocast else None
    return SpelledCall(
        spelled["args"][0], spelled["kwargs"][0], state, *modes, differentiated, "on_device" in call
    ), remade


def spell_tensors(job: SpellTensors, context: Context) -> Spelled:
    settings.apply_shared(job.program.settings)
    program = Program(job.program)
    program.calls = program.calls[: job.calls]
    folder = context.path("variant")
    left_out = shutil.ignore_patterns("input.pt", "sd.pt", "results", ".*", "__pycache__")
    shutil.copytree(program.folder, folder, ignore=left_out)
    backward = differentiated_outputs(program)
    instance = program.instantiate()
    loose = loose_paths(instance)

    speller = Speller(program, job.manner, job.put)
    weight_lines = speller.weights(folder)
    shared = shared_storages(speller)
    torch.manual_seed(program.seed)
    calls = [spell_call(speller, call, shared, outputs) for call, outputs in zip(program.calls, backward)]
    torch.save({"__calls__": [remade for _, remade in calls]}, folder / "input.pt")
    if speller.saved:
        torch.save(speller.saved, context.path("saved.pt"))
    return Spelled(
        weight_lines,
        speller.lines,
        [spelled for spelled, _ in calls],
        is_module=isinstance(instance.model, torch.nn.Module),
        has_state=bool(registered_tensors(instance.model)),
        loose=loose,
        entry=entry_of(instance),
        restores=speller.restores,
        exact=speller.exact,
        saved=bool(speller.saved),
        holds_real_values=speller.holds_real_values,
    )
