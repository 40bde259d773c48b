"""Reads the logs back, whether sandboxd wrote them or AWF did."""

import re
from contextlib import suppress
from functools import cache
from typing import Annotated, Literal

import msgspec

from sandboxd.awf.logs.access import LLM_PROXY, NOWHERE, Request, seconds_of, split_port
from sandboxd.awf.logs.manifest import LLM_RULE

_SQUID = re.compile(
    r'(\d{1,11}\.\d+) +(\S+) +(\S+) +(\S+) +(\S+) +(\S+) +(\d{1,3}) +(\S+) +(\S+) +"([^\r]*)"', re.ASCII
)
_LAST_SECOND = 10**11
_REGEX_MARKS = frozenset("\\^$*+?{}()[]|")


class _Audited(msgspec.Struct):
    host: str
    method: str
    status: int
    decision: str
    url: str
    client: str = "-"
    dest: str = NOWHERE
    ts: Annotated[float, msgspec.Meta(ge=0, le=_LAST_SECOND)] | None = None
    timestamp: str = ""
    sandboxd_reason: str = ""


def parse_request(line: str) -> Request | None:
    """A line of either log."""
    return _from_audit(line) if line.startswith("{") else _from_squid(line)


def _from_squid(line: str) -> Request | None:
    if not (found := _SQUID.fullmatch(line)):
        return None
    time, client, host, destination, protocol, method, status, decision, url, agent = found.groups()
    address, port = split_port(client)
    request = Request(float(time), address, host, method, url, int(status), decision)
    request.client_port, request.destination, request.protocol, request.user_agent = port, destination, protocol, agent
    return request


def _from_audit(line: str) -> Request | None:
    try:
        entry = msgspec.json.decode(line, type=_Audited)
        time = seconds_of(entry.timestamp) if entry.ts is None else entry.ts
    except (ValueError, RecursionError):
        return None
    request = Request(time, entry.client, entry.host, entry.method, entry.url, entry.status, entry.decision)
    request.destination, request.reason = entry.dest, entry.sandboxd_reason
    return request if 0 <= time <= _LAST_SECOND else None


class Rule(msgspec.Struct, rename="camel", frozen=True):
    id: str
    action: Literal["allow", "deny"]
    order: int = 0
    acl_name: str = ""
    protocol: str = "both"
    domains: list[str] = []
    description: str = ""


class Manifest(msgspec.Struct, rename="camel"):
    rules: list[Rule]
    dangerous_ports: list[int] = []
    dns_servers: list[str] = []
    ssl_bump_enabled: bool = False
    dlp_enabled: bool = False
    host_access_enabled: bool = False


class Attribution:
    """Which rule of a manifest explains a request: the first that fits it and agrees with what became of it."""

    def __init__(self, manifest: Manifest) -> None:
        self._rules = [(rule, *_split(rule)) for rule in sorted(manifest.rules, key=lambda rule: rule.order)]
        self._find = cache(self._search)

    def rule_for(self, request: Request) -> Rule:
        is_https = request.is_tunnel or request.url.startswith("https:")
        return self._find(request.domain, is_https, request.is_allowed, request.client == LLM_PROXY)

    def _search(self, domain: str, is_https: bool, is_allowed: bool, is_model_call: bool) -> Rule:
        action: Literal["allow", "deny"] = "allow" if is_allowed else "deny"
        labels = domain.split(".")
        spellings = {domain, *("." + ".".join(labels[start:]) for start in range(len(labels)))}
        for rule, names, patterns in self._rules:
            if rule.action != action or rule.protocol not in ("both", "https" if is_https else "http"):
                continue
            if rule.id == LLM_RULE:
                if is_model_call:
                    return rule
            elif rule.acl_name == "all" or names & spellings or any(each.search(domain) for each in patterns):
                return rule
        return Rule("unknown", action, description="No rule of the manifest explains it")


def _split(rule: Rule) -> tuple[set[str], list[re.Pattern[str]]]:
    if "regex" not in rule.acl_name and all(map(_REGEX_MARKS.isdisjoint, rule.domains)):
        return {domain.lower() for domain in rule.domains}, []
    patterns = []
    for text in rule.domains:
        with suppress(re.error, RecursionError, OverflowError):  # AWF's are written for Squid
            patterns.append(re.compile(text, re.IGNORECASE))
    return set(), patterns
