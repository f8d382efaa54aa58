"""Telling failing variants apart, so that one kind of failure does not hide the others."""

from __future__ import annotations

from dataclasses import replace

from ...core.failure_key import FailureKey
from ...core.variants import Change
from .attempts import Tried
from .validity import LARGE_SCALE
from .values import NOT_FINITE

PLAIN_VALUES = "values"


def cause_of(change: Change) -> str:
    if any(resize.is_broadcast for resize in change.sizes):
        return "broadcasting"
    if change.kind != "values":
        return change.kind
    if change.values in NOT_FINITE:
        return "values that are not finite"
    if (change.scale or 1) >= LARGE_SCALE or change.values == "spread":
        return "large values"
    return "small values" if (change.scale or 1) <= 1 / LARGE_SCALE else PLAIN_VALUES


def symptom_of(tried: Tried) -> FailureKey:
    """A kernel that misreads its operands' strides or shapes leaves their memory or not,
    by chance.
    """
    misreads = cause_of(tried.change) in ("layouts", "broadcasting") and tried.verdict == "diverges"
    return replace(tried.key, kind="") if misreads else tried.key


def distinct(failures: list[Tried]) -> list[Tried]:
    """The first of each kind.

    What fails with plain values also does with special ones, for the same reason.
    """
    with_plain_values = {
        symptom_of(tried) for tried in failures if cause_of(tried.change) == PLAIN_VALUES
    }
    first: dict[object, Tried] = {}
    for tried in failures:
        is_explained = tried.change.kind == "values" and symptom_of(tried) in with_plain_values
        first.setdefault(
            (PLAIN_VALUES if is_explained else cause_of(tried.change), symptom_of(tried)), tried
        )
    return list(first.values())
