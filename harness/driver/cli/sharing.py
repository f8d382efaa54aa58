"""Commands that write something to hand on."""

from pathlib import Path

import click

from ..console import printable
from ..errors import INCOMPLETE
from . import options


@click.command()
@click.argument("repro")
@click.option("-o", "--output", type=options.PATH, required=True, metavar="FILE.py")
@click.option("--pytest", is_flag=True, help="Write it as a regression test.")
@click.option(
    "--upstream",
    is_flag=True,
    help="Write that test as PyTorch's own in test/inductor are written.",
)
@options.everything
def export(repro: str, output: Path, pytest: bool, upstream: bool, **shared: object) -> int:
    """Write one script that needs only torch, and verify it in a new process."""
    from ..workflows import scripts

    with options.planner(shared) as planner:
        made = scripts.export(
            planner, repro, output, "upstream" if upstream else "pytest" if pytest else "script"
        )
    click.echo(printable(f"Wrote {output} ({made.script.count(chr(10))} lines). {made.status}"))
    return INCOMPLETE if made.problem else 0


@click.command()
@click.argument("repro")
@click.option("-o", "--output", type=options.PATH, metavar="FILE.zip", help="Default: <repro>.zip.")
@options.everything
def pack(repro: str, output: Path | None, **shared: object) -> None:
    """Zip the bundle, script, results, generated code and TORCH_TRACE log, for attaching to an
    issue.
    """
    from ..workflows import scripts

    with options.planner(shared) as planner:
        click.echo(scripts.pack(planner, repro, output))


@click.command()
@click.argument("kind", type=click.Choice(["matrix", "repro"]))
def schema(kind: str) -> None:
    """Print the JSON Schema of matrix.yaml or repro.yaml, for an editor."""
    import json

    from ..config.json_schema import json_schema

    click.echo(json.dumps(json_schema(kind), sort_keys=True))


COMMANDS = (export, pack, schema)
