"""Two ordinary things that a view cannot do by itself, and that Python and torch.save are therefore
helped with.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...core.files import WRITING
from ...core.protocol import Context
from . import Originals


class LinkedFiles:
    """A large file is a link to the original, which cannot be written to.

    It becomes a file when it is opened so.
    """

    def __init__(self, context: Context) -> None:
        self.originals = Originals(context)
        self.writable = (
            [Path(path).resolve() for path in context.files.writable] if context.files else []
        )

    def hear(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and details[2] & WRITING:
            self.before_writing(details[0], keep_contents=not details[2] & os.O_TRUNC)

    def before_writing(self, given: object, keep_contents: bool = False) -> None:
        if not isinstance(given, (str, bytes, os.PathLike)) or not os.path.islink(given):
            return
        path = os.fsdecode(given)
        name = self.originals.name(
            os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        )
        original = os.readlink(path)
        is_ours = original == self.originals.readable_at(name)
        if (
            not is_ours
            or not os.path.isfile(original)
            or any(map(Path(name).is_relative_to, self.writable))
        ):
            return
        with contextlib.suppress(OSError):  # The write itself then fails, and says why.
            os.unlink(path)
            if keep_contents:
                shutil.copy2(original, path)


def moving_folders(rename: Callable[..., None]) -> Callable[..., None]:
    """Without root, an overlay cannot rename a folder that was there before.

    It can be copied and removed.
    """

    @functools.wraps(rename)
    def rename_or_move(src: Any, dst: Any, **options: object) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            if (
                error.errno != errno.EXDEV
                or options
                or not os.path.isdir(src)
                or os.path.lexists(dst)
            ):
                raise
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)

    return rename_or_move


def assist(context: Context) -> LinkedFiles:
    """The caller still has to pass on what torch.save is about to write,
    which no audit hook hears.
    """
    linked = LinkedFiles(context)
    sys.addaudithook(linked.hear)
    os.rename = moving_folders(os.rename)
    os.replace = moving_folders(os.replace)
    return linked
