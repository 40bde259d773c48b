"""One run's record on disk. Each line of events.jsonl holds the SHA-256 of the line before it."""

import errno
import fcntl
import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

import msgspec

from proxy.llm.events import ModelCallEnded, ModelCallStarted
from proxy.writing import write_all
from sandboxd import linux
from sandboxd.record_files import EVENTS, RESULT, TRANSCRIPTS
from sandboxd.records.durability import Syncer, reserve, sync_paths
from sandboxd.records.events import Event, RunEnded
from sandboxd.records.result import FORMAT_VERSION, Result
from sandboxd.records.signing import Key

FIRST_HASH = "0" * 64
UNFINISHED = "unfinished"  # exists until all of the record is on the disk, and holds the number of events that are

# Room that is taken ahead, so that a full disk can be recorded.
_ROOM_FOR_ENDING = 16 << 10
_ROOM_FOR_SETTLING = 128 << 10
_ROOM_FOR_RESULT = 128 << 10
_ROOM_STEP = 128 << 10

Listener = Callable[[list[tuple[datetime, Event]]], None]


class _Envelope(msgspec.Struct):
    v: int
    seq: int
    time: datetime
    prev: str


_encode = msgspec.json.Encoder().encode
_decode_envelope = msgspec.json.Decoder(_Envelope).decode
decode_event = msgspec.json.Decoder(Event).decode
_syncer = Syncer()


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


def line_hash(line: bytes) -> str:
    return hashlib.sha256(line.removesuffix(b"\n")).hexdigest()


def read_result(directory: str) -> Result | None:
    with suppress(FileNotFoundError, ValueError), open(f"{directory}/{RESULT}", "rb") as file:
        return msgspec.json.decode(file.read(), type=Result)
    return None


class Record:
    def __init__(self, directory: str, key: Key | None = None) -> None:
        self.directory = directory
        self.result = Result(last_hash=FIRST_HASH)
        self.size = 0
        self.listeners: list[Listener] = []  # told of events once they are written
        self.companions: list[str] = []  # paths that recovery will need, synced once, with the first events
        self.damage: str | None = None  # what `reopen` found. Such a record is never sealed again
        self.torn_bytes = 0  # what `reopen` cut off
        self._key = key
        self._open_calls: dict[int, ModelCallStarted] = {}
        self._reserved = self._lost = 0
        self._syncing = threading.Lock()
        self._is_finished = self._has_result = False
        self._fd = os.open(f"{directory}/{EVENTS}", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

    def begin(self) -> bool:
        """Marks the record for recovery, and takes room for its result. False if the disk would not have it."""
        with suppress(OSError):
            os.close(os.open(f"{self.directory}/{UNFINISHED}", os.O_WRONLY | os.O_CREAT, 0o600))
            with linux.closing(self._open_draft()) as draft:
                return reserve(draft, 0, _ROOM_FOR_RESULT)
        return False

    @classmethod
    def reopen(cls, directory: str, key: Key | None = None) -> Self:
        """Carries on from the last whole line. Blocks while it reads them all, or while another has reopened it."""
        record = cls(directory, key)
        try:
            fcntl.flock(record._fd, fcntl.LOCK_EX)
            record._replay(record._events_on_disk())
        except BaseException:
            record.close()
            raise
        record.begin()
        return record

    def _events_on_disk(self) -> int:
        """How many no crash can have taken."""
        try:
            with open(f"{self.directory}/{UNFINISHED}", "rb") as file:
                return int(text) if (text := file.read(20)).isdigit() else 0
        except FileNotFoundError:
            return (read_result(self.directory) or Result()).events

    def _replay(self, on_disk: int) -> None:
        result, is_sealed, is_ours = self.result, False, True
        with open(self._fd, "rb", closefd=False) as file:
            for line in file:
                # A power cut can leave zeros where a page was never written, and later pages after them.
                if result.events >= on_disk and (b"\0" in line or not line.endswith(b"\n")):
                    self.torn_bytes = os.fstat(self._fd).st_size - self.size
                    os.ftruncate(self._fd, self.size)
                    break
                if not line.endswith(b"\n"):
                    line += b"\n" * os.write(self._fd, b"\n")
                is_chained = False
                with suppress(ValueError, RecursionError):  # also for a type that only a newer sandboxd knows
                    envelope = _decode_envelope(line)
                    is_chained = envelope.prev == result.last_hash
                    self._count(envelope.time, decode_event(line))
                self.size, result.events, result.last_hash = self.size + len(line), result.events + 1, line_hash(line)
                is_sealed = is_sealed or b',"mac":"' in line
                is_ours = is_ours and bool(self._key and self._key.has_sealed(line, result.state == "ended"))
                if not is_chained or (is_sealed and not is_ours):
                    self.damage = self.damage or f"line {result.events} was altered, or sealed with a key that is gone"
        if result.events < on_disk:
            self.damage = self.damage or f"it had {on_disk} events, and has {result.events}"
        if is_sealed and result.state == "running" and not os.path.exists(f"{self.directory}/{UNFINISHED}"):
            self.damage = self.damage or "it was finished, but its end is gone"
        if result.events and result.id != os.path.basename(self.directory):
            self.damage = self.damage or "it is another run's"
            result.id = os.path.basename(self.directory)
        if self.damage or not is_ours:
            self._key = None

    def add(self, event: Event) -> None:
        """One of the daemon's own events, which may use the room that `extend` leaves."""
        is_last = isinstance(event, RunEnded) or self.result.state == "ended"
        self._append([(datetime.now(UTC), event)], None if is_last else _ROOM_FOR_ENDING)

    def extend(self, events: list[tuple[datetime, Event]]) -> None:
        """If the disk is full, it raises OSError and leaves the chain whole."""
        self._append(events, _ROOM_FOR_SETTLING)

    def _append(self, events: list[tuple[datetime, Event]], room_to_leave: int | None) -> None:
        result, lines = self.result, []
        last_hash, has_ended = result.last_hash, result.state == "ended"
        for number, (time, event) in enumerate(events, result.events + 1):
            envelope = _encode(_Envelope(FORMAT_VERSION, number, time, last_hash))
            # The same JSON, but no workflow command, so `logs --json` can print the very bytes.
            body = b"%b,%b" % (envelope[:-1], to_json(event)[1:-1].replace(b"##[", rb"#\u0023["))
            has_ended = has_ended or isinstance(event, RunEnded)
            lines.append(line := self._key.seal(body, has_ended) if self._key else body + b"}\n")
            last_hash = line_hash(line)
        try:
            self._write(b"".join(lines), room_to_leave)
        except OSError:
            self._lost += len(events)
            raise
        result.events, result.last_hash, self._has_result = result.events + len(events), last_hash, False
        for time, event in events:
            self._count(time, event)
        _syncer.soon(self._sync_meanwhile)
        for listener in self.listeners:
            listener(events)

    def _write(self, data: bytes, room_to_leave: int | None) -> None:
        size = self.size + len(data)
        if room_to_leave is not None and size + room_to_leave > self._reserved:
            start, least = max(self._reserved, self.size), size + room_to_leave
            ends = (size + _ROOM_FOR_SETTLING + _ROOM_STEP, least)
            if not (end := next((end for end in ends if reserve(self._fd, start, end)), 0)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._reserved = end
        try:
            write_all(self._fd, data)
        except OSError:
            self._trim()
            raise
        self.size = size

    def _trim(self) -> None:
        os.ftruncate(self._fd, self.size)
        self._reserved = 0

    def _count(self, time: datetime, event: Event) -> None:
        self.result.count(time, event)
        if isinstance(event, ModelCallStarted):
            self._open_calls[event.call] = event
        elif isinstance(event, ModelCallEnded):
            self._open_calls.pop(event.call, None)

    def charge_open_calls(self) -> None:
        """Their proxy died, so they cost what they had reserved."""
        for call in list(self._open_calls.values()):
            about = call.call, call.provider, call.endpoint, call.model
            self.add(ModelCallEnded(*about, None, 0, None, call.reserved, "its proxy died", estimated=True))

    def end(self, ending: RunEnded) -> None:
        """Adds the last event and writes the result. If it raises OSError, `result` has the ending all the same."""
        if self.result.state == "ended" and not self.begin():  # a later failure must not spoil a whole record
            self._count(datetime.now(UTC), ending)
            return
        if self._lost:
            lost = f"events that could not be recorded: {self._lost:,}"
            ending = msgspec.structs.replace(ending, message="; ".join(filter(None, [ending.message, lost])))
        try:
            self.add(ending)
        except OSError:
            self._count(datetime.now(UTC), ending)
            raise
        finally:
            self.write_result()

    def write_result(self) -> None:
        def content() -> bytes:
            return msgspec.json.format(to_json(self.result)) + b"\n"

        self.result.signature = None
        if self._key:
            self.result.signature = self._key.sign(content().rpartition(b'"signature"')[0])
        self._trim()
        with open(self._open_draft(), "wb") as draft:  # not emptied first, which would give its room away
            draft.write(content())
            draft.truncate()
        os.rename(f"{self.directory}/{RESULT}.new", f"{self.directory}/{RESULT}")
        self._has_result = True

    def _open_draft(self) -> int:
        return os.open(f"{self.directory}/{RESULT}.new", os.O_WRONLY | os.O_CREAT, 0o600)

    def finish(self) -> None:
        """Puts it all on the disk, after which recovery has no business here. Blocks."""
        with self._syncing, suppress(OSError):  # it stays marked
            self._is_finished = True
            self._sync(f"{self.directory}/{RESULT}")
            if self._has_result:
                os.unlink(f"{self.directory}/{UNFINISHED}")

    def _sync_meanwhile(self) -> None:
        with self._syncing, suppress(OSError):
            if not self._is_finished:
                count = self.result.events
                self._sync()
                with linux.closing(os.open(f"{self.directory}/{UNFINISHED}", os.O_WRONLY)) as mark:
                    os.write(mark, b"%020d" % count)

    def _sync(self, *more: str) -> None:
        """Whatever an event relies on goes first."""
        sync_paths(*self.companions, f"{self.directory}/{TRANSCRIPTS}", f"{self.directory}/{EVENTS}", *more)
        if more or self.companions:
            sync_paths(self.directory)
        self.companions = []

    def close(self) -> None:
        fd, self._fd = self._fd, -1  # a late event must not reach whatever gets this number next
        os.close(fd)
