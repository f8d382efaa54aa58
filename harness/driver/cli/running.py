"""Commands that run the matrix and render its results."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from . import options


def shard_number(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> tuple[int, int] | None:
    found = re.fullmatch(r"(\d+)/(\d+)", value or "")
    if value is not None and not (found and 1 <= int(found[1]) <= int(found[2])):
        raise click.BadParameter("write it like 2/4, counting from 1.")
    return (int(found[1]), int(found[2])) if found else None


@click.command()
@click.argument("repros", nargs=-1, metavar="[REPRO]...")
@options.everything
@click.option("-k", "--select", multiple=True, metavar="GLOB", help="Only cells whose id matches.")
@click.option(
    "--list", "list_only", is_flag=True, help="Print the cells' ids; install and run nothing."
)
@options.varying
@options.budget
@click.option(
    "--trials",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Repeat each cell on N fresh inputs.",
)
@click.option("--rtol", type=click.FloatRange(0, 1e30), help="Add a column for your own tolerance.")
@click.option("--atol", type=click.FloatRange(0, 1e30), help="Likewise.")
@click.option("--force", is_flag=True, help="Run cells even where a stored result still holds.")
@click.option(
    "--no-script",
    is_flag=True,
    help="Do not write and verify a standalone script for each failure.",
)
@click.option(
    "-v", "--verbose", is_flag=True, help="With several repros, also print each one's conclusion."
)
@click.option(
    "--git-bisect",
    is_flag=True,
    help="Exit as `git bisect run` expects: 0 good, 1 bad, 125 untestable.",
)
@click.option(
    "--shard",
    callback=shard_number,
    metavar="I/N",
    help="Run only this share of the matrix; see `merge`.",
)
@click.option(
    "--host", default="local", metavar="NAME", help="Where cells run: local, the default, or slurm."
)
@click.option(
    "--slurm", is_flag=True, help="--host slurm: as job arrays, with -j the cores of each job."
)
@click.option("--partition", metavar="NAME", help="The Slurm partition.")
@click.option("--gpu-partition", metavar="NAME", help="The one for CUDA cells, if it is another.")
@click.option(
    "--batch",
    type=click.IntRange(1),
    default=50,
    metavar="N",
    help="Cells in one Slurm job. Default: 50.",
)
@options.several(
    "--sbatch", "KEY=VALUE", "A further option for sbatch, like account=research or time=120."
)
@options.junit
@options.as_json
def run(
    repros: tuple[str, ...], select: tuple[str, ...], list_only: bool, as_json: bool, **given: Any
) -> int:
    """Run the matrix, and write summary.md, index.html and an issue.md for each repro.

    Exit status: 0 nothing unexpected, 1 an unexpected divergence or crash, 2 bad input, 3 an
    incomplete answer.
    """
    from ..cells.plan import shard
    from ..hosts import HostOptions

    name = "slurm" if given["slurm"] else given["host"]
    host = HostOptions(
        name, given["partition"], given["gpu_partition"], given["batch"], given["sbatch"]
    )
    if name == "local" and (host.partition or host.gpu_partition or host.extra):
        raise click.UsageError("--partition, --gpu-partition and --sbatch go with --slurm.")
    with options.planner(given) as planner:
        plan = planner.plan(repros, select, run=not list_only)
        cells = shard(plan.cells, *given["shard"]) if given["shard"] else plan.cells
        # A shard may be empty, and still has a folder to merge.
        if list_only or (plan.cells and not cells):
            if not list_only:
                planner.runner.store.open()
            ids = "\n".join(cell.id for cell in cells)
            options.emit(
                as_json, lambda: {"cells": [cell.to_json() for cell in cells]}, lambda: ids
            )
            return min((error.status for error in plan.not_imported.values()), default=0)
        from ..workflows.matrix import run_matrix

        done = run_matrix(
            planner.runner,
            replace(plan, cells=cells),
            host,
            not (given["no_script"] or given["git_bisect"]),
        )
    if given["junit"]:
        from ...core.files import write_atomically
        from ..reports.junit import render_junit

        write_atomically(given["junit"], render_junit(done.results))
    options.emit(as_json, done.to_json, lambda: done.to_text(given["verbose"]))
    return done.git_bisect_status if given["git_bisect"] else done.status


@click.command()
@click.argument("folders", nargs=-1, required=True, type=options.PATH, metavar="DIR...")
@options.results
@options.junit
def merge(folders: tuple[Path, ...], results: Path, junit: Path | None) -> int:
    """Add the results of shards or other machines to yours, and render the reports. Runs nothing.

    Exits as `run` would have for all the cells together.
    """
    from ...core.files import write_atomically
    from ..console import Console
    from ..reports.ci import add_step_summary
    from ..reports.junit import render_junit
    from ..reports.summary import headline, render_summary
    from ..reports.write import write_reports
    from ..results.expectations import exit_status
    from ..results.merge import merge as merge_into
    from ..results.store import Store

    store = Store(results, Console().note)
    taken = merge_into(folders, store)
    merged = write_reports(store, Path())
    add_step_summary(render_summary(merged, Path()))
    if junit:
        write_atomically(junit, render_junit(merged))
    click.echo(f"Took {taken:,} cells. {headline(merged)} Report: {store.summary_path()}")
    return exit_status(
        (record, subject.meta.expected) for subject, records in merged for record in records
    )


@click.command()
@options.results
def report(results: Path) -> None:
    """Render the reports again from stored results. Runs nothing."""
    from ..console import Console
    from ..reports.write import write_reports
    from ..results.store import Store

    store = Store(results, Console().note)
    write_reports(store, Path())
    click.echo(store.summary_path())


COMMANDS = (run, merge, report)
