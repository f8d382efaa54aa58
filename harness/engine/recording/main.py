"""Running a script's text as `python SCRIPT ARGS` would, in this process."""

from __future__ import annotations

import builtins
import inspect
import linecache
import os
import sys
import types
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from ...core.call import Kwargs
from ...core.jobs import ScriptSpec


def rank_variables(rank: int, ranks: int, port: int) -> dict[str, str]:
    """Returns the variables as torchrun sets them on one machine."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }


def become_main(script: ScriptSpec, args: list[str]) -> dict[str, object]:
    """Returns the globals in which to execute it."""
    module = types.ModuleType("__main__")
    folder = os.path.dirname(script.path)
    vars(module).update(__file__=script.path, __builtins__=builtins)
    sys.modules["__main__"] = module
    sys.argv = [script.path, *args]
    sys.dont_write_bytecode = True
    sys.path.insert(0, folder)
    use_text(script)
    os.environ.update({**rank_variables(0, 1, port=0), **os.environ} if script.one_rank else {})
    return vars(module)


def use_text(script: ScriptSpec) -> None:
    """Registers the text for tracebacks and inspect.getsource, since the file may be a notebook or
    a pasted prompt.
    """
    linecache.cache[script.path] = (
        len(script.text),
        None,
        script.text.splitlines(True),
        script.path,
    )


def parametrised(function: object) -> list[dict[str, object]]:
    """The arguments that pytest would call it with, fixtures aside."""
    cases: list[dict[str, Any]] = [{}]
    for mark in getattr(function, "pytestmark", ()):
        if mark.name == "parametrize" and len(mark.args) == 2:
            names, rows = mark.args
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            if len(names) <= 1:
                rows = [row if hasattr(row, "marks") else [row] for row in rows]
            rows = [row.values if hasattr(row, "marks") else row for row in rows]  # pytest.param
            cases = [{**case, **dict(zip(names, row))} for case in cases for row in rows]
    return cases


def tests_in(namespace: dict[str, object]) -> Iterator[Callable[..., Any]]:
    for name, value in list(namespace.items()):
        if isinstance(value, type) and value.__module__ == "__main__":
            if issubclass(value, unittest.TestCase):
                tests = unittest.defaultTestLoader.loadTestsFromTestCase(value)
                yield from (unittest.TestSuite([test]).debug for test in tests)
            elif name.startswith("Test"):
                yield from (getattr(value(), key) for key in vars(value) if key.startswith("test"))
        elif (
            inspect.isfunction(value)
            and value.__module__ == "__main__"
            and (name == "main" or name.startswith("test"))
        ):
            yield value


def run_tests_or_main(
    namespace: dict[str, object], leave_out: Callable[[], None] = lambda: None
) -> None:
    """It is meant for a file that only defines things, as a test module does.

    All are run, and then the first failure is raised.
    """
    runs = []
    for test in tests_in(namespace):
        runs += (cases := calls(test))
        if not cases:  # It needs a fixture.
            leave_out()
    failures = []
    for function, arguments in runs:
        try:
            function(**arguments)
        except unittest.SkipTest:
            continue
        except Exception as error:
            failures.append(error)
    if failures:
        raise failures[0]


def calls(function: Any) -> list[tuple[Callable[..., object], Kwargs]]:
    parameters = inspect.signature(function).parameters
    needed = {
        name for name, parameter in parameters.items() if parameter.default is parameter.empty
    }
    return [
        (function, case)
        for case in parametrised(function)
        if needed <= case.keys() <= parameters.keys()
    ]
