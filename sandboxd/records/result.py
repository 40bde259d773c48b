"""result.json, which is also how the API describes a run. It is a fold over the run's events."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from firewall.alerts import Alert
from firewall.events import RESET, ConnectionClosed, NetworkVerdict
from proxy.llm.events import BudgetName, ModelCallEnded, ModelCallRefused, ModelCallStarted, Usage
from proxy.mcp.events import OutputProposed, ServerChanged, ToolCallEnded
from sandboxd.audit.events import CallRefused, FileTouched, ProgramStarted
from sandboxd.records.events import (
    BitsPaid,
    Consumption,
    DailySpend,
    Event,
    MountOmitted,
    Reason,
    RunEnded,
    RunStarted,
    WorkspaceSettled,
)

FORMAT_VERSION = 1
MAX_LISTED = 200  # distinct refusals or failures of one kind; events.jsonl has them all


class Trouble(Struct):
    what: str
    reason: str
    fix: str | None
    count: int = 0


class NetworkTotals(Struct):
    allowed: int = 0
    refused: int = 0
    sent: int = 0
    received: int = 0
    refusals: list[Trouble] = []
    failures: list[Trouble] = []


class ModelTotals(Struct):
    calls: int = 0
    usage: Usage = field(default_factory=Usage)
    credits: float = 0
    estimated_calls: int = 0
    shortened_calls: int = 0
    unpriced_models: list[str] = []
    exhausted: BudgetName | None = None
    daily: DailySpend | None = None
    removed_tools: list[Trouble] = []
    refusals: list[Trouble] = []
    failures: list[Trouble] = []


class ToolTotals(Struct):
    calls: int = 0
    withheld: int = 0  # items that a filter took out of results
    refusals: list[Trouble] = []  # of calls, and of what a tool's own jail tried to reach
    failures: list[Trouble] = []


class AuditTotals(Struct):
    programs: int = 0
    refused_calls: int = 0
    environ_reads: int = 0
    decoy_reads: int = 0


class BitBalance(Struct):
    repository: str
    spent: int  # in the last 24 hours
    limit: int
    left: int
    more_at: datetime  # when the oldest payment lapses


class Result(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    id: str = ""
    state: Literal["running", "ended"] = "running"
    caller: int = 0
    command: list[str] = []
    workspace: str = ""
    repository: str = ""
    workflow: str = ""
    started: datetime | None = None
    ended: datetime | None = None
    reason: Reason | None = None
    exit_status: int | None = None
    message: str | None = None
    limits_hit: list[str] = []
    used: Consumption | None = None
    alerts: list[Alert] = []
    audit: AuditTotals = field(default_factory=AuditTotals)
    withheld_variables: list[str] = []
    notes: list[str] = []
    omitted_mounts: list[str] = []
    network: NetworkTotals = field(default_factory=NetworkTotals)
    llm: ModelTotals = field(default_factory=ModelTotals)
    tools: ToolTotals = field(default_factory=ToolTotals)
    outputs: dict[str, int] = {}  # how many of each type are in proposals.jsonl
    enclaves: dict[str, int] = {}  # the bits paid for each repository
    changes: list[WorkspaceSettled] = []
    events: int = 0
    last_hash: str = ""
    signature: str | None = None  # of all that comes before it in result.json, so it stays the last field

    def count(self, time: datetime, event: Event) -> None:
        network, llm = self.network, self.llm
        match event:
            case NetworkVerdict(allowed=True):
                network.allowed += 1
            case ConnectionClosed():
                network.sent += event.sent
                network.received += event.received
                if event.error and event.error != RESET:
                    _note(network.failures, f"{event.host}:{event.port}", event.error)
            case ProgramStarted():
                self.audit.programs += 1
            case CallRefused():
                self.audit.refused_calls += 1
            case FileTouched():
                self.audit.environ_reads += event.kind == "environ"
                self.audit.decoy_reads += event.kind == "decoy"
            case Alert():
                self.alerts += [event] * (len(self.alerts) < MAX_LISTED)
            case NetworkVerdict():
                network.refused += 1
                what = f"{event.host}:{event.port}" if event.port else event.host or "a connection"
                if event.tool:
                    _note(self.tools.refusals, f"{what} for {event.tool}", event.reason, _as_key(event.tool, event.fix))
                else:
                    _note(network.refusals, what, event.reason, event.fix)
            case ToolCallEnded():
                self.tools.calls += 1
                self.tools.withheld += event.withheld
                if event.verdict in ("denied", "timeout", "failed"):
                    troubles = self.tools.refusals if event.verdict == "denied" else self.tools.failures
                    _note(troubles, f"{event.server} {event.tool}", event.reason or "", event.fix)
            case OutputProposed(state="validated", kind=str(kind)):
                self.outputs[kind] = self.outputs.get(kind, 0) + 1
            case BitsPaid():
                self.enclaves[event.repository] = self.enclaves.get(event.repository, 0) + event.bits
            case ServerChanged(state="stopped"):
                _note(self.tools.failures, event.server, event.reason or "")
            case ModelCallEnded():
                llm.calls += 1
                llm.credits = round(llm.credits + event.credits, 9)
                llm.estimated_calls += event.estimated
                if event.unpriced and (event.model or "") not in llm.unpriced_models[:MAX_LISTED]:
                    llm.unpriced_models = [*llm.unpriced_models, event.model or ""][:MAX_LISTED]
                llm.usage.add(event.usage or Usage())
                if event.error or (event.status or 0) >= 400:
                    _note(llm.failures, event.provider, event.error or f"it answered {event.status}")
            case ModelCallRefused():
                llm.exhausted = llm.exhausted or event.budget
                _note(llm.refusals, event.endpoint, event.reason, event.fix)
            case ModelCallStarted():
                llm.shortened_calls += event.output_limit is not None
                for tool, grant in event.removed.items():
                    _note(llm.removed_tools, tool, "it runs at the provider", f"--allow-provider-tools {grant}")
            case DailySpend():
                llm.daily = event
            case RunStarted():
                self.id, self.caller, self.command = event.run, event.caller, event.command
                self.workspace, self.withheld_variables, self.started = (
                    event.workspace,
                    event.withheld_variables,
                    time,
                )
                self.notes, self.repository, self.workflow = event.notes, event.repository, event.workflow
            case MountOmitted():
                self.omitted_mounts.append(event.path)
            case WorkspaceSettled():
                self.changes = [*(tree for tree in self.changes if tree.path != event.path), event]
            case RunEnded():
                self.state, self.ended, self.reason, self.exit_status = ("ended", time, event.reason, event.exit_status)
                self.message, self.limits_hit, self.used = event.message, event.limits_hit, event.used


def _as_key(tool: str, fix: str | None) -> str | None:
    """A firewall names a flag, which would open the agent's network and not the tool's."""
    flag, _, value = (fix or "").partition(" ")
    key = flag.removeprefix("--").replace("allow-domains", "allowed")
    return f"add {value} to {tool}.network.{key}" if key.startswith("allow") and tool.startswith("mcp-") else None


def _note(troubles: list[Trouble], what: str, reason: str, fix: str | None = None) -> None:
    for trouble in troubles:
        if trouble.what == what and trouble.reason == reason:
            trouble.count += 1
            return
    if len(troubles) < MAX_LISTED:
        troubles.append(Trouble(what, reason, fix, 1))
