"""What the program's own backward pass takes into one call's graph, and what comes out of it.

`.grad` would not do: other calls and other code add to it too. So hooks read the edges that cross the call's boundary.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Union

import torch

from .. import torch_private
from ..core.failures import Refusal

Port = tuple[int, int]  # The number of a node that the call made, and of one of its results.
Place = Union[Port, int, None]  # Or the number of a source, or None for a tensor that the snapshot does not have.


class BackwardTap:
    def __init__(self, sources: dict[int, torch.Tensor]) -> None:
        """Made just before the call, with the tensors that it can reach and that require a gradient."""
        with torch.enable_grad():
            self.sources = {number: torch.autograd.graph.get_gradient_edge(t) for number, t in sources.items()}
        bases = {id(torch_private.view_base(tensor)) for tensor in sources.values()}
        self.overlapping = any(id(tensor) in bases for tensor in sources.values())
        self.is_own = torch_private.nodes_made_from_now()
        self.ends: dict[Port, str] = {}
        self.received: dict[Port, torch.Tensor] = {}
        self.delivered: dict[Place, list[torch.Tensor]] = {}
        self.asked: list[int] = []
        self.backward_pass: int | None = None

    def attach(self, tensors: dict[str, torch.Tensor], done: Callable[[], None]) -> None:
        """Takes all that the caller can reach after the call, by path. `done` is called after the first pass."""
        numbers: dict[Any, int] = {}
        nodes: list[Any] = []
        sources = {(edge.node, edge.output_nr): number for number, edge in self.sources.items()}

        def port(node: Any, result: int) -> Port:
            if node not in numbers:
                numbers[node] = len(nodes)
                nodes.append(node)
            return numbers[node], result

        for path, tensor in tensors.items():
            if self.is_own(tensor.grad_fn) and (tensor.grad_fn, tensor.output_nr) not in sources:
                self.ends.setdefault(port(tensor.grad_fn, tensor.output_nr), path)
        for number, node in enumerate(nodes):  # It grows meanwhile.
            edges = node.next_functions
            places = [
                sources.get(edge) if edge in sources or not self.is_own(edge[0]) else port(*edge) for edge in edges
            ]
            node.register_prehook(functools.partial(self.before, number, done))
            node.register_hook(functools.partial(self.after, places))

    def before(self, number: int, done: Callable[[], None], gradients: tuple[torch.Tensor | None, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        if self.backward_pass is None:
            self.backward_pass = torch_private.backward_pass()
            self.asked = [key for key, edge in self.sources.items() if torch_private.gradient_is_asked(edge.node)]
            torch_private.after_backward_pass(done)
        if self.backward_pass == torch_private.backward_pass():
            self.received.update({(number, n): g.detach().clone() for n, g in enumerate(gradients) if g is not None})

    def after(self, places: list[Place], gradients: tuple[torch.Tensor | None, ...], _: object) -> None:
        if not torch.compiler.is_compiling() and self.backward_pass == torch_private.backward_pass():
            for place, gradient in zip(places, gradients):
                if gradient is not None:
                    self.delivered.setdefault(place, []).append(gradient.detach().clone())

    def cotangents(self) -> dict[str, torch.Tensor]:
        """What came from outside the call, by the path of the result that it came to."""
        if self.overlapping or None in self.delivered:
            raise Refusal("its gradients flow through views of its inputs, or to a tensor that could not be found")
        found = {}
        for port, total in self.received.items():
            if inner := self.delivered.get(port):
                total, size = total - sum(inner), sum(part.abs() for part in inner)
                if not (total.abs() > len(inner) * torch.finfo(total.dtype).eps * size).any():
                    continue
            if port in self.ends:
                found[self.ends[port]] = total
            elif total.any():
                raise Refusal("a gradient enters it other than through its results, as a hook's does")
        return found

    def gradients(self) -> dict[int, torch.Tensor | None]:
        return {key: sum(parts[1:], parts[0]) if (parts := self.delivered.get(key)) else None for key in self.asked}
