"""Made-up secrets that are one run's alone, and what happens when one is seen where it should not be.

All of a run's canaries begin alike, so text that holds none is cleared by one search for each spelling.
"""

import base64
from collections.abc import Callable, Container, Iterable

from firewall.alerts import Alert
from firewall.searching import holds_any

CORE_LENGTH, LENGTH = 12, 16  # in hexadecimal digits
MAX_ALERTS = 100
OVERLAP = 2 * LENGTH  # of two pieces of a stream, so that none hides on the cut


def spellings(text: str) -> list[bytes]:
    """The plain ones first. AWS's key ids are in upper case."""
    plain = [text.encode(), text.upper().encode()]
    shifted = (raw[shift : len(raw) - (len(raw) - shift) % 3] for raw in plain for shift in range(3))
    return [*plain, *(raw.hex().encode() for raw in plain), *map(base64.b64encode, shifted)]


def head_of(target: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\n".join([target, *map(b": ".join, headers)])


class CanaryWatch:
    def __init__(self, canaries: dict[str, str], sink: Callable[[Alert], None], plain_only: bool = False) -> None:
        """`canaries` has each one's digits, by what it is."""
        wanted = slice(2 if plain_only else None)
        self._cores = [*{form for digits in canaries.values() for form in spellings(digits[:CORE_LENGTH])[wanted]}]
        self._forms = {name: spellings(digits)[wanted] for name, digits in canaries.items()}
        self._sink = sink
        self._raised: set[str] = set()

    def check(self, data: bytes, place: str, at_home: Container[str] = ()) -> None:
        """Each canary raises one alert for each place."""
        if not holds_any(data, self._cores):
            return
        for name, forms in self._forms.items():
            message = f"{name} was seen in {place}"
            is_news = name not in at_home and message not in self._raised and len(self._raised) < MAX_ALERTS
            if is_news and holds_any(data, forms):
                self._raised.add(message)
                self._sink(Alert("canary", message))
