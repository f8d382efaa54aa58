"""Recognising a file in KernelBench's form."""

import ast
import contextlib
import re
import symtable
from pathlib import Path

from ...core import syntax
from ...core.python_names import PythonNames
from ...core.words import listing
from ..config.bundle import read_python
from ..errors import InputError
from .scripts import compiles_on, read_script

REFERENCE = ("Model", "get_inputs", "get_init_inputs")
FILE_NAME = re.compile(r"[\w./ -]{1,200}")
BUNDLES_OWN = ("model.py", "input.pt", "sd.pt", "repro.yaml")


def is_kernel_file(text: str, name: str) -> bool:
    """Without a ModelNew it is one too, whose candidate is torch.compile, unless it is a script
    that compiles.
    """
    names = PythonNames(text)
    missing = [part for part in REFERENCE if not names.defines(part)]
    if missing and names.defines("ModelNew") and not compiles_on(text):
        raise InputError(
            f"{name} defines ModelNew, but not {listing(missing)}. "
            "Name their file with --reference."
        )
    return not missing and (names.defines("ModelNew") or not compiles_on(text))


def read_reference(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"--reference: {path} is not a file.")
    text = read_script(path)
    if missing := [part for part in REFERENCE if not PythonNames(text).defines(part)]:
        raise InputError(f"--reference: {path} does not define {listing(missing)}.")
    return text


def as_solution(text: str, reference: str, name: str) -> str:
    """KernelBench runs it among the reference's names,
    so it may use those without importing them.
    """
    own = PythonNames(text)
    if not own.defines("ModelNew"):
        raise InputError(f"{name} does not define ModelNew, which --reference needs.")
    read = {node.id for node in ast.walk(own.tree) if isinstance(node, ast.Name)}
    lent = sorted((read & global_names(reference)) - global_names(text))
    if not lent:
        return text
    futures = (
        one.end_lineno or 0 for one in own.tree.body if getattr(one, "module", None) == "__future__"
    )
    lines = text.split("\n")
    lines.insert(max(futures, default=0), f"from repro_model import {', '.join(lent)}")
    return "\n".join(lines)


def global_names(text: str) -> set[str]:
    symbols = symtable.symtable(text, "kernel", "exec").get_symbols()
    return {one.get_name() for one in symbols if one.is_assigned() or one.is_imported()}


def files_beside(path: Path, text: str) -> dict[Path, Path]:
    """Returns the files that it needs, by their paths from its folder."""
    files = sorted({*modules_beside(path, text), *files_named_in(path, text)})
    return {file.relative_to(path.parent): file for file in files}


def kernel_files_in(folder: Path) -> list[Path]:
    """One that is no valid Python is among them if it looks like one, so that its mistake is
    reported.
    """
    found = []
    for path in sorted(folder.glob("[!.]*.py")):
        with contextlib.suppress(InputError):
            text = read_python(path)
            if "get_init_inputs" in text or "ModelNew" in text:
                found.append(path)
    return found


def modules_beside(path: Path, text: str) -> list[Path]:
    """The user's own files that it imports, directly or through one another."""
    found: dict[Path, None] = {}
    pending = [text]
    while pending:
        for module in {name.partition(".")[0] for name in PythonNames(pending.pop()).imported}:
            package = (
                sorted((path.parent / module).rglob("*.py"))
                if (path.parent / module / "__init__.py").exists()
                else []
            )
            for file in filter(Path.is_file, [path.parent / f"{module}.py", *package]):
                if file not in found and file != path:
                    found[file] = None
                    with contextlib.suppress(SyntaxError):
                        PythonNames(source := read_python(file))
                        pending.append(source)
    return sorted(found)


def files_named_in(path: Path, text: str) -> list[Path]:
    """Returns the files in its folder that one of its strings names, such as a table or a CUDA
    source.
    """
    strings = (
        node.value for node in ast.walk(syntax.parse(text)) if isinstance(node, ast.Constant)
    )
    names = {
        Path(name.lstrip("/"))
        for name in strings
        if isinstance(name, str) and FILE_NAME.fullmatch(name)
    }
    files = (
        path.parent / name
        for name in names
        if ".." not in name.parts and name.name not in BUNDLES_OWN
    )
    return sorted(file for file in files if file.is_file() and file != path)
