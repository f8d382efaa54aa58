"""Hugging Face's and torch.hub's caches.

The user's are only read, and what a job downloads is kept in ours.
"""

import contextlib
import os
from pathlib import Path

from ...core.protocol import Context, DownloadCache
from ..files import cache_folder

# By the variable that moves each: its name in the user's cache folder.
CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch"}
MODELS = "hub"


def download_caches(variables: dict[str, str]) -> list[DownloadCache]:
    users_caches = Path(variables.get("XDG_CACHE_HOME") or "~/.cache")
    ours = cache_folder() / "downloads"
    caches = []
    for variable, name in CACHES.items():
        users = Path(variables.get(variable) or users_caches / name).expanduser().absolute()
        caches.append(DownloadCache(variable, str(users), str(ours / name), MODELS))
    if models := variables.get("HF_HUB_CACHE"):
        users = Path(models).expanduser().absolute()
        caches.append(
            DownloadCache("HF_HUB_CACHE", str(users), str(ours / CACHES["HF_HOME"] / MODELS), "")
        )
    return caches


def is_new(path: Path, relative: Path, sources: list[str]) -> bool:
    is_unfinished = path.suffix in (".incomplete", ".partial", ".lock")
    leads_outside = path.is_symlink() and os.path.isabs(os.readlink(path))
    return (
        not is_unfinished
        and not leads_outside
        and not any(os.path.lexists(Path(one, relative)) for one in sources)
    )


def keep_downloads(context: Context) -> None:
    """Keeps the downloads only of a job that has connected to something.

    What any other has put there is its own work.
    """
    reads = context.path("reads")
    if not context.files or not reads.is_file() or b"socket.connect" not in reads.read_bytes():
        return
    for cache in context.files.downloads:
        home = context.downloads / cache.variable
        files = [
            Path(folder, name) for folder, _, names in os.walk(home / cache.part) for name in names
        ]
        for path in sorted(files, key=Path.is_symlink):  # A link comes after what it leads to.
            relative = path.relative_to(home)
            if is_new(path, relative, [cache.users, cache.ours]):
                with contextlib.suppress(OSError):
                    target = cache.ours / relative
                    target.parent.mkdir(parents=True, exist_ok=True)
                    path.rename(target)
