"""Hides how many pipes, sockets and memory files an enclave made.

The kernel numbers them from two counters that any jail can read, by making one of its own. Each CPU takes a batch of
numbers at a time. After a question, numbers are used up until each counter has moved by one of a few amounts, and
every CPU is at the start of a batch.
"""

import os
from collections.abc import Callable, Iterator

BATCH = 1024
_MOST_CPUS = 1024
_BATCHES = (1 << 32) // BATCH  # after which a counter starts again


def level_for(batches: int) -> int:
    """0, 2, 8, 32 and so on. Few, yet never over four times the work that the enclave did."""
    level = 0
    while level < batches:
        level = 4 * level or 2
    return level


class Counter:
    def __init__(self, make: Callable[[], tuple[int, ...]], first: int) -> None:
        """`make` uses one number, and returns descriptors. `first` is the number that the first batch starts with."""
        self._make, self._first = make, first
        self._start = self._draw() // BATCH
        self._start += self._furthest()

    def level(self) -> None:
        level = level_for(moved := self._furthest())
        for _ in _on_each_cpu():
            while moved < level:  # others draw too, so it is read and not counted
                moved = max(moved + 1, self._since(self._finish_batch()))
            self._finish_batch()

    def _finish_batch(self) -> int:
        """Returns a number from the start of the next."""
        for _ in range(BATCH - 1 - self._draw() % BATCH):
            for fd in self._make():
                os.close(fd)
        return self._draw()

    def _furthest(self) -> int:
        """The counter itself: some CPU holds the batch that was taken last."""
        return max(self._since(self._draw()) for _ in _on_each_cpu())

    def _since(self, number: int) -> int:
        return (number // BATCH - self._start + _BATCHES // 2) % _BATCHES - _BATCHES // 2

    def _draw(self) -> int:
        fds = self._make()
        number = os.fstat(fds[0]).st_ino
        for fd in fds:
            os.close(fd)
        return number - self._first


def counters() -> list[Counter]:
    return [Counter(os.pipe, 1), Counter(lambda: (os.memfd_create(""),), 0)]


def _on_each_cpu() -> Iterator[None]:
    """All that an enclave could have chosen."""
    os.sched_setaffinity(0, range(_MOST_CPUS))
    for cpu in sorted(cpus := os.sched_getaffinity(0)):
        os.sched_setaffinity(0, [cpu])
        yield
    os.sched_setaffinity(0, cpus)
