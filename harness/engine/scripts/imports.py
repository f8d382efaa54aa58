"""Acting on a module as soon as it has been imported, so that a script's own order of imports is
kept.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any


class ImportHooks:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = {}
        self.around: dict[str, Callable[[], Any]] = {}  # A context manager for the import itself.
        sys.meta_path.insert(0, self)

    def after(self, name: str, action: Callable[[Any], None]) -> None:
        if name in sys.modules:
            action(sys.modules[name])
        else:
            self.waiting.setdefault(name, []).append(action)

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.waiting and name not in self.around:
            return None
        others = (
            finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self
        )
        spec: Any = next(filter(None, others), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: object) -> None:
                with self.around.pop(name, contextlib.nullcontext)():
                    execute(module)
                for action in self.waiting.pop(name, []):
                    action(module)

            spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]
