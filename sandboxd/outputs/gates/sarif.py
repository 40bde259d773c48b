"""Reads the findings out of SARIF 2.1. Suppressions and baselines are not read, since a proposal can cause them."""

from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

import msgspec

LEVELS = ("none", "note", "warning", "error")
_HIGH = 7.0  # as GitHub reads `security-severity`
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

Json = dict[str, Any]


@dataclass(frozen=True)
class Place:
    name: str  # of the file, with no directory
    first: int | None  # None for all of it
    last: int | None


@dataclass(frozen=True)
class Finding:
    rule: str
    level: int  # in LEVELS
    places: list[Place]


class _Log(msgspec.Struct):
    version: Literal["2.1.0"]
    runs: list[Json]


def findings_in(content: bytes) -> list[Finding]:
    """Raises ValueError, which says what the scanner did wrong."""
    try:
        runs = _runs(content)
        is_whole = runs and all(_succeeded(each) for run in runs for each in run.get("invocations", ()))
        findings = [finding for run in runs for finding in _findings(run)]
    except _MALFORMED:
        raise ValueError("it wrote no valid SARIF 2.1.0") from None
    if not is_whole:
        raise ValueError(f"its SARIF says that the scan did not succeed: {complaint_in(content)}".strip(": "))
    return findings


def complaint_in(content: bytes) -> str:
    """The first line of its worst notice, if any. Semgrep and Bandit say only here what went wrong."""
    try:
        notices = [notice for run in _runs(content) for each in run["invocations"] for notice in _notices(each)]
        worst = max(notices, key=lambda notice: LEVELS.index(notice.get("level", "warning")))
        return str(worst["message"]["text"]).strip().partition("\n")[0]
    except _MALFORMED:
        return ""


def _runs(content: bytes) -> list[Json]:
    return msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"), type=_Log).runs


def _notices(invocation: Json) -> list[Json]:
    return [*invocation.get("toolExecutionNotifications", ()), *invocation.get("toolConfigurationNotifications", ())]


def _succeeded(invocation: Json) -> bool:
    has_error = any(each.get("level") == "error" for each in _notices(invocation))
    return invocation.get("executionSuccessful") is not False and not has_error


def _findings(run: Json) -> list[Finding]:
    parts = (run["tool"]["driver"], *run["tool"].get("extensions", ()))
    rules = {rule["id"]: rule for part in parts for rule in part.get("rules", ())}
    findings = []
    for result in run["results"]:
        if result.get("kind") in ("pass", "notApplicable", "informational"):
            continue
        name = result.get("ruleId") or result.get("rule", {}).get("id")
        rule = rules.get(name) or _by_index(result, run["tool"])
        level = result.get("level") or rule.get("defaultConfiguration", {}).get("level", "warning")
        score = str(rule.get("properties", {}).get("security-severity", ""))
        level = "error" if score.replace(".", "", 1).isdigit() and float(score) >= _HIGH else level
        # New code may feed an old line, so each step of a flow counts.
        threads = (thread for flow in result.get("codeFlows", ()) for thread in flow["threadFlows"])
        steps = [step["location"] for thread in threads for step in thread["locations"] if "location" in step]
        places = [_place(each, run) for each in (*(result.get("locations") or [{}]), *steps)]
        findings.append(Finding(str(name or rule.get("id", "a rule")), LEVELS.index(level), places))
    return findings


def _by_index(result: Json, tool: Json) -> Json:
    """A result may give no id, or one that is longer than its rule's: `CA5350/md5`."""
    reference = result.get("rule", {})
    index, extension = result.get("ruleIndex", reference.get("index", -1)), reference.get("toolComponent", {})
    part = tool["extensions"][extension["index"]] if "index" in extension else tool["driver"]
    return dict(part["rules"][index]) if index >= 0 else {}


def _place(location: Json, run: Json) -> Place:
    physical = location.get("physicalLocation", {})
    file, region = physical.get("artifactLocation", {}), physical.get("region", {})
    if "uri" not in file and "index" in file:
        file = run["artifacts"][file["index"]]["location"]
    name, first = unquote(file.get("uri", "")).rpartition("/")[2], region.get("startLine")
    return Place(name, int(first), int(region.get("endLine", first))) if first else Place(name, None, None)
