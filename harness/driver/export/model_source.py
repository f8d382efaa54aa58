"""A bundle's model.py, taken apart for a script."""

import ast
import itertools
import re
import symtable
from dataclasses import dataclass

from ...core import syntax
from ...core.python_names import PythonNames, assigns_to
from ..config.bundle import Bundle, own_files, read_python


@dataclass(frozen=True)
class ModelSource:
    future: list[str]
    imports: list[str]
    body: str
    construction: str  # The expression that gives the model.
    # Statements that give its globals their first state again, and the names they set.
    resets: dict[str, list[str]]
    names: frozenset[str]  # The globals that it binds or reads.


def is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def leading_imports(tree: ast.Module) -> list[ast.stmt]:
    head = itertools.takewhile(
        lambda node: is_import(node) or isinstance(node, ast.Expr), tree.body
    )
    return [node for node in head if is_import(node)]


def global_names(code: str) -> frozenset[str]:
    top = symtable.symtable(code, "model.py", "exec")
    names = set(top.get_identifiers())
    scopes = top.get_children()
    while scopes:
        scope = scopes.pop()
        names.update(symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
        scopes += scope.get_children()
    return frozenset(names)


def names_read(nodes: list[ast.AST]) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def plain_build(tree: ast.Module, local_names: frozenset[str]) -> tuple[ast.stmt, ast.expr] | None:
    """A build() that only returns an expression, which can then stand in its place."""
    builds = [node for node in tree.body if getattr(node, "name", None) == "build"]
    match builds:
        case [
            ast.FunctionDef(
                body=[ast.Return(value=ast.expr() as value)], decorator_list=[]
            ) as build
        ]:
            takes_arguments = bool(ast.unparse(build.args))
            if (
                not takes_arguments
                and "build" not in names_read([tree])
                and not names_read([value]) & local_names
            ):
                return build, value
    return None


def lines_of(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def has_own_lines(node: ast.stmt, tree: ast.Module) -> bool:
    lines = lines_of(node)
    others = (other for other in tree.body if other is not node)
    return not any(other.lineno in lines or other.end_lineno in lines for other in others)


def stored_names(node: ast.stmt) -> list[str]:
    return [
        part.id
        for part in ast.walk(node)
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
    ]


def reset_of(node: ast.stmt, names: PythonNames) -> str | None:
    """The statement that gives a global its first state again, if a run can change that."""
    if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
        return None
    stored = stored_names(node)
    rebound = {
        name for part in ast.walk(names.tree) if isinstance(part, ast.Global) for name in part.names
    }
    is_mutable = isinstance(
        node.value, ast.Call | ast.List | ast.Dict | ast.Set | ast.BinOp | ast.ListComp
    )
    can_change = bool(stored) and (is_mutable or bool(rebound & set(stored)))
    # Operators can be registered only once.
    if not can_change or names.uses("torch.library", within=node):
        return None
    return (
        f"{stored[0]} = {ast.unparse(node.value)}"
        if isinstance(node, ast.AnnAssign)
        else ast.unparse(node)
    )


def is_needed(statement: ast.stmt, read: set[str]) -> bool:
    """An import may register operators, so only those of annotations are ever left out."""
    if isinstance(statement, ast.ImportFrom) and statement.module in ("typing", "collections.abc"):
        return any((alias.asname or alias.name) in {*read, "*"} for alias in statement.names)
    return ast.unparse(statement) != "import torch"


def split_model(code: str, local_names: frozenset[str]) -> ModelSource:
    """`local_names` are those that the script's own statements bind."""
    names = PythonNames(code)
    tree = names.tree
    build, construction = plain_build(tree, local_names) or (
        None,
        syntax.parse_expression("build()"),
    )
    docstring = tree.body[:1] if ast.get_docstring(tree) is not None else []
    others = [
        node
        for node in tree.body
        if node is build or is_main_guard(node) or assigns_to(node, "DEVICE")
    ]
    left_out = [
        node for node in (*docstring, *leading_imports(tree), *others) if has_own_lines(node, tree)
    ]
    kept = [node for node in tree.body if node not in left_out]

    read = names_read([*kept, construction])
    imports = [node for node in left_out if is_import(node) and is_needed(node, read)]
    future = [node for node in imports if getattr(node, "module", None) == "__future__"]
    dropped = {number for node in left_out for number in lines_of(node)}
    body = "\n".join(
        line for number, line in enumerate(code.split("\n"), 1) if number not in dropped
    )
    resets = {reset: stored_names(node) for node in kept if (reset := reset_of(node, names))}
    unread = set() if "DEVICE" in read else {"DEVICE"}
    return ModelSource(
        future=list(map(ast.unparse, future)),
        imports=[ast.unparse(node) for node in imports if node not in future],
        body=re.sub(r"\n{4,}", "\n\n\n", body).strip("\n"),
        construction=ast.unparse(construction),
        resets=resets,
        names=global_names(code) - unread,
    )


def own_modules(bundle: Bundle) -> list[str]:
    """Statements that put the project's modules where the script can import them, if model.py
    imports any.
    """
    files = {
        path.relative_to(bundle.folder).as_posix(): path
        for path in own_files(bundle.folder)
        if path.suffix == ".py"
    }
    files = {
        name.removeprefix("original/"): path for name, path in files.items() if name != "model.py"
    }
    packages = {name.partition("/")[0].removesuffix(".py") for name in files}
    if not PythonNames(bundle.code).uses(*packages):
        return []
    lines = ["import pathlib", "import sys", "import tempfile", "", "MODULES = {"]
    for name, path in files.items():
        text = read_python(path)
        lines.append(
            f"    {name!r}: "
            + (repr(text) if "'''" in text else f"r'''\n{text.rstrip()}\n'''")
            + ","
        )
    return [
        *lines,
        "}",
        "sys.path.insert(0, tempfile.mkdtemp())",
        "for file, text in ((pathlib.Path(sys.path[0], name), text) for name, "
        "text in MODULES.items()):",
        "    file.parent.mkdir(parents=True, exist_ok=True)",
        '    file.write_text(text, encoding="utf-8")',
        "",
    ]
