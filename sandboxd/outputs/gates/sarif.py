"""Reads the findings out of SARIF 2.1. Suppressions and baselines are not read, since a proposal can cause them."""

from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

import msgspec

LEVELS = ("none", "note", "warning", "error")
_HIGH = 7.0  # as GitHub reads `security-severity`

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
        runs = msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"), type=_Log).runs
        is_whole = runs and all(_succeeded(each) for run in runs for each in run.get("invocations", ()))
        findings = [finding for run in runs for finding in _findings(run)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it wrote no valid SARIF 2.1.0") from None
    if not is_whole:
        raise ValueError("its SARIF says that the scan did not succeed")
    return findings


def _succeeded(invocation: Json) -> bool:
    notices = (*invocation.get("toolExecutionNotifications", ()), *invocation.get("toolConfigurationNotifications", ()))
    return invocation.get("executionSuccessful") is not False and all(each.get("level") != "error" for each in notices)


def _findings(run: Json) -> list[Finding]:
    driver = run["tool"]["driver"]
    rules = {
        rule["id"]: rule for part in (driver, *run["tool"].get("extensions", ())) for rule in part.get("rules", ())
    }
    findings = []
    for result in run["results"]:
        if result.get("kind") in ("pass", "notApplicable", "informational"):
            continue
        name = result.get("ruleId") or result.get("rule", {}).get("id")
        rule = driver["rules"][result["ruleIndex"]] if not name and "ruleIndex" in result else rules.get(name, {})
        level = result.get("level") or rule.get("defaultConfiguration", {}).get("level", "warning")
        score = str(rule.get("properties", {}).get("security-severity", ""))
        level = "error" if score.replace(".", "", 1).isdigit() and float(score) >= _HIGH else level
        # New code may feed an old line, so each step of a flow counts.
        threads = (thread for flow in result.get("codeFlows", ()) for thread in flow["threadFlows"])
        steps = [step["location"] for thread in threads for step in thread["locations"] if "location" in step]
        places = [_place(each, run) for each in (*(result.get("locations") or [{}]), *steps)]
        findings.append(Finding(str(name or rule.get("id", "a rule")), LEVELS.index(level), places))
    return findings


def _place(location: Json, run: Json) -> Place:
    physical = location.get("physicalLocation", {})
    file, region = physical.get("artifactLocation", {}), physical.get("region", {})
    if "uri" not in file and "index" in file:
        file = run["artifacts"][file["index"]]["location"]
    name, first = unquote(file.get("uri", "")).rpartition("/")[2], region.get("startLine")
    return Place(name, int(first), int(region.get("endLine", first))) if first else Place(name, None, None)
