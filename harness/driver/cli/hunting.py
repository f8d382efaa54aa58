"""The command that looks for bugs which nobody has met yet."""

from typing import Any

import click

from . import options
from .running import shard_number


@click.command()
@options.releases
@options.device
@options.flags
@options.several("--ops", "NAMES", "Only programs with one of these operators: amin,cumsum.")
@click.option(
    "--budget", type=options.SECONDS, default=600, metavar="S", help="Seconds in all. Default: 600."
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="The same seed gives the same programs.",
)
@click.option(
    "--shard", callback=shard_number, metavar="I/N", help="Only this share of the seed's programs."
)
@options.results
@options.config
@options.limits
@options.env
@options.index
@options.disk_budget
@options.as_json
def hunt(ops: tuple[str, ...], as_json: bool, **given: Any) -> int:
    """Generate programs, and write a bundle, a verified script and an issue.md for each distinct
    failure.

    Exit status: 0 nothing new, 1 a failure that matches no known bug, 2 bad input, 3 an incomplete
    answer.
    """
    from ..hunting import target as hunt_planning
    from ..hunting.findings import HuntResult
    from ..hunting.hunt import Hunt, HuntOptions

    with options.planner(
        {name: value for name, value in given.items() if name not in ("budget", "seed")}
    ) as planner:
        runner = planner.runner
        target = hunt_planning.target_of(planner)
        hunt_planning.require_compiler(runner.pool, target)
        templates = hunt_planning.templates_file(runner.pool, target)
        operators = hunt_planning.operator_names(ops, templates)
        chosen = HuntOptions(given["budget"], given["seed"], operators, given["shard"] or (1, 1))
        result = HuntResult.of(
            runner.store, Hunt(runner, planner.matrix.folder, target, templates, chosen).run()
        )
    options.emit(as_json, result.to_json, result.to_text)
    return result.status


COMMANDS = (hunt,)
