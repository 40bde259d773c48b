"""One run's record on disk. Each line of events.jsonl holds the SHA-256 of the line before it."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

import msgspec

from proxy.llm.events import ModelCallEnded, ModelCallStarted
from sandboxd.records.events import Event
from sandboxd.records.result import FORMAT_VERSION, Result

_FIRST_HASH = "0" * 64

Listener = Callable[[list[tuple[datetime, Event]]], None]


class _Envelope(msgspec.Struct):
    v: int
    seq: int
    time: datetime
    prev: str


_encode = msgspec.json.Encoder().encode
_decode_envelope = msgspec.json.Decoder(_Envelope).decode
_decode_event = msgspec.json.Decoder(Event).decode


def to_json(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(_spelled_out(msgspec.to_builtins(value)))


def _spelled_out(value: Any) -> Any:
    """Bytes of a name that are not UTF-8 become \\xNN."""
    if isinstance(value, str):
        with suppress(UnicodeEncodeError):
            return value.encode(errors="surrogateescape").decode(errors="backslashreplace")
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_spelled_out(key): _spelled_out(item) for key, item in value.items()}
    return [*map(_spelled_out, value)] if isinstance(value, list | tuple) else value


def replace_file(path: str, content: bytes) -> None:
    with open(f"{path}.new", "wb") as file:
        file.write(content)
    os.rename(f"{path}.new", path)


class Record:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.result = Result(last_hash=_FIRST_HASH)
        self.size = 0
        self.listeners: list[Listener] = []  # told of events once they are written
        self._open_calls: dict[int, ModelCallStarted] = {}
        self._fd = os.open(f"{directory}/events.jsonl", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

    @classmethod
    def reopen(cls, directory: str) -> Self:
        """Carries on from the last whole line. Blocks while it reads them all."""
        record = cls(directory)
        with open(record._fd, "rb", closefd=False) as file:
            for line in file:
                if not line.endswith(b"\n"):
                    os.ftruncate(record._fd, record.size)
                    break
                record._count(_decode_envelope(line).time, _decode_event(line), line)
        return record

    def add(self, event: Event) -> None:
        self.extend([(datetime.now(UTC), event)])

    def extend(self, events: list[tuple[datetime, Event]]) -> None:
        """If the disk is full, it raises OSError and leaves the chain whole."""
        result, lines = self.result, []
        before = self.size, result.events, result.last_hash
        for time, event in events:
            envelope = _encode(_Envelope(FORMAT_VERSION, result.events + 1, time, result.last_hash))
            lines.append(line := b"%b,%b\n" % (envelope[:-1], to_json(event)[1:]))
            self._count(time, event, line)
        data = b"".join(lines)
        try:
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError:
            self.size, result.events, result.last_hash = before
            os.ftruncate(self._fd, self.size)
            raise
        for listener in self.listeners:
            listener(events)

    def _count(self, time: datetime, event: Event, line: bytes) -> None:
        self.result.count(time, event)
        if isinstance(event, ModelCallStarted):
            self._open_calls[event.call] = event
        elif isinstance(event, ModelCallEnded):
            self._open_calls.pop(event.call, None)
        self.result.events += 1
        self.result.last_hash = hashlib.sha256(line[:-1]).hexdigest()
        self.size += len(line)

    def charge_open_calls(self) -> None:
        """Their proxy died, so they cost what they had reserved."""
        for call in list(self._open_calls.values()):
            about = call.call, call.provider, call.endpoint, call.model
            self.add(ModelCallEnded(*about, None, 0, None, call.reserved, "its proxy died", estimated=True))

    def write_result(self) -> None:
        replace_file(f"{self.directory}/result.json", msgspec.json.format(to_json(self.result)) + b"\n")

    def close(self) -> None:
        os.close(self._fd)
