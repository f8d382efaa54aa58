"""What each of the program's own backward passes takes into one call's graph, and what comes out of
it.

`.grad` would not do: other calls and other code add to it too. So hooks read the edges that cross
the call's boundary.

A pass with `create_graph` makes the call larger. The gradients that it delivers become further
results, and the cotangents that it was given become further inputs. So a later pass through them is
judged as the first was.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Optional, Union

import torch

from ...core.failures import Refusal, in_words
from .. import torch_private

Node = Any  # Of the autograd graph.
Edge = tuple[Node, int]  # A node, and the number of one of its results.
Gradients = tuple[Optional[torch.Tensor], ...]
Port = tuple[int, int]  # The number of a node that the call made, and of one of its results.
# The number of a tensor in the snapshot, or the name of an earlier pass's cotangent.
Source = Union[int, str]
Place = Union[Port, Source, None]  # None is a tensor that the snapshot does not have.


def gradient_name(number: int, source: Source) -> str:
    return f"the gradient of {source} in backward pass {number}"


def cotangent_name(number: int, path: str) -> str:
    return f"(the cotangent of {path} in backward pass {number})"


def alias_of(gradient: torch.Tensor) -> torch.Tensor:
    """The same values behind a node of their own, which tells them from any other use of that
    tensor.
    """
    return gradient.view_as(gradient) if gradient.layout == torch.strided else gradient.clone()


@dataclass(frozen=True)
class BackwardPass:
    number: int  # From 1.
    # What came from outside the call, by the result that it came to.
    cotangents: dict[str, torch.Tensor]
    gradients: dict[Source, torch.Tensor | None]
    creates_graph: bool = False
    differentiable: frozenset[Source] = frozenset()  # The gradients that have a graph.
    variable_cotangents: frozenset[str] = frozenset()  # The cotangents that have one.


@dataclass
class Flow:
    """What the hooks have seen of a pass that is still running."""

    number: int
    creates_graph: bool
    asked: list[Source]
    received: dict[Port, torch.Tensor] = field(default_factory=dict)
    delivered: dict[Place, list[torch.Tensor]] = field(
        default_factory=lambda: collections.defaultdict(list)
    )
    new_results: list[tuple[Source, Node]] = field(default_factory=list)
    variable_cotangents: set[str] = field(default_factory=set)


class BackwardTap:
    """The graph holds this object through its hooks, so this object must not hold the call's own
    nodes.
    """

    def __init__(
        self, sources: dict[int, torch.Tensor], within_compiled_call: bool = False
    ) -> None:
        """Made just before the call, with the tensors that it can reach and that require a
        gradient.
        """
        # A compiled step may make its own backward pass, and dynamo would then compile our hooks.
        self.call = (
            torch_private.untraced_call() if within_compiled_call else torch_private.plain_call
        )
        with torch.enable_grad():
            edges = {
                number: torch.autograd.graph.get_gradient_edge(tensor)
                for number, tensor in sources.items()
            }
        self.sources = {(edge.node, edge.output_nr): number for number, edge in edges.items()}
        self.problem: str | None = None
        bases = {id(torch_private.view_base(tensor)) for tensor in sources.values()}
        if any(id(tensor) in bases for tensor in sources.values()):
            self.problem = "its gradients flow through views of its inputs"
        self.is_own = torch_private.nodes_made_from_now()
        # Under this key, a node's metadata has its number, or the name of its cotangent.
        self.mark = object()
        self.nodes = self.passes = 0
        self.ends: dict[Port, str] = {}
        # Cotangents on which no gradient depends. No pass will reach them, though one in eager may.
        self.cut_off: set[str] = set()
        self.flows: dict[int | None, Flow] = {}
        self.done: Callable[[Callable[[], BackwardPass]], None] = lambda read: None

    def attach(
        self, tensors: dict[str, torch.Tensor], done: Callable[[Callable[[], BackwardPass]], None]
    ) -> None:
        """Takes all that the caller can reach after the call, by path.

        `done` is called after each pass, with a function that returns it or raises Refusal.
        """
        self.done = done
        edges = {path: (tensor.grad_fn, tensor.output_nr) for path, tensor in tensors.items()}
        own = [
            (path, edge)
            for path, edge in edges.items()
            if self.is_own(edge[0]) and edge not in self.sources
        ]
        self.hook_graph(own, self.is_own)

    def hook_graph(self, results: list[tuple[str, Edge]], is_own: Callable[[Node], bool]) -> None:
        """Hooks the graph from these results down to the sources, or to nodes that have their hooks
        already.
        """
        waiting: list[Node] = []
        for path, edge in results:
            if isinstance(port := self.place_of(edge, is_own, waiting), tuple):
                self.ends.setdefault(port, path)
        while waiting:
            node = waiting.pop()
            places = [self.place_of(edge, is_own, waiting) for edge in node.next_functions]
            node.register_prehook(
                functools.partial(self.call, self.guarded, self.before, node.metadata[self.mark])
            )
            node.register_hook(functools.partial(self.call, self.guarded, self.after, places))

    def place_of(self, edge: Edge, is_own: Callable[[Node], bool], waiting: list[Node]) -> Place:
        """A node that is met for the first time gets its number, and is added to `waiting`."""
        if edge in self.sources:
            return self.sources[edge]
        node, result = edge
        if node is None or not (self.mark in node.metadata or is_own(node)):
            return None
        if self.mark not in node.metadata:
            node.metadata[self.mark] = self.nodes
            self.nodes += 1
            waiting.append(node)
        known: int | str = node.metadata[self.mark]
        if isinstance(known, str):
            self.cut_off.discard(known)
            return known
        return known, result

    def guarded(self, hook: Callable[..., Gradients | None], *args: object) -> Gradients | None:
        """No failure of ours may reach the program, as one would on the batched gradients of a
        Jacobian.
        """
        if torch.compiler.is_compiling():
            return None
        try:
            return hook(*args)
        except Exception as error:
            self.problem = f"its gradients cannot be read ({in_words(error)})"
            return None

    def flow(self) -> Flow:
        task = torch_private.backward_pass()
        if task not in self.flows:
            self.passes += 1
            asked = [
                number
                for (node, _), number in self.sources.items()
                if torch_private.gradient_is_asked(node)
            ]
            self.flows[task] = Flow(
                self.passes, torch.is_grad_enabled(), [*asked, *sorted(self.cut_off)]
            )
            torch_private.after_backward_pass(functools.partial(self.call, self.finish, task))
        return self.flows[task]

    def before(self, number: int, gradients: Gradients) -> Gradients | None:
        flow = self.flow()
        passed_on = list(gradients)
        for result, gradient in enumerate(gradients):
            if gradient is None:
                continue
            port = number, result
            flow.received[port] = gradient.detach().clone()
            comes_from_outside = port in self.ends and port not in flow.delivered
            if flow.creates_graph and gradient.requires_grad and comes_from_outside:
                passed_on[result] = self.as_source(flow, self.ends[port], gradient)
        return tuple(passed_on) if flow.creates_graph else None

    def as_source(self, flow: Flow, path: str, cotangent: torch.Tensor) -> torch.Tensor:
        alias = alias_of(cotangent)
        name = cotangent_name(flow.number, path)
        node: Any = alias.grad_fn
        node.metadata[self.mark] = name
        node.register_prehook(functools.partial(self.note_asked, name))
        flow.variable_cotangents.add(path)
        self.cut_off.add(name)
        return alias

    def note_asked(self, name: str, gradients: Gradients) -> None:
        if flow := self.flows.get(torch_private.backward_pass()):
            flow.asked.append(name)

    def after(self, places: list[Place], gradients: Gradients, _: object) -> Gradients | None:
        flow = self.flow()
        passed_on = list(gradients)
        for index, (place, gradient) in enumerate(zip(places, gradients)):
            if gradient is None:
                continue
            flow.delivered[place].append(gradient.detach().clone())
            if flow.creates_graph and gradient.requires_grad and isinstance(place, (int, str)):
                passed_on[index] = alias = alias_of(gradient)
                flow.new_results.append((place, alias.grad_fn))
        return tuple(passed_on) if flow.creates_graph else None

    def finish(self, task: int | None) -> None:
        flow = self.flows.pop(task)
        problem = self.problem
        results = [
            (gradient_name(flow.number, source), (node, 0)) for source, node in flow.new_results
        ]
        if (
            any(
                port in flow.delivered and self.from_outside(flow, port) is not None
                for port in self.ends
            )
            and results
        ):
            # The engine has added a cotangent to an inner gradient, and their graphs cannot be told
            # apart any more.
            self.problem = "it is differentiated twice through a result that it also uses itself"
        # All that a new node leads to was made in this pass, unless it has a mark or is a leaf.
        self.hook_graph(results, lambda node: not hasattr(node, "variable"))
        self.done(functools.partial(self.read, flow, problem))

    def from_outside(self, flow: Flow, port: Port) -> torch.Tensor | None:
        """The part of a node's gradient that the call's own nodes did not deliver."""
        total = flow.received.get(port)
        inner = flow.delivered.get(port)
        if total is None or not inner:
            return total
        rest = total - sum(inner)
        size = sum(part.abs() for part in inner)
        is_rounding = not (rest.abs() > len(inner) * torch.finfo(rest.dtype).eps * size).any()
        return None if is_rounding else rest

    def read(self, flow: Flow, problem: str | None) -> BackwardPass:
        if problem:
            raise Refusal(problem)
        if None in flow.delivered:
            raise Refusal("its gradients flow to a tensor that could not be found")
        cotangents = {}
        for port in flow.received:
            cotangent = self.from_outside(flow, port)
            if cotangent is not None and port in self.ends:
                cotangents[self.ends[port]] = cotangent
            elif cotangent is not None and cotangent.any():
                raise Refusal(
                    "a gradient enters it other than through its results, as a hook's does"
                )
        parts = {source: flow.delivered.get(source) for source in flow.asked}
        sums = {source: sum(some[1:], some[0]) if some else None for source, some in parts.items()}
        differentiable = frozenset(source for source, _ in flow.new_results)
        return BackwardPass(
            flow.number,
            cotangents,
            sums,
            flow.creates_graph,
            differentiable,
            frozenset(flow.variable_cotangents),
        )


def repeat_passes(
    passes: Sequence[BackwardPass], results: dict[str, Any], leaves: dict[int, torch.Tensor]
) -> dict[Source, torch.Tensor | None]:
    """Make the passes on a copy of the call, and return the last one's gradients.

    The others create graphs.
    """
    results = dict(results)
    sources = dict[Source, torch.Tensor](leaves.items())
    gradients: dict[Source, torch.Tensor | None] = {}
    for one in passes:
        is_last = one is passes[-1]
        paths = [
            path for path in one.cotangents if getattr(results.get(path), "requires_grad", False)
        ]
        cotangents = [one.cotangents[path].detach().to(results[path].dtype) for path in paths]
        for path, cotangent in zip(paths, cotangents):
            if path in one.variable_cotangents and not is_last:
                sources[cotangent_name(one.number, path)] = cotangent.requires_grad_()
        asked = [source for source in one.gradients if source in sources]
        gradients = dict.fromkeys(one.gradients)
        if paths and asked:
            ends = [results[path] for path in paths]
            inputs = [sources[source] for source in asked]
            found = torch.autograd.grad(
                ends, inputs, cotangents, create_graph=not is_last, allow_unused=True
            )
            gradients.update(zip(asked, found))
        results.update(
            {gradient_name(one.number, source): value for source, value in gradients.items()}
        )
    return gradients
