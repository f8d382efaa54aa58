"""Telling failing variants apart, so that one kind of failure does not hide the others."""

from __future__ import annotations

from ..core.variants import Change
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
    is_ordinary = 1 / LARGE_SCALE < (change.scale or 1) < LARGE_SCALE and change.values != "spread"
    return PLAIN_VALUES if is_ordinary else "magnitudes"


def distinct(failures: list[Tried]) -> list[Tried]:
    """The first of each kind. What fails with plain values also does with special ones, for the same reason."""
    with_plain_values = {tried.key for tried in failures if cause_of(tried.change) == PLAIN_VALUES}
    first: dict[object, Tried] = {}
    for tried in failures:
        is_explained = tried.change.kind == "values" and tried.key in with_plain_values
        first.setdefault((PLAIN_VALUES if is_explained else cause_of(tried.change), tried.key), tried)
    return list(first.values())
