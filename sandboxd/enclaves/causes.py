"""The operator's record of a run's questions. It holds what enclaves wrote, so only root reads it."""

import os
from datetime import UTC, datetime

import msgspec
from msgspec import Struct, field

from sandboxd import linux

FILE = "enclaves.jsonl"  # in a run's record, and never served or exported
# Any jail can see how much of the disk is free, so the line of an admitted question always takes this much.
LINE_BYTES = 32 << 10


class Entry(Struct, omit_defaults=True):
    tool: str
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    repository: str | None = None
    bits: int = 0  # that were paid
    seconds: float = 0  # of work, before the padding
    answer: str | None = None
    cause: str | None = None
    errors: str | None = None  # the end of its standard error
    credits: float = 0


def append(record: str, entry: Entry) -> None:
    line = msgspec.json.encode(entry).ljust(LINE_BYTES - 1 if entry.bits else 0) + b"\n"
    with linux.closing(os.open(f"{record}/{FILE}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)) as file:
        os.write(file, line)
