"""The metrics, and what each event adds to them.

Every series is made here, at start, from a fixed list of label values. An event can only pick one of them.
The exception is the name of a tool, of which only so many are kept.
"""

import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import product
from typing import Any, get_args, get_type_hints

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from firewall.alerts import Alert
from firewall.events import RESET, ConnectionClosed, NetworkVerdict, Via
from proxy.llm.events import BudgetName, ModelCallEnded, ModelCallRefused
from proxy.llm.providers import PROVIDERS
from proxy.mcp.events import OutputProposed, ServerChanged, ToolCallEnded, Verdict
from sandboxd import __version__
from sandboxd.audit.events import CallRefused, FileTouched, ProgramStarted
from sandboxd.records.events import BitsPaid, Event, FilesChanged, RunEnded, RunStarted, WorkspaceSettled
from sandboxd.telemetry.complaints import Complaints
from sandboxd.telemetry.outcomes import RESULTS, has_failed, result_of

MAX_NAMED_TOOLS = 200
_OTHER_TOOL = ("other", "other")
_TOOL_NAME = re.compile(r"[\w./ -]{1,64}", re.ASCII)
_PROVIDERS = (*PROVIDERS, "other")
_TOKENS = ("input", "cache_read", "cache_write", "output")
_CHANGES = ("written", "deleted", "unlisted")
_STARTUP_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_RUN_SECONDS = (1, 5, 15, 60, 300, 900, 1800, 3600, 7200, 21600)
_CALL_SECONDS = (0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOOL_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300)
_MEMORY_BYTES = tuple(1 << power for power in range(24, 37))  # 16 MiB to 64 GiB


class Metrics:
    MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, state: str, readiness: Callable[[], str | None], complaints: Complaints) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(_Present(state, readiness, complaints))
        prometheus.ProcessCollector("sandboxd", registry=registry)
        counter, gauge, histogram = (
            partial(kind, namespace="sandboxd", registry=registry)
            for kind in (prometheus.Counter, prometheus.Gauge, prometheus.Histogram)
        )

        def series(make: Callable[..., Any], name: str, meaning: str, **labels: Iterable[str]) -> Any:
            """The metric itself if it has no labels; else a dict by the label's value, or by the tuple of them."""
            metric = make(name, meaning, [*labels])
            each = {key if len(key) > 1 else key[0]: metric.labels(*key) for key in product(*labels.values()) if key}
            return each or metric

        count = partial(series, counter)

        def spread(name: str, meaning: str, buckets: Iterable[float], **labels: Iterable[str]) -> Any:
            return series(partial(histogram, buckets=buckets), name, meaning, **labels)

        self._running = series(gauge, "runs_in_progress", "Runs that have started and not ended.")
        self._runs = count("runs", "Runs that have ended.", result=RESULTS)
        self._refused = count("runs_refused", "Requests for a run that never started.")
        self._startup = spread("run_startup_seconds", "From the request to the command's start.", _STARTUP_SECONDS)
        self._duration = spread("run_duration_seconds", "From a run's first event to its last.", _RUN_SECONDS)
        self._memory = spread("run_peak_memory_bytes", "The most memory that a jail used.", _MEMORY_BYTES)
        self._cpu = count("run_cpu_seconds", "Processor time of the jails that have ended.")
        self._limits = count("run_limits_hit", "Runs that met a limit of the kernel's.", limit=("memory", "pids"))
        self._trees = count(
            "workspaces", "Staged trees, by their state at the run's end.", state=_values(WorkspaceSettled, "state")
        )
        self._verdicts = count(
            "network_verdicts", "The firewall's decisions.", via=get_args(Via), verdict=("allowed", "refused")
        )
        self._bytes = count("network_bytes", "Traffic of closed connections.", direction=("sent", "received"))
        self._broken = count("network_failures", "Allowed connections that failed.")
        self._calls = count("llm_calls", "Model calls.", provider=_PROVIDERS, outcome=("answered", "failed", "refused"))
        self._waits = spread("llm_call_duration_seconds", "Of forwarded calls.", _CALL_SECONDS, provider=_PROVIDERS)
        self._tokens = count("llm_tokens", "Tokens. None is of two kinds.", provider=_PROVIDERS, kind=_TOKENS)
        self._reasoning = count("llm_reasoning_tokens", "The output tokens spent thinking.", provider=_PROVIDERS)
        self._credits = count("llm_credits", "Spend. A credit is one US cent.", provider=_PROVIDERS)
        self._named_tools: set[tuple[str, str]] = set()
        self._tool_calls: Any = counter("mcp_calls", "Calls through gateways.", ["server", "tool", "verdict"])
        for verdict in get_args(Verdict):
            self._tool_calls.labels(*_OTHER_TOOL, verdict)
        self._tool_bytes = count("mcp_bytes", "Of calls' arguments and results.", part=("arguments", "result"))
        self._tool_waits = spread("mcp_call_duration_seconds", "Of calls through gateways.", _TOOL_SECONDS)
        self._withheld = count("mcp_withheld_items", "Taken out of results by a filter.")
        self._servers = count("mcp_server_changes", "Starts and failures.", state=_values(ServerChanged, "state"))
        self._outputs = count("outputs", "Proposals by agents.", state=_values(OutputProposed, "state"))
        self._questions = count(
            "enclave_questions", "That were paid for.", sensitivity=_values(BitsPaid, "sensitivity")
        )
        self._stops = count("budget_stops", "Runs in which a budget refused a call.", budget=get_args(BudgetName))
        self._alerts = count("alerts", "Alerts raised by runs.", kind=_values(Alert, "kind"))
        self._programs = count("audit_programs", "Programs started in jails.")
        self._syscalls = count("audit_refused_syscalls", "System calls that jails were refused.")
        self._touches = count("audit_file_touches", "Watched files touched.", kind=_values(FileTouched, "kind"))
        self._changes = count("audit_file_changes", "Changes to staged trees.", change=_CHANGES)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def count_refusal(self) -> None:
        self._refused.inc()

    def watch(self) -> Callable[[datetime, Event], None]:
        began = datetime.min
        stopped_by: set[BudgetName] = set()

        def fold(time: datetime, event: Event) -> None:
            nonlocal began
            # The commonest first, and isinstance: `match` takes several times as long.
            if isinstance(event, NetworkVerdict):
                self._verdicts[event.via, "allowed" if event.allowed else "refused"].inc()
            elif isinstance(event, ConnectionClosed):
                self._bytes["sent"].inc(event.sent)
                self._bytes["received"].inc(event.received)
                if event.error and event.error != RESET:
                    self._broken.inc()
            elif isinstance(event, ProgramStarted):
                self._programs.inc()
            elif isinstance(event, CallRefused):
                self._syscalls.inc()
            elif isinstance(event, FileTouched):
                self._touches[event.kind].inc()
            elif isinstance(event, ModelCallEnded):
                self._count_call(event)
            elif isinstance(event, ModelCallRefused):
                self._calls[_provider(event.provider), "refused"].inc()
                if event.budget and event.budget not in stopped_by:
                    stopped_by.add(event.budget)
                    self._stops[event.budget].inc()
            elif isinstance(event, ToolCallEnded):
                self._count_tool_call(event)
            elif isinstance(event, OutputProposed):
                self._outputs[event.state].inc()
            elif isinstance(event, BitsPaid):
                self._questions[event.sensitivity].inc()
            elif isinstance(event, ServerChanged):
                self._servers[event.state].inc()
            elif isinstance(event, Alert):
                self._alerts[event.kind].inc()
            elif isinstance(event, FilesChanged):
                self._changes["written"].inc(len(event.written))
                self._changes["deleted"].inc(len(event.deleted))
                self._changes["unlisted"].inc(event.unlisted)
            elif isinstance(event, WorkspaceSettled):
                self._trees[event.state].inc()
            elif isinstance(event, RunStarted):
                began = time
                self._running.inc()
            elif isinstance(event, RunEnded):
                self._count_end(event, max(0, (time - began).total_seconds()))

        return fold

    def _count_call(self, call: ModelCallEnded) -> None:
        provider = _provider(call.provider)
        self._calls[provider, "failed" if has_failed(call) else "answered"].inc()
        self._credits[provider].inc(call.credits)
        self._waits[provider].observe(call.seconds)
        if call.usage:
            for kind in _TOKENS:
                self._tokens[provider, kind].inc(getattr(call.usage, kind))
            self._reasoning[provider].inc(call.usage.reasoning)

    def _count_tool_call(self, call: ToolCallEnded) -> None:
        name = call.server, "other" if call.unlisted or not _TOOL_NAME.fullmatch(call.tool) else call.tool
        if len(self._named_tools) < MAX_NAMED_TOOLS:
            self._named_tools.add(name)
        self._tool_calls.labels(*(name if name in self._named_tools else _OTHER_TOOL), call.verdict).inc()
        self._tool_bytes["arguments"].inc(call.request_bytes)
        self._tool_bytes["result"].inc(call.result_bytes)
        self._tool_waits.observe(call.seconds)
        self._withheld.inc(call.withheld)

    def _count_end(self, ended: RunEnded, seconds: float) -> None:
        self._running.dec()
        self._runs[result_of(ended)].inc()
        self._duration.observe(seconds)
        if used := ended.used:
            if used.startup_seconds:  # or the command never started
                self._startup.observe(used.startup_seconds)
            if used.peak_memory_bytes is not None:
                self._memory.observe(used.peak_memory_bytes)
            self._cpu.inc(used.cpu_seconds or 0)
        for limit in ended.limits_hit:
            self._limits[limit].inc()


class _Present(Collector):
    """What is read at each scrape."""

    def __init__(self, state: str, readiness: Callable[[], str | None], complaints: Complaints) -> None:
        self._state, self._readiness, self._complaints = state, readiness, complaints

    def collect(self) -> Iterator[Metric]:
        build = GaugeMetricFamily("sandboxd_build_info", "Always 1.", labels=["version", "python_version"])
        build.add_metric([__version__, platform.python_version()], 1)
        yield build
        yield GaugeMetricFamily("sandboxd_ready", "1 if the daemon takes runs.", self._readiness() is None)
        errors = CounterMetricFamily("sandboxd_telemetry_errors", "Failures of telemetry itself.", labels=["part"])
        for part, count in self._complaints.counts.items():
            errors.add_metric([part], count)
        yield errors
        with suppress(OSError):  # then it is not ready either
            disk = os.statvfs(self._state)
            for name, blocks in (("size", disk.f_blocks), ("available", disk.f_bavail)):
                yield GaugeMetricFamily(
                    f"sandboxd_state_disk_{name}_bytes", "Of the state directory's disk.", blocks * disk.f_frsize
                )


def _provider(name: str | None) -> str:
    return name if name in PROVIDERS else "other"


def _values(event: type, field: str) -> tuple[str, ...]:
    return get_args(get_type_hints(event)[field])
