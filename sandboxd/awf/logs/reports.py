"""What `awf logs` and its subcommands print. Headings and keys are AWF's, since scripts look for them."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from sandboxd.awf.logs.access import Request, split_port, timestamp_of
from sandboxd.awf.logs.parsing import Attribution, Manifest, Rule

# With these a job summary stays within the 1 MiB that Actions takes.
MAX_DOMAIN_ROWS = 1000
_MAX_CELL = 300
_DENIALS_SHOWN = {"markdown": 50, "pretty": 20}
_HOUSEKEEPING = "error:transaction-end-before-headers"  # how Squid logs AWF's health checks
_MARKS = {"allow": "✅", "deny": "🚫"}

Explained = tuple[Request, Rule]


def pretty_line(request: Request) -> str:
    port = split_port(request.url if request.is_tunnel else request.host)[1]
    target = request.domain if port in ("-", "443" if request.is_tunnel else "80") else f"{request.domain}:{port}"
    agent = "" if request.user_agent in ("", "-") else f" [{request.user_agent}]"
    clock, verdict = timestamp_of(request.time)[:-1].replace("T", " "), "ALLOWED" if request.is_allowed else "DENIED"
    return f"[{clock}] {request.method} {target} → {request.status} ({verdict}){agent}"


def json_line(request: Request) -> str:
    address, port = split_port(request.destination)
    fields = {
        "timestamp": request.time,
        "clientIp": request.client,
        "clientPort": request.client_port,
        "host": request.host,
        "destIp": address,
        "destPort": port,
        "protocol": request.protocol,
        "method": request.method,
        "statusCode": request.status,
        "decision": request.decision,
        "url": request.url,
        "userAgent": request.user_agent,
        "domain": request.domain,
        "isAllowed": request.is_allowed,
        "isHttps": request.is_tunnel,
    }
    return json.dumps(fields, separators=(",", ":"))


class Statistics:
    def __init__(self, requests: Iterable[Request], manifest: Manifest | None) -> None:
        self._rules = manifest.rules if manifest else []
        self._hits: Counter[str] = Counter()
        self._span: tuple[float, float] | None = None
        counts: dict[str, list[int]] = {}
        for request, rule in explained(requests, manifest or Manifest([])):
            counts.setdefault(request.domain, [0, 0])[not request.is_allowed] += 1
            self._hits[rule.id] += 1
            first, last = self._span or (request.time, request.time)
            self._span = min(first, request.time), max(last, request.time)
        self._domains = sorted(((name, yes, no) for name, (yes, no) in counts.items()), key=lambda row: -sum(row[1:]))
        self._allowed, self._denied = (sum(each[column] for each in counts.values()) for column in (0, 1))
        self._total = self._allowed + self._denied

    def json(self) -> list[str]:
        report = {
            "totalRequests": self._total,
            "allowedRequests": self._allowed,
            "deniedRequests": self._denied,
            "uniqueDomains": len(self._domains),
            "timeRange": self._span and {"start": self._span[0], "end": self._span[1]},
            "byDomain": {name: {"allowed": yes, "denied": no, "total": yes + no} for name, yes, no in self._domains},
        }
        rules = [
            {"ruleId": rule.id, "description": rule.description, "action": rule.action, "hits": self._hits[rule.id]}
            for rule in self._rules
        ]
        return json.dumps(report | ({"byRule": rules} if rules else {}), indent=2).splitlines()

    def markdown(self) -> list[str]:
        totals = _counted(self._total, "request"), f"{self._allowed} allowed", f"{self._denied} blocked"
        body = [f"▼ {' | '.join(totals)} | {_counted(len(self._domains), 'unique domain')}", ""]
        if self._domains:
            body += _table(["Domain", "Allowed", "Denied"], self._domains[:MAX_DOMAIN_ROWS])
        else:
            body.append("No firewall activity detected.")
        if (rest := len(self._domains) - MAX_DOMAIN_ROWS) > 0:
            body += ["", f"And {_counted(rest, 'more domain')}; `awf logs stats` lists all."]
        if self._rules:
            body += ["", *_folded("Policy Rules", _rule_table(self._rules, self._hits))]
        return [*_folded("Firewall Activity", body), ""]

    def pretty(self) -> list[str]:
        lines = ["Firewall Statistics", "─" * 40, "", f"Total Requests:  {self._total}"]
        for label, count in (("Allowed:", self._allowed), ("Denied:", self._denied)):
            lines.append(f"{label:17}{count} ({count / (self._total or 1):.1%})")
        lines.append(f"Unique Domains:  {len(self._domains)}")
        if self._span:
            lines += ["", f"Time Range: {' - '.join(map(timestamp_of, self._span))}", "", "Domains:"]
            width = min(max(len(row[0]) for row in self._domains), _MAX_CELL)
            lines += [f"  {name:{width}}  {yes} allowed, {no} denied" for name, yes, no in self._domains]
        return lines + (["", "Policy Rules:", *_rule_lines(self._rules, self._hits)] if self._rules else [])


def explained(requests: Iterable[Request], manifest: Manifest) -> Iterator[Explained]:
    attribution = Attribution(manifest)
    return ((request, attribution.rule_for(request)) for request in requests if request.url != _HOUSEKEEPING)


def audit_json(entries: Iterable[Explained]) -> Iterator[str]:
    """An array with an entry on each line, which can be printed as it is read."""
    yield "["
    held = None
    for request, rule in entries:
        if held:
            yield f"  {held},"
        entry = {
            "timestamp": request.time,
            "domain": request.domain,
            "method": request.method,
            "status": request.status,
            "decision": "allowed" if request.is_allowed else "denied",
            "matchedRule": rule.id,
            "matchReason": request.reason or rule.description,
            "url": request.url,
        }
        held = json.dumps(entry)
    yield from [f"  {held}", "]"] if held else ["]"]


def audit_text(entries: Iterable[Explained], manifest: Manifest, form: str) -> list[str]:
    hits: Counter[str] = Counter()
    shown, denied = [], 0
    for request, rule in entries:
        hits[rule.id] += 1
        if not request.is_allowed and (denied := denied + 1) <= _DENIALS_SHOWN[form]:
            shown.append((timestamp_of(request.time), request.domain, rule.id, request.reason or rule.description))
    rest = [f"...and {denied - len(shown)} more"] if denied > len(shown) else []
    if form == "pretty":
        lines = ["Firewall Audit Report", "─" * 60, "", "Rule Evaluation:", *_rule_lines(manifest.rules, hits)]
        rows = [f"  {time[11:-1]}  {domain}  → {rule}  ({reason})" for time, domain, rule, reason in shown]
        return lines + (["", f"Denied Requests ({denied}):", *rows, *rest] if denied else [])
    switches = {
        "SSL Bump": manifest.ssl_bump_enabled,
        "DLP": manifest.dlp_enabled,
        "Host Access": manifest.host_access_enabled,
    }
    lines = ["## Firewall Audit Report", "", "### Active Policy", ""]
    lines += [f"- **{name}**: {'enabled' if is_on else 'disabled'}" for name, is_on in switches.items()]
    lines.append(f"- **DNS Servers**: {_cell(', '.join(manifest.dns_servers)) or 'those of the host'}")
    if manifest.dangerous_ports:
        lines.append(f"- **Dangerous Ports Blocked**: {_counted(len(manifest.dangerous_ports), 'port')}")
    lines += ["", "### Rule Evaluation", "", *_rule_table(manifest.rules, hits)]
    if denied:
        lines += ["", "### Denied Requests", "", *_table(["Timestamp", "Domain", "Rule", "Reason"], shown), "", *rest]
    return lines


def _rule_lines(rules: list[Rule], hits: Counter[str]) -> list[str]:
    width = max((len(rule.id) for rule in rules), default=0)
    return [f"  {rule.id:{width}}  {rule.action:5}  {hits[rule.id]} hits  {rule.description}" for rule in rules]


def _rule_table(rules: list[Rule], hits: Counter[str]) -> list[str]:
    rows = [(rule.id, f"{_MARKS[rule.action]} {rule.action}", hits[rule.id], rule.description) for rule in rules]
    return _table(["Rule", "Action", "Hits", "Description"], rows)


def _table(head: list[str], rows: Iterable[Iterable[object]]) -> list[str]:
    lines = [f"| {' | '.join(_cell(str(value)) for value in row)} |" for row in (head, *rows)]
    return [lines[0], "|" + "".join(f"{'-' * (len(name) + 2)}|" for name in head), *lines[1:]]


def _cell(text: str) -> str:
    """A refused name, and a reason that quotes it, are the agent's text."""
    text = text if len(text) <= _MAX_CELL else f"{text[:_MAX_CELL]}..."
    return re.sub(r"[\\`*_\[\]<>|&~@$]|:(?=//)", r"\\\g<0>", text)


def _folded(title: str, body: list[str]) -> list[str]:
    return ["<details>", f"<summary>{title}</summary>", "", *body, "", "</details>"]


def _counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"
