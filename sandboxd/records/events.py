"""The events that the daemon adds to those of a run's services."""

from typing import Any, Literal

from msgspec import Struct

from firewall.events import FirewallEvent
from proxy.llm.events import BudgetName, ProxyEvent
from proxy.mcp.events import GatewayEvent
from sandboxd.audit.events import AuditEvent
from sandboxd.workspace.types import TreeReport

Reason = Literal[
    "exited",
    "timeout",
    "stopped",
    "client-gone",
    "memory",
    "pids",
    "disk",
    "record-full",
    "failed",
    "interrupted",
    "skipped",
    "lease-lost",
    BudgetName,
]


class RunStarted(Struct, tag="run.started", frozen=True):
    run: str
    caller: int
    uid: int
    command: list[str]
    workspace: str
    policy: dict[str, Any]
    variables: list[str]  # names only
    withheld_variables: list[str]
    notes: list[str] = []
    repository: str = ""  # as the caller's environment names them
    workflow: str = ""


class MountOmitted(Struct, tag="jail.omitted", frozen=True):
    path: str
    reason: str


class Signalled(Struct, tag="run.signal", frozen=True):
    signal: str


class WorkspaceSettled(Struct, tag="workspace.settled", frozen=True):
    path: str
    state: Literal["applied", "staged", "conflict", "failed", "discarded"]
    report: TreeReport | None = None
    error: str | None = None


class FilesChanged(Struct, tag="files.changed", frozen=True, omit_defaults=True):
    """What the jail did to a staged tree, whatever then becomes of it. A long list takes several events."""

    tree: str
    written: list[str] = []
    deleted: list[str] = []
    unlisted: int = 0


class Consumption(Struct, frozen=True):
    startup_seconds: float  # from the request to the command's start
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None


class DailySpend(Struct, tag="budget.daily", frozen=True):
    """Under the run's budget key, in the 24 hours up to its end."""

    key: str
    credits: float
    limit: float | None
    scope: Literal["machine", "fleet"] = "machine"


class BitsPaid(Struct, tag="enclave.paid", frozen=True):
    """Before the enclave starts. What it then does is in no record of the caller's."""

    repository: str
    sensitivity: str
    bits: int
    left: int | None  # in this run; None if it is not metered


class RunEnded(Struct, tag="run.ended", frozen=True):
    reason: Reason
    exit_status: int
    message: str | None = None
    limits_hit: list[str] = []
    used: Consumption | None = None


_DaemonEvent = (
    RunStarted | MountOmitted | Signalled | FilesChanged | WorkspaceSettled | DailySpend | BitsPaid | RunEnded
)
Event = _DaemonEvent | FirewallEvent | ProxyEvent | GatewayEvent | AuditEvent
