"""Uids that belong to one process tree at a time, across every daemon on the machine."""

import fcntl
import grp
import os
import pwd
import random
import struct
from contextlib import suppress

from sandboxd.errors import Refusal

RUNTIME_DIR = "/run/sandboxd"
# Above regular users and below subordinate ids, and small enough for tar's and ar's headers.
RESERVED = range(70_000, 100_000)


class Uid:
    """Also used as a gid. It is ours until `release`, or until this process dies."""

    def __init__(self) -> None:
        os.makedirs(RUNTIME_DIR, 0o755, exist_ok=True)
        self._lock = os.open(f"{RUNTIME_DIR}/uids.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        for _ in range(1000):
            self.number = random.choice(RESERVED)
            if not has_account(self.number):
                with suppress(BlockingIOError, PermissionError):
                    one_byte = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, self.number, 1, 0)
                    fcntl.fcntl(self._lock, fcntl.F_OFD_SETLK, one_byte)
                    return
        self.release()
        raise Refusal(f"no uid from {RESERVED[0]} to {RESERVED[-1]} is free; accounts must leave that range unused")

    def release(self) -> None:
        os.close(self._lock)


def has_account(number: int) -> bool:
    for look_up in (pwd.getpwuid, grp.getgrgid):
        with suppress(KeyError):
            look_up(number)
            return True
    return False
