"""Clean text is a fixed point within its limit, and cmark-gfm renders no harm from it. Byte 0 picks the limit."""

from collections.abc import Iterator
from random import Random

from tests.test_outputs_sanitise import PIECES, check_markdown, check_plain

WORDS = [piece for piece in PIECES if len(piece) < 60]


def seeds() -> Iterator[bytes]:
    chance = Random(0)
    for number in range(100):
        yield bytes([number]) + "".join(chance.choices(PIECES, k=12)).encode()


def mutate(data: bytes, chance: Random) -> bytes:
    at = chance.randint(1, max(1, len(data)))
    return (data[:at] + chance.choice(PIECES).encode() + data[at + chance.choice((0, 0, 1, 8)) :])[:400]


def check(data: bytes) -> None:
    mode, text = sum(data[:1]), data[1:].decode(errors="ignore")
    (check_markdown if mode & 12 else check_plain)(text, (30, 80, 65_000, 65_000)[mode & 3])
