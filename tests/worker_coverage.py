"""Under --cov, adds what the workers cover to the coverage of this process."""

import collections
import contextlib
import json
import tempfile
from pathlib import Path
from unittest import mock

import coverage
from repromatrix.driver.running import pool

COVERED_BOOT = Path(__file__).with_name("covered_boot.py")


@contextlib.contextmanager
def covered_workers():
    measuring = coverage.Coverage.current()
    if measuring is None:
        yield
        return

    with tempfile.NamedTemporaryFile("r") as log:

        def covered(command, *arguments, parent=pool.Parent, **options):
            if command[1] == str(pool.BOOT):  # Otherwise it is in the sandbox.
                python, boot, *rest = command
                folder = str(Path(coverage.__file__).parents[1])
                command = [python, str(COVERED_BOOT), boot, log.name, folder, *rest]
            return parent(command, *arguments, **options)

        with mock.patch.object(pool, "Parent", covered):
            yield

        arcs = collections.defaultdict(set)
        for line in log:
            for file, of_job in json.loads(line).items():
                arcs[file].update(map(tuple, of_job))
        measuring.get_data().add_arcs(arcs)
