"""What Python source refers to, read from its syntax tree.

Comments and like-sounding words do not count.
"""

import ast
from typing import Optional

from . import syntax


class PythonNames:
    def __init__(self, source: str) -> None:
        """Raises SyntaxError."""
        self.tree = syntax.parse(source)
        self.imports: dict[str, str] = {}  # The full name behind each name that an import binds.
        self.imported: set[str] = set()
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                self.note_import(node)
            elif isinstance(node, ast.ImportFrom):
                self.note_import_from(node)

    def note_import(self, node: ast.Import) -> None:
        for alias in node.names:
            package = alias.name.partition(".")[0]
            self.imports[alias.asname or package] = alias.name if alias.asname else package
            self.imported.add(alias.name)

    def note_import_from(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            self.imports[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            self.imported.add(f"{node.module}.{alias.name}")

    def full_name(self, node: ast.AST) -> Optional[str]:
        """Returns the dotted name of an imported name, or of an attribute of one."""
        if isinstance(node, ast.Name):
            return self.imports.get(node.id)
        if isinstance(node, ast.Attribute) and (owner := self.full_name(node.value)):
            return f"{owner}.{node.attr}"
        return None

    def uses(self, *modules: str, within: Optional[ast.AST] = None) -> bool:
        """Whether it imports or refers to one of these modules or functions, or to something in
        one.
        """
        names = {self.full_name(node) for node in ast.walk(within or self.tree)}
        if within is None:
            names.update(self.imported)
        prefixes = tuple(f"{module}." for module in modules)
        return any(f"{name}.".startswith(prefixes) for name in names)

    def mentions(self, name: str) -> bool:
        """Says whether the name occurs as a variable or an attribute."""
        return any(
            name in (getattr(node, "id", None), getattr(node, "attr", None))
            for node in ast.walk(self.tree)
        )

    def defines(self, name: str) -> bool:
        """By a definition, an assignment or an import."""
        for node in ast.walk(self.tree):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name == name:
                return True
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name:
                return True
        return name in self.imports

    def strings(self) -> list[str]:
        constants = (node.value for node in ast.walk(self.tree) if isinstance(node, ast.Constant))
        return [value for value in constants if isinstance(value, str)]


def assigns_to(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.Assign):
        return getattr(statement.targets[0], "id", None) == name
    return isinstance(statement, ast.AnnAssign) and getattr(statement.target, "id", None) == name
