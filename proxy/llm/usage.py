"""Reads token counts from a reply as it passes. No I/O."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from proxy.llm.events import Usage

MAX_BUFFERED_BYTES = 64 << 20

Counts = dict[str, Any]
Dialect = Callable[[Counts], Usage]

_USAGE_OBJECT = re.compile(rb'"usage"\s*:\s*\{')


def _count(counts: Counts, *path: str) -> int:
    value: Any = counts
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if type(value) is int and 0 <= value < 1 << 53 else 0


def anthropic_usage(counts: Counts) -> Usage:
    return Usage(
        input=_count(counts, "input_tokens"),
        cache_read=_count(counts, "cache_read_input_tokens"),
        cache_write=_count(counts, "cache_creation_input_tokens"),
        output=_count(counts, "output_tokens"),
        reasoning=_count(counts, "output_tokens_details", "thinking_tokens"),
    )


def openai_usage(counts: Counts) -> Usage:
    """Chat Completions and Responses differ only in names. Both count cached tokens as input too."""
    sent, made = ("prompt", "completion") if "prompt_tokens" in counts else ("input", "output")
    cache_read = _count(counts, f"{sent}_tokens_details", "cached_tokens")
    cache_write = _count(counts, f"{sent}_tokens_details", "cache_write_tokens")
    return Usage(
        input=max(0, _count(counts, f"{sent}_tokens") - cache_read - cache_write),
        cache_read=cache_read,
        cache_write=cache_write,
        output=_count(counts, f"{made}_tokens"),
        reasoning=_count(counts, f"{made}_tokens_details", "reasoning_tokens"),
    )


class _Carrier(msgspec.Struct):
    """A reply or an event. Only these places count, so a model cannot report its own usage."""

    usage: Counts | None = None
    message: "_Carrier | None" = None
    response: "_Carrier | None" = None


_decode = msgspec.json.Decoder(_Carrier).decode


class Meter:
    def __init__(self, dialect: Dialect, streamed: bool) -> None:
        self._dialect = dialect
        self._streamed = streamed
        self._pending = bytearray()
        self._counts: Counts = {}

    def feed(self, chunk: bytes) -> None:
        self._pending += chunk
        if self._streamed and b"\n" in chunk:
            whole = self._pending.rfind(b"\n") + 1
            self._read_events(self._pending, whole)
            del self._pending[:whole]
        if len(self._pending) > MAX_BUFFERED_BYTES:
            raise ValueError(f"the provider sent a reply or an event over {MAX_BUFFERED_BYTES >> 20} MiB")

    def finish(self) -> Usage | None:
        if self._streamed:
            self.feed(b"\n")
        else:
            self._read(self._pending)
        return self._dialect(self._counts) if self._counts else None

    def _read_events(self, lines: bytearray, end: int) -> None:
        """Few events of a stream carry usage; the others are never parsed."""
        at = 0
        while found := _USAGE_OBJECT.search(lines, at, end):
            start, at = lines.rfind(b"\n", 0, found.start()) + 1, lines.find(b"\n", found.start())
            self._read(lines[start:at].removeprefix(b"data:"))

    def _read(self, document: bytearray) -> None:
        try:
            carrier = _decode(document)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return
        counts = (carrier.message or carrier.response or carrier).usage or {}
        # Later events restate some totals and leave the others out, or null.
        self._counts.update((name, value) for name, value in counts.items() if value is not None)
