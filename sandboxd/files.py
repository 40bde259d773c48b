"""Careful ways to open, read and write a file. `awf` loads this, so it imports nothing slow."""

from __future__ import annotations

import errno
import os
import stat

from sandboxd.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Literal


def open_regular(path: str, mode: Literal["rb", "wb"] = "rb") -> IO[bytes]:
    """Raises OSError for a link, which could lead to a secret, and for a pipe or a device, which could never end."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)

    if os.path.lexists(path) and not stat.S_ISREG(os.lstat(path).st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", path)
    return open(path, mode, opener=opener)


def read_whole(source: str | int, most: int, too_large: str, shown: str = "") -> bytes:
    """Raises Refusal, with `too_large` if there are over `most` bytes. A descriptor is closed."""
    try:
        with open(source, "rb") as file:
            size = min(os.fstat(file.fileno()).st_size, most)  # a read sets aside all that it asks for
            if len(content := file.read(size + 1)) > size:  # a pipe has no size, and a file's may be out of date
                content += file.read(most - size)
    except OSError as error:
        raise Refusal(f"cannot read {shown or source}: {error.strerror}") from None
    if len(content) > most:
        raise Refusal(too_large)
    return content


def write_whole(target: str | os.PathLike[str], content: bytes) -> None:
    """Whole or not at all, and never through a link."""
    draft = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as file:
            file.write(content)
        os.replace(draft, target)
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)
