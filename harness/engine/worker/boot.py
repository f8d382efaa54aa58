"""Start the worker in an interpreter that does not have repromatrix installed."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

PACKAGE = "repromatrix_worker"


def load(module: str) -> Any:
    here = Path(__file__).resolve().parent
    # Our modules must not shadow those that a user's code imports.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location(PACKAGE, here.parents[1] / "__init__.py")
    assert spec is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{PACKAGE}.{module}")


if __name__ == "__main__":
    load(f"engine.worker.{sys.argv[1]}").main()
