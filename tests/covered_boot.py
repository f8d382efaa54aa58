"""Starts a worker as engine/worker/boot.py does, and appends what each of its jobs covers to a log.

A job's writes go to its private view, so the log is opened before any job starts.
"""

import json
import os
import runpy
import sys

boot, log, coverage_folder = sys.argv[1:4]
del sys.argv[1:4], sys.path[0]
sys.path.append(coverage_folder)
import coverage  # noqa: E402

sys.path.pop()
LOG = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
PACKAGE = os.path.normpath(os.path.join(boot, "../../.."))


def start():
    """A forked job starts anew, so that it reports only what it has run itself."""
    if running := coverage.Coverage.current():
        running.stop()
    measuring = coverage.Coverage(None, config_file=False, branch=True, include=f"{PACKAGE}/*")
    measuring.set_option("run:disable_warnings", ["no-data-collected", "trace-changed"])
    measuring.start()


def report_and_exit(status, exit=os._exit):
    try:
        data = coverage.Coverage.current().get_data()
        arcs = {file: data.arcs(file) for file in data.measured_files()}
        os.write(LOG, f"{json.dumps(arcs)}\n".encode())
    finally:
        exit(status)


start()
os.register_at_fork(after_in_child=start)
os._exit = report_and_exit
runpy.run_path(boot, run_name="__main__")
