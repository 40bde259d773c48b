"""Looks for any of a few strings in all that a service passes on."""

import ctypes
from collections.abc import Iterable

_SHORT_BYTES = 4096  # below this, a call through ctypes costs more than it saves

# libc skips by pairs of bytes, which is two to four times as fast as `in`.
_memmem = ctypes.PyDLL(None).memmem
_memmem.argtypes = [ctypes.c_char_p, ctypes.c_size_t] * 2
_memmem.restype = ctypes.c_void_p


def holds_any(data: bytes, needles: Iterable[bytes]) -> bool:
    if len(data) < _SHORT_BYTES:
        return any(map(data.__contains__, needles))
    data = bytes(data)  # ctypes takes no bytearray, and this copies nothing else
    return any(_memmem(data, len(data), needle, len(needle)) for needle in needles)
