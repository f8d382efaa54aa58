"""Reading a diff against PyTorch's repository, and finding where each of its files lies in an
installed torch.
"""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from unidiff import patch as unified
from unidiff.errors import UnidiffParseError

from ..errors import InputError
from ..files import read_text

SIZE_LIMIT = 16 << 20
NO_FILE = "/dev/null"
HEADERS = (".h", ".hpp", ".cuh")
# Where the repository's headers are installed, within the package.
HEADER_FOLDERS = {
    "torch/csrc/": "include/torch/csrc/",
    "torch/headeronly/": "include/torch/headeronly/",
    "torch/include/": "include/",
    "aten/src/ATen/": "include/ATen/",
    "c10/": "include/c10/",
}
TESTS_AND_DOCS = re.compile(
    r"(test|docs|benchmarks|\.\w+|torch/testing/_internal|aten/src/ATen/test|c10/test"
    r"|tools/(test|linter))/.*"
    r"|.*\.(md|rst|pyi|pyi\.in)|\.[^/]+|CODEOWNERS|mypy[^/]*\.ini|pyrefly\.toml|pytest\.ini"
)
NATIVE_SOURCES = re.compile(
    r"(torch/(csrc|lib|headeronly|include)|aten|c10|caffe2|cmake|third_party|tools|torchgen)/.*"
    r"|(.*/)?CMakeLists\.txt|setup\.py|[^/]*\.bzl"
)


MOVES = re.compile(r"(?m)^(rename|copy) from ")
# From the first line of a mail to the last `---` before its own diff.
MESSAGE = re.compile(
    r"(?ms)^From [0-9a-f]{40} Mon Sep 17 00:00:00 2001\n(?:(?!^From [0-9a-f]{40} Mon).)*^---\n"
    r"(?= \S|\n)"
)
BINARY_DATA = re.compile(
    r"(?m)^(?P<head>diff --git (?P<old>\S+) (?P<new>\S+)\n(?:(?!diff --git|--- ).+\n)*?)"
    r"GIT binary patch\n(?:(?:literal|delta) \d+\n(?:.+\n)*\n)+"
)
ONLY_IN = re.compile(r"Only in (.+): (.+)")
LEFT_OVER = re.compile(r"__pycache__$|\.(pyc|orig|rej|swp)$|~$")


@dataclass(frozen=True)
class Hunk:
    line: int  # From 1, in the file as the diff's author had it.
    old: tuple[str, ...]  # Without white space at their ends, which editors and mail add or drop.
    new: tuple[str, ...]


@dataclass(frozen=True)
class FileChange:
    name: str  # In the repository.
    source: str | None  # In the package. None: the file is new.
    target: str | None  # None: it is removed.
    hunks: tuple[Hunk, ...]
    is_copy: bool = False  # The source stays as well.


@dataclass(frozen=True)
class Patch:
    digest: str  # SHA-256 of its text, so that a copy which Windows saved is the same patch.
    name: str = field(compare=False)
    changes: tuple[FileChange, ...] = field(compare=False, repr=False)
    left_out: tuple[str, ...] = field(compare=False)  # Tests and docs.

    @property
    def headers(self) -> list[FileChange]:
        return [change for change in self.changes if (change.target or "").startswith("include/")]


def repository_path(written: str) -> str | None:
    """Returns the path without git's a/ and b/, or the two folders that `diff -r` was given."""
    path = written.strip().strip('"')
    if path == NO_FILE:
        return None
    first, _, rest = path.partition("/")
    is_prefix = len(first) == 1 or (
        rest.startswith("torch/") and first not in ("", "..", "test", "docs", "tools")
    )
    return rest if is_prefix else path


def leaves_repository(path: str) -> bool:
    return path.startswith("/") or ".." in PurePosixPath(path).parts


def place_in_package(path: str) -> str:
    """Raises ValueError with the reason for a file that cannot be laid over an
    installed release.
    """
    if leaves_repository(path):
        raise ValueError(
            "lies outside the torch package. Make the diff in the root of PyTorch's repository."
        )
    for folder, installed in HEADER_FOLDERS.items():
        if path.startswith(folder) and path.endswith(HEADERS):
            return installed + path.removeprefix(folder)
    if NATIVE_SOURCES.fullmatch(path):
        raise ValueError(
            "takes effect only in a native build. Build PyTorch with the patch, and pass --python."
        )
    if not path.startswith("torch/"):
        raise ValueError(
            "lies outside the torch package. Take it out of the diff if the fix does not need it."
        )
    return path.removeprefix("torch/")


def hunk_of(parsed: unified.Hunk) -> Hunk:
    old, new = (
        tuple(line.value.rstrip() for line in side)
        for side in (parsed.source_lines(), parsed.target_lines())
    )
    return Hunk(parsed.source_start, old, new)


def change_of(file: unified.PatchedFile) -> FileChange:
    source = repository_path(file.source_file)
    target = repository_path(file.target_file)
    header = "".join(file.patch_info or ())
    # Only git renames. `diff -u x.py x_fixed.py` is a change to x.py, and `diff -u x.py.orig x.py`
    # one to x.py too.
    if source and target and source != target and not MOVES.search(header):
        source = target = target if is_backup_of(source, target) else source
    places = [path and place_in_package(path) for path in (source, target)]
    if file.is_binary_file or file.is_symlink:
        raise ValueError("is a binary file or a link. Only changes to text files can be applied.")
    is_new = source is None or [(hunk.source_start, hunk.source_length) for hunk in file] == [
        (0, 0)
    ]
    hunks = tuple(map(hunk_of, file))
    return FileChange(
        target or source or "",
        None if is_new else places[0],
        places[1],
        hunks,
        "\ncopy from " in header,
    )


def is_backup_of(source: str, target: str) -> bool:
    is_named_after_it = PurePosixPath(source).name.startswith(PurePosixPath(target).stem)
    is_longer = len(PurePosixPath(source).name) > len(PurePosixPath(target).name)
    is_other_copy = not source.startswith("torch/") or (is_named_after_it and is_longer)
    return target.startswith("torch/") and is_other_copy


def as_plain_diff(text: str) -> str:
    """Returns the patch without the messages of `git format-patch`, which may quote a diff, and its
    binary data.

    The lines stay.
    """

    def blank(found: re.Match[str]) -> str:
        return "\n" * found[0].count("\n")

    def as_notice(found: re.Match[str]) -> str:
        notice = f"{found['head']}Binary files {found['old']} and {found['new']} differ\n"
        return notice + "\n" * (found[0].count("\n") - notice.count("\n"))

    return BINARY_DATA.sub(as_notice, MESSAGE.sub(blank, text))


def unlisted_files(path: Path, text: str) -> list[str]:
    """`diff -r` only names a file that one side lacks, and a fix would then be tried without it."""
    problems = []
    for number, line in enumerate(text.split("\n"), 1):
        found = ONLY_IN.fullmatch(line)
        name = repository_path(f"{found[1].rstrip('/')}/{found[2]}") if found else None
        if name and not TESTS_AND_DOCS.fullmatch(name) and not LEFT_OVER.search(name):
            problems.append(
                f"{path}:{number}: the diff names {name} without its text. "
                "Make it again with diff -ruN."
            )
    return problems


def read_patch(path: Path) -> Patch:
    text = read_text(path, SIZE_LIMIT)
    try:
        files = unified.PatchSet(as_plain_diff(text))
    except UnidiffParseError as error:
        raise InputError(
            f"{path} is not a valid unified diff ({str(error).strip()}). "
            "Save it again from git diff."
        ) from error
    changes = []
    left_out = []
    problems = unlisted_files(path, text)
    for file in files:
        name = repository_path(file.target_file) or repository_path(file.source_file) or ""
        if TESTS_AND_DOCS.fullmatch(name) and not leaves_repository(name):
            left_out.append(name)
            continue
        try:
            changes.append(change_of(file))
        except ValueError as error:
            problems.append(f"{path}:{file.diff_line_no}: {name} {error}")
    if problems:
        raise InputError(*problems)
    if not changes:
        found = (
            "changes only tests and docs"
            if left_out
            else "holds no diff. Save the output of git diff in it"
        )
        raise InputError(f"There is nothing to apply: {path} {found}.")
    return Patch(
        hashlib.sha256(text.encode()).hexdigest(),
        str(path),
        tuple(changes),
        tuple(dict.fromkeys(left_out)),
    )
