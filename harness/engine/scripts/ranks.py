"""Starting a script on several ranks, as `torchrun --nproc-per-node N` does, with every connection
on loopback.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from ..recording.main import rank_variables

POLL_SECONDS = 0.05


def start_rank(command: Sequence[str], rank: int, ranks: int, port: int) -> subprocess.Popen[bytes]:
    """As under torchrun, the launcher holds the store in which the ranks meet."""
    of_launcher = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    variables = {
        **os.environ,
        **rank_variables(rank, ranks, port),
        **of_launcher,
        "TORCHELASTIC_RUN_ID": "none",
    }
    return subprocess.Popen(command, env=variables)


def first_to_fail(running: list[subprocess.Popen[bytes]]) -> subprocess.Popen[bytes] | None:
    """Waits for that, or until all have ended."""
    while True:
        statuses = [process.poll() for process in running]
        failed = [process for process in running if process.returncode]
        if failed:  # A rank that is killed takes the others with it, and not the other way round.
            return min(failed, key=lambda process: process.returncode)
        if None not in statuses:
            return None
        time.sleep(POLL_SECONDS)


def run_ranks(path: str, args: Sequence[str], ranks: int) -> subprocess.Popen[bytes] | None:
    """Returns the rank that failed first, after which the others are ended."""
    import torch.distributed

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )
    running = [
        start_rank([sys.executable, path, *args], rank, ranks, port) for rank in range(ranks)
    ]
    try:
        return first_to_fail(running)
    finally:
        for process in running:
            process.kill()
            process.wait()
        del store
