"""Something that was compiled, with the eager program that it should equal, and who is told of its
calls.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Protocol

from ...core.call import Args, Kwargs
from .exported_programs import ExportSource
from .interceptor import Function


@dataclass
class CompiledObject:
    """One compiled object."""

    eager: Any  # What it should equal. None where that is not known.
    name: str
    by_dynamo: bool = False  # Whose counters then have to show that anything was compiled.
    is_graph: bool = False  # It may return a list for a tuple, and the other way round.
    boxed: bool = False  # It takes one list of arguments, and empties it.
    # It is one of dynamo's graphs, within a call that cannot be repeated as a whole.
    is_part: bool = False
    # It has its own copy of the parameters and buffers, where nobody can look.
    has_own_state: bool = False
    # Where it was exported. By design, it then changes no state but tensors.
    source: ExportSource | None = None
    has_autograd: bool = True
    # Its second result is a function, which is judged when it is called.
    returns_pullback: bool = False
    context: object = None  # Dynamo's, which says how it was compiled.

    @property
    def is_exported_module(self) -> bool:
        return self.source is not None and not self.has_own_state

    def arguments(self, args: Any) -> Any:
        return tuple(args[0]) if self.boxed else args

    def broken_rule(self, args: Args, kwargs: Kwargs) -> str | None:
        return (
            self.source.broken_rule(args, kwargs, is_package=self.has_own_state)
            if self.source
            else None
        )

    def results(self, out: Any) -> object:
        if self.returns_pullback:
            return [out[0], *out[2:]]
        return list(out) if self.is_graph and isinstance(out, tuple) else out


class CallWatcher(Protocol):
    @property
    def compiles(self) -> bool: ...
    @property
    def judges_transforms(self) -> bool: ...

    def exporting(self) -> contextlib.AbstractContextManager[None]: ...
    def judges_transform_here(self) -> bool: ...
    def is_idle(self) -> bool: ...
    def arguments(self, given: dict[str, Any]) -> dict[str, Any]: ...
    def count_compiled(self) -> None: ...
    def build(self, subject: CompiledObject, inputs: Any, make: Function) -> object: ...
    def wrap(self, subject: CompiledObject, compiled: Function) -> Function: ...


def callable_like(compiled: object, call: Function, boxed: bool = False) -> object:
    """It has all the attributes of the compiled artifact, and its calls go to `call`."""

    class WatchedArtifact:
        _boxed_call = boxed

        def __deepcopy__(self, memo: object) -> WatchedArtifact:
            return self

        def __call__(self, *args: Any, **kwargs: Any) -> object:
            return call(*args, **kwargs)

        def __getattr__(self, name: str) -> object:
            return getattr(compiled, name)

    return WatchedArtifact()
