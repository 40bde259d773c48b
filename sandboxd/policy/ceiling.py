"""The operator's defaults and ceiling, applied to a request. No I/O."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from ipaddress import ip_network
from typing import Any, TypeVar
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import FieldInfo, fields, replace

from firewall.inspection.urls import parse_url_rule
from firewall.names import Destination, bracketed, parse_host
from firewall.policy import FirewallPolicy
from firewall.rules import HTTP_PORT, TLS_PORT, WEB_PORTS, RuleSet, is_proxy_only, parse_rule
from proxy.llm.policy import Upstream
from proxy.llm.providers import PROVIDERS
from sandboxd.errors import Refusal
from sandboxd.policy.domains import Domains
from sandboxd.policy.model import DEFAULTS, NO_CAP, USUAL_CREDITS, Limits, Policy, Registry, plain
from sandboxd.policy.network_model import Network
from sandboxd.policy.operator import Operator
from sandboxd.policy.values import amount
from sandboxd.policy.way_out import operators_proxy

S = TypeVar("S", bound=Struct)

_REPLACED_WHOLE = ("llm", "dns_servers")
_LATER_WINS = ("env", "aliases")
# The first two are chosen by way_out.py, and the rest can have no default.
_NOT_MERGED = """
    upstream_proxy no_proxy tools mcp_servers mcp_scripts safe_outputs enclaves private_to_public_flows lease
""".split()


def with_defaults(asked: S, defaults: S) -> S:
    """A request adds to their lists and replaces their values."""
    merged = {
        field.name: _merge(field, getattr(asked, field.name), getattr(defaults, field.name))
        for field in fields(asked)
        if field.name not in _NOT_MERGED
    }
    return replace(asked, **merged)


def _merge(field: FieldInfo, own: Any, default: Any) -> Any:
    if isinstance(own, Struct):
        return with_defaults(own, default)
    if field.default is None:  # a single value, or models.allowed
        return default if own is None else own
    if isinstance(own, bool) or field.name in _REPLACED_WHOLE:
        return own or default
    if field.name in _LATER_WINS:
        return default + own
    repeated = set(own)  # a path may be mounted only once
    return own + [each for each in default if each not in repeated]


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
        is_uncapped, most = asked.max_ai_credits == NO_CAP, self._most
        policy = replace(asked, max_ai_credits=None) if is_uncapped else asked
        if self._operator.has_defaults:
            policy = with_defaults(policy, self._operator.settings.defaults)
        usual = DEFAULTS | {"max_ai_credits": USUAL_CREDITS} if policy.llm and not is_uncapped else DEFAULTS
        limits = {name: self.limit(name, getattr(policy, name), usual.get(name)) for name in Limits.__struct_fields__}
        if policy.live and not most.live:
            raise self._over("--live", "live")
        if policy.env_all and not most.env_all:
            raise self._over("--env-all", "env-all")
        self._check_among(policy.allow_provider_tools, most.allow_provider_tools, "allow-provider-tools")
        self.check_network(policy.network)
        return replace(policy, **limits)

    def check_network(self, network: Network) -> None:
        self._check_among(network.allow_host_ports, self._most.network.allow_host_ports, "network.allow-host-ports")
        self._check_addresses(plain(network.allow_addresses))
        ports, listed = self._most.network.allow_host_ports, self._most.network.containers
        for each in network.host_gateway_ports if ports is not None else ():
            if not set(ports or ()).issuperset(range(each.ends[0], each.ends[1] + 1)):
                raise self._over(f"--host-gateway-ports {each}", "network.allow-host-ports")
        for name in network.containers if self._limits_network else ():
            if name not in (listed or ()):
                raise self._over(f"the container {name}", "network" if listed is None else "network.containers")

    def docker_host(self, callers: Mapping[str, str], daemons: Mapping[str, str]) -> str | None:
        """An engine of the caller's own could give any address for a name that the operator lists."""
        return (daemons if self._limits_network else callers).get("DOCKER_HOST")

    def vouches_for(self, image: str) -> bool:
        """Whether the operator lists it. Once there is a list, every other image is refused."""
        listed = self._most.containers
        if listed is not None and not any(fnmatchcase(image, pattern) for pattern in listed):
            raise self._over(f"the image {image}", "containers")
        return listed is not None

    def scripts_at_once(self, servers: int, wanted: int) -> int:
        """How many scripts may run beside this many servers, each of which has a jail."""
        most = self._most.tool_jails
        if most is not None and servers + bool(wanted) > most:
            raise self._over(f"a run with {servers + bool(wanted)} jails for tools", "tool-jails")
        return wanted if most is None else min(wanted, most - servers)

    def check_remote(self, url: str) -> None:
        """The gateway dials it with no firewall between, so a ceiling must name its host."""
        parts = urlsplit(url)
        port = parts.port or (HTTP_PORT if parts.scheme == "http" else TLS_PORT)
        rule, only = _rule_for(Destination(parse_host(parts.hostname or ""), port))
        if self._limits_network and not (self._domains and self._covers(rule, only)):
            raise self._over(f"the host {rule.removeprefix('=')}", "network.allowed" if self._domains else "network")

    def limit(self, name: str, asked: Any, usual: Any = None) -> Any:
        highest, key = getattr(self._most, name), name.replace("_", "-")
        if asked is None:
            return min((each for each in (usual, highest) if each is not None), key=amount, default=None)
        if highest is not None and amount(asked) > amount(highest):
            raise self._over(f"--{key} {asked}", key)
        return asked

    def _check_addresses(self, asked: list[str]) -> None:
        if self._most.network.allow_addresses is None:
            return
        ranges = [ip_network(str(each)) for each in self._most.network.allow_addresses]
        for each in map(ip_network, asked):
            if not any(each[0] in wider and each[-1] in wider for wider in ranges):
                raise self._over(f"--allow-addresses {each}", "network.allow-addresses")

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
        for rule, only in _hosts_of(firewall) if self._domains else ():
            if not self._covers(rule, only):
                raise self._over(f"the host {rule.removeprefix('=')}", "network.allowed")
        for upstream in upstreams:
            self._check_upstream(upstream)
        if not self._limits_network:
            return
        # Either of these could lead anywhere, whatever the names and addresses that are allowed.
        if firewall.upstream_proxy not in (None, operators_proxy(self._operator)):
            raise self._over("a proxy or a no-proxy of your own (--upstream-proxy, HTTPS_PROXY)", "network")
        if set(firewall.dns_servers) - set(self._operator.settings.defaults.network.dns_servers):
            raise self._over("--dns-servers", "network")

    def _check_upstream(self, upstream: Upstream) -> None:
        listed, asked = self._most.llm, f"--llm {upstream.name}={upstream.base_url}"
        if listed is None:
            if self._limits_network and not self._is_usual_address(upstream):
                raise self._over(asked, "network")
            return
        urls = {each.base_url and each.base_url.rstrip("/") for each in listed if each.name == upstream.name}
        if not urls:
            raise self._over(f"--llm {upstream.name}", "llm")
        if upstream.base_url not in urls and not (None in urls and self._is_usual_address(upstream)):
            raise self._over(asked, "llm")

    def _is_usual_address(self, upstream: Upstream) -> bool:
        """The operator's, or the provider's own. By its name: Copilot can stand in front of another provider."""
        provider, url = PROVIDERS[upstream.name], urlsplit(upstream.base_url)
        if entry := self._operator.settings.providers.get(upstream.name):
            operators = entry.base_url or entry.variables.get(provider.url_variable, "")
            if upstream.base_url == operators.strip().rstrip("/"):
                return True
        is_https = url.scheme == "https" and url.port in (None, 443)
        return is_https and any(is_proxy_only(pattern, url.hostname or "", 443) for pattern in provider.hosts)

    def _covers(self, text: str, only: int | None = None) -> bool:
        if self._domains is None:
            return True
        rule = replace(parse_rule(text), only=only) if only else parse_rule(text)
        if rule.pattern and any(
            each.pattern == rule.pattern and each.includes(rule) for each in self._domains.covering(rule.pattern)
        ):
            return True
        # No rule can name a host that holds a question mark, so only one that covers every subdomain covers that.
        hosts = {"itself": [rule.host], "subdomains": [f"?.{rule.host}"], "both": [rule.host, f"?.{rule.host}"]}
        return all(any(wider.includes(rule) for wider in self._domains.covering(host)) for host in hosts[rule.covers])

    def _check_among(self, asked: Iterable[object], allowed: list[Any] | None, key: str) -> None:
        for each in asked:
            if allowed is not None and each not in allowed:
                raise self._over(f"--{key.rpartition('.')[2]} {each}", key)

    def _over(self, what: str, key: str) -> Refusal:
        return Refusal(f"{what} is over the operator's ceiling, at {self._operator.lines[f'ceiling.{key}']}")


def _hosts_of(firewall: FirewallPolicy) -> Iterator[tuple[str, int | None]]:
    yield from ((rule, None) for rule in firewall.allowed)
    places = [Destination(rule.host, rule.port) for rule in map(parse_url_rule, firewall.urls)]
    yield from map(_rule_for, (*places, *(Destination(each.host, each.port) for each in firewall.credentials)))


def _rule_for(to: Destination) -> tuple[str, int | None]:
    """With the one web port that is needed of it."""
    mark = "" if to.host.startswith("*") else "="
    return (mark + bracketed(to.host), to.port) if to.port in WEB_PORTS else (f"{mark}{to}", None)
