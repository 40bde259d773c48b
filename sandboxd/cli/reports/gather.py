"""One pass over a record. Every string of a report has been through `shown`, but for those in `result`."""

import shlex
from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sandboxd.audit.events import FileTouched
from sandboxd.cli import views
from sandboxd.cli.reports.timeline import Row, Timeline, in_order, shown
from sandboxd.cli.sources import parse_event
from sandboxd.records.events import FilesChanged
from sandboxd.records.record import decode_event, line_hash
from sandboxd.records.result import Result

MAX_ALERTS = 100
MAX_TALLIED = 10_000  # different names in a ranking
MAX_RANKED = 10


class Ranking(Struct):
    top: list[tuple[str, int]]
    others: int  # events under other names


class Report(Struct, kw_only=True):
    version: int = 1
    run: str
    alerts: list[Row]
    alerts_left_out: int
    summary: dict[str, str]
    rankings: dict[str, Ranking]
    timeline: list[Row]
    events: int
    left_out: int  # events that no row of the timeline stands for
    unknown_events: int  # in the timeline and the rankings, but not in the summary
    unreadable_lines: int
    result: Result


class _Tally:
    def __init__(self) -> None:
        self.total = 0
        self._counts: Counter[str] = Counter()

    def add(self, name: object) -> None:
        self.total += 1
        if (name := shown(str(name), 200)) in self._counts or len(self._counts) < MAX_TALLIED:
            self._counts[name] += 1

    def ranking(self) -> Ranking:
        top = self._counts.most_common(MAX_RANKED)
        return Ranking(top, self.total - sum(count for _, count in top))


def gather(lines: Iterable[bytes]) -> Report:
    result, timeline, unreadable, alert_count, last = Result(), Timeline(), 0, 0, b""
    known = 0
    alerts: list[Row] = []
    changed: Counter[str] = Counter()
    tallies = {name: _Tally() for name in ("Denied", "Hosts allowed", "Programs", "Models", "Tools", "Events")}
    for number, line in enumerate(lines, 1):
        if not (event := parse_event(line)) or not (time := views.time_of(event)):
            unreadable += 1
            continue
        try:
            result.count(time, typed := decode_event(line))
        except (ValueError, RecursionError):
            pass  # a type that only a newer sandboxd knows
        else:
            known += 1
            if isinstance(typed, FilesChanged):
                changed.update(written=len(typed.written), deleted=len(typed.deleted), unlisted=typed.unlisted)
            elif isinstance(typed, FileTouched):
                changed["direct"] += typed.kind == "written"
        row, last = timeline.add(time, number, event), line
        if row.level == "alert":
            alert_count += 1
            alerts += [replace(row)] * (len(alerts) < MAX_ALERTS)
        _tally(tallies, event)
    result.events, result.last_hash = tallies["Events"].total, line_hash(last)
    rows = timeline.finish()
    return Report(
        run=shown(result.id, 64) or "unknown",
        alerts=in_order(alerts),
        alerts_left_out=alert_count - len(alerts),
        summary={name: shown(text) for name, text in _summary(result, changed).items() if text},
        rankings={name: tally.ranking() for name, tally in tallies.items() if tally.total},
        timeline=rows,
        events=result.events,
        left_out=timeline.left_out.total(),
        unknown_events=result.events - known,
        unreadable_lines=unreadable,
        result=result,
    )


def _tally(tallies: dict[str, _Tally], event: dict[str, Any]) -> None:
    kind = event["type"]
    tallies["Events"].add(kind)
    tool = f"{event.get('server')} {event.get('tool')}" if kind == "mcp.call" else None
    if views.verdict_of(event) == "denied":
        call = event.get("call") if kind == "syscall.refused" else tool
        tallies["Denied"].add(event.get("host") or event.get("endpoint") or call or kind)
    elif kind == "network.verdict":
        tallies["Hosts allowed"].add(event.get("host"))
    elif kind == "process.started":
        tallies["Programs"].add(event.get("program"))
    elif tool:
        tallies["Tools"].add(tool)
    elif kind == "llm.call":
        tallies["Models"].add(event.get("model") or "unnamed")


def _summary(run: Result, changed: Counter[str]) -> dict[str, str]:
    network, llm, audit, used = run.network, run.llm, run.audit, run.used
    ending = f"{run.reason}, status {run.exit_status}" + (f": {run.message}" if run.message else "")
    took = f", for {(run.ended - run.started).total_seconds():,.2f} s" if run.started and run.ended else ""
    tokens_in = llm.usage.input + llm.usage.cache_read + llm.usage.cache_write
    return {
        "Command": shlex.join(run.command),
        "Outcome": ending if run.state == "ended" else "no end on record: it is still going, or the record is cut",
        "Started": f"{run.started:%Y-%m-%d %H:%M:%S} UTC by uid {run.caller}{took}" if run.started else "",
        "Workspace": run.workspace,
        "Processes": _counts(
            ("{:,} started", audit.programs),
            ("system calls refused: {:,}", audit.refused_calls),
            ("environments read: {:,}", audit.environ_reads),
            ("decoys read: {:,}", audit.decoy_reads),
        ),
        "Network": _counts(
            ("{:,} allowed", network.allowed),
            ("{:,} denied", network.refused),
            ("{:,} bytes out", network.sent),
            ("{:,} bytes in", network.received),
        ),
        "Model calls": _counts(
            ("{:,} made", llm.calls),
            ("{:,} tokens in", tokens_in),
            ("{:,} out", llm.usage.output),
            ("{:,.4f} credits", llm.credits),
        ),
        "Tool calls": _counts(("{:,} made", run.tools.calls), ("{:,} items withheld", run.tools.withheld)),
        "Proposed": ", ".join(f"{count:,} {kind}" for kind, count in run.outputs.items()),
        "Files": _counts(
            ("{:,} written", changed["written"]),
            ("{:,} deleted", changed["deleted"]),
            ("{:,} more changed but not listed", changed["unlisted"]),
            ("{:,} written in direct mounts", changed["direct"]),
        ),
        "Changes": ", ".join(f"{tree.state} {tree.path}" for tree in run.changes),
        "Used": _counts(
            ("{:,.2f} s of CPU", used.cpu_seconds if used else 0),
            ("{:,} MiB of memory at most", (used.peak_memory_bytes or 0) >> 20 if used else 0),
        ),
        "Limits met": ", ".join(run.limits_hit),
        "Notes": "; ".join(run.notes),
    }


def _counts(*phrases: tuple[str, float | None]) -> str:
    return ", ".join(phrase.format(number) for phrase, number in phrases if number)
