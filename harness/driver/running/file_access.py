"""Which real files a job may change: our caches, and what --allow-write names."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...core.jobs import A, RecordScript, WatchScript
from ...core.protocol import FileAccess
from ..environments.environment import Environment
from .downloads import download_caches
from .task import Task
from .variables import passed_on_variables


def named_places(script_folder: Path, words: Iterable[str]) -> list[str]:
    """The places that a script's arguments and variables may name."""
    values = (word.rpartition("=")[2] for word in words)
    paths = [os.path.join(script_folder, os.path.expanduser(value)) for value in values]
    return [
        place for path in paths for place in (path, os.path.dirname(path)) if os.path.exists(place)
    ]


def packages_around(location: str) -> Path:
    """A source build may lie in the user's project, whose other files still get their overlay."""
    package = Path(location)
    return package.parent if package.parent.name in ("site-packages", "dist-packages") else package


def file_access(task: Task[A], environment: Environment, writable: Sequence[Path]) -> FileAccess:
    project = None
    places = [os.path.expanduser("~"), "/tmp", "/var/tmp"]
    if isinstance(task.job, RecordScript | WatchScript):
        project = Path(task.job.script.path).parent
        places += named_places(project, [*task.job.script.args, *task.environ.values()])

    # The libraries of torch must stay the very files that the parent has loaded, so no overlay may
    # cover them.
    # In an environment of our own, Python also keeps its bytecode there.
    packages = packages_around(environment.contents["location"])
    writable = [*writable, packages] if environment.managed else writable
    read_only = [] if environment.managed else [packages]
    if beneath := environment.contents.get("base_location"):
        read_only.append(packages_around(beneath))
    needed = [path.resolve() for path in (*writable, *filter(None, [project]))]
    # Linking a large cache takes a while. A bundle that needs only torch can still read it in its
    # view.
    may_download = project or task.requirements or not environment.managed
    variables = {**passed_on_variables(), **task.variables, **task.environ}
    downloads = download_caches(variables) if may_download else []
    resolved = map(Path.resolve, task.hidden)
    hidden = [str(path) for path in resolved if not any(one.is_relative_to(path) for one in needed)]
    return FileAccess(
        downloads=downloads,
        writable=[str(path) for path in writable if os.path.exists(path)],
        read_only=list(map(str, read_only)),
        project=str(project) if project else None,
        likely_places=places,
        hidden=hidden,
    )
