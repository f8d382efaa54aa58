"""`pytest --repromatrix`: `watch` around each test. Unless it is asked for, it only adds its options and a marker."""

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

from .core.verdict import WORST_FIRST
from .core.words import count

if TYPE_CHECKING:
    from .api import Result, Watch

MARKER = "repromatrix_known"
MOST_LISTED = 10
Hook = Generator[None, Any, None]


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("repromatrix").addoption
    add("--repromatrix", action="store_true", help="judge every compiled call; a test in which one diverges fails")
    add("--repromatrix-every", type=int, default=1, metavar="N", help="judge each Nth call from a line")
    add("--repromatrix-memory", type=float, default=4e9, metavar="BYTES", help="the most that judging may take (4e9)")
    add("--repromatrix-bundles", default="repromatrix-bundles", metavar="DIR", help="where diverging calls are saved")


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


class Watching:
    """Runs where the tests do. What it finds travels on their reports, as plain data."""

    def __init__(self, config: pytest.Config) -> None:
        self.options, self.stack = config.option, contextlib.ExitStack()
        self.folder = config.invocation_params.dir / Path(config.option.repromatrix_bundles).expanduser()
        self.seen: Watch | None = None
        self.reported = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Hook:
        from .api import routing, watch  # Only now, since a conftest.py may set variables that torch reads.

        if self.seen is None:  # Finding the compiled functions takes a while, so it is done once.
            self.stack.enter_context(routing.diversion)
            logging.getLogger("repromatrix").disabled = True  # A test may assert that nothing is logged.
        self.reported = False
        with watch(every=self.options.repromatrix_every, memory=self.options.repromatrix_memory) as self.seen:
            yield

    def pytest_sessionfinish(self) -> None:
        self.stack.close()
        logging.getLogger("repromatrix").disabled = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Hook:
        report = (yield).get_result()
        if self.seen is None or report.when == "setup":
            return
        results, marker = self.seen.results, item.get_closest_marker(MARKER)
        diverging = [result for result in results if result.verdict == "diverges"]
        if diverging and not self.reported:
            self.reported = True
            if report.passed and (marker or hasattr(report, "wasxfail")):
                why = marker.kwargs.get("reason", *marker.args[:1]) if marker else report.wasxfail
                report.outcome, report.wasxfail = "skipped", str(why or diverging[0].reason)
            elif report.passed:
                report.outcome, report.longrepr = "failed", self.describe(item, diverging)
            elif report.failed:
                report.sections.append(("repromatrix", self.describe(item, diverging)))
        if report.when == "teardown":
            remarks = [f"{r.verdict}: {r.reason}" for r in results if not r and r.verdict != "diverges"][:1]
            if marker and results and all(results):
                remarks = [f"marked {MARKER}, but no call diverges"]
            verdicts = dict(collections.Counter(result.verdict for result in results))
            report.repromatrix = {"calls": self.seen.calls, "verdicts": verdicts, "remarks": remarks}

    def describe(self, item: pytest.Item, diverging: list[Result]) -> str:
        first, name = diverging[0], re.sub(r"\W+", "_", item.nodeid).strip("_")[-100:]
        more = f" ({count(len(diverging), 'call')} in all)" * (len(diverging) > 1)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):  # Another worker, or an earlier run, may have the name.
                with contextlib.suppress(FileExistsError):
                    (folder := self.folder / (f"{name}_{number}" if number > 1 else name)).mkdir()
                    break
            try:
                saved = f"Saved in {first.save(folder)}; `repromatrix triage` makes a report of it."
            except RuntimeError:
                folder.rmdir()
                raise
        except (RuntimeError, OSError) as error:
            saved = f"Not saved: {error}"
        return f"{first.place} diverges from eager{more}: {first.reason}\n{saved}"


class Summary:
    """Runs where the terminal is."""

    def __init__(self) -> None:
        self.calls = self.tests = 0
        self.verdicts = collections.Counter[str]()
        self.remarks: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := getattr(report, "repromatrix", None):
            self.calls += found["calls"]
            self.tests += bool(found["calls"])
            self.verdicts.update(found["verdicts"])
            self.remarks += [f"{report.nodeid}: {remark}" for remark in found["remarks"]]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("repromatrix")
        verdicts = ", ".join(f"{self.verdicts[v]:,} {v}" for v in WORST_FIRST if self.verdicts[v])
        judged = f"{sum(self.verdicts.values()):,} of {count(self.calls, 'compiled call')} judged"
        lines = [f"{judged}, in {count(self.tests, 'test')}: {verdicts or 'no verdicts'}"]
        lines += sorted(self.remarks)[: None if terminalreporter.verbosity > 0 else MOST_LISTED]
        if (left := len(self.remarks) + 1 - len(lines)) > 0:
            lines.append(f"and {left:,} more, which -v lists")
        for line in lines if self.calls else ["No test called anything compiled, so nothing was judged."]:
            terminalreporter.write_line(line)
