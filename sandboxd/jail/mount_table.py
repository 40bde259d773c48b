"""The host's mounts, as /proc/self/mountinfo lists them."""

import os
import re
from typing import NamedTuple


class HostMount(NamedTuple):
    device: str
    root: str  # the part of its filesystem that it shows
    at: str
    kind: str
    options: str


def read_mounts() -> list[HostMount]:
    """The topmost mount at each place."""
    mounts: dict[str, HostMount] = {}
    with open("/proc/self/mountinfo", "rb") as table:
        for line in os.fsdecode(table.read()).split("\n")[:-1]:
            fields = line.split(" ")
            root, at = (_unescape(path) if "\\" in path else path for path in fields[3:5])
            mounts[at] = HostMount(fields[2], root, at, fields[-3], fields[-1])
    return list(mounts.values())


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
