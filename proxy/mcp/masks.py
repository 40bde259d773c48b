"""Keeps the tools' secrets out of whatever a server says."""

import re
from typing import Any, TypeVar

from firewall.masking import MASK, Secrets

T = TypeVar("T")

_BREAK = rb"(?:\r?\n|(?:\\r)?\\n)"  # or as JSON spells it
_WRAPPED = re.compile(rb"(?<![\w+/-])(?:[\w+/-]{60,}+%b)++[\w+/-]*+" % _BREAK)
_OUTLINE = re.sub(rb"[\r\\]", b"\n", re.sub(rb"[\w+/-]", b"a", bytes(range(256))))  # a table for `translate`
_LONG_LINE = b"a" * 60 + b"\n"


class Masks:
    def __init__(self, secrets: list[str]) -> None:
        self._secrets = Secrets(secrets) if secrets else None
        self._numbers = {int(secret) for secret in secrets if secret.isdecimal() and len(secret) < 100}

    def data(self, data: bytes) -> bytes:
        if not self._secrets:
            return data
        data = self._secrets.mask(data)
        # Far faster than the pattern, which tries every word.
        may_wrap = (b"\n" in data or b"\\" in data) and _LONG_LINE in data.translate(_OUTLINE)
        return _WRAPPED.sub(self._unwrapped, data) if may_wrap else data

    def _unwrapped(self, found: re.Match[bytes]) -> bytes:
        """base64 breaks its lines, maybe in the middle of a secret."""
        assert self._secrets
        masked = self._secrets.mask(whole := re.sub(_BREAK, b"", found[0]))
        return found[0] if masked == whole else masked

    def text(self, text: str) -> str:
        return self.data(text.encode(errors="replace")).decode() if self._secrets else text

    def value(self, value: T) -> T:
        """Each string on its own, so that JSON inside one is searched too, and the rest stays JSON."""
        masked: T = self._walk(value) if self._secrets else value
        return masked

    def _walk(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self._walk(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(self._walk, value)]
        return MASK.decode() if value in self._numbers else value
