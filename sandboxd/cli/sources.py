"""Where a command's record comes from: a run that the daemon holds, or a file."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import IO, Any, AnyStr

import msgspec

from sandboxd.cli.client import Daemon
from sandboxd.errors import Refusal
from sandboxd.record_files import EVENTS
from sandboxd.records.store import RUN_ID
from sandboxd.records.verification import lines_of

_BATCH_BYTES = 1 << 16


def file_named(source: str) -> str | None:
    """None for a run. An id is never taken for a file, which an agent could have left under that name."""
    if RUN_ID.fullmatch(source):
        return None
    if os.path.exists(source):
        return os.path.join(source, EVENTS) if os.path.isdir(source) else source
    if re.fullmatch(r"[\w-]{1,64}", source, re.ASCII):
        return None
    raise Refusal(f"{source!r} is no file, and is not a run's id; `sandboxd ps --all` lists them")


def is_stream(source: str) -> bool:
    """Such as a pipe, whose next line may be long in coming."""
    return bool((path := file_named(source)) and not os.path.isfile(path))


def batches(lines: Iterable[AnyStr], at_once: bool) -> Iterator[list[AnyStr]]:
    """A write for each line would take longer than all else."""
    batch: list[AnyStr] = []
    size, enough = 0, 0 if at_once else _BATCH_BYTES
    try:
        for line in lines:
            batch.append(line)
            if (size := size + len(line)) >= enough:
                yield batch
                batch, size = [], 0
    except (Refusal, OSError):
        yield batch  # what was read before the trouble
        raise
    yield batch


@contextmanager
def open_lines(source: str, part: str = "events", follow: bool = False) -> Iterator[Iterator[bytes]]:
    if not (path := file_named(source)):
        with closing(Daemon()) as daemon, daemon.open("GET", f"/v1/runs/{source}/{part}?follow={int(follow)}") as reply:
            lines = (line for line in (lines_of(reply) if part == "events" else reply) if line.endswith(b"\n"))
            yield _to_the_end(lines) if follow and part == "events" else lines
    elif follow or part != "events":
        raise Refusal("--follow, --transcripts and --proposals need a run's id, not a file")
    else:
        with open(path, "rb") as file:
            yield _saved_lines(path, file)


def _to_the_end(lines: Iterator[bytes]) -> Iterator[bytes]:
    """A reply that the daemon's death cut short looks like a whole one."""
    has_ended = False
    for line in lines:
        has_ended = has_ended or b'"type":"run.ended"' in line
        yield line
    if not has_ended:
        raise Refusal("the events stopped before the run's end; if the daemon died, ask again for the rest")


def _saved_lines(path: str, file: IO[bytes]) -> Iterator[bytes]:
    for line in lines_of(file):
        if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise Refusal(f"{path} was saved as UTF-16; copy the original again, or convert it to UTF-8")
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            yield line + b"\n"


def parse_event(line: bytes) -> dict[str, Any] | None:
    """Of any type, known or not. None if the line is no event."""
    try:
        event = msgspec.json.decode(line)
    except (ValueError, RecursionError):
        return None
    is_event = isinstance(event, dict) and isinstance(event.get("type"), str) and isinstance(event.get("time"), str)
    return event if is_event else None
