"""A repro's name in the results, which must not take the place of another repro's."""

import os
import re
from pathlib import Path

from ..config.names import LONGEST_NAME
from ..files import cache_folder, digest_of, read_json, write_json
from ..results.store import Store


class ResultNames:
    def __init__(self, store: Store) -> None:
        self.store = store

    def memo(self, name: str) -> Path:
        """The memo lies in the cache, since it holds an absolute path."""
        return cache_folder() / "origins" / f"{digest_of(self.store.folder.absolute(), name)}.json"

    def origin(self, name: str) -> Path | None:
        """The file or folder whose results have this name, if there still is one."""
        if not (self.store.of(name) / "repro.json").exists():
            return None
        known = read_json(self.memo(name), str)
        if known is None and (subject := self.store.subject(name)):
            known = os.path.realpath(subject.argument)
        return Path(known) if known and os.path.exists(known) else None

    def name_for(self, wanted: str, path: Path) -> str:
        """expB/train.py is called train-expB where expA/train.py is train."""
        path = path.resolve()
        folder = re.sub(r"[^A-Za-z0-9_]+", "_", path.parent.name).strip("_")
        suffixes = ["", *([f"-{folder[:20]}"] if folder else []), f"-{digest_of(path)[:8]}"]
        names = [wanted[: LONGEST_NAME - len(suffix)] + suffix for suffix in suffixes]
        own = [name for name in names if self.origin(name) == path]
        return (own or [name for name in names if self.origin(name) is None] or names[-1:])[0]

    def claim(self, name: str, path: Path) -> None:
        if read_json(self.memo(name), str) != str(path.resolve()):
            write_json(self.memo(name), str(path.resolve()))
