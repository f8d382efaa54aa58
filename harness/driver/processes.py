"""Child processes that cannot outlive the driver, however it ends."""

import contextlib
import os
import signal
import subprocess
import threading
from typing import Any

_running: set["Supervised"] = set()
_lock = threading.Lock()


class Supervised(subprocess.Popen[bytes]):
    """Leads its own process group. A watcher kills that group when our end of its pipe closes.

    `grace` is how many seconds the process gets, after the driver's death, to end its own children.
    """

    def __init__(self, command: list[str], grace: int = 0, **options: Any) -> None:
        super().__init__(command, start_new_session=True, **options)
        self.watcher = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; sleep {grace}; kill -9 -{self.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        with _lock:
            _running.add(self)

    def end(self) -> None:
        with _lock:
            if self not in _running:
                return
            _running.discard(self)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.watcher.kill()
        self.watcher.communicate()
        self.wait()

    def __exit__(self, *details: Any) -> None:
        self.end()
        super().__exit__(*details)


def end_all() -> None:
    with _lock:
        running = list(_running)
    for process in running:
        process.end()
