"""The daemon's log: a line for each run's start and end, and for each alert, if stderr is systemd's journal."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

from firewall.alerts import Alert
from sandboxd.records.events import Event, RunEnded, RunStarted
from sandboxd.records.record import Listener
from sandboxd.telemetry.service import Telemetry

ERROR, WARNING, INFO = 3, 4, 6
_MAX_QUOTED = 500


def is_connected() -> bool:
    """The variable alone would not tell: it is inherited by whatever a service starts."""
    stderr = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"


def log(priority: int, line: str) -> None:
    if is_connected():
        with suppress(OSError):
            os.write(2, f"<{priority}>{line}\n".encode())


def quoted(text: str) -> str:
    """Printable ASCII, so that what an agent chose cannot start a line or steer a terminal."""
    return json.dumps(text[:_MAX_QUOTED])


def entry(event: Event) -> tuple[int, str] | None:
    """A command's arguments stay in the record: the journal has other readers than the caller."""
    match event:
        case RunStarted():
            return INFO, f"started: caller={event.caller} program={quoted(event.command[0])}"
        case RunEnded():
            line = f"ended: reason={event.reason} status={event.exit_status}"
            priority = ERROR if event.reason == "failed" else INFO
            return priority, line + (f" message={quoted(event.message)}" if event.message else "")
        case Alert():
            return WARNING, f"alert: kind={event.kind} message={quoted(event.message)}"
    return None


class JournalledTelemetry(Telemetry):
    def watch(self, run_id: str, environment: Mapping[str, str]) -> Listener:
        measure = super().watch(run_id, environment)

        def listen(events: list[tuple[datetime, Event]]) -> None:
            for priority, line in filter(None, (entry(event) for _, event in events)):
                log(priority, f"run {run_id} {line}")
            measure(events)

        return listen
