"""Editing one list in a YAML file as text, so that comments, quotes and the order of keys stay as
they are.
"""

import re
import textwrap
from collections.abc import Collection

import yaml

from .document import fold

COMMENT = re.compile(r"(?<!\S)#.*")


def end_of(node: yaml.Node) -> int:
    """Where its own text ends. A block's end mark lies past the comments that follow it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return end_of(last[1] if isinstance(node, yaml.MappingNode) else last)
    return int(node.end_mark.index)


def end_of_line(text: str, position: int) -> int:
    return text.index("\n", max(position - 1, 0))


def items_of(value: yaml.Node) -> list[yaml.Node]:
    """A single mapping stands for a list of one."""
    if isinstance(value, yaml.SequenceNode):
        return list(value.value)
    return [value] if isinstance(value, yaml.MappingNode) else []


def text_of(item: yaml.Node, text: str, is_flow: bool) -> str:
    """Returns a node's text as if it began a line.

    An item that is a block keeps the comments on its lines.
    """
    is_block = isinstance(item, yaml.CollectionNode) and not item.flow_style and not is_flow
    end = end_of_line(text, end_of(item)) if is_block else end_of(item)
    return textwrap.dedent(
        " " * item.start_mark.column + text[item.start_mark.index : end]
    ).lstrip()


def spelled_list(items: list[str], is_flow: bool, indent: int) -> str:
    """What follows the key."""
    if is_flow or not items:
        return f": [{', '.join(items)}]"
    margin = " " * (indent + 2)
    return ":" + "".join(f"\n{margin}- " + item.replace("\n", f"\n{margin}  ") for item in items)


def with_new_list(text: str, root: yaml.MappingNode | None, name: str, items: list[str]) -> str:
    if root and root.flow_style:
        inside = root.start_mark.index + 1
        return f"{text[:inside]}{name}{spelled_list(items, True, 0)}, {text[inside:]}"
    indent = root.start_mark.column if root else 0
    return f"{text}{' ' * indent}{name}{spelled_list(items, False, indent)}\n"


def with_list_edited(text: str, name: str, dropped: Collection[int], added: list[str]) -> str:
    """The list is under `name` at the top of valid YAML. The caller checks that the result says
    what it should.
    """
    if text and not text.endswith("\n"):
        text += "\n"
    composed = yaml.compose(text, yaml.SafeLoader)
    root = composed if isinstance(composed, yaml.MappingNode) else None
    entry = (
        next((pair for pair in root.value if fold(pair[0].value) == name), None) if root else None
    )
    if root is None or entry is None:
        return with_new_list(text, root, name, added)
    key, value = entry
    is_flow = bool(root.flow_style)
    kept = [
        text_of(item, text, is_flow)
        for index, item in enumerate(items_of(value))
        if index not in dropped
    ]
    start = key.end_mark.index
    end = end_of(value) if is_flow else end_of_line(text, end_of(value))
    new = spelled_list([*kept, *added], is_flow, key.start_mark.column)
    lost = [comment for comment in COMMENT.findall(text[start:end]) if comment not in new]
    edited = text[:start] + new + text[end:]
    return edited + "".join(f"{comment}\n" for comment in lost)
