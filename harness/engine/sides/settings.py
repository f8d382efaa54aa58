"""Putting a flag set in force. core/flags.py says what each flag means."""

from __future__ import annotations

import torch

from ...core import flags
from ...core.failures import Unavailable


def backend_switch(key: str) -> tuple[object, str]:
    *owners, name = key.split(".")[1:]
    owner: object = torch
    for child in owners:
        owner = getattr(owner, child, None)
    if not hasattr(owner, name):
        raise Unavailable(f"torch {torch.__version__} lacks {key}")
    return owner, name


def execute(statements: list[str]) -> None:
    exec("\n".join(statements), {"torch": torch})


def apply_shared(settings: flags.Settings) -> None:
    """Set what eager and compiled both see."""
    for key in settings:
        if key.startswith("torch.backends."):
            # Assigning to a name that this release lacks would silently do nothing.
            backend_switch(key)
    execute(flags.shared_statements(settings))
