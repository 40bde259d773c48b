"""A daemon's telemetry. Each library is imported only once it is asked for: a private daemon pays for every import."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from sandboxd.errors import EXIT_FAILED, explain
from sandboxd.records.events import Event, RunEnded, RunStarted
from sandboxd.records.record import Listener
from sandboxd.telemetry.complaints import Complaints, Part
from sandboxd.telemetry.port import Page, Port
from sandboxd.telemetry.settings import read_tracing

if TYPE_CHECKING:
    from sandboxd.telemetry.metrics import Metrics
    from sandboxd.telemetry.traces import Traces

Fold = Callable[[datetime, Event], None]


class Telemetry:
    def __init__(self, state: str, readiness: Callable[[], str | None]) -> None:
        """`readiness` says why the daemon takes no runs, or None if it does. Refuses bad OTEL_* variables."""
        self._state, self._readiness = state, readiness
        self._complaints = Complaints()
        self._metrics: Metrics | None = None
        self._traces: Traces | None = None
        self._port: Port | None = None
        if tracing := read_tracing(os.environ):
            from sandboxd.telemetry import traces

            self._traces = traces.Traces(tracing, self._complaints)

    def keep_metrics(self) -> Callable[[], Page]:
        """From the next run on. Returns what reads them."""
        from sandboxd.telemetry import metrics

        self._metrics = kept = self._metrics or metrics.Metrics(self._state, self._readiness, self._complaints)
        return lambda: Page(kept.render(), media_type=kept.MEDIA_TYPE)

    async def start(self, listener: socket.socket | None) -> None:
        """Serves metrics and health on a socket that is bound and listening, if there is one."""
        if listener:
            pages = {
                "/metrics": self.keep_metrics(),
                "/healthz": lambda: Page(b"ok\n"),
                "/readyz": self._read_readiness,
            }
            self._port = Port(listener, pages, self._complaints)

    async def stop_serving(self) -> None:
        """Leaves that socket to a daemon that takes over."""
        if port := self._port:
            self._port = None
            await port.close()

    def watch(self, run_id: str, environment: Mapping[str, str]) -> Listener:
        """For one run's events, from `run.started` on. `environment` is its caller's.

        Call it from the task that lasts as long as the run: a full disk can keep `run.ended` from being told.
        """
        folds: dict[Part, Fold] = {}
        if self._metrics:
            folds["metrics"] = self._metrics.watch()
        if self._traces:
            folds["traces"] = self._traces.watch(run_id, environment)
        if not folds:
            return lambda events: None
        watch = _Watch(folds, self._complaints)
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: watch.finish())
        return watch.hear

    def count_refusal(self) -> None:
        """Of a request for a run that never started."""
        if self._metrics:
            self._metrics.count_refusal()

    async def close(self) -> None:
        await self.stop_serving()
        if self._traces:
            await self._traces.close()

    def _read_readiness(self) -> Page:
        """Not the reason, which may name a path."""
        return Page(b"not ready\n", 503) if self._readiness() else Page(b"ok\n")


class _Watch:
    """Gives each fold one start, what follows, and exactly one end. Nothing that a fold raises gets out."""

    def __init__(self, folds: dict[Part, Fold], complaints: Complaints) -> None:
        self._folds, self._complaints = [*folds.items()], complaints
        self._has_started = False

    def hear(self, events: list[tuple[datetime, Event]]) -> None:
        for time, event in events:
            for part, fold in self._folds:
                try:
                    fold(time, event)
                except Exception as error:
                    self._complaints.add(part, f"the {part} miss an event: {explain(error)}")
            if type(event) is RunStarted:
                self._has_started = True
            elif type(event) is RunEnded:
                self._folds = []

    def finish(self) -> None:
        if self._has_started:
            self.hear([(datetime.now(UTC), RunEnded("failed", EXIT_FAILED))])
