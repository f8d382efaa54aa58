"""The last resort, where the kernel offers no protection: Python's own writes outside some folders
are refused.

What native code or a child process writes is not seen, so no script is run under this alone.
"""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...core.files import WRITING
from .mirror import ALWAYS_WRITABLE

# By audit event, the positions of the paths that it changes.
CHANGES = {
    **dict.fromkeys(
        ("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "shutil.rmtree"), (0,)
    ),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}


def forbid_writes_outside(allowed: Iterable[Path]) -> None:
    """Forbids such writes for the rest of this process."""
    folders = tuple(f"{folder.resolve()}/" for folder in (*allowed, *ALWAYS_WRITABLE))

    def require_allowed(given: object) -> None:
        if isinstance(given, (str, bytes, os.PathLike)):
            path = os.fsdecode(given)
            if not f"{os.path.realpath(path)}/".startswith(folders):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and details[2] & WRITING:
            require_allowed(details[0])
        elif event in CHANGES and not (event == "os.mkdir" and os.path.isdir(details[0])):
            for position in CHANGES[event]:
                require_allowed(details[position])

    sys.addaudithook(hear)
    from ..torch_private import before_saving  # Only now, since it imports torch.

    before_saving(require_allowed).start()
