"""Plans, runs and events as lines for people."""

import json
import shlex
from datetime import UTC, datetime
from typing import Any

ENVELOPE = ("v", "seq", "time", "prev", "type", "mac", "signer", "signature")
_COMMAND_WIDTH = 60
_LIMITS = """
    timeout memory cpus pids disk max-ai-credits max-daily-ai-credits max-turns rate-limit-rpm rate-limit-rph
    rate-limit-bytes-pm max-cache-misses max-permission-denied
""".split()


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def plan_lines(plan: dict[str, Any]) -> list[str]:
    rows = []
    for step in plan["steps"]:
        source = f" from {step['source']}" if step.get("source", step["at"]) != step["at"] else ""
        rows.append([step["at"], _kind_of(step), step["why"] + source])
        for patch in step.get("patches", ()):
            if patch["kind"] == "absent" or patch.get("text") is not None:
                path = f"{step['at'].rstrip('/')}/{patch['path']}"
                rows.append([path, "hidden" if patch["kind"] == "absent" else "replaced", ""])
    rows += [["/proc", "fresh", ""], ["/sys", "fresh, read-only", ""], ["/dev", "minimal", ""]]
    policy, network = plan["policy"], plan["policy"]["network"]
    limits = [f"{name} {policy[name]}" for name in _LIMITS if policy.get(name) is not None]
    facts = {
        "directory": [plan["cwd"]],
        "allowed": network["allowed"] or ([] if network["allow-urls"] or policy["credentials"] else ["nothing"]),
        "URLs": network["allow-urls"],
        "credentials": [
            f"{each['variable']} for {each['host']} ({'writes too' if each['writes'] else 'reads only'})"
            for each in policy["credentials"]
        ],
        "blocked": network["blocked"],
        "addresses": network["allow-addresses"],
        "host ports": [*map(str, network["allow-host-ports"])],
        "host.docker.internal": [*map(str, network.get("host-gateway-ports", ()))],
        "containers": network.get("containers", []),
        "upstream proxy": [*filter(None, [network["upstream-proxy"]])],
        "DNS servers": network["dns-servers"],
        "providers": policy["llm"],
        "provider tools": policy["allow-provider-tools"],
        "allowed models": policy["models"]["allowed"],
        "blocked models": policy["models"]["blocked"],
        "aliases": policy["models"]["aliases"],
        "MCP servers": [*policy.get("mcp-servers", ()), *["github"] * bool(policy.get("tools", {}).get("github"))],
        "MCP scripts": [*policy.get("mcp-scripts", ())],
        "safe-outputs": [key for key, value in (policy.get("safe-outputs") or {}).items() if value is not False],
        "enclaves": [
            f"{'agent' if each['agent'] else 'script'} on {repository['repo']} ({repository['sensitivity']})"
            for each in policy.get("enclaves", ())
            for repository in each["repos"]
        ],
        "lease": [f"{lease['name']} (if held, {lease['if-held']})" for lease in [policy.get("lease")] if lease],
        "limits": limits,
        "variables": plan["variables"],
        "withheld": plan["withheld_variables"],
    }
    return [
        "Mounts, assembled at /host, which becomes the root:",
        *(f"  {line}" for line in table(rows)),
        "",
        *table([[f"{name}:", ", ".join(values)] for name, values in facts.items() if values]),
        *(f"note: {note}" for note in plan["notes"]),
    ]


def _kind_of(step: dict[str, Any]) -> str:
    if step["step"] == "overlay":
        return "overlay, copy-on-write" if step.get("layer") else "overlay, read-only"
    if step["step"] in ("bind", "pin"):
        return "direct, writable" if step.get("writable") else "read-only"
    if step["step"] == "scratch" and step.get("writable") is False:
        return "empty, read-only"
    return {"cover": "empty tmpfs", "scratch": "empty, writable", "text": "replaced", "device": "device"}[step["step"]]


def state_of(run: dict[str, Any]) -> str:
    state = "running" if run["state"] == "running" else f"{run['reason']} ({run['exit_status']})"
    is_waiting = any(tree["state"] in ("staged", "conflict", "failed") for tree in run["changes"])
    return state + ", changes waiting" * is_waiting


def run_lines(runs: list[dict[str, Any]]) -> list[str]:
    rows = [["RUN", "STATE", "STARTED (UTC)", "COMMAND"]]
    for run in runs:
        command = shlex.join(run["command"])
        command = command if len(command) <= _COMMAND_WIDTH else command[: _COMMAND_WIDTH - 3] + "..."
        rows.append([run["id"], state_of(run), (run["started"] or "")[:19].replace("T", " "), command])
    return table(rows)


def inert_json(line: bytes) -> bytes:
    """The same JSON, with nothing that a terminal or the Actions runner would act on."""
    text = line.decode(errors="replace").removesuffix("\n").replace("##[", r"#\u0023[")
    if not text.isprintable():
        text = "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)
    return f"{text}\n".encode()


def time_of(event: dict[str, Any]) -> datetime | None:
    try:
        moment = datetime.fromisoformat(event["time"])
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def verdict_of(event: dict[str, Any]) -> str | None:
    """By conventions that a newer type of event can follow."""
    if event["type"] == "mcp.call":
        return "denied" if event.get("verdict") == "denied" else "allowed"
    if event.get("allowed") is False or event["type"].endswith(".refused"):
        return "denied"
    return "allowed" if event.get("allowed") is True or event["type"] == "llm.request" else None


def event_line(event: dict[str, Any]) -> str:
    return f"{event['time'][11:23].rstrip('Z'):12}  {event['type']:17}  {details(event)}"


def details(event: dict[str, Any]) -> str:
    """An event of a type or a shape that this version does not know shows its fields."""
    try:
        text = _known_details(event)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        text = None
    if text:
        return f"[{event['tool']}] {text}" if "tool" in event and "server" not in event else text
    return "  ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in event.items()
        if name not in ENVELOPE and value is not None
    )


def _known_details(event: dict[str, Any]) -> str | None:
    host, port = event.get("host"), event.get("port")
    where = f"{host}:{port}" if host and port else str(host or port or "")
    match event["type"]:
        case "run.started":
            return f"{shlex.join(event['command'])}  (in {event['workspace']})"
        case "run.ended":
            return f"{event['reason']}, status {event['exit_status']}" + (
                f": {event['message']}" if event["message"] else ""
            )
        case "network.verdict":
            request = f" {event['request']}" if "request" in event else ""
            return f"{'ALLOW' if event['allowed'] else 'DENY '} {event['via']} {where}{request}: {event['reason']}"
        case "network.asked":
            return f"{where} by {event['program']}"
        case "network.closed":
            return f"{where}: " + str(event.get("error") or f"{event['sent']:,} bytes out, {event['received']:,} in")
        case "llm.request":
            notes = [f", removed {tool}" for tool in event.get("removed", ())]
            notes += [f", output lowered to {event['output_limit']:,} tokens"] if "output_limit" in event else []
            return f"#{event['call']} {event['provider']} {event['endpoint']} {event['model'] or ''}{''.join(notes)}"
        case "llm.call":
            usage = ", ".join(f"{count:,} {name}" for name, count in (event["usage"] or {}).items() if count)
            outcome = event.get("error") or f"status {event['status']}"
            return f"#{event['call']} {outcome} in {event['seconds']:.2f} s, {event['credits']:.4f} credits" + (
                f"; tokens: {usage}" if usage else ""
            )
        case "workspace.settled":
            report = event["report"] or {}
            if conflicts := report.get("conflicts"):
                return f"conflict {event['path']}  the host changed {', '.join(conflicts)}"
            counts = [f"{report[name]:,} {name}" for name in ("written", "deleted") if report]
            withheld = [f"withheld {item['path']}" for item in report.get("withheld", ())]
            return f"{event['state']} {event['path']}  " + (event["error"] or ", ".join([*counts, *withheld]))
        case "network.lookup":
            return where
        case "llm.refused":
            return f"DENY  {event['endpoint']}: {event['reason']}"
        case "mcp.request":
            return f"#{event['call']} {event['server']} {event['tool']} {event['arguments']}"
        case "mcp.call":
            outcome = f"DENY  {event['reason']}" if event["verdict"] == "denied" else event["verdict"]
            notes = [f"{event['result_bytes']:,} bytes in {event['seconds']:.3f} s"]
            notes += [f"{name} {event[name]}" for name in ("withheld", "file") if name in event]
            notes += [event["reason"]] if "reason" in event and event["verdict"] != "denied" else []
            return f"#{event['call']} {event['server']} {event['tool']}: {outcome}, {', '.join(notes)}"
        case "output.proposed":
            place = f" as item {event['item']}" if "item" in event else ""
            return f"{event['kind']} {event['state']}{place}: {event['reason']}"
        case "enclave.paid":
            left = "not metered" if event["left"] is None else f"{event['left']} left in this run"
            return f"{event['bits']} bits for {event['repository']} ({event['sensitivity']}), {left}"
        case "mcp.server":
            return f"{event['server']} {event['state']}" + (f": {event['reason']}" if "reason" in event else "")
        case "budget.daily":
            limit = "" if event["limit"] is None else f" of {event['limit']:g}"
            return f"{event['key']}: {event['credits']:.4f}{limit} credits in 24 hours"
        case "jail.omitted":
            return f"{event['path']}: {event['reason']}"
        case "run.signal":
            return str(event["signal"])
        case "process.started":
            # The first argument is whatever the caller liked, so the file that was run takes its place.
            program, (name, *arguments) = event["program"], event["arguments"] or [event["program"]]
            alias = "" if name.rpartition("/")[2] == program.rpartition("/")[2] else f", as {shlex.quote(name)}"
            command = shlex.join([program, *arguments]) + " ..." * bool(event.get("truncated"))
            return f"{command}  (pid {event['pid']}, parent {event['parent']}, by {event['by']}{alias})"
        case "file.touched":
            verb = {"environ": "read the environment", "decoy": "read the decoy", "written": "wrote"}[event["kind"]]
            return f"{verb} {event['path']}{_culprit(event)}"
        case "syscall.refused":
            return f"DENY  {event['call']}{_culprit(event)}"
        case "files.changed":
            lists = [(verb, event[verb]) for verb in ("written", "deleted") if event.get(verb)]
            unlisted = [f"{event['unlisted']:,} more changed but not listed"] if event.get("unlisted") else []
            totals = ", ".join([*(f"{len(paths):,} {verb}" for verb, paths in lists), *unlisted])
            return f"{event['tree']}: {totals}" + "".join(f"; {verb}: {shlex.join(paths)}" for verb, paths in lists)
        case "alert":
            return f"{event['kind']}: {event['message']}"
    return None


def _culprit(event: dict[str, Any]) -> str:
    known = [f"{name} {event[name]}" for name in ("pid", "by") if event.get(name)]
    return f"  ({', '.join(known)})" if known else ""
