"""The system calls behind a private view of the files.

Python 3.9 has none of them. Each raises OSError.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
MS_RDONLY = 1
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_MOVE = 0x2000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_SLAVE = 0x80000
# What a remount has to repeat, by its flag in statvfs and in mount.
LOCKED_FLAGS = {2: 2, 4: 4, 8: 8, 1024: 1024, 2048: 2048, 4096: 1 << 21}
AT_FDCWD = -100
AT_RECURSIVE = 0x8000
MOUNT_ATTR_RDONLY = 1
PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION = 0x20080522

# Calls this recent have the same number on every architecture.
SYS_MOUNT_SETATTR = 442
SYS_LANDLOCK_CREATE_RULESET = 444
SYS_LANDLOCK_ADD_RULE = 445
SYS_LANDLOCK_RESTRICT_SELF = 446

# Landlock's rights, from linux/landlock.h.
WRITE_FILE = 1 << 1
MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
MOVE_BETWEEN_FOLDERS = 1 << 13
TRUNCATE = 1 << 14  # From version 3.
ASK_VERSION = 1
RULE_PATH_BENEATH = 1


def call(function: str, *arguments: int | bytes | None) -> int:
    if sys.platform != "linux":
        raise OSError("this system is not Linux")
    converted = [
        ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments
    ]
    result = int(getattr(ctypes.CDLL(None, use_errno=True), function)(*converted))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def enter_mount_namespace(receives_mounts: bool = False) -> bool:
    """Returns whether that took a user namespace, as it does for anyone but root."""
    try:
        call("unshare", CLONE_NEWNS)
        in_user_namespace = False
    except PermissionError:
        enter_user_namespace()
        in_user_namespace = True
    call("mount", None, b"/", None, MS_REC | (MS_SLAVE if receives_mounts else MS_PRIVATE), None)
    return in_user_namespace


def enter_user_namespace() -> None:
    """The process keeps its own user and group. No others exist there."""
    user = os.geteuid()
    group = os.getegid()
    call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def drop_capabilities() -> None:
    """Whoever makes a user namespace has all of them there, and could write to a read-only file."""
    call("capset", struct.pack("=Ii", CAPABILITY_VERSION, 0), bytes(24))


def mount(kind: str, target: Path, options: str = "") -> None:
    call("mount", kind.encode(), bytes(target), kind.encode(), 0, options.encode())


def bind(source: Path, target: Path, recursive: bool = True) -> None:
    flags = MS_BIND | MS_REC if recursive else MS_BIND
    call("mount", bytes(source), bytes(target), None, flags, None)


def make_read_only(tree: Path) -> None:
    attributes = struct.pack("=4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
    try:
        call(
            "syscall",
            SYS_MOUNT_SETATTR,
            AT_FDCWD,
            bytes(tree),
            AT_RECURSIVE,
            attributes,
            len(attributes),
        )
    except OSError as error:  # Neither gVisor nor Linux before 5.12 has that call.
        if error.errno != errno.ENOSYS:
            raise
        for place in (place for place in mount_points() if place.is_relative_to(tree)):
            remount_read_only(place)


def remount_read_only(place: Path) -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):  # Nobody can reach it, then.
        flags = os.statvfs(place).f_flag
        kept = sum(flag for reported, flag in LOCKED_FLAGS.items() if flags & reported)
        if not flags & os.ST_RDONLY:
            try:
                call(
                    "mount", None, bytes(place), None, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, None
                )
            except PermissionError as error:
                raise OSError(f"{place} cannot be made read-only") from error


def change_root(root: Path) -> None:
    """Moving the mount first lets the script make namespaces of its own, which a bare chroot
    forbids.
    """
    os.chdir(root)
    call("mount", b".", b"/", None, MS_MOVE, None)
    os.chroot(".")
    os.chdir("/")


def mounts() -> Iterator[tuple[Path, bool, bool]]:
    """Each place, whether it is mounted for writing, and whether it is an automount's."""
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        place, options = line.split()[4:6]
        unescaped = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), place)
        yield Path(os.fsdecode(unescaped)), options.startswith(b"rw"), b" - autofs " in line


def mount_points() -> dict[Path, bool]:
    """With whether each can be written to. Of several at one place, the last hides the others."""
    return {
        place: is_writable and not is_automount for place, is_writable, is_automount in mounts()
    }


def automounts() -> list[Path]:
    """The folders in which a file system is mounted once it is looked into, other than the kernel's
    own.
    """
    latest = {place: is_automount for place, _, is_automount in mounts()}
    return [
        place
        for place, is_automount in latest.items()
        if is_automount and not place.is_relative_to("/proc")
    ]


def landlock_version() -> int:
    return call("syscall", SYS_LANDLOCK_CREATE_RULESET, None, 0, ASK_VERSION)


def forbid_writes_outside(allowed: Iterable[Path]) -> None:
    """Forbids such writes for this process and all that it starts, for good."""
    version = landlock_version()
    file_rights = WRITE_FILE | (TRUNCATE if version >= 3 else 0)
    folder_rights = file_rights | MAKE_AND_REMOVE | MOVE_BETWEEN_FOLDERS
    handled = struct.pack("=Q", folder_rights)
    rules = call("syscall", SYS_LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    for path in allowed:
        handle = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", folder_rights if path.is_dir() else file_rights, handle)
        call("syscall", SYS_LANDLOCK_ADD_RULE, rules, RULE_PATH_BENEATH, rule, 0)
        os.close(handle)
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("syscall", SYS_LANDLOCK_RESTRICT_SELF, rules, 0)
    os.close(rules)
