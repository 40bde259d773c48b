"""The files that later steps read: made before a run, hidden from its jail, and filled from its record."""

from __future__ import annotations

import fcntl
import json
import os
import time

from sandboxd.awf.logs.access import requests_in, seconds_of, split_port
from sandboxd.awf.logs.manifest import manifest_of
from sandboxd.awf.logs.places import Places, temporary_directory
from sandboxd.awf.logs.usage import GUARDS, Usage
from sandboxd.cli.output import write_all
from sandboxd.errors import Refusal
from sandboxd.paths import is_below, is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from sandboxd.awf.logs.access import Event

ACCESS, AUDIT, TOKENS = "access.log", "audit.jsonl", "api-proxy-logs/token-usage.jsonl"
MANIFEST, BUDGET, GUARDED = "policy-manifest.json", "log.jsonl", "api-proxy-logs/events.jsonl"
LOGS_PREFIX, AUDIT_PREFIX = "squid-logs-", "awf-audit-"
_TYPES = (b'"type":"network.', b'"type":"llm.', b'"type":"run.started"')


class Logs:
    def __init__(self, logs_dir: str | None, audit_dir: str | None, workspace: str, mounts: list[str]) -> None:
        """Before the run, so that the files are there however it ends. `mounts` are as in a policy."""
        shown = {mount: os.path.realpath(mount.partition(":")[0]) for mount in mounts}
        writable = [os.path.realpath(workspace), *(path for mount, path in shown.items() if mount.endswith(":rw"))]
        self._places, self._granted = Places(writable), [*writable, *shown.values()]
        self.logs_dir, self.audit_dir = self._choose(logs_dir, audit_dir or os.environ.get("AWF_AUDIT_DIR"))
        self._directories = dict.fromkeys((ACCESS, AUDIT, TOKENS, GUARDED), self.logs_dir)
        self._directories |= dict.fromkeys((MANIFEST, BUDGET), self.audit_dir)
        self._files = self._open()
        if not os.fstat(self._files[MANIFEST]).st_size:
            self._describe({}, time.time())  # until a run starts, nothing is allowed

    @property
    def hidden(self) -> list[str]:
        """For the policy's `hide`. Where it can be, the whole directory, since readers take any *.log for ours."""
        paths = []
        for name, directory in self._directories.items():
            is_inside = any(is_below(directory, top) for top in self._granted)
            is_needed = any(is_within(top, directory) for top in self._granted)
            paths.append(directory if is_inside and not is_needed else f"{directory}/{name}")
        return [path for path in dict.fromkeys(paths) if not any(is_below(path, other) for other in paths)]

    def add(self, record: Iterable[bytes]) -> None:
        """`record` is the lines of events.jsonl, which may still be growing. As in AWF, a log is added to."""
        try:
            for request in requests_in(self._noting(record)):
                self._append(ACCESS, request.squid_line())
                self._append(AUDIT, request.audit_line())
        except OSError as error:
            raise Refusal(f"cannot add to {self.logs_dir}: {error.strerror}") from None

    def restore(self) -> None:
        """Once the jail has gone: puts the logs back at their paths, whatever the agent has left there."""
        self._places.has_run = True
        os.utime(self._open()[ACCESS])  # so that it is newer than any log that the agent made, even if it is empty

    def _open(self) -> dict[str, int]:
        return {name: self._places.open(directory, name) for name, directory in self._directories.items()}

    def _choose(self, logs_dir: str | None, audit_dir: str | None) -> tuple[str, str]:
        """The two defaults share a number, by which readers find one from the other."""
        asked = {LOGS_PREFIX: logs_dir, AUDIT_PREFIX: audit_dir}
        chosen = {prefix: self._places.resolve(path) for prefix, path in asked.items() if path}
        number = time.time_ns() // 1_000_000
        while True:
            defaults = {prefix: f"{temporary_directory()}/{prefix}{number}" for prefix in asked if prefix not in chosen}
            if all(map(self._places.make_private, defaults.values())):
                return (defaults | chosen)[LOGS_PREFIX], (defaults | chosen)[AUDIT_PREFIX]
            number += 1

    def _noting(self, record: Iterable[bytes]) -> Iterator[Event]:
        """The events, once all that is not a request has been taken from them."""
        started: Event = {}
        usage, limits_met, model_hosts = Usage({}), {None}, set()
        for line in record:
            if not line.endswith(b"\n") or not any(kind in line for kind in _TYPES):
                continue  # most of a record is programs and files, and its end may be torn
            match (event := json.loads(line))["type"]:
                case "run.started":
                    started, usage = event, Usage(event)
                    self._describe(started["policy"], seconds_of(started["time"]))
                case "llm.call":
                    if event.get("upstream") and (host := split_port(event["upstream"])[0]) not in model_hosts:
                        model_hosts.add(host)
                        self._describe(started["policy"], seconds_of(started["time"]), model_hosts)
                    if counted := usage.call_line(event):
                        self._append(TOKENS, counted)
                case "llm.refused" if (budget := event.get("budget")) not in limits_met:
                    limits_met.add(budget)
                    if budget == "max-ai-credits":
                        self._append(BUDGET, usage.exhaustion_line(event))
                    elif budget in GUARDS:
                        self._append(GUARDED, usage.guard_line(event))
            yield event

    def _append(self, name: str, line: str) -> None:
        """In one write, so that runs that share a directory never mix their lines."""
        write_all(self._files[name], f"{line}\n".encode())

    def _describe(self, policy: dict[str, Any], time: float, model_hosts: Iterable[str] = ()) -> None:
        fcntl.flock(fd := self._files[MANIFEST], fcntl.LOCK_EX)
        try:
            os.ftruncate(fd, 0)
            self._append(MANIFEST, json.dumps(manifest_of(policy, time, model_hosts), indent=2))
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)
