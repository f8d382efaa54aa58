"""An environment that is another one with a patch over its torch. The other one is only ever read.

It is a virtualenv that holds a copy of torch's Python files and headers, with links to its
libraries. Every other package comes from the environment beneath.
"""

import re
import shutil
import subprocess
from pathlib import Path

from ...core.files import write_atomically
from ..errors import InputError, MachineError
from .environment import BOOT, Contents, Environment, read_contents
from .patch_file import FileChange, Hunk, Patch

LINKED_FOLDERS = ("lib", "bin", "test")
INCLUDE = re.compile(r'#\s*include\s*[<"]([\w./+-]+)[>"]')


def places_of(wanted: tuple[str, ...], lines: list[str], first: int) -> list[int]:
    starts = (start for start in range(first, len(lines)) if wanted and lines[start] == wanted[0])
    return [start for start in starts if tuple(lines[start : start + len(wanted)]) == wanted]


def place_of(hunk: Hunk, lines: list[str], first: int, shift: int) -> int:
    """A pull request is made against main, so its lines have usually moved.

    Their text has to be the same.
    """
    if not hunk.old and not lines:
        return 0
    if not hunk.old:
        raise ValueError(
            "has no lines of context to show where it belongs. Make the diff without -U0"
        )
    places = places_of(hunk.old, lines, first)
    if hunk.line - 1 + shift in places:
        return hunk.line - 1 + shift
    if len(places) == 1:
        return places[0]
    if places:
        raise ValueError(
            f"fits in {len(places)} places. Make the diff with more context, such as git diff -U10"
        )
    if places_of(hunk.new, lines, first):
        raise ValueError("is in that release already")
    raise ValueError("does not match the code of that release. Try a newer one, or --torch nightly")


def patched_lines(lines: list[str], change: FileChange) -> list[str]:
    stripped = [line.rstrip() for line in lines]
    result: list[str] = []
    done = 0
    shift = 0
    for hunk in change.hunks:
        try:
            start = place_of(hunk, stripped, done, shift)
        except ValueError as error:
            raise ValueError(f"the hunk at line {hunk.line} of {change.name} {error}") from error
        result += [*lines[done:start], *hunk.new]
        done = start + len(hunk.old)
        shift = start - (hunk.line - 1)
    return [*result, *lines[done:]]


class PatchedPackage:
    """The changes are held in memory, so that nothing is written unless all of them apply."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.changed: dict[str, str | None] = {}  # None: removed.

    def text(self, path: str) -> str | None:
        return self.changed[path] if path in self.changed else self.original(path)

    def original(self, path: str) -> str | None:
        file = self.folder / path
        return (
            file.read_text(encoding="utf-8", errors="surrogateescape") if file.is_file() else None
        )

    def apply(self, change: FileChange) -> None:
        # Git copies a file as it was before the diff.
        read = self.original if change.is_copy else self.text
        text = read(change.source) if change.source else ""
        if text is None:
            raise ValueError(f"that release has no {change.name}")
        if change.target and change.target != change.source and self.text(change.target):
            raise ValueError(f"{change.name} is in that release already")
        lines = patched_lines(text.removesuffix("\n").split("\n") if text else [], change)
        if change.source and not change.is_copy:
            self.changed[change.source] = None
        if change.target:
            self.changed[change.target] = "".join(f"{line}\n" for line in lines)

    def headers_of_generated_code(self) -> set[str]:
        """Returns the headers that inductor names, and all that they include.

        Any other header is compiled only into torch itself.
        """
        generators = (self.folder / "_inductor" / "codegen").rglob("*")
        waiting = [
            str(path.relative_to(self.folder))
            for path in generators
            if path.suffix in (".py", ".h", ".cpp")
        ]
        inductors = (self.folder / "include" / "torch" / "csrc" / "inductor").rglob("*.h")
        waiting += [str(path.relative_to(self.folder)) for path in inductors]
        found = set()
        while waiting:
            if (path := waiting.pop()) not in found:
                found.add(path)
                waiting += [f"include/{name}" for name in INCLUDE.findall(self.text(path) or "")]
        return found


def unused_headers(patch: Patch, patched: PatchedPackage) -> list[str]:
    used = patched.headers_of_generated_code() if patch.headers else set()
    return [
        f"{patch.name}: {change.name} takes effect only in a native build, "
        "since inductor's code does not include it. "
        "Build PyTorch with the patch, and pass --python."
        for change in patch.headers
        if change.target not in used
    ]


def patched_files(patch: Patch, package: Path, release: str) -> dict[str, str | None]:
    patched = PatchedPackage(package)
    problems = []
    for change in patch.changes:
        try:
            patched.apply(change)
        except ValueError as error:
            problems.append(f"{patch.name} does not apply to torch {release}: {error}.")
    if problems := problems or unused_headers(patch, patched):
        raise InputError(*problems)
    return patched.changed


def copy_package(source: Path, target: Path) -> None:
    target.mkdir(parents=True)
    for entry in source.iterdir():
        if entry.name in LINKED_FOLDERS or entry.suffix in (".so", ".dylib"):
            (target / entry.name).symlink_to(entry)
        elif entry.is_dir():
            shutil.copytree(entry, target / entry.name, ignore_dangling_symlinks=True)
        else:
            # With its time, so that its bytecode stays valid.
            shutil.copy2(entry, target / entry.name)


def build_patched(folder: Path, base: Environment, patch: Patch) -> Contents:
    original = Path(base.contents["location"])
    changed = patched_files(patch, original, base.contents["torch"].partition("+")[0])
    package = folder / "site-packages" / "torch"
    command = [str(base.python), "-E", str(BOOT), "layer", str(folder), str(package.parent)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise MachineError(f"{base.python} cannot make a virtualenv: {done.stderr.strip()[-300:]}")
    copy_package(original, package)
    for path, text in changed.items():
        if text is None:
            (package / path).unlink(missing_ok=True)
        else:
            write_atomically(package / path, text.encode(errors="surrogateescape"))

    contents = read_contents(str(folder / "bin" / "python"))
    if Path(contents["location"]) != package:
        raise MachineError(
            f"{base.python} imports torch from a source tree. Apply the patch there instead."
        )
    contents["prefixes"] += [*base.contents["prefixes"], str(original.parent)]
    return {
        **contents,
        "patch": patch.digest,
        "base": base.identity,
        "base_location": str(original),
    }
