"""Text that an agent may have had a hand in."""

import re
from typing import Any

import msgspec

_BEYOND_ASCII_TEXT = re.compile(r"[^\t\n -~]+")


def json_object(text: str | bytes) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError):
        return None


def visible(text: str) -> str:
    """With control and hidden characters spelled out, but for tabs and newlines."""

    def spell(run: re.Match[str]) -> str:
        return run[0] if run[0].isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in run[0])

    return _BEYOND_ASCII_TEXT.sub(spell, text)
