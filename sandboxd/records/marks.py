"""Which records the index of runs must read again, so that a run need not open the store.

A mark is an empty file, STATE/unindexed/UID.RUN.RANDOM. Each change makes its own, and the indexer removes only those
that it saw before it read the record. Until the index is first used there is no such directory, and no mark.
"""

import os
import re
import shutil
from contextlib import suppress

MAX_MARKS = 200_000
_NAME = re.compile(r"([0-9]+)\.([0-9a-f-]{24})\.[0-9a-f]+")


class Marks:
    def __init__(self, state: str) -> None:
        self.directory = f"{state}/unindexed"

    def add(self, uid: int | str, run_id: str) -> None:
        with suppress(OSError):
            os.close(os.open(f"{self.directory}/{uid}.{run_id}.{os.urandom(4).hex()}", os.O_WRONLY | os.O_CREAT, 0o600))

    def read(self) -> dict[tuple[int, str], list[str]]:
        """The names of the marks, by owner and run."""
        found: dict[tuple[int, str], list[str]] = {}
        with suppress(FileNotFoundError):
            for name in filter(None, map(_NAME.fullmatch, os.listdir(self.directory))):
                found.setdefault((int(name[1]), name[2]), []).append(name[0])
        return found

    def give_up_if_unread(self) -> None:
        """They outlive their records. Without the directory, the next reader goes through all records again."""
        with suppress(OSError):
            if len(os.listdir(self.directory)) > MAX_MARKS:
                shutil.rmtree(self.directory)

    def remove(self, names: list[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(f"{self.directory}/{name}")
