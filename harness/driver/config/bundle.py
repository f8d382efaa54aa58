"""A bundle on disk, checked as far as is possible without running any of it."""

import ast
import contextlib
import functools
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from ...core import syntax
from ...core.files import decode_python, write_atomically
from ...core.flags import is_hand_written
from ...core.jobs import ScriptSpec
from ...core.python_names import PythonNames
from ..errors import InputError, NoAnswer
from ..files import digest_of, file_digest, read_bytes
from . import document, names
from .document import Document
from .schema import ReproFile, validate

SOURCE_LIMIT = 4 << 20
FLOAT_STORAGES = (b"FloatStorage", b"DoubleStorage", b"HalfStorage", b"BFloat16Storage")
NOT_INPUTS = ("repro.yaml", "repro.yml", "matrix.yaml", "matrix.yml")


@dataclass(frozen=True)
class Script:
    """What a repro was made from. It is also run as it was written."""

    spec: ScriptSpec
    requirements: tuple[str, ...]  # Its bundles may need fewer.
    unrecorded: str | None  # Why bundles do not hold all of its calls.
    recorded: bool  # False: the repro has no model.py, and is nothing but the script.
    others: "tuple[Bundle, ...]" = ()  # Those of its further compiled objects.
    variables: tuple[str, ...] = ()  # The names of those from --env.
    private_numbers: tuple[str, ...] = field(default=(), repr=False)  # Among their values.
    may_overlap: bool = False  # Whether several runs of it may go on at once.


@dataclass(frozen=True)
class Bundle:
    name: str
    folder: Path
    argument: str  # The REPRO as the user gave it.
    meta: ReproFile
    code: str
    digest: str  # Of all that can change a result.
    size: int
    document: Document = field(compare=False, repr=False)
    script: Script | None = None
    # A further compiled object of a script, whose first repro speaks for the whole.
    is_part: bool = False
    # The repro that this is a variant of, and whose report gets its findings.
    origin: "Bundle | None" = None

    @property
    def is_script_only(self) -> bool:
        return self.script is not None and not self.script.recorded

    @property
    def ranks(self) -> int | None:
        return self.script.spec.ranks if self.script else None

    def require_files(self) -> None:
        if self.script and not self.script.recorded:
            raise NoAnswer(
                f"{self.argument} could not be recorded as a bundle, "
                f"and this command needs one: {self.script.unrecorded}. `run`, `bisect` and "
                "`verify` take the script as it is. For a bundle, "
                "write model.py and input.pt (docs/bundles.md), or "
                "use repromatrix.capture in the program."
            )

    @functools.cached_property
    def has_triton_candidate(self) -> bool:
        sources = sources_of(self).values() if is_hand_written(self.meta.settings) else ()
        return any(PythonNames(code).uses("triton") for code in sources)

    def stores_floats(self) -> bool:
        """Whether its files visibly hold something to cast.

        Only their pickle's text is looked at.
        """
        for path in (self.folder / "input.pt", self.folder / "sd.pt"):
            try:
                with zipfile.ZipFile(path) as archive:
                    pickle = next(name for name in archive.namelist() if name.endswith("data.pkl"))
                    with archive.open(pickle) as entry:
                        pickled = entry.read(SOURCE_LIMIT)
            except (OSError, zipfile.BadZipFile, StopIteration):
                continue
            if any(storage in pickled for storage in FLOAT_STORAGES):
                return True
        return False


def read_python(path: Path) -> str:
    """Python source, in UTF-8, UTF-16 or the encoding that it declares."""
    try:
        return decode_python(read_bytes(path, SOURCE_LIMIT))
    except (SyntaxError, UnicodeError) as error:
        raise InputError(
            f"{path}: this is not UTF-8 or UTF-16 text ({error}). Save the file as UTF-8."
        ) from error


def check_syntax(code: str, name: str) -> ast.Module:
    try:
        return syntax.parse(code)
    except SyntaxError as error:
        raise InputError(
            f"{name}:{error.lineno or 1}:{error.offset or 1}: not valid Python: {error.msg}."
        ) from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{name}: not valid Python: {error}.") from error


def is_bundle(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("model.py", "input.pt", "repro.yaml"))


def is_foreign(folder: Path) -> bool:
    """Results, caches and virtualenvs that happen to lie inside a bundle are no part of it."""
    marks = (".repromatrix", "pyvenv.cfg")
    return folder.name.startswith((".", "__pycache__")) or any(
        (folder / mark).exists() for mark in marks
    )


def own_files(folder: Path) -> list[Path]:
    found: list[Path] = []
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_foreign(Path(parent, name)))
        visible = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        found += filter(Path.is_file, visible)
    return found


def sources_of(bundle: Bundle) -> dict[str, str]:
    """model.py and the modules beside it, by their paths in the bundle.

    A file that is no valid Python is left out.
    """
    found = {"model.py": bundle.code}
    for path in own_files(bundle.folder):
        name = path.relative_to(bundle.folder).as_posix()
        if (
            path.suffix == ".py"
            and name not in found
            and path.resolve().is_relative_to(bundle.folder.resolve())
        ):
            with contextlib.suppress(InputError):
                check_syntax(code := read_python(path), name)
                found[name] = code
    return found


def settings_file(folder: Path) -> Path | None:
    found = [
        path
        for path in sorted(folder.iterdir())
        if path.name.lower() in ("repro.yaml", "repro.yml")
    ]
    if len(found) > 1:
        raise InputError(f"{folder}: has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def write_meta(folder: Path, meta: Mapping[str, object]) -> None:
    """Writes the settings for a repro.yaml that is ours to lay out."""
    given = {
        key: value for key, value in {"format": 1, **meta}.items() if value not in ({}, [], "")
    }
    text = yaml.safe_dump(
        given, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110
    )
    write_atomically(settings_file(folder) or folder / "repro.yaml", text)


def bundle_name(wanted: str) -> str:
    name = names.label(wanted)
    if name in ("summary.md", "index.html"):
        raise ValueError(
            f"{name} is the name of a report, so a bundle cannot have it. Rename the folder."
        )
    return name


def read_model(path: Path) -> str:
    code = read_python(path)
    check_syntax(code, str(path))
    defined = PythonNames(code)
    if not defined.defines("build") and not defined.defines("*"):
        raise InputError(f"{path}: define build(), returning an nn.Module or another callable.")
    return code


def load_bundle(folder: Path, argument: str | None = None, name: str | None = None) -> Bundle:
    problems = [
        (
            f"{folder}: a bundle needs {needed}. `repromatrix add SCRIPT` makes a whole "
            "bundle from a script."
        )
        for needed in ("model.py", "input.pt")
        if not (folder / needed).is_file()
    ]
    code = ""
    meta = None
    written = Document(str(folder / "repro.yaml"), {})
    try:
        name = bundle_name(name or Path(os.path.abspath(folder)).name)
    except ValueError as error:
        problems.append(f"{folder}: {error}")
    try:
        if (folder / "model.py").is_file():
            code = read_model(folder / "model.py")
    except InputError as error:
        problems += error.problems
    try:
        if path := settings_file(folder):
            written = document.load(path)
        meta = validate(ReproFile, written)
    except InputError as error:
        problems += error.problems
    if problems or meta is None or name is None:
        raise InputError(*problems)
    inputs = [
        path
        for path in own_files(folder)
        if path.name.lower() not in NOT_INPUTS and path.suffix != ".md"
    ]
    contents = {path.relative_to(folder).as_posix(): file_digest(path) for path in inputs}
    digest = digest_of(contents, meta.train, meta.grad, meta.seed, meta.settings, meta.requirements)
    size = sum(path.stat().st_size for path in inputs)
    return Bundle(
        name, folder.absolute(), argument or str(folder), meta, code, digest, size, written
    )
