"""YAML that remembers where each value stood."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from ..files import read_text

SIZE_LIMIT = 256 << 10
VALUE_LIMIT = 50_000  # After aliases are expanded.
DEPTH_LIMIT = 30
EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # YAML 1.1 takes 1e-5 for text.
PLAIN_TAGS = ("null", "bool", "int", "float")

Location = tuple[str | int, ...]


class Written(float):
    """A number that keeps its spelling, since release 2.10 is not 2.1."""

    text: str


def spelling(value: object) -> str:
    return (value.text if isinstance(value, Written) else str(value)).strip()


def fold(key: str) -> str:
    return key.strip().lower().replace("-", "_")


@dataclass
class Document:
    name: str
    value: Any = None
    problems: list[str] = field(default_factory=list)
    marks: dict[Location, yaml.Mark] = field(default_factory=dict)
    key_marks: dict[Location, yaml.Mark] = field(default_factory=dict)
    size: int = 0

    def at(self, mark: yaml.Mark) -> str:
        return f"{self.name}:{mark.line + 1}:{mark.column + 1}"

    def where(self, location: Location, key: bool = False) -> str:
        """The position of a value, or of the nearest one around it."""
        found: Location = ()
        for part in location:
            step = (*found, fold(part) if isinstance(part, str) else part)
            # A single value stands for a list of one.
            found = step if step in self.marks else found
        mark = (self.key_marks.get(found) if key else None) or self.marks.get(found)
        return self.at(mark) if mark else self.name

    def build(self, node: yaml.Node, location: Location, loader: yaml.SafeLoader) -> Any:
        self.size += 1
        if self.size > VALUE_LIMIT or len(location) > DEPTH_LIMIT:
            raise InputError(
                f"{self.name}: with its aliases expanded it passes the limit of "
                f"{VALUE_LIMIT:,} values "
                f"or {DEPTH_LIMIT} levels."
            )
        self.marks[location] = node.start_mark
        if isinstance(node, yaml.SequenceNode):
            return [
                self.build(item, (*location, index), loader)
                for index, item in enumerate(node.value)
            ]
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, location, loader)
        assert isinstance(node, yaml.ScalarNode)
        tag = node.tag.rpartition(":")[2]
        if tag not in (*PLAIN_TAGS, "str", "timestamp", "value", "merge"):
            self.problems.append(
                f"{self.at(node.start_mark)}: the tag {node.tag} is not allowed. "
                "Write a plain value."
            )
        exponent = tag == "str" and not node.style and EXPONENT.fullmatch(node.value)
        try:
            value = loader.construct_object(node) if tag in PLAIN_TAGS else node.value
            value = float(value) if exponent else value
        except (ValueError, KeyError):
            value = node.value
        if isinstance(value, float):
            value = Written(value)
            value.text = node.value
        return value

    def mapping(
        self, node: yaml.MappingNode, location: Location, loader: yaml.SafeLoader
    ) -> dict[str, object]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if key_node.tag.endswith(":merge"):
                base = self.build(value_node, (*location, "<<"), loader)
                for part in reversed(base if isinstance(base, list) else [base]):
                    if not isinstance(part, dict):
                        raise InputError(
                            f"{self.at(value_node.start_mark)}: "
                            "<< takes a mapping or a list of them."
                        )
                    merged.update(part)
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{self.at(key_node.start_mark)}: a key must be a plain name.")
            key = key_node.value.strip()
            if fold(key) in lines:
                self.problems.append(
                    f'{self.at(key_node.start_mark)}: "{key}" is already given on line '
                    f"{lines[fold(key)]}. Keep one."
                )
                continue
            lines[fold(key)] = key_node.start_mark.line + 1
            self.key_marks[(*location, fold(key))] = key_node.start_mark
            own[key] = self.build(value_node, (*location, fold(key)), loader)
        return {**merged, **own}


def without_tabs(text: str, name: str) -> str:
    """YAML forbids tabs. They can be read as spaces unless the indentation mixes the two."""
    indents = [
        (number, re.match(r"[ \t]*", line))
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and not line.lstrip().startswith("#")
    ]
    tabbed = [number for number, indent in indents if indent and "\t" in indent[0]]
    spaced = [number for number, indent in indents if indent and indent[0].startswith(" ")]
    if tabbed and spaced:
        raise InputError(
            f"{name}:{tabbed[0]}:1: indented with a tab, but line {spaced[0]} with spaces. "
            "Use spaces."
        )
    text = re.sub(r"(?m)^\t+", lambda tabs: "    " * len(tabs[0]), text)
    return text.replace("\t", " ").replace("\N{NO-BREAK SPACE}", " ")


def parse(text: str, name: str) -> Document:
    document = Document(name)
    try:
        loader = yaml.SafeLoader(without_tabs(text, name))
        node = loader.get_single_node()
        document.value = {} if node is None else document.build(node, (), loader)
    except yaml.MarkedYAMLError as error:
        where = document.at(error.problem_mark) if error.problem_mark else name
        context = error.context or ""
        block = "block scalar" in context or "alias" in context
        hint = (
            " Put a value that starts with > or * in quotes."
            if block or "'>'" in str(error.problem)
            else ""
        )
        raise InputError(f"{where}: not valid YAML: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}.") from error
    except RecursionError as error:
        raise InputError(
            f"{name}: nested deeper than the limit of {DEPTH_LIMIT} levels."
        ) from error
    return document


def load(path: Path) -> Document:
    return parse(read_text(path, SIZE_LIMIT), str(path))
