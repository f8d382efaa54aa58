"""A job's own download caches: links to all that the user has, and to what earlier jobs have
downloaded.

So a script finds its models, and can neither overwrite nor delete the user's. What it downloads
lands in its folder.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from ...core.protocol import Context, DownloadCache
from .copying import entries_of

PIECES = "xet"  # Hugging Face writes there while it downloads.


def link_tree(source: str, target: str) -> None:
    """A link within the cache, as from a snapshot to its blob, stays what it is."""
    os.makedirs(target, exist_ok=True)
    with contextlib.suppress(OSError), os.scandir(source) as entries:
        for entry in entries:
            place = os.path.join(target, entry.name)
            if entry.is_dir(follow_symlinks=False):
                if entry.name != ".locks" and not os.path.isfile(place):
                    link_tree(entry.path, place)
            elif not os.path.lexists(place):
                leads_to = os.readlink(entry.path) if entry.is_symlink() else ""
                os.symlink(
                    leads_to if leads_to.startswith("..") and entry.is_file() else entry.path, place
                )


def provide(context: Context, caches: Iterable[DownloadCache]) -> None:
    for cache in caches:
        home = context.downloads / cache.variable
        for source in (cache.users, cache.ours):
            link_tree(os.path.join(source, cache.part), str(home / cache.part))
        for entry in entries_of(Path(cache.users)):  # Such as a token, or data sets.
            if entry.name != PIECES and not os.path.lexists(home / entry.name):
                (home / entry.name).symlink_to(entry)
        os.environ[cache.variable] = str(home)
