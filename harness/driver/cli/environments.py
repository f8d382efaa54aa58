"""Commands about the environments that cells run in."""

import time
from typing import TYPE_CHECKING, Any

import click

from ..errors import INCOMPLETE, InputError, suggest
from . import options

if TYPE_CHECKING:
    from ..environments.env_cache import CachedEnvironment


@click.group()
def envs() -> None:
    """Manage the environments, one for each torch release."""


def row_of(cached: "CachedEnvironment") -> dict[str, object]:
    environment = cached.described()
    return {
        "name": cached.name,
        "ready": cached.is_ready(),
        "torch": environment.contents["torch"] if environment else None,
        "python": str(cached.python),
        "last_used": time.strftime("%Y-%m-%d", time.localtime(cached.last_used())),
    }


@envs.command("list")
@options.as_json
def list_environments(as_json: bool) -> None:
    """Show those that are installed, least recently used first."""
    from ..environments import env_cache
    from ..files import cache_folder

    rows = list(map(row_of, env_cache.installed()))
    total = env_cache.total_usage()
    lines = [
        f"{r['name']:<32} {r['torch']:<28} used {r['last_used']}"
        if r["ready"]
        else f"{r['name']:<32} unfinished"
        for r in rows
    ]
    lines.append(f"{total / 2**30:.1f} GiB in {cache_folder()}")
    options.emit(as_json, lambda: {"environments": rows, "bytes": total}, lambda: "\n".join(lines))


@envs.command()
@click.argument("version", metavar="V")
@options.several("--with", "PACKAGE", "A further package to install.", "requirements")
@options.patch
@options.index
@options.disk_budget
def path(version: str, **shared: Any) -> None:
    """Print the interpreter of a release, building its environment if need be."""
    with options.planner({"torch": [version], **shared}) as planner:
        releases = (axes := planner.axes()).releases()
        axes.check()
        for release in releases:
            click.echo(planner.runner.pool.provider.get(release, planner.requirements).python)


@envs.command()
@click.argument("versions", nargs=-1, metavar="[V]...")
@options.disk_budget
def prune(versions: tuple[str, ...], disk_budget: int | None) -> None:
    """Remove the named environments, or enough to meet --disk-budget, or else all.

    Any in use is kept.
    """
    from ..environments import env_cache

    installed = env_cache.installed()
    chosen = [] if versions or disk_budget is not None else installed
    for version in versions:
        found = [
            p
            for p in installed
            if p.name == version or p.name.startswith((f"{version}-", f"{version}."))
        ]
        if not found:
            raise InputError(
                f"no environment is installed for {version}. "
                f"{suggest(version, (p.name for p in installed))}"
            )
        chosen = [*chosen, *found]
    for cached in chosen:
        click.echo(
            f"Removed {cached.name}."
            if env_cache.evict(cached)
            else f"Kept {cached.name}, which is in use."
        )
    for cached in env_cache.shrink_to(disk_budget) if disk_budget is not None else ():
        click.echo(f"Removed {cached.name}.")
    if chosen is installed and not env_cache.installed():
        env_cache.remove_caches()


@click.command()
@options.releases
@options.device
@options.running
@options.as_json
def doctor(as_json: bool, **shared: object) -> int:
    """Prove that a build can be judged on this machine: healthy programs pass, and planted faults
    are caught.

    `run` does this by itself, once for each build. Exit status: 0 all is well, 3 a check failed.
    """
    from ..workflows.doctor import check_builds

    with options.planner(shared) as planner:
        found = check_builds(planner)
    rows = [{"torch": one.torch, "device": one.device, **vars(one.check)} for one in found]
    lines = (
        f"{'ok' if r['ok'] else 'FAILED':<7}{r['torch']}/{r['device']} {r['name']}: {r['detail']}"
        for r in rows
    )
    options.emit(as_json, lambda: {"checks": rows}, lambda: "\n".join(lines))
    return 0 if all(one.check.ok for one in found) else INCOMPLETE


COMMANDS = (envs, doctor)
