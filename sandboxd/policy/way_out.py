"""Which upstream proxy a run's traffic leaves by."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from firewall.upstream_proxy import UpstreamProxy
from sandboxd.errors import Refusal
from sandboxd.policy.model import Policy, plain
from sandboxd.policy.operator import Operator


def operators_proxy(operator: Operator) -> UpstreamProxy | None:
    network = operator.settings.defaults.network
    return UpstreamProxy.parse(network.upstream_proxy, plain(network.no_proxy)) if network.upstream_proxy else None


def choose_proxy(policy: Policy, environment: Mapping[str, str], operator: Operator) -> UpstreamProxy | None:
    """The policy's, else the operator's, else the one that the caller's other programs use."""
    network = policy.network
    listed = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    no_proxy = [*plain(network.no_proxy), *re.findall(r"[^\s,]+", listed)]
    if network.upstream_proxy:
        return UpstreamProxy.parse(network.upstream_proxy, no_proxy)
    if proxy := operators_proxy(operator):
        return replace(proxy, no_proxy=[*proxy.no_proxy, *plain(network.no_proxy)])
    for name in ("https_proxy", "HTTPS_PROXY"):
        if url := environment.get(name, "").strip():
            try:
                return UpstreamProxy.parse(url, no_proxy)
            except ValueError as error:
                raise Refusal(f"{name}: {error}") from None
    return None
