"""`sandboxd suggest`: the smallest policy that covers what a run tried. No I/O."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from firewall.addresses import AddressGuard
from firewall.inspection.urls import parse_url_rule
from firewall.names import bracketed, is_address, parse_host
from firewall.rules import WEB_PORTS, RuleSet
from sandboxd.policy.ecosystem_hosts import EXCEPTIONS, TELLTALES

MAX_NAMED = 6
MAX_RULES = 1000
MAY_MATTER = re.compile(rb'"type":"(?:run\.started|network\.(?:asked|verdict))"')  # other lines need no parsing
# These overlap the others, and say less about the work.
_NEVER_SUGGESTED = ("gh-aw", "threat-detection", "copilot-vendor", "default-safe-outputs", "python-native", "chrome")
# A name that is refused is never dialled, so only its program tells the port.
_USUAL_PORTS = {"ssh": 22, "psql": 5432, "mysql": 3306, "mariadb": 3306, "redis-cli": 6379, "mongosh": 27017}
_PLAIN_WORD = re.compile("(?!(true|false|null)$)[a-z][a-z-]*")
_INTERNAL = ("a private address", "a loopback address")


@dataclass
class Attempts:
    """A fold over a run's events."""

    policy: dict[str, Any] = field(default_factory=dict)
    ports: dict[str, set[int]] = field(default_factory=dict)
    programs: dict[str, list[str]] = field(default_factory=dict)
    lists: dict[str, dict[Any, str]] = field(default_factory=dict)  # each entry of a key, and the host that it is for
    left_out: dict[str, str] = field(default_factory=dict)
    _inspected: set[str] = field(default_factory=set)
    _host_rules: set[str] = field(default_factory=set)  # with a scheme, one looks like a URL rule

    def add(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case _ if "tool" in event:  # a tool's network is not the agent's
                pass
            case "run.started":
                self.policy = event["policy"]
                self._host_rules = set(self.policy.get("network", {}).get("allowed", ()))
            case "network.asked":
                self.programs.setdefault(event["host"], []).append(event["program"])
            case "network.verdict" if _is_host(event["host"]):
                self._add_verdict(event["host"], event["port"], event)

    def _add_verdict(self, host: str, port: int | None, event: dict[str, Any]) -> None:
        option, _, value = event.get("fix", "").partition(" ")
        rule = event.get("rule", "")
        if event["via"] == "host-port":
            self._want("allow-host-ports", port, "")
        elif option == "--host-gateway-ports" or rule.startswith("host port "):
            self._want("host-gateway-ports", port, host)
        elif rule.startswith("container "):
            self._want("containers", host, host)
        elif option == "--allow-urls" or (event["allowed"] and "/" in rule and rule not in self._host_rules):
            self._inspected.add(host)
            if event["via"] != "dns" and (option or "request" in event):
                self._want("allow-urls", shlex.split(value)[0] if option else rule, host)
        elif option == "--llm":
            self._want("llm", value.partition(",")[0], host)
        elif not event["allowed"] and not option:
            self.left_out[host] = event["reason"]
        elif "--allow-addresses" in event.get("fix", ""):
            address = event["fix"].rpartition(" ")[2]
            if (objection := AddressGuard([]).objection(address)) not in _INTERNAL:
                self.left_out[host] = f"it leads to {objection}"
            else:
                self._want("allow-addresses", address, host)
                self._reach(host, port)
        elif port or not event["allowed"]:  # an allowed name that was never dialled needs no rule
            self._reach(host, port)

    def _want(self, key: str, entry: object, host: str) -> None:
        self.lists.setdefault(key, {}).setdefault(entry, host)

    def _reach(self, host: str, port: int | None) -> None:
        self.ports.setdefault(host, set()).update([port] if port else [])

    def destinations(self) -> Iterator[tuple[str, int | None]]:
        """None is the web's ports."""
        own = {entry["host"] for entry in self.policy.get("credentials", ())}
        for host, ports in sorted(self.ports.items()):
            usual = {_USUAL_PORTS.get(program) for program in self.programs.get(host, ())}
            wanted = {None if port in WEB_PORTS else port for port in ports} or usual or {None}
            if host in self._inspected or host in own:
                wanted.discard(None)
            yield from ((host, port) for port in sorted(wanted, key=lambda port: port or 0))


def _is_host(text: str) -> bool:
    try:
        return parse_host(text) == text
    except ValueError:
        return False


def policy_lines(run_id: str, attempts: Attempts, ecosystems: Mapping[str, list[str]], learnt: list[str]) -> list[str]:
    """`learnt` are the rules that lead to the runner's own registries."""
    destinations = [*attempts.destinations()]
    earlier = attempts.policy.get("network", {})
    rows = []
    opened = [f"={entry['host']}" for entry in attempts.policy.get("credentials", ())]
    for name, hosts in _choose_ecosystems(destinations, ecosystems, learnt):
        opened += ecosystems[name]
        rows.append((name, _some(f"{host}{_by(attempts, host)}" for host in hosts)))
    rows += [(_rule(host, port), _some(attempts.programs.get(host, ()))) for host, port in destinations]

    def listed(key: str, kept: Iterable[object] = ()) -> list[tuple[object, str]]:
        wanted = dict.fromkeys(kept, "") | attempts.lists.get(key, {})
        return [(entry, host and host + _by(attempts, host)) for entry, host in wanted.items()]

    urls = listed("allow-urls", _still_needed(earlier.get("allow-urls", ()), attempts, opened))
    # The record does not say which of these let a connection through, so they stay.
    network: dict[str, list[Any]] = {
        "allowed": rows,
        "blocked": listed("blocked", earlier.get("blocked", ()) if rows or urls else ()),
        "allow-urls": urls,
        "allow-addresses": listed("allow-addresses", earlier.get("allow-addresses", ())),
        "allow-host-ports": listed("allow-host-ports"),
        "host-gateway-ports": listed("host-gateway-ports"),
        "containers": listed("containers"),
        "dns-servers": listed("dns-servers", earlier.get("dns-servers", ())),
    }
    lines = [f"# What run {run_id} tried to reach. The agent chose these, and its programs' names: read before use."]
    sections = [line for key, entries in network.items() for line in _section(key, entries)]
    lines += ["network:", *(f"  {line}" for line in sections)] if sections else ["network: {}"]
    providers = {provider.partition("=")[0]: provider for provider in attempts.policy.get("llm", ())}
    lines += _section("llm", [(providers.get(name, name), why) for name, why in listed("llm", providers)])
    credentials = (
        {key: value for key, value in each.items() if value} for each in attempts.policy.get("credentials", ())
    )
    lines += _section("credentials", [(each, "") for each in credentials])
    left_out = sorted(attempts.left_out.items())[:MAX_RULES]
    return lines + [f"# left out: {host}{_by(attempts, host)}: {reason}" for host, reason in left_out]


def _still_needed(urls: Iterable[str], attempts: Attempts, opened: list[str]) -> Iterator[str]:
    """An unused URL rule may be all that narrows a host which an ecosystem or a credential opens."""
    narrowed, rules = set(attempts.lists.get("allow-urls", {}).values()), RuleSet(opened)
    for url in urls:
        host = parse_url_rule(url).host
        lies_above = host.startswith("*.") and any(rule.partition(":")[0].endswith(host[1:]) for rule in opened)
        if host not in narrowed and (lies_above or any(rules.covering(host))):
            yield url


def _choose_ecosystems(
    destinations: list[tuple[str, int | None]], ecosystems: Mapping[str, list[str]], learnt: list[str]
) -> Iterator[tuple[str, list[str]]]:
    """Takes out of `destinations` what each covers. One fits if it covers a host that is its own, or else two."""

    def covered(rules: list[str], exceptions: Iterable[str] = ()) -> list[tuple[str, int | None]]:
        rule_set = RuleSet(rules)
        return [
            (host, port)
            for host, port in destinations
            if host not in exceptions and any(rule.port == port for rule in rule_set.covering(host))
        ]

    def fit(name: str) -> tuple[bool, int, int]:
        own = TELLTALES.get(name, ecosystems[name]) + [rule for rule in learnt if rule in ecosystems[name]]
        return bool(covered(own)), len(covered(ecosystems[name])), -len(ecosystems[name])

    candidates = [name for name in ecosystems if name not in _NEVER_SUGGESTED]
    while candidates := [name for name in candidates if fit(name) >= (False, 2, -MAX_RULES)]:
        best = max(candidates, key=fit)
        taken = set(covered(ecosystems[best], EXCEPTIONS.get(best, ())))
        destinations[:] = [each for each in destinations if each not in taken]
        candidates.remove(best)
        yield best, sorted({host for host, _ in taken})


def _rule(host: str, port: int | None) -> str:
    return ("" if is_address(host) else "=") + bracketed(host) + (f":{port}" if port else "")


def _by(attempts: Attempts, host: str) -> str:
    return f" ({_some(programs)})" if (programs := attempts.programs.get(host)) else ""


def _some(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(every[:MAX_NAMED]) + (f" and {len(every) - MAX_NAMED} more" if len(every) > MAX_NAMED else "")


def _section(key: str, entries: list[Any]) -> list[str]:
    limit = len(entries) if key == "blocked" else MAX_RULES  # fewer blocks would allow more
    spelled = [
        (entry if isinstance(entry, str) and _PLAIN_WORD.fullmatch(entry) else json.dumps(entry), why)
        for entry, why in entries[:limit]
    ]
    width = min(40, max((len(text) for text, _ in spelled), default=0))
    lines = [f"  - {text:{width}}  # {why}" if why else f"  - {text}" for text, why in spelled]
    lines += [f"  # and {len(entries) - limit:,} more, which the record lists"] * (len(entries) > limit)
    return [f"{key}:", *lines] if lines else []
