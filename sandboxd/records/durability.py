"""Gets records onto the disk: room for their end is taken ahead, and a thread syncs them."""

import ctypes
import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sandboxd import linux

SYNC_SECONDS = 1
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_KEEP_SIZE = 1

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def reserve(fd: int, start: int, end: int) -> bool:
    """Takes blocks beyond a file's end, where no other writer can have them. False only if the disk has none."""
    return _fallocate(fd, _KEEP_SIZE, start, end - start) == 0 or ctypes.get_errno() not in NO_ROOM


def sync_paths(*paths: str) -> None:
    """Files and directories, those that exist. Blocks."""
    for path in paths:
        with suppress(FileNotFoundError), linux.closing(os.open(path, os.O_RDONLY)) as fd:
            os.fsync(fd)


class Syncer:
    """Runs what it was asked to within SYNC_SECONDS. Its thread lives only while there is work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._due: set[Callable[[], None]] | None = None

    def soon(self, sync: Callable[[], None]) -> None:
        with self._lock:
            if self._due is None:
                self._due = set()
                threading.Thread(target=self._work, daemon=True).start()
            self._due.add(sync)

    def _work(self) -> None:
        while True:
            time.sleep(SYNC_SECONDS)
            with self._lock:
                due, self._due = self._due, set() if self._due else None
            if not due:
                return
            for sync in due:
                sync()
