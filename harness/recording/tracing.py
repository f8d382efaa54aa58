"""One call of a bundle as straight-line Python, with the value of every name.

Tracing is at the level of the user's own calls (`F.linear`, `x.softmax`), so dynamo and the pattern
matcher see the same operations again, each step has a source line, and the result reads as code.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import torch_private
from ..core.failures import Refusal
from ..core.jobs import Step, TraceCall, TracedCall, TracedValue
from ..core.protocol import Context
from ..numerics.tensors import Converter, dtype_name, is_plain, tensors_in
from ..numerics.walk import tensor_slots, walk
from ..subjects import settings
from ..subjects.program import Program
from ..subjects.run import Run
from .catalog import Catalog
from .graph import spell
from .source import Source

MOST_STEPS = 5_000
MOST_BYTES = 4 << 30
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
INFIX.update({"matmul": "@", "and": "&", "or": "|", "xor": "^", "eq": "==", "ne": "!=", "lt": "<", "gt": ">"})
UNTRACEABLE = ("backward", "register_hook", "__set__")


def argument(value: Any, names: dict[int, str], subscript: bool = False) -> str:
    if isinstance(value, torch.Tensor):
        return names[id(value)]
    if isinstance(value, slice):
        ends = ["" if end is None else argument(end, names) for end in (value.start, value.stop, value.step)]
        return ":".join(ends).removesuffix(":" if value.step is None else "")
    if isinstance(value, (list, tuple)):
        items = ", ".join(argument(item, names) for item in value)
        comma = "," * (len(value) == 1)
        if isinstance(value, list):
            return f"[{items}]"
        return f"{items}{comma}" if subscript and value else f"({items}{comma})"
    return "..." if value is Ellipsis else spell(value, {})


class Tracer(TorchFunctionMode):
    def __init__(self, filename: str, labels: dict[int, str]) -> None:
        super().__init__()
        self.filename, self.labels = filename, labels  # The state's tensors, by id.
        self.library = Source(Catalog(ast.Module([], []), {}))
        self.names: dict[int, str] = {}
        self.alive: list[torch.Tensor] = []
        self.values: dict[str, torch.Tensor] = {}
        self.described: dict[str, TracedValue] = {}
        self.steps: list[Step] = []
        self.given, self.bytes = Converter("cpu", copy=True), 0

    def name(self, tensor: torch.Tensor, hint: str, copy: Converter) -> str:
        if not is_plain(tensor):
            raise Refusal("it uses sparse, nested or quantised tensors")
        self.bytes += tensor.untyped_storage().nbytes()
        if self.bytes > MOST_BYTES or len(self.steps) > MOST_STEPS:
            raise Refusal(f"it passes the limit of {MOST_STEPS:,} operations or {MOST_BYTES >> 30} GiB of values")
        stem = re.sub(r"\W+", "_", hint).strip("_").lower() or "t"
        name = f"{'t' if stem[0].isdigit() else ''}{stem}_{len(self.values)}"
        self.names[id(tensor)] = name
        self.alive.append(tensor)
        self.values[name] = copy(tensor).requires_grad_(tensor.requires_grad)
        self.described[name] = TracedValue("input", list(tensor.shape), str(tensor.dtype), tensor.requires_grad)
        return name

    def expression(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, str]:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
            return name, f"{self.names[id(args[0])]}.{name}"
        if name in ("__getitem__", "__setitem__"):
            item = f"{self.names[id(args[0])]}[{argument(args[1], self.names, subscript=True)}]"
            return name.strip("_"), item if name == "__getitem__" else f"{item} = {argument(args[2], self.names)}"
        texts = [
            *(argument(a, self.names) for a in args),
            *(f"{key}={argument(a, self.names)}" for key, a in kwargs.items()),
        ]
        if re.match(r"_?Tensor(Base)?\.", getattr(func, "__qualname__", "")) and isinstance(args[0], torch.Tensor):
            bare = name.strip("_") if name.startswith("__") else name
            if len(args) == 2 and not kwargs and bare in INFIX:
                return bare, f"{texts[0]} {INFIX[bare]} {texts[1]}"
            if len(args) == 2 and name.startswith("__r") and bare[1:] in INFIX:
                return bare[1:], f"({texts[1]}) {INFIX[bare[1:]]} {texts[0]}"
            return bare, f"{texts[0]}.{name}({', '.join(texts[1:])})"
        spelled = self.library.library_name(func)
        if (
            spelled is None
            or not spelled.startswith(("torch.", "F."))
            or re.match(r"torch\.ops\.(?!aten|prims)", spelled)
        ):
            raise Refusal(f"it calls {name or func}, which is not part of torch")
        return name.partition(".")[0], f"{spelled}({', '.join(texts)})"

    def place(self) -> tuple[int | None, str]:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename != self.filename:
            frame = frame.f_back
        return (frame.f_lineno, linecache.getline(self.filename, frame.f_lineno).strip()) if frame else (None, "")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in UNTRACEABLE:
            raise Refusal(f"it uses a tensor's {func.__name__}")
        operands = tensors_in([args, list(kwargs.values())])
        for tensor in operands:
            if id(tensor) not in self.names:
                name = self.name(tensor, self.labels.get(id(tensor), "x"), self.given)
                if isinstance(tensor, torch.nn.Parameter):
                    self.described[name] = replace(self.described[name], kind="parameter")
                elif id(tensor) in self.labels:
                    self.described[name] = replace(self.described[name], kind="buffer")
        versions = list(map(torch_private.version_counter, operands))
        result = func(*args, **kwargs)
        mutated = [
            self.names[id(t)] for t, version in zip(operands, versions) if torch_private.version_counter(t) != version
        ]
        results = tensors_in(result)
        if mutated or any(id(tensor) not in self.names for tensor in results):
            operator, text = self.expression(func, args, kwargs)
            uses = list(dict.fromkeys(self.names[id(tensor)] for tensor in operands))
            parts = result if isinstance(result, (list, tuple)) else [result]
            fresh = [isinstance(part, torch.Tensor) and id(part) not in self.names for part in parts]
            targets = [
                self.name(part, operator, Converter("cpu", copy=True)) if new else "_"
                for part, new in zip(parts, fresh)
            ]
            left = ", ".join(targets) + "," * (parts is result and len(parts) == 1)
            statement, defines = f"{left} = {text}" if any(fresh) else text, [name for name in targets if name != "_"]
            self.steps.append(Step(operator, statement, defines, uses, mutated, *self.place()))
        return result


def trace_call(job: TraceCall, context: Context) -> TracedCall:
    """Calls that take the same steps as the chosen one are kept with it."""
    settings.apply_shared(job.program.settings)
    program = Program(job.program)
    instance = program.instantiate()
    tracers: list[tuple[Tracer, list[str]]] = []

    def traced(*args: Any, **kwargs: Any) -> Any:
        state = tensor_slots(instance.state())
        labels = {id(slot.value): slot.path.rpartition(".")[2] for slot in state}
        tracer = Tracer(str(program.folder / "model.py"), labels)
        with tracer:
            result = instance.entry(*args, **kwargs)
        returned = (tracer.names.get(id(slot.value)) for slot in tensor_slots(walk(result, "out")))
        tracers.append((tracer, list(filter(None, returned))))
        return result

    chosen = len(program.calls) - 1 if job.call is None else job.call
    program.calls = program.calls[: chosen + 1]
    Run(program, instance, traced, wanted=()).observe()
    tracer, outputs = tracers[chosen]
    alike = [other.values for other, _ in tracers if other.steps == tracer.steps]
    torch.save(alike, context.path("values.pt"))
    call, autocast = program.calls[chosen], program.autocast(program.calls[chosen])
    modes = program.grad_mode(call), dtype_name(autocast) if autocast else None
    return TracedCall(tracer.steps, outputs, tracer.described, len(alike), *modes)
