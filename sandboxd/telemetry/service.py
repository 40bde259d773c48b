"""A daemon's telemetry."""

import socket
from collections.abc import Callable, Mapping

from sandboxd.records.record import Listener


class Telemetry:
    def __init__(self, state: str, readiness: Callable[[], str | None]) -> None:
        """`readiness` says why the daemon takes no runs, or None if it does."""

    async def start(self, listener: socket.socket | None) -> None:
        """Serves metrics and health on a socket that is bound and listening, if there is one."""

    async def stop_serving(self) -> None:
        """Leaves that socket to a daemon that takes over."""

    def watch(self, run_id: str, environment: Mapping[str, str]) -> Listener:
        """For one run's events, from `run.started` on. `environment` is its caller's."""
        return lambda events: None

    def count_refusal(self) -> None:
        """Of a request for a run that never started."""

    async def close(self) -> None:
        pass
