"""Reading a script, whatever it was saved as, and what it says that it needs."""

import ast
import re
from pathlib import Path

import tomlkit
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from ...core import syntax
from ..config import names
from ..config.bundle import check_syntax, read_python
from ..errors import InputError
from ..files import read_text
from . import notebooks
from .issues import parse
from .magics import without_magics

SUFFIXES = (".py", ".ipynb")
NOTEBOOK_LIMIT = 64 << 20  # With its plots.
METADATA = re.compile(r"(?m)^# /// script *\n((?:#(?: .*)?\n)+?)# /// *$")  # PEP 723
ENTRY_POINTS = re.compile(
    r"\b(torch\.compile|(?<!\bre)\.compile|_dynamo\.optimize|compile_fx\w*|aot\w*_compile\w*)$"
)


def read_script(path: Path) -> str:
    """Returns the script as plain Python."""
    if path.suffix.lower() == ".ipynb":
        text = notebooks.of_notebook(read_text(path, NOTEBOOK_LIMIT), str(path))
    elif parse(text := read_python(path)) is None:
        text = (
            notebooks.of_prompt(text, str(path))
            if notebooks.PROMPT.search(text)
            else without_magics(text)
        )
    check_syntax(text, str(path))
    return text


def declared_requirements(text: str, name: str) -> list[str]:
    """Torch is left out, since it is an axis.

    `requires-python` becomes a requirement named `python`.
    """
    if not (block := METADATA.search(text)):
        return []
    try:
        metadata = tomlkit.loads(re.sub(r"(?m)^# ?", "", block[1]))
        listed = metadata.get("dependencies", [])
        if not isinstance(listed, list):
            raise ValueError("dependencies must be a list.")
        wanted = [
            one
            for one in map(Requirement, map(str, listed))
            if not one.marker or one.marker.evaluate()
        ]
        if pythons := SpecifierSet(str(metadata.get("requires-python", ""))):
            wanted.append(Requirement(f"python{pythons}"))
        return [
            names.requirement(str(one).partition(";")[0])
            for one in wanted
            if one.name.lower() != "torch"
        ]
    except (ValueError, InvalidRequirement) as error:
        raise InputError(
            f"{name}: in its `# /// script` block: {str(error).splitlines()[0]}"
        ) from error


def compiles_on(text: str) -> int | None:
    """The first line on which a way into the compiler stands."""
    nodes = (
        node for node in ast.walk(syntax.parse(text)) if isinstance(node, ast.Attribute | ast.Name)
    )
    return min(
        (node.lineno for node in nodes if ENTRY_POINTS.search(ast.unparse(node))), default=None
    )
