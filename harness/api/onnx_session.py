"""Calling an ONNX Runtime session as the program that it was exported from is called."""

from __future__ import annotations

import inspect
import itertools
import re
from dataclasses import dataclass
from typing import Any

import torch

from ..core.call import Args, Kwargs
from ..core.failures import Refusal
from ..engine.numerics.walk import walk

ELEMENT_TYPES = {"float": "float32", "double": "float64"}  # ONNX's other names are torch's.
MOST_TRIED = 10_000
NUMBERS = (torch.Tensor, int, float)


@dataclass(frozen=True)
class FedArgument:
    name: str
    value: Any  # A tensor or a number.

    def fits(self, wanted: Any) -> bool:
        if not isinstance(self.value, torch.Tensor):
            return False
        shape = self.value.shape
        sizes_fit = all(
            not isinstance(size, int) or size == own for size, own in zip(wanted.shape, shape)
        )
        return bool(
            len(wanted.shape) == len(shape) and sizes_fit and self.value.dtype == dtype_of(wanted)
        )


def is_session(candidate: object) -> bool:
    return all(hasattr(candidate, name) for name in ("run", "get_inputs"))


def dtype_of(wanted: Any) -> torch.dtype | None:
    element = wanted.type.removeprefix("tensor(").removesuffix(")")
    return getattr(torch, ELEMENT_TYPES.get(element, element), None)


def plain_name(text: str) -> str:
    """Spells a name as the exporter joins the parts of a path: `batch['ids']` becomes batch_ids."""
    return "_".join(re.findall(r"[^\W_]+", text)).lower()


def arguments_of(
    signature: inspect.Signature | None, args: Args, kwargs: Kwargs
) -> list[FedArgument]:
    """Lists the arguments in the order of the program's parameters, whatever the order of the
    caller's keywords.
    """
    named = signature.bind(*args, **kwargs).arguments if signature else {"args": args, **kwargs}
    slots = [slot for name, value in named.items() for slot in walk(value, name)]
    return [
        FedArgument(plain_name(slot.path), slot.value)
        for slot in slots
        if isinstance(slot.value, NUMBERS)
    ]


def by_name(wanted: Any, arguments: list[FedArgument]) -> FedArgument | None:
    """The whole name, or else an entry of a dict.

    The older exporter may add a number, as in `x.1`.
    """
    name = plain_name(re.sub(r"\.\d+$", "", wanted.name))
    whole = [argument for argument in arguments if argument.name == name]
    entries = [
        argument
        for argument in arguments
        if argument.name.endswith(f"_{name}") and argument.fits(wanted)
    ]
    found = whole or entries
    return found[0] if len(found) == 1 else None


def by_form(wanted: list[Any], tensors: list[FedArgument]) -> tuple[FedArgument, ...]:
    """Matches inputs whose names say nothing: in their order, or else in the only way that their
    forms allow.
    """

    def all_fit(choice: tuple[FedArgument, ...]) -> bool:
        return all(argument.fits(one) for argument, one in zip(choice, wanted))

    if len(tensors) == len(wanted) and all_fit(tuple(tensors)):
        return tuple(tensors)
    choices = list(itertools.islice(itertools.permutations(tensors, len(wanted)), MOST_TRIED))
    fitting = list(filter(all_fit, choices))
    if len(fitting) == 1 and len(choices) < MOST_TRIED:
        return fitting[0]
    if not fitting and len(tensors) == len(wanted):
        return tuple(tensors)  # The session itself says what is wrong with them.
    names = ", ".join(one.name for one in wanted)
    raise Refusal(
        f"it is not clear which arguments the session's inputs ({names}) stand for. "
        "Export it with the names of the "
        "program's parameters as input_names, or pass a function that runs the session"
    )


class SessionCaller:
    def __init__(self, session: Any, program: Any) -> None:
        self.session = session
        try:
            self.signature: inspect.Signature | None = inspect.signature(
                getattr(program, "forward", program)
            )
        except ValueError:  # An operator of torch's.
            self.signature = None

    def __reduce__(self) -> str:
        # A snapshot then shares it with its copies, and does not load the session again.
        return type(self).__name__

    def feed(self, arguments: list[FedArgument]) -> dict[str, Any]:
        inputs = self.session.get_inputs()
        chosen = {wanted.name: by_name(wanted, arguments) for wanted in inputs}
        unnamed = [wanted for wanted in inputs if chosen[wanted.name] is None]
        taken = set(map(id, chosen.values()))
        rest = [
            one for one in arguments if id(one) not in taken and isinstance(one.value, torch.Tensor)
        ]
        chosen.update(zip((wanted.name for wanted in unnamed), by_form(unnamed, rest)))
        feed = {}
        for wanted in inputs:
            argument = chosen[wanted.name]
            assert argument
            dtype = None if isinstance(argument.value, torch.Tensor) else dtype_of(wanted)
            feed[wanted.name] = torch.as_tensor(argument.value, dtype=dtype).detach().cpu().numpy()
        return feed

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, object]:
        """Results are named too, so that they can be paired with a dict's."""
        names = [output.name for output in self.session.get_outputs()]
        return dict(
            zip(
                names,
                self.session.run(names, self.feed(arguments_of(self.signature, args, kwargs))),
            )
        )
