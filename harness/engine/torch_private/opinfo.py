"""Torch's own table of operators, with the samples that its tests call them with."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import types
import unittest
from typing import Any


def operator_table() -> list[Any]:
    """Importing it changes torch's global state, so the process is then unfit for anything else."""
    # Only torch's TestCase derives from it, and none is run.
    if importlib.util.find_spec("expecttest") is None:
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    return list(importlib.import_module("torch.testing._internal.common_methods_invocations").op_db)
