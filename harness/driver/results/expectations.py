"""What repro.yaml declares, and the exit status that follows."""

from collections.abc import Iterable, Sequence

from ...core.verdict import CLEAN, FAILING, INCOMPLETE, Verdict
from .. import errors
from ..cells.cell import Coordinates, matches
from ..config.schema import Expectation
from .record import Record


def declared(expected: Sequence[Expectation], cell: Coordinates) -> Verdict | None:
    """The first rule that matches decides."""
    return next((rule.verdict for rule in expected if matches(rule, cell)), None)


def is_surprise(record: Record, expected: Sequence[Expectation]) -> bool:
    return record.verdict in FAILING and declared(expected, record) != record.verdict


def is_unanswered(record: Record, expected: Sequence[Expectation]) -> bool:
    if record.verdict == "error":
        return True
    return record.verdict in INCOMPLETE and declared(expected, record) != record.verdict


def exit_status(
    cells: Iterable[tuple[Record, Sequence[Expectation]]], demanded_devices: Sequence[str] = ()
) -> int:
    cells = list(cells)
    if any(is_surprise(record, expected) for record, expected in cells):
        return errors.FINDING
    unanswered = any(is_unanswered(record, expected) for record, expected in cells)
    ran = {
        device
        for record, _ in cells
        if record.verdict in CLEAN | FAILING
        for device in record.devices
    }
    return errors.INCOMPLETE if unanswered or not ran or set(demanded_devices) - ran else 0


def git_bisect_status(records: Sequence[Record]) -> int:
    """1 is bad, 0 is good, and 125 tells git that this commit cannot be tested."""
    verdicts = {record.verdict for record in records}
    if verdicts & FAILING:
        return 1
    return 0 if verdicts & CLEAN and not verdicts & INCOMPLETE else 125
