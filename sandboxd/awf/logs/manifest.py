"""A run's policy as policy-manifest.json. It describes the rules; the firewall does not read it."""

from __future__ import annotations

import re

from sandboxd.awf.logs.access import split_port, timestamp_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    _Rule = tuple[str, str, list[str], str]  # id, protocol, domains, description

LLM_RULE = "allow-from-api-proxy"
_SCOPES = {"http": "http-only", "https": "https-only", "both": "both"}
_HOST = "host.docker.internal"


def manifest_of(policy: dict[str, Any], time: float, model_hosts: Iterable[str] = ()) -> dict[str, Any]:
    network = policy.get("network", {})
    ports, peers = _host_ports(network), network.get("containers")
    rules = [
        {
            "id": name,
            "order": order,
            "action": name.partition("-")[0],
            "aclName": "all" if name == "deny-default" else name.partition("-")[2].replace("-", "_"),
            "protocol": protocol,
            "domains": domains,
            "description": description,
        }
        for order, (name, protocol, domains, description) in enumerate(_rules(policy, sorted(model_hosts)), 1)
    ]
    return {
        "version": 1,
        "generatedAt": timestamp_of(time),
        "rules": rules,
        "dangerousPorts": [],  # there is no such list: a port is closed unless a rule names it
        "dnsServers": network.get("dns-servers", []),
        "sslBumpEnabled": bool(network.get("allow-urls") or policy.get("credentials")),
        "dlpEnabled": False,
        "hostAccessEnabled": bool(ports),
        "allowHostPorts": ",".join(ports) or None,
    } | ({"topologyPeers": peers} if peers else {})


def _host_ports(network: dict[str, Any]) -> list[str]:
    return [str(port) for key in ("host-gateway-ports", "allow-host-ports") for port in network.get(key, ())]


def _rules(policy: dict[str, Any], model_hosts: list[str]) -> Iterator[_Rule]:
    network = policy.get("network", {})
    for name in network.get("containers", ()):
        yield f"allow-topology-peer-{name}", "both", [name], "A container attached to the run"
    if policy.get("llm"):
        yield LLM_RULE, "both", model_hosts, "Model calls, made by the LLM proxy"
    if _host_ports(network):
        yield "allow-host-ports", "both", [_HOST, "localhost"], "The ports of the host that the policy opens"
    yield from _by_kind("deny-blocked", "both", network.get("blocked", ()), "Blocked domains")
    inspected = [url.partition("://")[2].partition("/")[0] for url in network.get("allow-urls", ())]
    inspected += [credential["host"] for credential in policy.get("credentials", ())]
    yield from _by_kind("allow-inspected", "both", [f"={host}" for host in inspected], "Hosts judged by request")
    allowed: dict[str, list[str]] = {protocol: [] for protocol in _SCOPES}
    for rule in network.get("allowed", ()):
        scheme, _, rest = rule.rpartition("://")
        allowed.get(scheme.lower(), allowed["both"]).append(rest)
    for protocol, scope in _SCOPES.items():
        description = "Allowed domains" + f", over {protocol.upper()} only" * (protocol != "both")
        yield from _by_kind(f"allow-{scope}", protocol, allowed[protocol], description)
    yield "deny-default", "both", [], "Whatever no rule allows"


def _by_kind(name: str, protocol: str, rules: Iterable[str], description: str) -> Iterator[_Rule]:
    """Readers take one rule's domains as all plain or all regular expressions. Neither has a place for a port."""
    plain, patterns = {}, {}
    for rule in rules:
        host = split_port(re.sub(r":\d+-\d+$", "", rule).removeprefix("="))[0].lower().removesuffix(".")
        if "*" in host:
            patterns["^" + host.replace(".", r"\.").replace("*", "[a-zA-Z0-9_.-]*") + "$"] = True
        else:
            is_alone = rule.startswith("=") or ":" in host or host.rpartition(".")[2].isdigit()
            plain[host if is_alone else f".{host}"] = True
    if plain:
        yield f"{name}-plain", protocol, [*plain], description
    if patterns:
        yield f"{name}-regex", protocol, [*patterns], f"{description}, by wildcard"
