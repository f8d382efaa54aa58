"""Working through a list on several threads, within the machine's cores, memory and GPUs."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, Literal, TypeVar

from ..errors import interrupted

POLL_SECONDS = 0.1
# Bytes for a small job: CUDA's context and libraries, autotuning's buffers and its tensors.
SHARE_OF_A_CARD = 6 << 30
CardUse = Literal["share", "whole"]
T = TypeVar("T")
R = TypeVar("R")


class Stopped(Exception):
    """The run was interrupted; what was under way has no result."""


class Budget:
    def __init__(self, cores: int, memory: int, gpus: Mapping[str, int]) -> None:
        """`gpus` has each card's memory.

        One of which that is not known, as on a Jetson, serves one job at a time.
        """
        self.total = (cores, memory)
        self.cores = cores
        self.memory = memory
        self.shares = {
            card: max(size // SHARE_OF_A_CARD, 1) for card, size in (gpus or {"0": 0}).items()
        }
        self.free_shares = dict(self.shares)
        self.waiting_for_cards = 0  # While a job waits for a whole card, no other takes a share.
        self.changed = threading.Condition()

    def at_once(self, gpu: bool) -> int:
        """How many small jobs can run side by side."""
        return min(self.total[0], sum(self.shares.values())) if gpu else self.total[0]

    def free_card(self, use: CardUse) -> str | None:
        if use == "whole":
            return next(
                (card for card, free in self.free_shares.items() if free == self.shares[card]), None
            )
        emptiest = max(self.free_shares, key=self.free_shares.__getitem__)
        return emptiest if self.free_shares[emptiest] and not self.waiting_for_cards else None

    @contextlib.contextmanager
    def claim(self, cores: int, memory: int, use: CardUse | None) -> Iterator[str | None]:
        """Yields the job's GPU. A job too large for the machine gets all of it."""
        cores = min(cores, self.total[0])
        memory = min(memory, self.total[1])

        def can_start() -> bool:
            return (
                self.cores >= cores
                and self.memory >= memory
                and (use is None or self.free_card(use) is not None)
            )

        with self.changed:
            self.waiting_for_cards += use == "whole"
            self.changed.wait_for(can_start)
            self.waiting_for_cards -= use == "whole"
            self.cores -= cores
            self.memory -= memory
            card = self.free_card(use) if use else None
            taken = {card: self.shares[card] if use == "whole" else 1} if card else {}
            self.free_shares.update(
                {card: self.free_shares[card] - shares for card, shares in taken.items()}
            )
            self.changed.notify_all()
        try:
            yield card
        finally:
            with self.changed:
                self.cores += cores
                self.memory += memory
                self.free_shares.update(
                    {card: self.free_shares[card] + shares for card, shares in taken.items()}
                )
                self.changed.notify_all()


class WorkQueue(Generic[T, R]):
    """Each group of items is prepared once, and meanwhile other threads turn to other groups."""

    def __init__(
        self,
        items: Sequence[T],
        work: Callable[[T], R],
        group: Callable[[T], object] | None,
        prepare: Callable[[T], None] | None,
    ) -> None:
        self.items = items
        self.work = work
        self.prepare = prepare
        # The numbers of each group's items.
        self.waiting: dict[object, collections.deque[int]] = {}
        for number, item in enumerate(items):
            self.waiting.setdefault(group(item) if group else None, collections.deque()).append(
                number
            )
        self.unprepared = list(self.waiting) if prepare else []
        self.ready = set() if prepare else set(self.waiting)
        self.results: dict[int, R] = {}
        self.failures: list[BaseException] = []
        self.changed = threading.Condition()

    def next_step(self) -> Callable[[], None] | None:
        """Waits while every group that is left is being prepared.

        None once there is nothing more to do.
        """
        with self.changed:
            while self.waiting and not self.failures:
                if ready := [group for group in self.waiting if group in self.ready]:
                    return functools.partial(self.do_item, self.take_from(ready[0]))
                if self.unprepared:
                    return functools.partial(self.prepare_group, self.unprepared.pop(0))
                self.changed.wait()
        return None

    def take_from(self, group: object) -> int:
        number = self.waiting[group].popleft()
        if not self.waiting[group]:
            del self.waiting[group]
        return number

    def do_item(self, number: int) -> None:
        self.results[number] = self.work(self.items[number])

    def prepare_group(self, group: object) -> None:
        assert self.prepare
        self.prepare(self.items[self.waiting[group][0]])
        with self.changed:
            self.ready.add(group)
            self.changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self.changed:
            self.failures.append(error)
            self.changed.notify_all()

    def serve(self) -> None:
        try:
            while step := self.next_step():
                step()
        except BaseException as error:
            self.fail(error)


def wait_for(threads: list[threading.Thread]) -> None:
    for thread in threads:
        while thread.is_alive() and not interrupted.is_set():
            thread.join(POLL_SECONDS)
    if interrupted.is_set():
        raise KeyboardInterrupt


def work_through(
    items: Sequence[T],
    work: Callable[[T], R],
    threads: int,
    group: Callable[[T], object] | None = None,
    prepare: Callable[[T], None] | None = None,
) -> list[R]:
    """Return the results in order, or raise the first exception."""
    queue = WorkQueue(items, work, group, prepare)
    workers = [
        threading.Thread(target=queue.serve, daemon=True) for _ in range(min(threads, len(items)))
    ]
    try:
        for worker in workers:
            worker.start()
        wait_for(workers)
    except BaseException as error:
        queue.fail(error)
    if queue.failures:
        raise queue.failures[0]
    return [queue.results[number] for number in range(len(items))]
