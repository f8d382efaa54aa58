"""Recording a module as torch-only source, through torch.export."""

from __future__ import annotations

import re
import textwrap
from typing import Any

import torch

from ...core.call import Args, Kwargs
from ...core.evidence import Limitation
from ...core.failures import Refusal
from ...core.flags import Settings
from ..bundles.codec import Decoder, Encoder, StoredCall
from ..numerics.tensors import Converter
from ..numerics.walk import Slot, tensor_slots, walk
from .bundle import RecordedBundle
from .graph import method_of
from .recording import CallLog, undisturbed
from .writer import blank

FROZEN = Limitation(
    "python",
    "The program was traced with torch.export, which freezes the path taken through Python code, "
    "non-tensor arguments, "
    "shapes, train or eval mode, and explicit dtypes. "
    "Objects are passed and returned as their tensors. A bug in "
    "dynamo's handling of the original Python code cannot show here.",
)


def given_tensors(args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    return list(
        {id(slot.value): slot.value for slot in tensor_slots(walk([args, kwargs], "call"))}.values()
    )


def produced(
    result: object, args: Args, kwargs: Kwargs, given: list[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    """The tensors returned, then those that the call put into its arguments, such as a cache's."""
    returned = [slot.value for slot in tensor_slots(walk(result, "out"))]
    old = set(map(id, given + returned))
    return (*returned, *(tensor for tensor in given_tensors(args, kwargs) if id(tensor) not in old))


class Substituting(Decoder):
    """Rebuilds arguments around other tensors."""

    def __init__(self, replacements: dict[int, torch.Tensor]) -> None:
        super().__init__(Converter("cpu"), lambda path: None)
        self.done.update(replacements)


class Flat(torch.nn.Module):
    """The module, taking and returning only tensors."""

    def __init__(self, module: torch.nn.Module, stored: Any, places: list[int]) -> None:
        super().__init__()
        self.inner = module
        self.rebuild: Any = lambda tensors: Substituting(dict(zip(places, tensors)))(stored)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.rebuild(tensors)
        return produced(self.inner(*args, **kwargs), args, kwargs, list(tensors))


class ExportRecording(CallLog):
    def __init__(self, module: torch.nn.Module, settings: Settings) -> None:
        super().__init__()
        self.module = module
        self.settings = settings
        self.weights: dict[str, tuple[torch.Tensor, str]] = {}
        self.names: dict[int, tuple[torch.Tensor, str]] = {}
        self.bodies: list[str] = []
        self.pending: tuple[Any, dict[str, Any], list[torch.Tensor]] = ((), {}, [])

    def attribute(self, tensor: torch.Tensor, qualified: str) -> str:
        if id(tensor) not in self.names:
            name = re.sub(r"\W", "_", qualified.removeprefix("inner."))
            name = f"layer_{name}" if name[0].isdigit() else name
            while name in self.weights or hasattr(torch.nn.Module, name):
                name += "_"
            self.names[id(tensor)] = (tensor, name)
            parameter = isinstance(tensor, torch.nn.Parameter)
            line = (
                f"self.{name} = {blank(tensor)}"
                if parameter
                else f"self.register_buffer({name!r}, {blank(tensor)})"
            )
            self.weights[name] = (Converter("cpu", copy=True)(tensor), line)
        return f"self.{self.names[id(tensor)][1]}"

    def trace(self, flat: Flat, tensors: list[torch.Tensor]) -> str:
        try:
            graph = torch.export.export(flat, tuple(tensors), strict=False)
            if any(
                "higher_order" in str(type(node.target)) or node.op == "get_attr"
                for node in graph.graph.nodes
            ):
                graph = graph.run_decompositions({})  # Inlines regions under autocast or no_grad.
            unlifted = graph.module()
            live = {
                **dict(flat.named_parameters(remove_duplicate=False)),
                **dict(flat.named_buffers(remove_duplicate=False)),
            }
            return method_of(
                unlifted, lambda tensor, name: self.attribute(live.get(name, tensor), name)
            )
        except Exception as error:
            reason = str(error).strip().split("\n")[0][:300]
            raise Refusal(
                f'torch.export cannot trace this module ({reason}). Use route="classes".'
            ) from error

    def before(self, args: Args, kwargs: Kwargs) -> StoredCall:
        call = self.open_call(args, kwargs)
        tensors = given_tensors(args, kwargs)
        encode = Encoder(lambda value: None)
        stored = encode([list(args), dict(kwargs)])
        flat = Flat(self.module, stored, [id(encode(tensor)) for tensor in tensors])
        with undisturbed(), torch.set_grad_enabled(call["grad"] == "enabled"):
            body = self.trace(flat, [tensor.detach().clone() for tensor in tensors])
        self.bodies += [body] if body not in self.bodies else []
        self.pending = (args, kwargs, tensors)
        return {
            **call,
            "args": [encode(tensor) for tensor in tensors],
            "kwargs": {"graph": self.bodies.index(body)},
        }

    def after(self, call: StoredCall, result: Any) -> None:
        tensors = produced(result, *self.pending)
        self.close_call(
            call, [Slot(f"out[{index}]", tensor, None) for index, tensor in enumerate(tensors)]
        )

    def bundle(self, title: str) -> RecordedBundle:
        setup = "\n".join(["super().__init__()", *(line for _, line in self.weights.values())])
        methods = [f"def __init__(self):\n{textwrap.indent(setup, '    ')}"]
        if len(self.bodies) == 1:
            methods.append(f"def forward{self.bodies[0]}")
            for call in self.calls:
                call["kwargs"] = {}
        else:
            graphs = ", ".join(f"self.graph_{index}" for index in range(len(self.bodies)))
            methods.append(
                f"def forward(self, *tensors, graph):\n    return ({graphs})[graph](*tensors)"
            )
            methods += [f"def graph_{index}{body}" for index, body in enumerate(self.bodies)]
        body = textwrap.indent("\n\n".join(methods), "    ")
        code = (
            f'"""{title}"""\n\nimport torch\n\naten = torch.ops.aten\n'
            'DEVICE = "cpu"  # Each cell sets its own.\n\n\n'
            f"class Captured(torch.nn.Module):\n{body}\n\n\ndef build():\n    return Captured()\n"
        )
        saved = {name: tensor for name, (tensor, _) in self.weights.items()}
        return RecordedBundle(
            code,
            self.calls,
            saved,
            {"settings": self.settings, "limitations": [FROZEN]},
            set(),
            self.outputs,
        )
