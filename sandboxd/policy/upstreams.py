"""Where each --llm goes, and with whose credential."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from firewall.policy import HOST_GATEWAY
from firewall.upstream_proxy import UpstreamProxy
from proxy.llm.policy import Upstream
from proxy.llm.providers import NO_KEY, OIDC_VARIABLES, PROVIDERS, Provider, aws_region
from sandboxd.errors import Refusal
from sandboxd.policy.model import Policy, plain
from sandboxd.policy.operator import Operator, fault_in
from sandboxd.policy.values import BaseUrl, ModelProvider
from sandboxd.policy.way_out import operators_proxy

_NOT_A_KEY = "dummy-byok-key-for-offline-mode"  # compiled gh-aw workflows set it
_AT_THE_GATEWAY = re.compile(rf"(?<=^http://){re.escape(HOST_GATEWAY)}(?=[:/]|$)", re.IGNORECASE)


def choose_upstreams(
    policy: Policy, environment: Mapping[str, str], operator: Operator, proxy: UpstreamProxy | None
) -> list[Upstream]:
    callers, dns_servers = _tidy(environment), plain(policy.network.dns_servers)
    return [_choose(policy, chosen, callers, operator, dns_servers, proxy) for chosen in policy.llm]


def _tidy(variables: Mapping[str, str]) -> dict[str, str]:
    """A pasted secret often ends in a newline, and a workflow leaves a missing one empty."""
    return {name: value.strip() for name, value in variables.items() if value.strip() not in ("", _NOT_A_KEY)}


def _choose(
    policy: Policy,
    chosen: ModelProvider,
    callers: dict[str, str],
    operator: Operator,
    dns_servers: list[str],
    proxy: UpstreamProxy | None,
) -> Upstream:
    name, provider, url = chosen.name, PROVIDERS[chosen.name], chosen.base_url
    if name == "copilot" and "COPILOT_PROVIDER_BASE_URL" in callers:
        provider, callers = _copilots_own_provider(callers)
    if _has_credential(provider, callers):
        upstream = _upstream(name, provider, url, callers)
        header = next((each.header for each in policy.llm_auth_headers if each.provider == name), None)
        # The proxy runs on the host, which AWF's knows by another name.
        own = _AT_THE_GATEWAY.sub("localhost", upstream.base_url) if policy.awf_sidecars else upstream.base_url
        return replace(upstream, base_url=own, dns_servers=dns_servers, proxy=proxy, auth_header=header)
    if entry := operator.settings.providers.get(name):
        # Nothing of the caller's may steer the operator's key: no URL, region, resolver, proxy or header.
        variables = _tidy(operator.variables_for(name)) | {
            key: callers[key] for key in OIDC_VARIABLES if key in callers
        }
        provider = PROVIDERS[name]
        if _has_credential(provider, variables):
            upstream = _upstream(name, provider, entry.base_url and str(entry.base_url), variables)
            if url and url.rstrip("/") != upstream.base_url:
                raise Refusal(
                    f"the operator's key for {name} goes only to its own upstream; for {url}, set {provider.usual_key}"
                )
            return replace(upstream, proxy=operators_proxy(operator))
    if provider.federation and all(variable in callers for variable in provider.federation):
        raise Refusal(f"--llm {name} needs the job's OIDC token: give the job `permissions: id-token: write`")
    usual = provider.usual_key
    raise Refusal(f"--llm {name} needs a key: set {usual} (under sudo, add --preserve-env=HOME,{usual})")


def _copilots_own_provider(callers: dict[str, str]) -> tuple[Provider, dict[str, str]]:
    """Copilot's CLI can bring its own key for another provider."""
    kind = callers.get("COPILOT_PROVIDER_TYPE", "openai").lower()
    if kind not in ("openai", "azure", "anthropic"):
        raise Refusal("COPILOT_PROVIDER_TYPE must be openai, azure or anthropic")
    provider = PROVIDERS[kind]
    key = callers.get("COPILOT_PROVIDER_API_KEY", NO_KEY)
    # For Azure its URL may name the deployment, which COPILOT_MODEL names too.
    url = re.sub("/openai/deployments/[^/]+/?$" if kind == "azure" else "/$", "", callers["COPILOT_PROVIDER_BASE_URL"])
    return provider, {provider.url_variable: url, provider.usual_key: key}


def _has_credential(provider: Provider, variables: Mapping[str, str]) -> bool:
    can_federate = bool(provider.federation) and all(
        name in variables for name in (*provider.federation, *OIDC_VARIABLES)
    )
    return can_federate or any(name in variables for name in provider.keys)


def _upstream(name: str, provider: Provider, url: str | None, variables: dict[str, str]) -> Upstream:
    keys = [key for key in provider.keys if key in variables]
    wanted = {*provider.variables, *(() if keys else OIDC_VARIABLES)} - set(keys[1:])
    settings = {key: value for key, value in variables.items() if key in wanted}
    for key, value in settings.items():
        if fault := fault_in(key, value):
            raise Refusal(f"{key} {fault}")
    if keys[:1] == ["GOOGLE_OAUTH_ACCESS_TOKEN"] and "GOOGLE_CLOUD_PROJECT" not in settings:
        raise Refusal("--llm vertex needs GOOGLE_CLOUD_PROJECT beside GOOGLE_OAUTH_ACCESS_TOKEN")
    if provider.name == "bedrock":
        if not aws_region(settings):
            raise Refusal("--llm bedrock needs AWS_REGION")
        if keys[:1] == ["AWS_SECRET_ACCESS_KEY"] and "AWS_ACCESS_KEY_ID" not in settings:
            raise Refusal("--llm bedrock needs AWS_ACCESS_KEY_ID beside AWS_SECRET_ACCESS_KEY")
    variable = provider.url_variable
    if not (url := url or settings.get(variable) or provider.default_url(settings)):
        raise Refusal(f"--llm {name} needs its address: set {variable}, or write --llm {name}=URL")
    try:
        return Upstream(name, provider.name, str(BaseUrl.parse(url)).rstrip("/"), settings)
    except ValueError as error:
        raise Refusal(f"{variable}: {error}") from None
