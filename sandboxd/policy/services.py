"""What a policy means for the firewall and the LLM proxy."""

from collections.abc import Iterable
from importlib.util import find_spec
from urllib.parse import urlsplit

from firewall.names import parse_host
from firewall.policy import Credential, FirewallPolicy
from firewall.rules import HOSTS_OWN_NAMES, provider_at
from firewall.upstream_proxy import UpstreamProxy
from proxy.llm.policy import Budgets, ModelRules, ProxyPolicy, Upstream
from proxy.llm.providers import PROVIDERS
from sandboxd.errors import Refusal
from sandboxd.policy import sidecars
from sandboxd.policy.domains import Domains
from sandboxd.policy.model import Policy, plain
from sandboxd.policy.operator import Operator


def firewall_policy(
    policy: Policy,
    domains: Domains,
    credentials: list[Credential],
    upstreams: list[Upstream],
    operator: Operator,
    proxy: UpstreamProxy | None,
) -> FirewallPolicy:
    if (policy.network.allow_urls or credentials) and not find_spec("mitmproxy"):
        raise Refusal(
            "--allow-urls and --credential need mitmproxy, and that needs Python 3.12 or newer; "
            "install sandboxd with one, as in `make clean all PYTHON=python3.12`"
        )
    proxy_only = {host: provider.name for provider in PROVIDERS.values() for host in provider.hosts}
    gateways = [(name, entry.base_url) for name, entry in operator.settings.providers.items() if entry.base_url]
    for name, base_url in (*gateways, *((upstream.name, upstream.base_url) for upstream in upstreams)):
        url = urlsplit(base_url)
        host = parse_host(url.hostname or "")
        proxy_only[host if url.port in (None, 80, 443) else f"{host}:{url.port}"] = name
    network = policy.network
    for port in network.allow_host_ports:
        for host in HOSTS_OWN_NAMES:
            if provider := provider_at(proxy_only, host, port):
                raise Refusal(f"--allow-host-ports {port} would lead past the LLM proxy; use --llm {provider} alone")
    return FirewallPolicy(
        allowed=domains.allowed,
        blocked=domains.blocked,
        urls=plain(network.allow_urls),
        credentials=credentials,
        mirrors=domains.mirrors,
        proxy_only=proxy_only,
        host_ports=[
            *((port, port) for port in network.allow_host_ports),
            *(each.ends for each in network.host_gateway_ports),
        ],
        allow_addresses=plain(network.allow_addresses),
        dns_servers=plain(network.dns_servers),
        upstream_proxy=proxy,
        proxy_alias=(sidecars.SQUID_ADDRESS, sidecars.SQUID_PORT) if policy.awf_sidecars else None,
    )


def proxy_policy(policy: Policy, upstreams: list[Upstream], operator: Operator, daily_cap: float | None) -> ProxyPolicy:
    """`daily_cap` is the operator's, for all of a caller's budget keys."""
    models = policy.models
    budgets = Budgets(
        credits=policy.max_ai_credits,
        turns=policy.max_turns,
        daily_credits=min((cap for cap in (policy.max_daily_ai_credits, daily_cap) if cap is not None), default=None),
        requests_a_minute=policy.rate_limit_rpm,
        requests_an_hour=policy.rate_limit_rph,
        bytes_a_minute=policy.rate_limit_bytes_pm.bytes if policy.rate_limit_bytes_pm else None,
        cache_misses=policy.max_cache_misses,
        denials=policy.max_permission_denied,
    )
    rules = ModelRules(
        plain(models.allowed),
        plain(models.blocked),
        {each.name: each.targets for each in models.aliases},
        policy.awf_sidecars,
    )
    return ProxyPolicy(upstreams, rules, budgets, policy.allow_provider_tools, operator.settings.prices)


def proxy_variables(firewall_url: str, unproxied: Iterable[str] = ()) -> dict[str, str]:
    # Without NO_PROXY, agents would send their model calls to the firewall.
    direct = ",".join(("localhost", "127.0.0.1", "::1", *unproxied))
    variables = {"HTTP_PROXY": firewall_url, "HTTPS_PROXY": firewall_url, "NO_PROXY": direct}
    return variables | {name.lower(): value for name, value in variables.items()}
