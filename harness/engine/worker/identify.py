"""Print which torch build this interpreter has, without importing it."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import runpy
import sys
from pathlib import Path


def files_digest(root: Path) -> str:
    """Change whenever torch is rebuilt or edited, even under the same version string."""
    digest = hashlib.sha256()
    for folder, folders, files in os.walk(root, followlinks=True):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        if folder == str(root / "include" / "ATen"):
            # generated, and changes with the libraries
            folders[:] = [name for name in folders if name != "ops"]
        for name in sorted(files):
            path = os.path.join(folder, name)
            if os.path.exists(path):
                status = os.stat(path)
                digest.update(f"{path}:{status.st_size}:{status.st_mtime_ns}".encode())
    return digest.hexdigest()


def identify() -> dict[str, object]:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return {"problem": "torch is not installed there"}
    root = Path(spec.origin).parent
    if not (root / "version.py").exists():
        return {"problem": "its torch has not been built (torch/version.py is missing)"}
    version = runpy.run_path(str(root / "version.py"))
    found = ((dist.metadata["Name"], dist.version) for dist in importlib.metadata.distributions())
    return {
        "torch": version["__version__"],
        "commit": version.get("git_version"),
        "cuda": version.get("cuda") or version.get("hip"),
        "python": platform.python_version(),
        "packages": dict(
            sorted((name.lower().replace("_", "-"), number) for name, number in found if name)
        ),
        "files": files_digest(root),
        "location": str(root),
        "prefixes": [sys.prefix, sys.base_prefix],
    }


def main() -> None:
    print(json.dumps(identify()))
