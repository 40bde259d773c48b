"""The operator's defaults and ceiling, applied to a request. No I/O."""

from collections.abc import Iterable, Iterator, Mapping
from ipaddress import ip_network
from typing import Any, TypeVar
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import fields, replace

from firewall.inspection.urls import parse_url_rule
from firewall.names import Destination, bracketed
from firewall.policy import FirewallPolicy
from firewall.rules import WEB_PORTS, RuleSet, is_proxy_only, parse_rule
from proxy.llm.policy import Upstream
from proxy.llm.providers import PROVIDERS
from sandboxd.errors import Refusal
from sandboxd.policy.domains import Domains
from sandboxd.policy.model import DEFAULTS, Limits, Network, Policy, Registry, plain
from sandboxd.policy.operator import Operator
from sandboxd.policy.values import amount
from sandboxd.policy.way_out import operators_proxy

S = TypeVar("S", bound=Struct)

_NOT_ADDED_TO = ("llm", "dns_servers")
_CHOSEN_ELSEWHERE = ("upstream_proxy", "no_proxy")  # by way_out.py


def with_defaults(asked: S, defaults: S) -> S:
    """A request adds to their lists and replaces their values."""
    changes: dict[str, Any] = {}
    for field in fields(asked):
        own, default = getattr(asked, field.name), getattr(defaults, field.name)
        if isinstance(own, Struct):
            changes[field.name] = with_defaults(own, default)
        elif field.name == "env":  # of two, the later wins
            changes[field.name] = default + own
        elif isinstance(own, list) and field.default is not None and field.name not in _NOT_ADDED_TO:
            changes[field.name] = own + default if default else own
        elif field.name not in _CHOSEN_ELSEWHERE and (own is None or own is False or field.name in _NOT_ADDED_TO):
            changes[field.name] = own or default
    return replace(asked, **changes)


class Ceiling:
    def __init__(self, operator: Operator, machines: Mapping[str, Registry]) -> None:
        """`machines` are the registries of the machine's own package managers."""
        self._operator, self._most, self._machines = operator, operator.settings.ceiling, machines
        network = self._most.network
        self._limits_network = network != type(network)()
        self._domains = None
        if network.allowed is not None:
            domains = Domains(Network(allowed=network.allowed), plain(operator.settings.ecosystems), machines)
            self._domains = RuleSet(domains.allowed)

    def settle(self, asked: Policy) -> Policy:
        """The policy with its defaults, and with every limit that has a ceiling set."""
        policy, most = asked, self._most
        if self._operator.has_defaults:
            policy = with_defaults(asked, self._operator.settings.defaults)
        limits = {}
        for name in Limits.__struct_fields__:
            value, highest = getattr(policy, name), getattr(most, name)
            if value is not None and highest is not None and amount(value) > amount(highest):
                raise self._over(f"--{name.replace('_', '-')} {value}", name.replace("_", "-"))
            if value is None:
                bounds = [each for each in (DEFAULTS.get(name), highest) if each is not None]
                limits[name] = min(bounds, key=amount, default=None)
        for name in ("live", "env_all"):
            if getattr(policy, name) and not getattr(most, name):
                raise self._over(f"--{name.replace('_', '-')}", name.replace("_", "-"))
        self._check_among(policy.allow_provider_tools, most.allow_provider_tools, "allow-provider-tools")
        self._check_among(policy.network.allow_host_ports, most.network.allow_host_ports, "network.allow-host-ports")
        if most.network.allow_addresses is not None:
            ranges = [ip_network(str(each)) for each in most.network.allow_addresses]
            for each in map(ip_network, plain(policy.network.allow_addresses)):
                if not any(each[0] in wider and each[-1] in wider for wider in ranges):
                    raise self._over(f"--allow-addresses {each}", "network.allow-addresses")
        return replace(policy, **limits)

    def trim(self, registries: Mapping[str, Registry]) -> tuple[dict[str, Registry], list[str]]:
        """What a client says that it has learnt is only its word. Also returns a note of each host left out."""
        trimmed, notes = {}, list[str]()
        for family, registry in registries.items():
            hosts = [rule for rule in registry.hosts if self._covers(str(rule))]
            notes += (
                str(self._over(f"your {family} registry {rule}", "network.allowed"))
                for rule in registry.hosts
                if rule not in hosts
            )
            known = self._machines.get(family, Registry()).mirrors if self._limits_network else registry.mirrors
            trimmed[family] = Registry(hosts, [mirror for mirror in registry.mirrors if mirror in known])
        return trimmed, notes

    def check_way_out(self, firewall: FirewallPolicy, upstreams: list[Upstream]) -> None:
        for rule in _hosts_of(firewall) if self._domains else ():
            if not self._covers(rule):
                raise self._over(f"the host {rule.removeprefix('=')}", "network.allowed")
        for upstream in upstreams:
            self._check_upstream(upstream)
        # Either of these could lead anywhere, whatever the names and addresses that are allowed.
        if self._limits_network and firewall.upstream_proxy not in (None, operators_proxy(self._operator)):
            raise self._over("a proxy or a no-proxy of your own (--upstream-proxy, HTTPS_PROXY)", "network")
        if self._limits_network and set(firewall.dns_servers) - set(
            self._operator.settings.defaults.network.dns_servers
        ):
            raise self._over("--dns-servers", "network")

    def _check_upstream(self, upstream: Upstream) -> None:
        listed, entry = self._most.llm, self._operator.settings.providers.get(upstream.name)
        ours = [each for each in listed or () if each.name == upstream.name]
        if listed is not None and not ours:
            raise self._over(f"--llm {upstream.name}", "llm")
        named = [each.base_url for each in ours] + [entry and entry.base_url]
        url = urlsplit(upstream.base_url)
        is_providers = (
            url.scheme == "https"
            and url.port in (None, 443)
            and any(is_proxy_only(pattern, url.hostname or "", 443) for pattern in PROVIDERS[upstream.provider].hosts)
        )
        is_named = upstream.base_url in [each.rstrip("/") for each in named if each]
        if (
            (listed is not None or self._limits_network)
            and not is_named
            and not (is_providers and (listed is None or None in named[:-1]))
        ):
            raise self._over(f"--llm {upstream.name}={upstream.base_url}", "network" if listed is None else "llm")

    def _covers(self, text: str) -> bool:
        if self._domains is None:
            return True
        rule = parse_rule(text)
        # No rule can name a host that holds a question mark, so only one that covers every subdomain covers that.
        hosts = {"itself": [rule.host], "subdomains": [f"?.{rule.host}"], "both": [rule.host, f"?.{rule.host}"]}
        return all(
            any(wider.port == rule.port for wider in self._domains.covering(host)) for host in hosts[rule.covers]
        )

    def _check_among(self, asked: Iterable[object], allowed: list[Any] | None, key: str) -> None:
        for each in asked if allowed is not None else ():
            if each not in (allowed or ()):
                raise self._over(f"--{key.rpartition('.')[2]} {each}", key)

    def _over(self, what: str, key: str) -> Refusal:
        return Refusal(f"{what} is over the operator's ceiling, at {self._operator.lines[f'ceiling.{key}']}")


def _hosts_of(firewall: FirewallPolicy) -> Iterator[str]:
    """As rules."""
    yield from firewall.allowed
    places = [Destination(rule.host, rule.port) for rule in map(parse_url_rule, firewall.urls)]
    for to in (*places, *(Destination(each.host, each.port) for each in firewall.credentials)):
        yield ("" if to.host.startswith("*") else "=") + (bracketed(to.host) if to.port in WEB_PORTS else str(to))
