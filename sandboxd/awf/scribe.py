"""Gets a run's record to its logs: at the end if the run is short, and otherwise as it goes.

A step that Actions cuts off may leave `awf` killed or still running, and later steps count its spend all the same.
"""

import _thread
import time

from sandboxd.awf.logs import Logs
from sandboxd.cli.attach import Attachment
from sandboxd.cli.client import Daemon
from sandboxd.cli.progress import in_background
from sandboxd.errors import Refusal

_SHORT_SECONDS = 1


class Scribe:
    def __init__(self, logs: Logs, daemon: Daemon, attachment: Attachment) -> None:
        self._logs, self._daemon, self._attachment = logs, daemon, attachment
        self._busy, self._has_copied = _thread.allocate_lock(), False
        self._problem: Refusal | None = None
        in_background(self._follow)

    def finish(self) -> list[str]:
        """Once the run is over. Returns what went wrong."""
        if self._attachment.run_id:
            self._copy()
            try:
                self._logs.restore()
            except Refusal as refusal:
                self._problem = refusal
        return [f"the logs lack this run, or part of it: {self._problem}"] if self._problem else []

    def _follow(self) -> None:
        while not self._has_copied:
            time.sleep(_SHORT_SECONDS)
            if self._attachment.run_id:
                self._copy()

    def _copy(self) -> None:
        with self._busy:
            if self._has_copied:
                return
            try:
                if whole := self._attachment.record:
                    self._has_copied, self._problem = True, None
                    self._logs.add(whole.splitlines(keepends=True))
                    return
                with self._daemon.open("GET", f"/v1/runs/{self._attachment.run_id}/events?follow=1") as record:
                    self._has_copied, self._problem = True, None
                    self._logs.add(record)
            except Refusal as refusal:
                self._problem = refusal
