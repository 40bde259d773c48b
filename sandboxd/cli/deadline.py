"""A bound on waiting for the daemon. One that hangs still takes connections, as does systemd for one that is broken."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from sandboxd.errors import Refusal


@contextmanager
def deadline(seconds: int) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise Refusal(f"there was no answer in {seconds} s")

    before = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
