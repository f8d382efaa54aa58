"""Working through a list on several threads, within the machine's cores, memory and GPUs."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ...errors import interrupted

POLL_SECONDS = 0.1
T = TypeVar("T")
R = TypeVar("R")


class Stopped(Exception):
    """The run was interrupted; what was under way has no result."""


class Budget:
    def __init__(self, cores: int, memory: int, gpus: Sequence[str]) -> None:
        self.total = (cores, memory)
        self.cores, self.memory = cores, memory
        self.gpus = list(gpus) or ["0"]  # A Jetson may have no nvidia-smi.
        self.changed = threading.Condition()

    @contextlib.contextmanager
    def claim(self, cores: int, memory: int, gpu: bool) -> Iterator[str | None]:
        """Yields the GPU that is the job's alone. A job too large for the machine gets all of it."""
        cores, memory = min(cores, self.total[0]), min(memory, self.total[1])
        with self.changed:
            self.changed.wait_for(
                lambda: self.cores >= cores and self.memory >= memory and (bool(self.gpus) or not gpu)
            )
            self.cores, self.memory = self.cores - cores, self.memory - memory
            card = self.gpus.pop(0) if gpu else None
        try:
            yield card
        finally:
            with self.changed:
                self.cores, self.memory = self.cores + cores, self.memory + memory
                self.gpus += [card] if card else []
                self.changed.notify_all()


def work_through(
    items: Sequence[T],
    work: Callable[[T], R],
    threads: int,
    group: Callable[[T], object] | None = None,
    prepare: Callable[[T], None] | None = None,
) -> list[R]:
    """Return the results in order. Each group is prepared once, and meanwhile other threads turn to other groups."""
    queues: dict[object, list[int]] = {}
    for index in reversed(range(len(items))):
        queues.setdefault(group(items[index]) if group else None, []).append(index)
    queues = dict(sorted(queues.items(), key=lambda entry: entry[1][-1]))
    ready: dict[object, bool] = {}
    results: dict[int, R] = {}
    failures: list[BaseException] = []
    changed = threading.Condition()

    def choose() -> tuple[object, int | None] | None:
        with changed:
            while queues and not failures:
                for key in [key for key in queues if ready.get(key) or prepare is None][:1]:
                    index = queues[key].pop()
                    if not queues[key]:
                        del queues[key]
                    return key, index
                for key in [key for key in queues if key not in ready][:1]:
                    ready[key] = False
                    return key, None
                changed.wait()
        return None

    def serve() -> None:
        try:
            while chosen := choose():
                key, index = chosen
                if index is not None:
                    results[index] = work(items[index])
                elif prepare:
                    prepare(items[queues[key][-1]])
                    with changed:
                        ready[key] = True
                        changed.notify_all()
        except BaseException as error:
            with changed:
                failures.append(error)
                changed.notify_all()

    workers = [threading.Thread(target=serve, daemon=True) for _ in range(min(threads, len(items)))]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            while worker.is_alive() and not interrupted.is_set():
                worker.join(POLL_SECONDS)
        if interrupted.is_set():
            raise KeyboardInterrupt
    except BaseException as error:
        failures.append(error)
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(items))]
