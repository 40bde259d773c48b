"""Keeps a secret out of what a service passes on, however the stream is cut."""

import base64
import json
import re
from urllib.parse import quote

MASK = b"[masked]"
# Providers quote both ends of a key that they reject, around stars or dots.
_ABRIDGED = re.compile(rb"(?<![\w-])([\w-]*+)(?:\*{3,}+|\.{3})([\w-]*+)")


class Secret:
    def __init__(self, value: str) -> None:
        self._value = raw = value.encode()
        escaped = json.dumps(value)[1:-1]
        texts = {value, escaped, escaped.replace("/", "\\/"), quote(value, safe="")}
        forms = {text.encode() for text in texts}
        for shift in range(3):  # base64 spells it three ways, by where it starts
            whole = raw[shift : len(raw) - (len(raw) - shift) % 3]
            if len(whole) >= 12:
                forms |= {base64.b64encode(whole), base64.urlsafe_b64encode(whole)}
        self._forms = sorted(forms, key=len, reverse=True)

    def mask(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(form, MASK)
        return data

    def mask_with_excerpts(self, data: bytes) -> bytes:
        def replace(found: re.Match[bytes]) -> bytes:
            start, end = found.groups()
            is_excerpt = (start or end) and self._value.startswith(start) and self._value.endswith(end)
            return MASK if is_excerpt else found[0]

        return _ABRIDGED.sub(replace, self.mask(data))

    def unfinished(self, data: bytes) -> int:
        """How many bytes at the end of `data` could be the start of the secret."""
        if data.endswith(b"\n"):  # as each event of a stream does
            return 0
        for size in range(min(len(data), len(self._forms[0]) - 1), 0, -1):
            tail = data[-size:]
            if any(form.startswith(tail) for form in self._forms):
                return size
        return 0


class StreamMask:
    def __init__(self, secret: Secret) -> None:
        self._secret = secret
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        data = self._secret.mask(self._held + chunk)
        clear = len(data) - self._secret.unfinished(data)
        self._held = data[clear:]
        return data[:clear]

    def finish(self) -> bytes:
        return self._held
