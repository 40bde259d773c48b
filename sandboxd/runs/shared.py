"""What all of a daemon's runs use."""

from dataclasses import dataclass

from sandboxd.policy.operator import Operator
from sandboxd.records.store import Store
from sandboxd.runs.daily import DailyBudgets
from sandboxd.runs.disk import DiskWatch
from sandboxd.runs.storage import Storage
from sandboxd.runs.workshop import Workshop
from sandboxd.telemetry.service import Telemetry


@dataclass(frozen=True)
class Shared:
    workshop: Workshop
    store: Store
    disk: DiskWatch
    storage: Storage
    budgets: DailyBudgets
    operator: Operator
    socket: str
    telemetry: Telemetry
    paths: list[str]  # the daemon's state and sockets

    @property
    def own_paths(self) -> list[str]:
        return [*self.paths, *self.operator.files]
