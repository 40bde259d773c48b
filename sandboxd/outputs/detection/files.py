"""Files and text that an agent may have had a hand in."""

import errno
import os
import re
import stat
from typing import IO, Any, Literal

import msgspec

_BEYOND_ASCII_TEXT = re.compile(r"[^\t\n -~]+")


def open_regular(path: str, mode: Literal["rb", "wb"] = "rb") -> IO[bytes]:
    """Raises OSError for a link, which could lead to a secret, and for a pipe or a device, which could never end."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)

    if os.path.lexists(path) and not stat.S_ISREG(os.lstat(path).st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", path)
    return open(path, mode, opener=opener)


def json_object(text: str | bytes) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError):
        return None


def visible(text: str) -> str:
    """With control and hidden characters spelled out, but for tabs and newlines."""

    def spell(run: re.Match[str]) -> str:
        return run[0] if run[0].isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in run[0])

    return _BEYOND_ASCII_TEXT.sub(spell, text)
