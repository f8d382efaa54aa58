"""model.py, as it grows: imports, constants, quoted definitions and the statements of build().

Each statement of build() is also executed at once, so that what it makes can be compared with the
live object that it stands for.
"""

from __future__ import annotations

import ast
import importlib
import keyword
import re
import sys
import textwrap
import types
from typing import Any

import torch

from ...core.failures import Refusal
from ..sides.replace_cuda import ReplaceCuda
from .catalog import Catalog

# Where people know a name from, tried before the private module that defines it.
PUBLIC_MODULES = {
    "torch": "torch",
    "torch.nn": "nn",
    "torch.nn.functional": "F",
    **{f"torch.{name}": f"torch.{name}" for name in ("optim", "linalg", "fft", "special")},
    **{name: name for name in ("math", "operator", "functools", "collections")},
}
WIDTH = 110


def spread(opening: str, items: list[str], closing: str) -> str:
    """A call or a literal, over several lines where it is long."""
    line = f"{opening}{', '.join(items)}{closing}"
    if (len(line) <= WIDTH and "\n" not in line) or not items:
        return line
    return (
        f"{opening}\n"
        + "".join(textwrap.indent(f"{item},\n", "    ") for item in items)
        + closing.removeprefix(",")
    )


def look_up(owner: object, dotted_name: str, on_demand: bool) -> object:
    for part in dotted_name.split("."):
        is_present = on_demand or part in getattr(owner, "__dict__", ())
        owner = getattr(owner, part, None) if is_present else None
    return owner


class Source:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.imports: dict[str, str] = {}
        self.packages: set[str] = set()
        self.constants: list[str] = []
        self.definitions: list[tuple[int, str]] = []
        self.statements: list[str] = []
        self.globals: list[str] = []
        self.scratch: dict[str, Any] = {"DEVICE": "cpu"}
        self.bound: dict[str, Any] = {}  # The live value behind each module-level name.
        self.module(torch, "torch")

    def is_free(self, name: str, value: object) -> bool:
        if name in self.bound or name in self.catalog.namespace:
            return (
                self.catalog.unwrap(self.bound.get(name, self.catalog.namespace.get(name))) is value
            )
        return name not in ("build", "DEVICE", "BACKEND") and not keyword.iskeyword(name)

    def new_name(self, hint: str, value: Any) -> str:
        """A name that no code of the script uses for anything else."""
        stem = re.sub(r"\W+", "_", hint).strip("_") or "value"
        stem = f"value_{stem}" if stem[0].isdigit() else stem
        names = (stem, *(f"{stem}_{number}" for number in range(2, 100_000)))
        name = next(name for name in names if name not in self.bound and self.is_free(name, value))
        self.bound[name] = value
        return name

    def module(self, module: types.ModuleType, name: str | None = None) -> str:
        """Import a module, under a given name or the customary one."""
        path = module.__name__
        if path == "__main__":
            raise Refusal(
                "the compiled code refers to the script's own module, which a bundle cannot hold"
            )
        if name is None:
            name = PUBLIC_MODULES.get(path, path)
            if "." in name:
                root = path.partition(".")[0]
                if self.is_free(root, sys.modules[root]):
                    self.module(sys.modules[root], root)
                    if path not in PUBLIC_MODULES:
                        self.imports[path] = f"import {path}"
                    return path
            if "." in name or not self.is_free(name, module):
                name = next(
                    (n for n, value in self.bound.items() if value is module), None
                ) or self.new_name(path, module)
        parent, _, last = path.rpartition(".")
        renamed = f"from {parent} import {name}" if name == last else f"import {path} as {name}"
        self.imports[name] = f"import {path}" if name == path else renamed
        self.packages.add(path.partition(".")[0])
        self.bound[name] = self.scratch[name] = module
        return name

    def home(self, value: object) -> tuple[types.ModuleType, str] | None:
        """The module from which a library's class or function can be imported,
        and its name there.
        """
        name = getattr(value, "__name__", None)
        if not isinstance(name, str):
            return None
        defined = getattr(value, "__module__", None) or ""
        parents = [".".join(defined.split(".")[:end]) for end in range(1, defined.count(".") + 2)]
        for path in (*PUBLIC_MODULES, *parents):
            module = sys.modules.get(path) if path != "__main__" else None
            for spelling in (name, name.partition("_")[2], getattr(value, "__qualname__", name)):
                # A public module may make attributes on demand, and warn about them.
                if module and look_up(module, spelling, on_demand=path in parents) is value:
                    return module, spelling
        for path in PUBLIC_MODULES:
            for spelling, found in vars(importlib.import_module(path)).items():
                if found is value:
                    return sys.modules[path], spelling
        return None

    def library_name(self, value: object) -> str | None:
        if type(value).__name__ in ("OpOverload", "OpOverloadPacket", "TorchBindOpOverload"):
            return f"torch.ops.{value}"
        method = str(getattr(value, "__name__", ""))
        if callable(value) and getattr(torch.Tensor, method, None) is value:
            return f"torch.Tensor.{method}"
        home = self.home(value)
        if home is None:
            return None
        return home[1] if home[0].__name__ == "builtins" else f"{self.module(home[0])}.{home[1]}"

    def text(self, node: ast.AST) -> str:
        for part in ast.walk(node):  # The bundle's own entry point has that name.
            for field in ("id", "name"):
                named = getattr(part, field, None) == "build" and (field == "id" or part is node)
                if named and "build" in self.catalog.namespace:
                    setattr(part, field, "build_")
        return ast.unparse(ast.fix_missing_locations(ReplaceCuda("DEVICE").visit(node)))

    def run(self, statement: str) -> None:
        exec(statement, self.scratch)
        self.statements.append(statement)

    def evaluate(self, expression: str) -> Any:
        return eval(expression, self.scratch)

    def render(self, title: str, result: str) -> str:
        definitions = [text for _, text in sorted(self.definitions, key=lambda entry: entry[0])]
        shared = [f"global {', '.join(dict.fromkeys(self.globals))}"] if self.globals else []
        build = "def build():\n" + textwrap.indent(
            "\n".join([*shared, *self.statements, f"return {result}"]), "    "
        )
        body = "\n\n\n".join([*definitions, build])
        code = "\n".join([*self.constants, body])
        constants = list(self.constants)
        if re.search(r"\bDEVICE\b", code):
            constants.insert(0, 'DEVICE = "cpu"  # Each cell sets its own.')
        imports = {
            line
            for name, line in self.imports.items()
            if name == "torch" or re.search(rf"\b{re.escape(name)}\b", code)
        }
        imports |= {
            f"import {path}" for path in self.catalog.dotted_imports() if f"{path}." in code
        }
        ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
        head = "\n\n".join(
            filter(None, [f'"""{title}"""', "\n".join(ordered), "\n".join(constants)])
        )
        return f"{head}\n\n\n{body}\n"
