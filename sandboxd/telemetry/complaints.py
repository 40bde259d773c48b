"""Telemetry's own failures. They are counted and told, and never raised at a run."""

import sys
import time
from contextlib import suppress
from typing import Literal, get_args

Part = Literal["metrics", "traces", "export"]
QUIET_SECONDS = 60  # a failure may come with every event


class Complaints:
    def __init__(self) -> None:
        self.counts: dict[Part, int] = dict.fromkeys(get_args(Part), 0)
        self._quiet_until: dict[Part, float] = {}

    def add(self, part: Part, message: str) -> None:
        self.counts[part] += 1
        if (now := time.monotonic()) >= self._quiet_until.get(part, 0):
            self._quiet_until[part] = now + QUIET_SECONDS
            with suppress(OSError):
                print(f"sandboxd: telemetry: {message}", file=sys.stderr, flush=True)
