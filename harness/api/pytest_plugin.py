"""`pytest --repromatrix`: `watch` around each test.

Unless it is asked for, it only adds its options and a marker.
"""

from __future__ import annotations

import collections
import contextlib
import importlib.util
import itertools
import logging
import re
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..core.verdict import WORST_FIRST
from ..core.words import count

if TYPE_CHECKING:
    from .result import Result
    from .watching import Watch

MARKER = "repromatrix_known"
MOST_LISTED = 10
Hook = Generator[None, Any, None]


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("repromatrix").addoption
    add(
        "--repromatrix",
        action="store_true",
        help="judge every compiled call; a test in which one diverges fails",
    )
    add(
        "--repromatrix-every",
        type=int,
        default=1,
        metavar="N",
        help="judge each Nth call from a line",
    )
    add(
        "--repromatrix-memory",
        type=float,
        default=4e9,
        metavar="BYTES",
        help="the most that judging may take (4e9)",
    )
    add(
        "--repromatrix-bundles",
        default="repromatrix-bundles",
        metavar="DIR",
        help="where diverging calls are saved",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{MARKER}(reason): under --repromatrix, a diverging call is an expected failure"
    )
    if not config.getoption("repromatrix"):
        return
    if importlib.util.find_spec("torch") is None:
        raise pytest.UsageError("--repromatrix needs torch, which is not installed here")
    if config.getoption("repromatrix_every") < 1 or not config.getoption("repromatrix_memory") > 0:
        raise pytest.UsageError("--repromatrix-every and --repromatrix-memory must be above 0")
    config.pluginmanager.register(Watching(config))
    config.pluginmanager.register(Summary())


def remarks_on(item: pytest.Item, results: list[Result]) -> list[str]:
    """Returns the remarks for the summary, which names every test with a call that is no pass."""
    worst = min(results, key=lambda result: WORST_FIRST.index(result.verdict), default=None)
    if worst is None:
        return []
    if not worst:
        return [f"{worst.verdict}: {worst.reason}"]
    return [f"marked {MARKER}, but no call diverges"] if item.get_closest_marker(MARKER) else []


class Watching:
    """Runs where the tests do. What it finds travels on their reports, as plain data."""

    def __init__(self, config: pytest.Config) -> None:
        self.options = config.option
        self.stack = contextlib.ExitStack()
        self.folder = (
            config.invocation_params.dir / Path(config.option.repromatrix_bundles).expanduser()
        )
        self.seen: Watch | None = None
        self.reported = False
        self.description = ""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Hook:
        from ..engine.live_calls import routing

        # Only now, since a conftest.py may set variables that torch reads.
        from .watching import watch

        if self.seen is None:  # Finding the compiled functions takes a while, so it is done once.
            self.stack.enter_context(routing.diversion)
            # A test may assert that nothing is logged.
            logging.getLogger("repromatrix").disabled = True
        self.description = ""
        with watch(
            every=self.options.repromatrix_every, memory=self.options.repromatrix_memory
        ) as self.seen:
            yield

    def pytest_sessionfinish(self) -> None:
        self.stack.close()
        logging.getLogger("repromatrix").disabled = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """A rerun starts here.

        What diverged in an earlier attempt is still a divergence, and fails this one too.
        """
        self.reported = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Hook:
        report = (yield).get_result()
        if self.seen is None or (report.when == "setup" and report.passed):
            return
        diverging = [result for result in self.seen.results if result.verdict == "diverges"]
        if diverging and not self.reported:
            self.reported = True
            self.report_divergence(item, report, diverging)
        if report.when == "teardown":
            verdicts = dict(collections.Counter(result.verdict for result in self.seen.results))
            remarks = remarks_on(item, self.seen.results)
            report.repromatrix = {
                "calls": self.seen.calls,
                "verdicts": verdicts,
                "remarks": remarks,
            }

    def report_divergence(self, item: pytest.Item, report: Any, diverging: list[Result]) -> None:
        marker = item.get_closest_marker(MARKER)
        if report.failed:
            report.sections.append(("repromatrix", self.described(item, diverging)))
        elif marker or hasattr(report, "wasxfail"):
            why = marker.kwargs.get("reason", *marker.args[:1]) if marker else report.wasxfail
            report.outcome = "skipped"
            report.wasxfail = str(why or diverging[0].reason)
        else:  # Also where the test went on to skip itself.
            report.outcome = "failed"
            report.longrepr = self.described(item, diverging)

    def described(self, item: pytest.Item, diverging: list[Result]) -> str:
        """Describes the results once a test, so that its reruns save no further bundles."""
        self.description = self.description or self.describe(item, diverging)
        return self.description

    def describe(self, item: pytest.Item, diverging: list[Result]) -> str:
        first = diverging[0]
        name = re.sub(r"\W+", "_", item.nodeid).strip("_")[-100:]
        more = f" ({count(len(diverging), 'call')} in all)" if len(diverging) > 1 else ""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # Another worker, or an earlier run, may have the name.
            for number in itertools.count(1):
                with contextlib.suppress(FileExistsError):
                    (folder := self.folder / (f"{name}_{number}" if number > 1 else name)).mkdir()
                    break
            try:
                saved = (
                    f"Saved in {first.save(folder)}, with its real tensors; `repromatrix triage` "
                    "makes a report of it."
                )
            except RuntimeError:
                folder.rmdir()
                raise
        except (RuntimeError, OSError) as error:
            saved = f"Not saved: {error}"
        return f"{first.place} diverges from eager{more}: {first.reason}\n{saved}"


class Summary:
    """Runs where the terminal is."""

    def __init__(self) -> None:
        self.tests: dict[str, dict[str, Any]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := getattr(report, "repromatrix", None):
            # A rerun's figures include those of the attempts before it.
            self.tests[report.nodeid] = found

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("repromatrix")
        tests = {name: found for name, found in self.tests.items() if found["calls"]}
        calls = sum(found["calls"] for found in tests.values())
        counts = sum(
            (collections.Counter(found["verdicts"]) for found in tests.values()),
            collections.Counter[str](),
        )
        remarks = [
            f"{name}: {remark}" for name, found in tests.items() for remark in found["remarks"]
        ]
        verdicts = ", ".join(
            f"{counts[verdict]:,} {verdict}" for verdict in WORST_FIRST if counts[verdict]
        )
        judged = f"{sum(counts.values()):,} of {count(calls, 'compiled call')} judged"
        lines = [f"{judged}, in {count(len(tests), 'test')}: {verdicts or 'no verdicts'}"]
        lines += sorted(remarks)[: None if terminalreporter.verbosity > 0 else MOST_LISTED]
        if (left := len(remarks) + 1 - len(lines)) > 0:
            lines.append(f"and {left:,} more, which -v lists")
        for line in (
            lines if calls else ["No test called anything compiled, so nothing was judged."]
        ):
            terminalreporter.write_line(line)
