"""Undoing the compression of a body. No I/O."""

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

    def decompress(self, data: bytes, max_length: int) -> bytes:
        return bytes(self._state.process(data, output_buffer_limit=max_length))

    @property
    def eof(self) -> bool:
        return bool(self._state.is_finished())


MAX_DECODED_BYTES = 256 << 20  # of what arrives at once
MAX_MEMBERS = 10_000
_PIECE_BYTES = 1 << 16  # the end of each member copies all that it was given and did not use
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

    def decode(self, data: bytes, limit: int = MAX_DECODED_BYTES) -> bytes:
        """Raises ValueError if it is not in this coding, or comes to more than the limit."""
        pieces, room, members, at = [], limit, 0, 0
        while at < len(data):
            members += self._member is None
            member = self._member = self._member or self._start()
            at += len(piece := data[at : at + _PIECE_BYTES])
            try:
                pieces.append(member.decompress(piece, room + 1))
            except (zlib.error, brotli.error, zstd.ZstdError):
                raise ValueError("its compressed body cannot be read") from None
            if (room := room - len(pieces[-1])) < 0 or members > MAX_MEMBERS:
                raise ValueError(f"its compressed body comes to over {limit >> 20} MiB or {MAX_MEMBERS:,} parts")
            if member.eof:
                at, self._member = at - len(member.unused_data), None
        return b"".join(pieces)


def decode_whole(body: bytes, coding: bytes, limit: int) -> bytes:
    """Raises ValueError unless it can all be read."""
    if not body or (coding := coding.strip().lower()) in (b"", b"identity"):
        return body
    if coding not in CODINGS:
        raise ValueError(f"its body is in a coding other than {b', '.join(CODINGS).decode()}")
    decoded = (decoder := Decoder(coding)).decode(body, limit)
    if not decoder.is_whole:
        raise ValueError("its compressed body is cut short")
    return decoded
