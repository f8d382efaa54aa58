"""A reason with the program's own messages and keys, for its user's terminal.

It is kept in the cache alone.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ...core.evidence import Evidence
from ...core.judge import judge
from ...core.private_text import CONCEALED, conceal
from ...core.serial import from_json, to_json
from ..files import cache_folder, digest_of, read_json, write_json
from ..results.record import Record


def without_marks(value: object) -> object:
    """Takes JSON. A failure lists the strings that are to be concealed in it."""
    if isinstance(value, dict):
        return {key: without_marks(part) for key, part in value.items() if key != "private"}
    return list(map(without_marks, value)) if isinstance(value, list) else value


def place_of(results: Path, record: Record) -> Path:
    return cache_folder() / "reasons" / f"{digest_of(results.absolute(), record.id)}.json"


def keep_own_reason(
    results: Path, measured: Record, public: Record, variables: Iterable[str]
) -> None:
    """The values of variables stay concealed, since a terminal may be a CI job's log."""
    if CONCEALED not in public.reason:
        return
    evidence = from_json(Evidence, without_marks(to_json(measured.evidence)))
    own = conceal(judge(evidence, cast=measured.dtype != "native").reason, variables)
    write_json(place_of(results, public), {"public": public.reason, "own": own})


def with_own_reason(results: Path, record: Record) -> Record:
    kept = (
        read_json(place_of(results, record), dict[str, str]) if CONCEALED in record.reason else None
    )
    return (
        replace(record, reason=record.reason.replace(kept["public"], kept["own"]))
        if kept
        else record
    )
