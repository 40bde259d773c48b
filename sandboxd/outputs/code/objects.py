"""Git's objects, out of a pack that may be hostile. Each is found by the hash of its bytes, and by nothing else.

dulwich's own pack reader inflates an object before its size can be judged, so the framing is read here.
"""

import hashlib
import io
import zlib
from collections import defaultdict
from collections.abc import Callable

from dulwich.errors import ApplyDeltaError
from dulwich.pack import apply_delta

from sandboxd.outputs.item import Rejected

MAX_OBJECTS = 100_000
MAX_OBJECT_BYTES = 32 << 20
MAX_UNPACKED_BYTES = 128 << 20
_KINDS = {1: b"commit", 2: b"tree", 3: b"blob", 4: b"tag"}
_OFFSET_DELTA, _ID_DELTA = 6, 7

Object = tuple[bytes, bytes]  # its kind and its content
Lookup = Callable[[bytes], Object | None]  # by an id in hex


class Allowance:
    def __init__(self, most: int, what: str) -> None:
        self._left, self._refusal = most, f"the commits have over {most:,} {what}; propose less"

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise Rejected(self._refusal)


def check_size(size: int) -> int:
    if size > MAX_OBJECT_BYTES:
        raise Rejected(f"a changed file is over {MAX_OBJECT_BYTES >> 20} MiB; leave it out of every commit")
    return size


def id_of(kind: bytes, content: bytes) -> bytes:
    return hashlib.sha1(b"%b %d\0%b" % (kind, len(content), content)).hexdigest().encode()


def unpack(pack: bytes, elsewhere: Lookup) -> dict[bytes, Object]:
    """`elsewhere` has what a thin pack's deltas start from. Raises Rejected."""
    if pack[:8] != b"PACK\0\0\0\2" or hashlib.sha1(pack[:-20]).digest() != pack[-20:]:
        raise Rejected("the bundle is cut short or damaged: its checksum is wrong")
    try:
        return _Pack(pack[:-20]).objects(elsewhere)
    except (ApplyDeltaError, IndexError, KeyError, ValueError, zlib.error):
        raise Rejected("the bundle is damaged: an object cannot be unpacked") from None


class _Pack:
    def __init__(self, pack: bytes) -> None:
        self._stream = io.BytesIO(pack)
        self._bytes = Allowance(MAX_UNPACKED_BYTES, "bytes once unpacked")
        self._found: dict[bytes, Object] = {}
        self._deltas: defaultdict[int | bytes, list[tuple[int, bytes]]] = defaultdict(list)  # by offset or id of base

    def objects(self, elsewhere: Lookup) -> dict[bytes, Object]:
        count = int.from_bytes(self._stream.read(12)[8:])
        Allowance(MAX_OBJECTS, "objects").spend(count)
        self._resolve([whole for _ in range(count) if (whole := self._entry())])
        for base in [*self._deltas]:
            if isinstance(base, bytes) and base in self._deltas and (found := elsewhere(base)):
                self._bytes.spend(len(found[1]))
                self._resolve([(None, found)])
        return self._found  # a delta with no base stays out, and is missed if it is needed

    def _entry(self) -> tuple[int, Object] | None:
        offset, (first, *more) = self._stream.tell(), _digits(self._stream)
        kind, size = first >> 4, first & 15 | _number(more) << 4
        base: int | bytes
        if kind == _ID_DELTA:
            base = self._stream.read(20).hex().encode()
        elif kind == _OFFSET_DELTA:
            distance = -1
            for digit in _digits(self._stream):
                distance = (distance + 1) << 7 | digit
            base = offset - distance
        else:
            return offset, (_KINDS[kind], self._inflate(size))
        self._deltas[base].append((offset, self._inflate(size)))
        return None

    def _inflate(self, size: int) -> bytes:
        self._bytes.spend(check_size(size))
        inflater, content = zlib.decompressobj(), bytearray()
        while not inflater.eof and len(content) <= size and (chunk := self._stream.read(4096)):
            content += inflater.decompress(chunk, size + 1 - len(content))
        if not inflater.eof or len(content) != size:
            raise ValueError
        self._stream.seek(-len(inflater.unused_data), io.SEEK_CUR)
        return bytes(content)

    def _resolve(self, ready: list[tuple[int | None, Object]]) -> None:
        while ready:
            offset, (kind, content) = ready.pop()
            self._found[name := id_of(kind, content)] = kind, content
            for at, delta in self._deltas.pop(name, []) + self._deltas.pop(offset or b"", []):
                sizes = io.BytesIO(delta)
                _digits(sizes)  # that of its base
                self._bytes.spend(check_size(_number(_digits(sizes))))
                ready.append((at, (kind, b"".join(apply_delta(content, delta)))))


def _digits(stream: io.BytesIO) -> list[int]:
    """Of a number in base 128, whose top bits say that another follows."""
    digits = []
    for _ in range(9):
        digits.append((byte := stream.read(1)[0]) & 127)
        if byte < 128:
            return digits
    raise ValueError


def _number(digits: list[int]) -> int:
    return sum(digit << 7 * place for place, digit in enumerate(digits))
