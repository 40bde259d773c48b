"""Whether a record is as the daemon signed it. It reads each file once, and trusts nothing in them."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

import msgspec

from sandboxd.errors import Refusal
from sandboxd.record_files import EVENTS, RESULT, TRANSCRIPTS
from sandboxd.records.record import FIRST_HASH, line_hash
from sandboxd.records.signing import END_OF_LINE, END_OF_RESULT, is_signed_by

MAX_LINE_BYTES = 128 << 20  # the largest request, with every byte escaped
_WAITING = ("staged", "conflict", "failed")


class Unverified(Exception):
    """Its message says why."""


class _Line(msgspec.Struct):
    seq: int
    prev: str
    type: str
    mac: str | None = None
    signer: str | None = None
    # These mean something only in some types, and a newer type may use the names for anything.
    run: Any = None
    policy: Any = None
    reason: Any = None
    path: Any = None
    state: Any = None
    transcript: Any = None


class _Head(msgspec.Struct):
    id: str
    events: int
    last_hash: str


@dataclass
class Chain:
    """What a whole chain says of itself."""

    run: str = ""
    events: int = 0
    last_hash: str = FIRST_HASH
    last_line: bytes = b""
    signer: str | None = None  # as its last line claims
    is_sealed: bool = False
    ending: str | None = None  # the reason
    waiting: set[str] = field(default_factory=set)  # trees that `apply` or `discard` can still add an event for
    has_transcripts: bool = False
    transcripts: list[str] = field(default_factory=list)
    calls_without_transcript: int = 0

    def add(self, line: bytes, event: _Line) -> None:
        self.events, self.last_hash, self.last_line, self.signer = event.seq, line_hash(line), line, event.signer
        self.is_sealed = self.is_sealed or bool(event.mac or event.signer)
        if event.type not in ("run.started", "run.ended", "workspace.settled", "llm.call"):  # patterns are slow
            return
        match event:
            case _Line(type="run.started", seq=1, policy=dict(policy)):
                self.run, self.has_transcripts = str(event.run), bool(policy.get("transcripts") and policy.get("llm"))
            case _Line(type="run.ended"):
                self.ending = str(event.reason)
            case _Line(type="workspace.settled"):
                (self.waiting.add if event.state in _WAITING else self.waiting.discard)(str(event.path))
            case _Line(type="llm.call", transcript=str(digest)):
                self.transcripts.append(digest)
            case _Line(type="llm.call"):
                self.calls_without_transcript += 1


def lines_of(file: IO[bytes]) -> Iterator[bytes]:
    for line in iter(partial(file.readline, MAX_LINE_BYTES), b""):
        if len(line) == MAX_LINE_BYTES:
            raise Refusal(f"a line has over {MAX_LINE_BYTES >> 20} MiB, so this is not a record")
        yield line


def read_chain(lines: Iterable[bytes], is_growing: bool = False) -> Chain:
    chain, decode = Chain(), msgspec.json.Decoder(_Line).decode
    for number, line in enumerate(lines, 1):
        _check_bytes(EVENTS, line)
        if not line.endswith(b"\n"):
            if is_growing:
                break
            raise Unverified(f"line {number} has no line ending: the record was cut short")
        try:
            event = decode(line)
        except (ValueError, RecursionError) as error:
            raise Unverified(f"line {number} is not an event ({error})") from None
        if event.seq != number:
            raise Unverified(f"line {number} holds event {event.seq}: events were removed, added or reordered")
        if event.prev != chain.last_hash:
            raise Unverified(f"the chain breaks at line {number}: that line or the one before it was edited")
        chain.add(line, event)
    if not chain.events:
        raise Unverified("the record is empty")
    return chain


def check_signed(chain: Chain) -> None:
    """What can be said with no key."""
    if not chain.is_sealed:
        raise Unverified(
            f"the record is unsigned. Its chain of {chain.events:,} events is whole, but anyone can compute a chain: "
            "it was written before sandboxd signed records, or its signature was stripped"
        )
    if not chain.ending:
        raise Unverified(f"the record stops at event {chain.events}, before the run's end: cut, or copied too early")
    if not chain.signer:
        raise Unverified("the last event is unsigned: it was forged, or the daemon found the record altered")


def check_signature(chain: Chain, key: str) -> None:
    if chain.signer != key:
        raise Unverified(
            f"the record is signed by another key than {key}. It is forged, or from another machine: "
            "then pass --key with what `sandboxd key` prints there"
        )
    if not is_signed_by(key, chain.last_line, END_OF_LINE):
        raise Unverified("the signature does not match: the record was edited, and any later hashes recomputed")


def check_result(chain: Chain, content: bytes, key: str, name: str = RESULT) -> None:
    _check_bytes(name, content)
    if not is_signed_by(key, content, END_OF_RESULT):
        raise Unverified(f"{name} does not match its signature: it was edited")
    try:
        head = msgspec.json.decode(content, type=_Head)
    except ValueError:
        raise Unverified(f"{name} is not a run's result") from None
    if head.id != chain.run:
        raise Unverified(f"{name} is of run {head.id}, but the events are of run {chain.run}")
    if head.events > chain.events:
        raise Unverified(
            f"{name} counts {head.events} events, but there are {chain.events}: "
            "they were cut back, or copied before an apply or discard"
        )
    if head.last_hash != chain.last_hash:
        raise Unverified(f"{name} is not of these {chain.events} events, but of {head.events}: it is an older copy")


def check_transcripts(chain: Chain, file: IO[bytes]) -> int:
    """Returns how many lines at its end nothing vouches for: a proxy that dies may not report its last calls."""
    count = 0
    for count, line in enumerate(file, 1):
        _check_bytes(TRANSCRIPTS, line)
        if count > len(chain.transcripts):
            if chain.ending == "exited" or count > len(chain.transcripts) + chain.calls_without_transcript:
                raise Unverified(f"line {count} of {TRANSCRIPTS} was added")
        elif line_hash(line) != chain.transcripts[count - 1] or not line.endswith(b"\n"):
            raise Unverified(f"line {count} of {TRANSCRIPTS} is not the one that the events name")
    if count < len(chain.transcripts):
        raise Unverified(f"{TRANSCRIPTS} has {count} of its {len(chain.transcripts)} lines")
    return count - len(chain.transcripts)


def _check_bytes(name: str, content: bytes) -> None:
    if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Unverified(f"{name} was saved with a byte-order mark (BOM); copy the original again, byte for byte")
    if content.endswith(b"\r\n"):
        raise Unverified(f"{name} was saved with CRLF line endings; copy the original again, or undo it with dos2unix")
