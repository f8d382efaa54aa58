"""What each REPRO on the command line means."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from ..config.bundle import is_bundle
from ..errors import suggest
from .scripts import SUFFIXES


@dataclass
class Arguments:
    """Folders and files are kept with the argument that named them."""

    folders: dict[Path, str] = field(default_factory=dict)
    zips: dict[Path, str] = field(default_factory=dict)
    scripts: dict[Path, str] = field(default_factory=dict)
    selectors: list[str] = field(default_factory=list)  # Each narrows the repros that its first part names.


def bundles_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("[!.]*")) if path.is_dir() and is_bundle(path)]


def add_path(request: Arguments, path: Path, argument: str, problems: list[str]) -> None:
    if path.is_dir():
        inside = [] if is_bundle(path) else bundles_in(path) or bundles_in(path / "repros")
        request.folders.update({folder: str(folder) for folder in inside} or {path: argument})
    elif path.suffix.lower() == ".zip":
        request.zips[path] = argument
    elif (
        path.name == "model.py"
        and (path.parent / "input.pt").exists()
        and "def build(" in path.read_text(errors="replace")
    ):
        request.folders[path.parent] = argument
    elif path.suffix.lower() in SUFFIXES:
        request.scripts[path] = argument
    else:
        problems.append(
            f"{argument}: not a bundle, a .py script, a notebook or a .zip. `repromatrix add` also reads a saved issue."
        )


def read_arguments(
    arguments: Sequence[str], repros: Path, remembered: Callable[[str], str | None], problems: list[str]
) -> Arguments:
    """`remembered` gives the argument under which a repro of some name was last run."""
    request = Arguments()
    scripts = [path for path in sorted(repros.glob("[!._]*")) if path.suffix in SUFFIXES and path.is_file()]
    loose = {path.stem: str(path) for path in scripts if not (repros / path.stem).exists()}
    arguments = [
        loose.get(argument, argument) if not Path(argument[:200]).exists() else argument for argument in arguments
    ]
    known = {path.name: path for path in bundles_in(repros)}
    if not arguments:
        request.folders = {path: str(path) for path in known.values()} or ({Path(): "."} if is_bundle(Path()) else {})
        request.scripts = {path: str(path) for path in scripts}
        if not request.folders and not request.scripts:
            problems.append(
                f"there is no bundle in {repros}/. Name a script or a bundle, or start with `repromatrix init`."
            )
    paths = [argument for argument in arguments if len(argument) < 1000 and Path(argument).exists() and argument]
    for argument in paths:
        add_path(request, Path(argument), argument, problems)
    stems = {path.stem for path in (*request.scripts, *request.zips)} | {path.name for path in request.folders}
    for argument in (argument for argument in arguments if argument not in paths):
        head, _, rest = argument.partition("/")
        names = [head] if head in known else [name for name in known if fnmatchcase(name, head)]
        given = any(fnmatchcase(stem, head) or re.fullmatch(rf"{re.escape(stem)}(\.\d+)?", head) for stem in stems)
        earlier = None if names or given or not head or head.startswith(".") else remembered(head)
        if earlier and Path(earlier).expanduser().exists():
            add_path(request, Path(earlier).expanduser(), earlier, problems)
        elif not names and not given:
            hint = suggest(Path(argument).name, known)
            problems.append(f"{argument}: there is no such file, folder, bundle or cell. {hint}".strip())
        request.folders.update(
            {known[name]: argument if not rest and name == head else str(known[name]) for name in names}
        )
        request.selectors.append(argument)
    return request
