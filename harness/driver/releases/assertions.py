"""Bisecting a script that compiles nothing, by whether its own assertions hold."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from ...core import run_words, syntax
from ...core.whole_runs import FreeRun
from ...core.words import sentence
from ..environments.releases import Release
from ..planning.planner import Planner
from ..sources.scripts import compiles_on
from ..whole_runs.command import scripts_of
from ..whole_runs.runs import ScriptRuns
from ..whole_runs.sides import RunSide, sides_of_releases
from . import search


def has_assertion(text: str) -> bool:
    return any(isinstance(node, ast.Assert) for node in ast.walk(syntax.parse(text)))


class AssertionProber:
    def __init__(self, runs: ScriptRuns, side: RunSide) -> None:
        self.runs = runs
        self.side = side
        self.pool = runs.measurer.pool
        self.repro = runs.bundle.name
        self.combination_names = [f"{side.device}/native/{side.flags}"]
        self.seen: dict[Release, FreeRun] = {}
        self.commits: dict[Release, str | None] = {}

    @classmethod
    def of(cls, planner: Planner, argument: str) -> "AssertionProber | None":
        """None unless the argument is such a script. It is run once to find out."""
        axes = planner.axes()
        request = planner.request(axes, [argument])
        scripts = [] if axes.problems else list(scripts_of(planner, request).values())
        if (
            len(scripts) != 1
            or not has_assertion(text := scripts[0].spec.text)
            or compiles_on(text)
        ):
            return None
        (side,) = sides_of_releases(planner, axes.releases()[-1:])
        script = scripts[0]
        planner.runner.pool.provider.approve(side.release, script.requirements, script.argument)
        prober = cls(ScriptRuns(planner.runner.measurer, script.unrecorded()), side)
        prober([side.release])
        return None if prober.seen[side.release].compiles else prober

    def side_on(self, release: Release) -> RunSide:
        return replace(self.side, name=f"torch {release.name}", release=release)

    def is_cheap(self, release: Release) -> bool:
        return self.pool.provider.exists(release, self.side.cell(self.runs.bundle).requirements)

    def __call__(self, releases: Sequence[Release]) -> list[search.State]:
        pending = [release for release in releases if release not in self.seen]
        for release in sorted(pending, key=self.is_cheap, reverse=True):
            side = self.side_on(release)
            self.seen[release] = self.runs.run(side)
            environment = self.runs.measurer.jobs.environment_of(side.cell(self.runs.bundle))
            self.commits[release] = environment.summary["commit"] if environment else None
            self.pool.release_environments()
        return [self.state(release) for release in releases]

    def state(self, release: Release) -> search.State:
        """Any other error says that the script cannot run there."""
        run = self.seen[release]
        if run.problem or run.ran_out_of_time:
            return None
        if not run.has_failed:
            return search.CLEAN
        failure = run.ending.failure
        if failure is None or failure.type != "AssertionError" or not run.ending.lines:
            return None
        return f"fails its assertion on line {run.ending.lines[-1]}"

    def confirm(self, release: Release) -> bool:
        return self.runs.run(self.side_on(release)).ending.is_like(self.seen[release].ending)

    def commit(self, release: Release) -> str | None:
        return self.commits[release]

    def behaviour(self, release: Release) -> str:
        state = self.state(release)
        return state if state and state != search.CLEAN else "passes its assertions"

    def why_untestable(self, release: Release) -> str:
        run = self.seen[release]
        why = "the time ran out" if run.ran_out_of_time else run.problem or run_words.fails(run)
        return self.runs.measurer.jobs.concealer(self.runs.bundle).text(sentence(why))
