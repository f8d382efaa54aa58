"""One call of a bundle as source."""

import ast
import keyword
from collections.abc import Mapping
from dataclasses import dataclass

from ...core import syntax
from ...core.jobs import SpelledCall
from ..source_text import Edit, apply_edits
from .draft import Draft

GRAD_CONTEXTS = {"none": "torch.no_grad()", "inference": "torch.inference_mode()"}


def substituted(expression: str, replacements: Mapping[str, str]) -> str:
    """Each key is the source of a part of the expression, such as `args[0]`."""
    parts = (
        node
        for node in ast.walk(syntax.parse(expression))
        if isinstance(node, ast.Name | ast.Subscript)
    )
    edits = [
        Edit.of(node, replacements[ast.unparse(node)])
        for node in parts
        if ast.unparse(node) in replacements
    ]
    return apply_edits(expression, edits)


def names_in(expression: str) -> list[str]:
    return [node.id for node in ast.walk(syntax.parse(expression)) if isinstance(node, ast.Name)]


@dataclass(frozen=True)
class CallArguments:
    setup: list[str]  # Statements that go before the call.
    text: str
    by_path: dict[str, str]  # The variable that each argument is, by its path in the evidence.


def written_out(call: SpelledCall) -> dict[str, tuple[str, ast.expr]] | None:
    """Returns, by its path, what goes before each argument and the argument itself.

    None where a key cannot be a keyword.
    """
    args = syntax.parse_expression(call.args)
    kwargs = syntax.parse_expression(call.kwargs)
    assert isinstance(args, ast.List | ast.Tuple) and isinstance(kwargs, ast.Dict)
    keys = [str(getattr(key, "value", "")) for key in kwargs.keys]
    if not all(key.isidentifier() and not keyword.iskeyword(key) for key in keys):
        return None
    return {
        **{f"args[{index}]": ("", value) for index, value in enumerate(args.elts)},
        **{
            f"kwargs[{key!r}]": (f"{key}=", value)
            for key, value in zip(keys, kwargs.values, strict=True)
        },
    }


def arguments_of(call: SpelledCall, observed: str = "out") -> CallArguments:
    """Where `observed` looks into a container among them, all are kept in `args` and `kwargs`."""
    arguments = written_out(call)
    by_path = {
        path: value.id
        for path, (_, value) in (arguments or {}).items()
        if isinstance(value, ast.Name)
    }
    if arguments is None or {"args", "kwargs"}.intersection(
        names_in(substituted(observed, by_path))
    ):
        return CallArguments(
            [f"args = {call.args}", f"kwargs = {call.kwargs}"], "*args, **kwargs", {}
        )
    return CallArguments(
        [], ", ".join(label + ast.unparse(value) for label, value in arguments.values()), by_path
    )


def contexts_of(call: SpelledCall, draft: Draft) -> list[str]:
    contexts = (
        [GRAD_CONTEXTS[call.grad]]
        if call.grad in GRAD_CONTEXTS and "grad mode" not in draft.omitted
        else []
    )
    if draft.check.mode and not contexts:  # So that one side does not leave its mode to the other.
        contexts.append("torch.enable_grad()")
    if call.autocast:
        contexts.append(f'torch.autocast("{draft.device}", {call.autocast})')
    if call.on_device and draft.device != "cpu":
        contexts.append(f'torch.device("{draft.device}")')
    return contexts


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def within(contexts: list[str], lines: list[str]) -> list[str]:
    return [f"with {', '.join(contexts)}:", *indented(lines)] if contexts else lines


def state_lines(call: SpelledCall) -> list[str]:
    """What the recorded script did to the state before this call."""
    lines = []
    for path, (text, is_tensor) in call.state.items():
        if is_tensor and not path.endswith(".grad") and ".state[" not in path:
            lines.append(f"{path}.data = {text}")
        else:
            lines.append(
                f"globals()[{path!r}] = {text}" if path.isidentifier() else f"{path} = {text}"
            )
    return lines


def backward_line(call: SpelledCall, draft: Draft) -> str:
    paths = [path for path, _ in call.backward]
    if draft.spelled.sums:
        total = " + ".join(f"{path}.sum()" for path in paths)
        return f"{total}.backward()" if len(paths) == 1 else f"({total}).backward()"
    gradients = [f"{draft.name('cotangent')}({path}, {seed})" for path, seed in call.backward]
    if len(paths) == 1:
        return f"{paths[0]}.backward({gradients[0]})"
    return f"torch.autograd.backward([{', '.join(paths)}], [{', '.join(gradients)}])"


def waiting_lines(draft: Draft) -> list[str]:
    if draft.device == "cpu" or draft.check.compares:
        return []
    return [f"torch.{draft.device}.synchronize()  # A kernel's error surfaces only here."]
