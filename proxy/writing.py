"""Writing to a descriptor that blocks."""

import os


def write_all(fd: int, data: bytes) -> None:
    """A signal or a filling disk can cut one write short. A buffered file would keep the rest after an error."""
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])
