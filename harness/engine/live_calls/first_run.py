"""The first repetition of a call is followed function by function, to find out whether it can be
repeated at all.

A snapshot holds only what the call reaches through its arguments and the user's own variables.
Whatever else it acts on, it reaches through a native function or through some package's globals.
"""

from __future__ import annotations

import io
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from ...core.failures import CannotRepeat
from ..torch_private import untraced_call
from ..torch_private.compiled_functions import never_trace
from .copying import CONNECTED
from .outside_state import TRUSTED, OutsideState
from .side_effects import is_programs_doing, refuse, repetition, sink
from .variables import Variable

T = TypeVar("T")

# The native functions of these packages act on their arguments alone, or on generators that are put
# back.
COMPUTING = {
    "builtins",
    "math",
    "cmath",
    "operator",
    "itertools",
    "functools",
    "collections",
    "heapq",
    "bisect",
    "abc",
    "re",
    "sre",
    "string",
    "struct",
    "codecs",
    "json",
    "pickle",
    "hashlib",
    "zlib",
    "binascii",
    "unicodedata",
    "decimal",
    "datetime",
    "time",
    "random",
    "statistics",
    "array",
    "contextvars",
    "weakref",
    "warnings",
    "typing",
    "sys",
    "gc",
    "imp",
    "ast",
    "opcode",
    "stat",
    "locale",
    "thread",
    "types",
    "optree",
    "scipy",
    *TRUSTED,
}
# Of the operating system's functions, those that only look.
LOOKING = {
    "getpid",
    "getcwd",
    "getuid",
    "fspath",
    "stat",
    "lstat",
    "fstat",
    "listdir",
    "scandir",
    "access",
    "readlink",
    "cpu_count",
    "sched_getaffinity",
    "uname",
    "urandom",
    "isatty",
    "path_normpath",
    "open",
    "open_code",
    "text_encoding",
    "path_splitroot_ex",
}
SYSTEM = {
    "posix",
    "io",
    "socket",
    "ssl",
    "select",
    "fcntl",
    "mmap",
    "sqlite3",
    "csv",
    "queue",
    "multiprocessing",
}
# Most native calls are of these modules' functions or these types' methods, which need no closer
# look.
COMMONEST = {"builtins", "torch", "torch._C", "torch._C._nn", "sys"}
OF_VALUES = {dict, list, tuple, set, str, torch.Tensor}
NATIVE_METHODS = (
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.BuiltinFunctionType,
)
# A lock, and the name of the current thread, do nothing to the job.
HARMLESS_IN_PYTHON = ("logging", "threading", "multiprocessing.process")


def package_of_native(function: Any) -> str:
    """A method belongs to the native class that defines it: `apply` of any autograd function is
    torch's.
    """
    owner = function.__self__
    module = function.__module__ or "builtins"
    is_method = (
        not function.__module__ and owner is not None and not isinstance(owner, types.ModuleType)
    )
    if is_method:
        classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
        native = (
            kind
            for kind in classes
            if isinstance(vars(kind).get(function.__name__), NATIVE_METHODS)
        )
        module = next(native, classes[0]).__module__
    return str(module).partition(".")[0].lstrip("_")


def is_own_stream(stream: object) -> bool:
    """Whether it leads nowhere, or the repetition has opened it to read."""
    if (
        isinstance(stream, (io.StringIO, io.BytesIO))
        or stream is sink(True)
        or stream is sink(False)
    ):
        return True
    return isinstance(stream, io.IOBase) and getattr(stream, "name", None) in repetition.opened


class Follower:
    def __init__(self, outside: OutsideState, trusts_extensions: bool) -> None:
        self.outside = outside
        self.trusts_extensions = trusts_extensions
        self.entered: set[types.CodeType] = set()
        self.profiler: Any = None  # The program's own.

    def enter(self, frame: types.FrameType) -> None:
        module = str(frame.f_globals.get("__name__"))
        is_connected = module.partition(".")[0] in CONNECTED and not module.startswith(
            HARMLESS_IN_PYTHON
        )
        if is_connected and is_programs_doing(frame):
            refuse(f"uses {module}")
        if frame.f_code.co_name != "<module>":
            try:
                self.outside.enter(frame)
            except CannotRepeat as refusal:
                repetition.refused = str(refusal)
                raise

    def call_native(self, frame: types.FrameType, function: Any) -> None:
        package = package_of_native(function)
        if package in COMPUTING or (self.trusts_extensions and package not in SYSTEM):
            return
        only_looks = package in ("posix", "io") and function.__name__.lstrip("_") in LOOKING
        if not only_looks and not is_own_stream(function.__self__) and is_programs_doing(frame):
            refuse(f"calls {function.__name__} of {package}")

    def listener(self) -> Callable[[types.FrameType, str, Any], None]:
        """Eager may compile too, as torch.cond does, and dynamo must not take our functions for the
        program's.
        """
        call = untraced_call()
        entered = self.entered

        def hear(frame: types.FrameType, event: str, function: Any) -> None:
            if event == "call" and frame.f_code not in entered:
                entered.add(frame.f_code)
                call(self.enter, frame)
            elif (
                event == "c_call"
                and function.__module__ not in COMMONEST
                and type(function.__self__) not in OF_VALUES
            ):
                call(self.call_native, frame, function)

        never_trace(hear.__code__)
        return hear

    def __enter__(self) -> None:
        self.profiler = sys.getprofile()
        sys.setprofile(self.listener())

    def __exit__(self, *details: object) -> None:
        sys.setprofile(self.profiler if callable(self.profiler) else None)
        if hasattr(self.profiler, "enable"):  # It is cProfile's.
            self.profiler.enable()


def first_run(
    run: Callable[[Follower | None], T], copied: Collection[Variable], trusts_extensions: bool
) -> T:
    """`run` makes one repetition, with the program's own code inside the given context.

    Raises CannotRepeat, and then leaves all outside state as it was. State that changes only once
    is a cache.
    """
    outside = OutsideState(copied)
    try:
        result = run(Follower(outside, trusts_extensions))
    except CannotRepeat:
        for saved in outside.changed():
            saved.restore()
        raise

    changed = [(saved, saved.again()) for saved in outside.changed()]
    if changed:
        run(None)
    unsettled = [original for original, after_one_run in changed if after_one_run.has_changed()]
    for original in unsettled:
        original.restore()
    if unsettled:
        raise CannotRepeat(f"it changes state that the package {unsettled[0].package} keeps")
    return result
