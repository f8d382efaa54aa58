"""Write harness/driver/config/torch_table.json from the newest patch of every supported minor
release.
"""

import json
from typing import Any

from repromatrix.core.jobs import ListFlags
from repromatrix.driver.config.flags import TABLE
from repromatrix.driver.console import Console
from repromatrix.driver.environments.releases import Release, newest_patches
from repromatrix.driver.running.pool import PoolSettings, open_pool
from repromatrix.driver.running.scheduling import work_through
from repromatrix.driver.running.task import Task


def main() -> None:
    with open_pool(PoolSettings(), Console()) as pool:
        versions = pool.provider.indexes.versions(fresh=True)
        minors = newest_patches(versions)
        tasks = [Task(Release.of(version), ListFlags()) for version in minors]
        answers = work_through(
            tasks, lambda task: pool.perform(task).value(task.release.name), pool.jobs
        )
    flags: dict[str, dict[str, Any]] = {}
    for version, answer in zip(minors, answers, strict=True):
        minor = f"{version.major}.{version.minor}"
        for name, kind in answer.types.items():
            entry = flags.setdefault(name, {"first": minor, "types": []})
            entry.update(last=minor, types=sorted({*entry["types"], kind}))
    rows = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(flags[name], sort_keys=True)}" for name in sorted(flags)
    )
    backends = sorted({backend for answer in answers for backend in answer.backends})
    head = (
        f'"releases": {json.dumps([str(version) for version in versions])},\n"backends": '
        f"{json.dumps(backends)}"
    )
    TABLE.write_text(f'{{\n{head},\n"flags": {{\n{rows}\n}}\n}}\n', encoding="utf-8")


if __name__ == "__main__":
    main()
