"""Wrapping Triton's methods for as long as one run lasts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

Hooks = dict[tuple[object, str], Callable[..., object]]  # By method. Each takes the real one first.


def around(real: object, hook: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **kwargs: hook(real, *args, **kwargs)


@contextlib.contextmanager
def hooked(*tables: Hooks) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hooks in tables:
            for (owner, name), hook in hooks.items():
                stack.enter_context(
                    mock.patch.object(owner, name, around(getattr(owner, name), hook))
                )
        yield
