"""Reads a provider's report from a reply as it passes, however the bytes are cut. No I/O."""

import re
from typing import Any

import msgspec

from proxy.llm.dialects.base import Dialect, Report
from proxy.llm.quotas import without_quota

MAX_BUFFERED_BYTES = 64 << 20
AWS_EVENTS = "application/vnd.amazon.eventstream"

_decode = msgspec.json.Decoder().decode
_OPENING = re.compile(rb"[^\xef\xbb\xbf \t\r\n]")
# No pattern reaches past its line, since the next may not have come yet.
_AN_OBJECT_FOLLOWS = re.compile(rb"[ \t]*:[ \t]*\{")
_NO_CHOICES = re.compile(rb'"choices"[ \t]*:[ \t]*\[[ \t]*\]')


class Meter:
    def __init__(
        self, dialect: Dialect, is_aws_events: bool, drops_usage_event: bool = False, drops_quota: bool = False
    ) -> None:
        self.report = Report()
        self._dialect, self._is_aws_events, self._drops_usage_event = dialect, is_aws_events, drops_usage_event
        self._drops_quota = drops_quota
        self._holds_back = (
            drops_usage_event or drops_quota
        ) and not is_aws_events  # until a line or the reply is whole
        self._pending = bytearray()
        self._is_events: bool | None = None

    def feed(self, chunk: bytes) -> bytes:
        """Returns what to pass on."""
        if self._is_events is None and (opening := _OPENING.search(chunk)):
            self._is_events = opening[0] not in b"{["  # by its look, since servers label streams in many ways
        if self._is_aws_events:
            self._read_aws_events(chunk)
        elif self._is_events and (end := chunk.rfind(b"\n") + 1):
            lines = bytes(self._pending) + chunk[:end] if self._pending else chunk[:end]
            self._pending = bytearray(chunk[end:])
            found = self._read_lines(lines)
            if self._drops_usage_event and found:
                lines = _without_usage_events(lines, found)
            if self._holds_back:
                return self._shown(lines)
        else:
            self._pending += chunk
            if len(self._pending) > MAX_BUFFERED_BYTES:
                raise ValueError(f"the provider sent a reply or an event over {MAX_BUFFERED_BYTES >> 20} MiB")
            if self._holds_back:
                return b""
        return chunk

    def finish(self) -> bytes:
        """Returns what is still to be passed on."""
        rest, self._pending = bytes(self._pending), bytearray()
        if self._is_events:
            self._read_lines(rest + b"\n")
        else:
            self._read(rest)
        return self._shown(rest) if self._holds_back else b""

    def _shown(self, text: bytes) -> bytes:
        return without_quota(text, bool(self._is_events)) if self._drops_quota else text

    def _read_lines(self, lines: bytes) -> list[tuple[int, int]]:
        """Returns where those with usage start and end. Few events of a stream have any; the others are not parsed."""
        key, at, found = self._dialect.usage_key, 0, []
        while (at := lines.find(key, at)) >= 0:
            at += len(key)
            if _AN_OBJECT_FOLLOWS.match(lines, at):
                start, at = lines.rfind(b"\n", 0, at) + 1, lines.find(b"\n", at) + 1
                self._read(lines[start:at].partition(b"data:")[2])
                found.append((start, at))
        return found

    def _read_aws_events(self, chunk: bytes) -> None:
        """Each is its length, its headers' length, a checksum, headers, JSON and a checksum."""
        pending, at = self._pending, 0
        pending += chunk
        while len(pending) - at >= 12:
            size, headers = int.from_bytes(pending[at : at + 4]), int.from_bytes(pending[at + 4 : at + 8])
            if not 16 <= size <= MAX_BUFFERED_BYTES:
                raise ValueError("the provider sent an event stream that cannot be read")
            if len(pending) - at < size:
                break
            self._read(bytes(pending[at + 12 + headers : at + size - 4]))
            at += size
        del pending[:at]

    def _read(self, text: bytes) -> None:
        try:
            parsed: Any = _decode(text.removeprefix(b"\xef\xbb\xbf"))
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return
        for document in parsed if isinstance(parsed, list) else [parsed]:  # Gemini can stream one long array
            if isinstance(document, dict):
                self._dialect.read(document, self.report)


def _without_usage_events(lines: bytes, with_usage: list[tuple[int, int]]) -> bytes:
    """Those that have nothing else. The blank line after each stays, and is no event."""
    kept, at = [], 0
    for start, end in with_usage:
        if lines.startswith(b"data:", start) and _NO_CHOICES.search(lines, start, end):
            kept.append(lines[at:start])
            at = end
    return b"".join([*kept, lines[at:]])
