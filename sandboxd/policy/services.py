"""What a policy means for the firewall and the LLM proxy, and for the variables that lead a jail to them."""

import re
import secrets
from collections.abc import Mapping
from urllib.parse import urlsplit

from firewall.names import bracketed, parse_host
from firewall.policy import FirewallPolicy
from proxy.llm.policy import ProxyPolicy, Upstream
from proxy.llm.providers import PROVIDERS
from sandboxd.errors import Refusal
from sandboxd.policy.environment import MIN_SECRET_LENGTH
from sandboxd.policy.model import Policy
from sandboxd.policy.values import ModelProvider

MAX_KEY_LENGTH = 8192


def firewall_policy(policy: Policy) -> FirewallPolicy:
    proxy_only = {host: provider.name for provider in PROVIDERS.values() for host in provider.hosts}
    for chosen in policy.llm:
        url = urlsplit(chosen.base_url)
        host = bracketed(parse_host(url.hostname or ""))
        proxy_only[f"={host}" if url.port in (None, 80, 443) else f"={host}:{url.port}"] = chosen.name
    network = policy.network
    return FirewallPolicy(
        allowed=[*map(str, network.allowed)],
        blocked=[*map(str, network.blocked)],
        proxy_only=proxy_only,
        allow_addresses=[*map(str, network.allow_addresses)],
        dns_servers=[*map(str, network.dns_servers)],
    )


def proxy_policy(policy: Policy, caller: Mapping[str, str]) -> ProxyPolicy:
    upstreams = [_upstream(chosen, caller) for chosen in policy.llm]
    return ProxyPolicy(upstreams, [*map(str, policy.network.dns_servers)])


def _upstream(chosen: ModelProvider, caller: Mapping[str, str]) -> Upstream:
    variables = list(PROVIDERS[chosen.name].key_variables)
    for variable in variables:
        if key := caller.get(variable, "").strip():  # a pasted secret often ends in a newline
            if not re.fullmatch(rf"[!-~]{{{MIN_SECRET_LENGTH},{MAX_KEY_LENGTH}}}", key):
                raise Refusal(
                    f"{variable} is not a key: expected {MIN_SECRET_LENGTH} to {MAX_KEY_LENGTH} ASCII "
                    "characters with no spaces"
                )
            return Upstream(chosen.name, chosen.base_url, variable, key)
    raise Refusal(
        f"--llm {chosen.name} needs a key: set {variables[0]} (under sudo, add --preserve-env={variables[0]})"
    )


def proxy_variables(firewall_url: str) -> dict[str, str]:
    # Without NO_PROXY, agents would send their model calls to the firewall.
    variables = {"HTTP_PROXY": firewall_url, "HTTPS_PROXY": firewall_url, "NO_PROXY": "localhost,127.0.0.1,::1"}
    return variables | {name.lower(): value for name, value in variables.items()}


def model_variables(policy: Policy, proxy_url: str) -> dict[str, str]:
    variables: dict[str, str] = {}
    for chosen in policy.llm:
        provider = PROVIDERS[chosen.name]
        variables |= provider.client_settings
        variables[provider.base_url_variable] = f"{proxy_url}/{provider.name}{provider.base_path}"
        placeholder = f"{provider.placeholder_prefix}sandboxd-placeholder-{secrets.token_hex(24)}"
        variables[next(iter(provider.key_variables))] = placeholder
    return variables
