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
        for name, directory in self._directories.items():
            fd = self._places.open(directory, name)
            if name == MANIFEST and not os.fstat(fd).st_size:  # until a run starts, nothing is allowed
                write_all(fd, _as_json(manifest_of({}, time.time())))
            os.close(fd)

    @property
    def hidden(self) -> list[str]:
        """For the policy's `hide`. Where it can be, the whole directory, since readers take any *.log for ours."""
        paths = []
        for name, directory in self._directories.items():
            is_inside = any(is_below(directory, top) for top in self._granted)
            is_needed = any(is_within(top, directory) for top in self._granted)
            paths.append(directory if is_inside and not is_needed else f"{directory}/{name}")
        return [path for path in dict.fromkeys(paths) if not any(is_below(path, other) for other in paths)]

    def write(self, record: Iterable[bytes] = ()) -> None:
        """Once, when the jail has gone. `record` is the lines of events.jsonl. As in AWF, a log is added to."""
        self._places.has_run = True
        opened = {name: self._places.open(directory, name) for name, directory in self._directories.items()}
        fcntl.flock(opened[ACCESS], fcntl.LOCK_EX)  # runs that share a directory take turns
        os.utime(opened[ACCESS])  # so that it is newer than any log that the agent made, even if it stays empty
        files = _Files(opened)
        try:
            try:
                for request in requests_in(files.noting(record)):
                    files.add(ACCESS, request.squid_line())
                    files.add(AUDIT, request.audit_line())
            finally:
                files.close()
        except OSError as error:
            raise Refusal(f"the logs in {self.logs_dir} are incomplete: {error.strerror}") from None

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


class _Files:
    def __init__(self, opened: dict[str, int]) -> None:
        self._files = {name: open(fd, "ab") for name, fd in opened.items()}  # noqa: SIM115
        self._started: Event | None = None
        self._model_hosts: set[str] = set()

    def add(self, name: str, line: str) -> None:
        self._files[name].write(f"{line}\n".encode())

    def noting(self, record: Iterable[bytes]) -> Iterator[Event]:
        """The events, once all that is not a request has been taken from them."""
        usage, limits_met = Usage({}), {None}
        for line in record:
            if not line.endswith(b"\n") or not any(kind in line for kind in _TYPES):
                continue  # most of a record is programs and files, and its end may be torn
            match (event := json.loads(line))["type"]:
                case "run.started":
                    self._started, usage = event, Usage(event)
                case "llm.call":
                    if "upstream" in event:
                        self._model_hosts.add(split_port(event["upstream"])[0])
                    if counted := usage.call_line(event):
                        self.add(TOKENS, counted)
                case "llm.refused" if (budget := event.get("budget")) not in limits_met:
                    limits_met.add(budget)
                    if budget == "max-ai-credits":
                        self.add(BUDGET, usage.exhaustion_line(event))
                    elif budget in GUARDS:
                        self.add(GUARDED, usage.guard_line(event))
            yield event

    def close(self) -> None:
        if started := self._started:
            manifest = manifest_of(started["policy"], seconds_of(started["time"]), self._model_hosts)
            self._files[MANIFEST].truncate(0)
            self._files[MANIFEST].write(_as_json(manifest))
        for file in self._files.values():
            file.flush()
        fcntl.flock(self._files[ACCESS], fcntl.LOCK_UN)  # not before all is written
        for file in self._files.values():
            file.close()


def _as_json(manifest: dict[str, Any]) -> bytes:
    return f"{json.dumps(manifest, indent=2)}\n".encode()
