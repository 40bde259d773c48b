"""Keeps the tools' secrets out of whatever a server says."""

from typing import Any, TypeVar

from firewall.masking import MASK, Secrets

T = TypeVar("T")


class Masks:
    def __init__(self, secrets: list[str]) -> None:
        self._secrets = Secrets(secrets) if secrets else None
        self._numbers = {int(secret) for secret in secrets if secret.isdecimal() and len(secret) < 100}

    def data(self, data: bytes) -> bytes:
        return self._secrets.mask(data) if self._secrets else data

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
