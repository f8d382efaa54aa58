"""Plain Python for IPython's syntax. IPython finds the magics. Only the Python in them is kept."""

import ast
import re
import textwrap
from collections.abc import Callable

from ..source_text import Edit, apply_edits
from .issues import parse

METHODS = ("run_line_magic", "run_cell_magic", "system", "getoutput")
TIMERS = ("time", "timeit", "prun")
TIMER_OPTIONS = re.compile(r"^\s*((-[nrplsTDv] ?[\w.]+|-[a-z]+|--[a-z-]+)(\s+|$))*")
# What is assigned in place of a magic's own result. Nothing is timed, since each statement runs
# only once.
TIMING = (
    "__import__('types').SimpleNamespace(best=1.0, worst=1.0, average=1.0, stdev=0.0, loops=1, "
    "repeat=1, "
    "timings=[1.0], all_runs=[1.0], compile_time=0.0)"
)
CAPTURED = (
    "__import__('types').SimpleNamespace(stdout='', stderr='', outputs=[], show=lambda: None)"
)


def magic_call(statement: ast.AST) -> tuple[str, list[str]] | None:
    """The method of IPython's shell that a statement calls, with its arguments."""
    match statement:
        case ast.Expr(value=call) | ast.Assign(value=call):
            match call:
                case ast.Call(
                    func=ast.Attribute(value=ast.Call(func=ast.Name("get_ipython")), attr=method)
                ):
                    texts = [arg.value for arg in call.args if isinstance(arg, ast.Constant)]
                    if method in METHODS and len(texts) == len(call.args):
                        return method, list(map(str, texts))
    return None


def timed(name: str, line: str, body: str, target: str) -> list[str]:
    statements = [
        without_magics(code).strip("\n")
        for code in (TIMER_OPTIONS.sub("", line), body)
        if code.strip()
    ]
    if not target:
        return statements
    if name == "time" and statements:
        return [f"{target} = {statements[0]}"]
    return [*statements, f"{target} = {TIMING}"]


def captured(line: str, body: str) -> list[str]:
    names = [word for word in line.split() if word.isidentifier()]
    return [without_magics(body).strip("\n"), *(f"{name} = {CAPTURED}" for name in names)]


def written(line: str, body: str) -> list[str]:
    *options, path = line.split() or [""]
    mode = "a" if {"-a", "--append"} & set(options) else "w"
    unquoted = path.strip("'\"")
    return [
        f"with open({unquoted!r}, {mode!r}, encoding='utf-8') as _file:\n    _file.write({body!r})"
    ]


def variable_set(line: str, body: str) -> list[str]:
    setting = re.fullmatch(r"(\w+)[= ]\s*(.*)", line.strip())
    return [f"__import__('os').environ[{setting[1]!r}] = {setting[2]!r}"] if setting else []


def folder_changed(line: str, body: str) -> list[str]:
    path = line.removeprefix("-q ").strip().strip("'\"")
    return [f"if __import__('os').path.isdir({path!r}):\n    __import__('os').chdir({path!r})"]


OTHERS: dict[str, Callable[[str, str], list[str]]] = {
    "capture": captured,
    "writefile": written,
    "file": written,
    "env": variable_set,
    "set_env": variable_set,
    "cd": folder_changed,
}


def python_for(method: str, arguments: list[str], target: str) -> str:
    name, line, body = [*arguments, "", "", ""][:3]
    statements = []
    if method.endswith("_magic") and name in TIMERS:
        statements = timed(name, line, body, target)
    elif target:
        statements = [f"{target} = {'[]' if method == 'getoutput' else None}"]
    elif method.endswith("_magic") and name in OTHERS:
        statements = OTHERS[name](line, body)
    return "\n".join(filter(None, statements)) or "pass"


def without_magics(code: str) -> str:
    """Code that is no Python even then is returned for the caller to refuse."""
    from IPython.core.inputtransformer2 import TransformerManager  # It takes a while to import.

    try:
        code = TransformerManager().transform_cell(code)  # type: ignore[no-untyped-call]
    except (SyntaxError, RuntimeError):
        return code
    edits = []
    for statement in ast.walk(parse(code) or ast.Pass()):
        if isinstance(statement, ast.stmt) and (magic := magic_call(statement)):
            target = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else ""
            first, newline, rest = python_for(*magic, target).partition("\n")
            indent = code.split("\n")[statement.lineno - 1][: statement.col_offset]
            edits.append(Edit.of(statement, first + newline + textwrap.indent(rest, indent)))
    return apply_edits(code, edits)
