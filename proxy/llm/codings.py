"""Undoing a reply's compression, should a provider compress it unasked. No I/O."""

import sys
import zlib
from collections.abc import Callable
from typing import Any

import brotli

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class _Brotli:
    """With the interface of the others."""

    unused_data = b""

    def __init__(self) -> None:
        self._state = brotli.Decompressor()
        self.decompress = self._state.process

    @property
    def eof(self) -> bool:
        return bool(self._state.is_finished())


_WITH_ANY_HEADER = 47
CODINGS: dict[bytes, Callable[[], Any]] = {
    **dict.fromkeys((b"gzip", b"deflate"), lambda: zlib.decompressobj(_WITH_ANY_HEADER)),
    b"br": _Brotli,
    b"zstd": zstd.ZstdDecompressor,
}


class Decoder:
    """A stream may be many members or frames, one after another."""

    def __init__(self, coding: bytes) -> None:
        self._start = CODINGS[coding]
        self._member: Any = None

    @property
    def is_whole(self) -> bool:
        return self._member is None

    def decode(self, data: bytes) -> bytes:
        """Raises ValueError if it is not in this coding."""
        pieces = []
        while data:
            member = self._member = self._member or self._start()
            try:
                pieces.append(member.decompress(data))
            except (zlib.error, brotli.error, zstd.ZstdError):
                raise ValueError("the provider's compressed reply cannot be read") from None
            data, self._member = (member.unused_data, None) if member.eof else (b"", member)
        return b"".join(pieces)
