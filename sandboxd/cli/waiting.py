"""Says why a run has not started. Only a run with a lease loads this."""

from contextlib import suppress
from typing import Any
from urllib.parse import quote

from sandboxd.cli.client import Daemon, Refused
from sandboxd.cli.output import say


def announce_wait(daemon: Daemon, lease: Any) -> None:
    with suppress(Refused, UnicodeError):  # the run's own request will say what is wrong
        is_waiting = lease.get("name") and lease.get("if-held", "wait") == "wait"
        if is_waiting and (line := daemon.call("GET", f"/v1/leases?name={quote(str(lease['name'])[:301], safe='')}")):
            more = f", and {len(line) - 1} more in line" * (len(line) > 1)
            say(f"waiting for the lease {line[0]['lease']}: run {line[0]['run']} on {line[0]['machine']} has it{more}")
