"""Whole requests and replies, one call to a line."""

import base64
import hashlib
import os
from http import HTTPStatus

import msgspec

from proxy.llm.refusal import Refused
from proxy.writing import write_all

MAX_BYTES = 4 << 30


class Transcripts:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._size = 0

    def check_room(self) -> None:
        if self._size > MAX_BYTES:
            raise Refused(
                HTTPStatus.FORBIDDEN, f"the run's transcripts have reached their limit of {MAX_BYTES >> 30} GiB"
            )

    def write(self, call: int, request: bytes, reply: bytes) -> str:
        """Returns the line's SHA-256, by which the chain of events vouches for it."""
        entry: dict[str, object] = {"call": call}
        for name, data in (("request", request), ("reply", reply)):
            try:
                entry[name] = data.decode()
            except UnicodeDecodeError:
                entry[f"{name}_base64"] = base64.b64encode(data).decode()
        line = msgspec.json.encode(entry)
        try:
            write_all(self._fd, line + b"\n")
        except OSError:
            os._exit(1)  # what cannot be recorded does not go on
        self._size += len(line) + 1
        return hashlib.sha256(line).hexdigest()
