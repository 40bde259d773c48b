"""How a run's services report to the daemon."""

import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from msgspec import Meta

from proxy.writing import write_all
from sandboxd.processes.channel import Message


class Serving(Message, frozen=True):
    authority: Annotated[str, Meta(max_length=4096)] | None = None  # the certificate of a firewall that inspects


def sink_to(pipe: int) -> Callable[[object], None]:
    """It blocks while the pipe is full: a flood of events slows its own run, and none is dropped."""
    encode = msgspec.json.Encoder().encode

    def report(event: object) -> None:
        line = encode((datetime.now(UTC), event)) + b"\n"
        try:
            write_all(pipe, line)
        except OSError:
            os._exit(1)  # what cannot be recorded does not happen

    return report
