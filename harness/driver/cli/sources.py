"""Commands that bring repros in."""

from pathlib import Path

import click

from ..errors import INCOMPLETE
from . import options


@click.command()
@click.argument("source")
@click.option("--to", type=options.PATH, metavar="DIR", help="Default: repros/<stem>.")
@click.option(
    "--block",
    type=click.IntRange(1),
    metavar="N",
    help="Which script of an issue that has several.",
)
@options.releases
@options.running
def add(source: str, to: Path | None, block: int | None, **shared: object) -> int:
    """Make a bundle of a script, a saved issue,
    a zip or a GitHub issue's URL. The script is run.
    """
    from ..workflows import adding

    with options.planner(shared) as planner:
        folders, whole = adding.add(planner, source, to, block)
    click.echo("\n".join(map(str, folders)))
    return 0 if whole else INCOMPLETE


@click.command()
@click.argument("folder", type=options.PATH, default=".")
def init(folder: Path) -> None:
    """Start a matrix.yaml and an example in your own repository. Nothing is overwritten."""
    from ..config.flags import table
    from ..workflows import adding

    written = adding.init(folder, table().releases[-2:])
    click.echo("\n".join(f"Wrote {path}." for path in written) or "Both files exist already.")
    click.echo("Next: repromatrix run")


COMMANDS = (add, init)
