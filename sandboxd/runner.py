"""Finding the Actions runner among a process's ancestors, which works when sudo has emptied the environment."""

import os
from collections.abc import Iterator
from contextlib import suppress


def runners_above(pid: int) -> Iterator[str]:
    """Their directories."""
    with suppress(OSError, ValueError, IndexError):
        while pid > 1:
            program = os.fsdecode(_read(f"/proc/{pid}/cmdline").partition(b"\0")[0])
            if program.endswith(("/Runner.Worker", "/Runner.Listener")):
                yield os.path.dirname(os.path.dirname(program))
            pid = int(_read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[1])


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(4096)
