"""Searching a process's memory for the made-up key."""

import re
from pathlib import Path

import psutil

from tests.caller import KEY, eventually


def holds_the_key(process):
    process.suspend()  # or it could unmap what is about to be read
    try:
        eventually(lambda: all(psutil.Process(each.id).status() == "stopped" for each in process.threads()))
        with open(f"/proc/{process.pid}/mem", "rb") as memory:
            for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw", Path(f"/proc/{process.pid}/maps").read_text()):
                memory.seek(int(start, 16))
                if KEY.encode() in memory.read(int(end, 16) - int(start, 16)):
                    return True
        return False
    finally:
        process.resume()
