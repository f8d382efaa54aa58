"""Hooks that are installed once for the process, and stay in force while anyone needs them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable


class SharedHooks:
    def __init__(
        self, hooks: Callable[[], Iterable[contextlib.AbstractContextManager[object]]]
    ) -> None:
        self.hooks = hooks
        self.users = 0
        self.stack = contextlib.ExitStack()
        self.lock = threading.Lock()

    def __enter__(self) -> None:
        with self.lock:
            for hook in () if self.users else self.hooks():
                self.stack.enter_context(hook)
            self.users += 1

    def __exit__(self, *details: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.stack.close()
