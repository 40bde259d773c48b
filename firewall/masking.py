"""Keeps secrets out of what a service passes on, however the stream is cut."""

import base64
import json
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote

from firewall.searching import holds_any

MASK = b"[masked]"
MAX_SECRETS = 12  # an older one has long since been renewed

# Providers quote both ends of a key that they reject, around stars or dots.
_ABRIDGED = re.compile(rb"(?<![\w-])([\w-]*+)(?:\*{3,}+|\.{3})([\w-]*+)")


def spellings(value: str) -> set[bytes]:
    raw, escaped = value.encode(), json.dumps(value)[1:-1]
    forms = {
        text.encode()
        for text in (value, escaped, escaped.replace("/", "\\/"), *(quote(value, safe) for safe in ("", "+", "/")))
    }
    for shift in range(3):  # base64 spells it three ways, by where it starts
        whole = raw[shift : len(raw) - (len(raw) - shift) % 3]
        if len(whole) >= 12:
            forms |= {base64.b64encode(whole), base64.urlsafe_b64encode(whole)}
    return forms


class Secrets:
    def __init__(self, values: Iterable[str], keeps_length: bool = False, verbatim: Iterable[bytes] = ()) -> None:
        """`verbatim` are further spellings, of which no others are sought."""
        self._verbatim = set(verbatim)
        self._cover: Callable[[bytes], bytes] = (lambda text: b"*" * len(text)) if keeps_length else lambda _: MASK
        self._fixed, self._renewed = list(values), list[str]()
        self._spell()

    def add(self, value: str) -> None:
        self._renewed = [*self._renewed, value][-MAX_SECRETS:]
        self._spell()

    def _spell(self) -> None:
        values = self._fixed + self._renewed
        self._values = [value.encode() for value in values]
        forms = self._verbatim.union(*map(spellings, values))
        self._forms = sorted(forms, key=len, reverse=True)
        self._shortest = [form for form in forms if not any(other in form for other in forms - {form})]

    def mask(self, data: bytes) -> bytes:
        if holds_any(data, self._shortest):
            for form in self._forms:
                data = data.replace(form, self._cover(form))
        return data

    def mask_with_excerpts(self, data: bytes) -> bytes:
        """For errors. It is too slow, and too eager, for what a model writes."""

        def replace(found: re.Match[bytes]) -> bytes:
            start, end = found.groups()
            is_excerpt = any(value.startswith(start) and value.endswith(end) for value in self._values)
            return self._cover(found[0]) if is_excerpt and len(start + end) >= 4 else found[0]

        data = self.mask(data)
        return _ABRIDGED.sub(replace, data) if holds_any(data, (b"***", b"...")) else data

    def unfinished(self, data: bytes) -> int:
        """How many bytes at the end of `data` could be the start of a secret."""
        if data.endswith(b"\n"):  # as each event of a stream does
            return 0
        longest = 0
        for form in self._forms:
            at = max(0, len(data) - len(form) + 1)
            while (at := data.find(form[:1], at)) >= 0 and not form.startswith(data[at:]):
                at += 1
            longest = max(longest, len(data) - at if at >= 0 else 0)
        return longest


def _ends_in_an_error(events: bytes) -> bool:
    return b'"error"' in events[-2048:]


class StreamMask:
    def __init__(self, secrets: Secrets, is_error: Callable[[bytes], bool] = _ends_in_an_error) -> None:
        self._secrets, self._is_error = secrets, is_error
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        data = self._held + chunk
        data = self._secrets.mask_with_excerpts(data) if self._is_error(data) else self._secrets.mask(data)
        clear = len(data) - self._secrets.unfinished(data)
        self._held = data[clear:]
        return data[:clear]

    def finish(self) -> bytes:
        return self._held
