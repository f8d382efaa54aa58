"""Run an exported script as `python script.py` would. Its exit status is the job's."""

from __future__ import annotations

import os
import runpy
import sys
from typing import Any, NoReturn

from .internals import shortcuts
from .jobs import Job


def run_script(job: Job) -> NoReturn:
    shortcuts.pay_once_a_build()
    status: Any = 0
    sys.argv = [job["path"]]
    job.enter("script")
    try:
        runpy.run_path(job["path"], run_name="__main__")
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 2
    sys.stdout.flush()
    os._exit(status if isinstance(status, int) else 2)
